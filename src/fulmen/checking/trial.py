"""A `Trial` trains a copy of the module for a few steps, saves it in memory, resumes it and validates it."""

import copy
import functools
import io
import itertools
import math
import pickle
import random
import re
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.plugins import CheckpointIO, Precision
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn
from torchmetrics import Metric

from fulmen._support import messages
from fulmen._support.batch import fields_of
from fulmen._support.compare import digest
from fulmen._support.metrics import StageMetrics
from fulmen._support.names import listing, uncompiled
from fulmen.callbacks import EMA
from fulmen.checking.samples import Batches, NotChecked
from fulmen.checkpoint.weights import is_callback_owned
from fulmen.engine.callback import Context
from fulmen.engine.engine import engine_of, loop_of
from fulmen.engine.plain_module import take_any_module
from fulmen.module import Module
from fulmen.run.trainer import as_list

_STEPS = 6
_PASSED_ON = ("accelerator", "precision", "gradient_clip_val", "max_epochs")
_FLAGS: dict[str, Any] = {"devices": 1, "max_steps": 10**6, "inference_mode": False}
_FLAGS |= dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)


class Trial(Callback):
    """`Trial` runs the probes that need a Trainer.

    It is also that Trainer's callback, to look at the module in between.
    """

    def __init__(
        self, copy_module: Callable[[], LightningModule], batches: Callable[[], Batches], flags: dict[str, Any]
    ) -> None:
        self._copy_module = copy_module
        self._batches = batches
        self._flags = flags
        self._io = _InMemory()
        self._trained: LightningModule | None = None
        self.has_optimizers = False
        self._skipped = 0
        self._set_by_forward: set[str] = set()
        self._before_validation: dict[str, str] = {}
        self._training_modes: dict[str, bool] = {}  # By layer, as hooks and forward have left them for a step.
        self._validation_modes: dict[str, bool] = {}
        self._own_names: set[str] = set()
        self._with_gradient: set[str] = set()
        self._snapshots: list[dict[str, str]] = []  # After the first step, after the last, and after the resume.

    def _trainer(self) -> Trainer:
        """Build the trial's Trainer.

        The user's callbacks and loggers stay out, as they may write files. An EMA decides what is frozen.
        """
        flags = self._flags
        callbacks = [copy.deepcopy(one) for one in as_list(flags.get("callbacks")) if type(one) is EMA]
        plugins = [copy.deepcopy(one) for one in as_list(flags.get("plugins")) if isinstance(one, Precision)]
        given = {name: flags[name] for name in _PASSED_ON if name in flags}
        trainer = Trainer(
            callbacks=[*callbacks, self], plugins=[*plugins, self._io], logger=DummyLogger(), **given | _FLAGS
        )
        take_any_module(trainer)
        vars(trainer)["datamodule"] = self._batches().datamodule
        return trainer

    def _module(self) -> LightningModule:
        module = self._copy_module()
        callbacks = [one for one in as_list(module.configure_callbacks()) if type(one) is EMA]
        module.configure_callbacks = functools.partial(list, callbacks)  # type: ignore[method-assign]
        if isinstance(module, Module):
            module.on_nonfinite = "skip"
        return module

    def train(self) -> Iterator[str]:
        """Yield whatever a run would refuse or advise against, such as a network in eval mode."""
        module = self._module()
        self._own_names = set(_snapshot(module))
        with messages.captured() as warnings:
            try:
                self._trainer().fit(module, _Repeated(self._batches().train))
            except FloatingPointError:  # Most updates were skipped, which is said below.
                if not loop_of(module).training.updater.guard.skipped:
                    raise
            except ValueError as error:
                if not _is_a_refusal(error):
                    raise
                yield str(error)
                return
        self._trained, self.has_optimizers = module, bool(module.trainer.optimizers)
        yield from (warning for warning in warnings if not re.search("is skipped|the warmup of", warning))
        self._set_by_forward = loop_of(module).training.setup.validation_traces.of_training
        self._skipped = loop_of(module).training.updater.guard.skipped
        if self._skipped:
            yield (
                f"{self._skipped} of {module.global_step} updates have a loss or gradient that is not finite. "
                "Look for NaN in the data, and at the learning rate; Trainer(detect_anomaly=True) finds the operation."
            )
        if names := [name for name, weight in module.named_parameters() if not weight.isfinite().all()]:
            yield f"These weights are not finite: {listing(names)}. Look at how they are initialised or loaded."

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        engine_of(module).run.settings.is_diagnosis = True

    def on_after_backward(self, trainer: Trainer, module: LightningModule) -> None:
        self._with_gradient |= {name for name, parameter in module.named_parameters() if parameter.grad is not None}

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: object) -> None:
        done = trainer.fit_loop.total_batch_idx + 1
        ends_update = Context(module).total_batches == done  # A save inside a window would resume from its start.
        if not self._snapshots:
            self._snapshots.append(_snapshot(module))
        elif len(self._snapshots) == 1 and done >= _STEPS and ends_update:
            self._snapshots.append(_snapshot(module))
            self._training_modes = _modes_of(module)
            trainer.save_checkpoint("in memory", weights_only=False)
            trainer.should_stop = True

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, *_: object) -> None:
        if len(self._snapshots) == 2:  # This is the resumed run.
            self._snapshots.append(_snapshot(module))
            trainer.should_stop = True

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        """Look at the module only now, since its `setup` has run again, which it would not within `fit`."""
        self._before_validation, self._validation_modes = self._state(module), _modes_of(module)

    def _require_trained(self) -> LightningModule:
        if self._trained is None:
            raise NotChecked("it needs the training steps")
        return self._trained

    def ready_copy(self) -> LightningModule:
        """Return a copy with the user's weights, all that its set-up builds, and the modes that it trains in."""
        trained, module = self._require_trained(), self._copy_module()
        if module.state_dict().keys() != {name for name in trained.state_dict() if not is_callback_owned(name)}:
            module = copy.deepcopy(trained)
        module.trainer = trained.trainer
        _set_modes(module, self._training_modes)
        return module.to(trained.trainer.strategy.root_device)

    def idle_parameters(self) -> Iterator[str]:
        module = self._require_trained()
        trainable = [
            name for name, one in module.named_parameters() if one.requires_grad and not is_callback_owned(name)
        ]
        idle = [name for name in trainable if name not in self._with_gradient]
        for prefix, model in module.named_modules():  # A transformers model has parts that its task leaves out.
            inside = (
                [name for name in idle if name.startswith(f"{prefix}.")] if hasattr(model, "save_pretrained") else []
            )
            if inside and 2 * len(inside) < sum(name.startswith(f"{prefix}.") for name in trainable):
                idle = [name for name in idle if name not in inside]
        if idle and self.has_optimizers:
            yield (
                f"These parameters got no gradient in {_STEPS} steps: {listing(map(uncompiled, idle))}. Look for a "
                ".detach() or a layer that forward does not call; or freeze them with requires_grad_(False)."
            )

    def lost_state(self) -> Iterator[str]:
        self._require_trained()
        try:
            self._trainer().fit(self._module(), _Repeated(self._batches().train), ckpt_path="in memory")
        except pickle.UnpicklingError:
            yield "The checkpoint holds objects that weights_only refuses. Save only tensors and plain values in it."
            return
        first, last, resumed = self._snapshots
        if lost := [name for name, value in last.items() if value not in (first.get(name), resumed.get(name))]:
            yield (
                f"Training changes {listing(lost)}, and no checkpoint has that, so a resumed run would differ if "
                "forward reads it. Keep it in a buffer, or save it in on_save_checkpoint."
            )

    def validation_changes(self) -> Iterator[str]:
        module, batches = self._require_trained(), self._batches()
        if not is_overridden("validation_step", module):
            raise NotChecked("the module has no validation_step")
        with messages.captured() as advice:
            data = _Repeated(batches.val or batches.train, once=True)
            (metrics,) = self._trainer().validate(module, data, verbose=False)
        yield from (text for text in advice if "is overridden" in text)
        _set_modes(module, self._validation_modes)  # A layer's `train` may keep the mode in an attribute too.
        undone = {*dict(module.named_buffers()), *self._set_by_forward}  # A run puts these back.
        state = {name: value for name, value in self._state(module).items() if name not in undone}
        if changed := [name for name, value in state.items() if value != self._before_validation.get(name)]:
            yield (
                f"Validation changes {listing(changed)}, so the run depends on how often it validates. Change "
                "weights only in training: in a forward, if stage == 'fit'."
            )
        losses = [name for name, value in metrics.items() if "loss" in name and not math.isfinite(value)]
        if losses and not self._skipped:
            yield f"Validation gives a {losses[0]} that is not finite. Look for NaN in its data."

    def _state(self, module: LightningModule) -> dict[str, str]:
        """Describe the module without the attributes that forward has added, which are taken for caches."""
        return _weights(module) | {name: value for name, value in _snapshot(module).items() if name in self._own_names}


def _is_a_refusal(error: Exception) -> bool:
    """Say whether fulmen has raised it, and not the user's code."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return str(frame.f_globals.get("__name__")).startswith("fulmen.")


class _Repeated:
    """`_Repeated` gives copies of a few batches, again and again unless `once`."""

    def __init__(self, batches: list[Any], *, once: bool = False) -> None:
        self.batches = batches
        self.count = len(batches) if once else 10 * _STEPS

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Any]:
        return map(copy.deepcopy, itertools.islice(itertools.cycle(self.batches), self.count))


class _InMemory(CheckpointIO):
    """`_InMemory` keeps one checkpoint in memory, so that `check` writes no file."""

    def save_checkpoint(self, checkpoint: dict[str, Any], *_: Any, **__: Any) -> None:
        self.file = io.BytesIO()
        torch.save(checkpoint, self.file)

    def load_checkpoint(self, *_: Any, **__: Any) -> dict[str, Any]:
        self.file.seek(0)
        return torch.load(self.file, weights_only=True)

    def remove_checkpoint(self, path: object) -> None:
        """There is no file."""


def _modes_of(module: nn.Module) -> dict[str, bool]:
    return {name: layer.training for name, layer in module.named_modules()}


def _set_modes(module: nn.Module, modes: dict[str, bool]) -> None:
    """Put each layer in its mode. A layer comes after the one above it, whose `train` has reached it too."""
    for name, layer in module.named_modules():
        if modes.get(name, layer.training) != layer.training:
            layer.train(modes[name])


def _weights(module: nn.Module) -> dict[str, str]:
    named = (*module.named_parameters(), *module.named_buffers())
    return {uncompiled(name): digest(tensor) for name, tensor in named if not is_callback_owned(name)}


def _snapshot(module: LightningModule) -> dict[str, str]:
    """Hash every layer's buffers and attributes, but not those that torch, Lightning and fulmen keep there."""
    ours = {*vars(Module()), *dir(Module)} - {"_buffers"}
    found: dict[str, str] = {}
    for prefix, layer in module.named_modules():
        is_derived = any(hasattr(hook, "name") for hook in layer._forward_pre_hooks.values())  # As by weight_norm.
        if isinstance(layer, Metric | StageMetrics) or is_callback_owned(prefix):
            continue
        for name, value in vars(layer).items():
            if name == "_buffers":
                found |= {f"{prefix}.{key}".removeprefix("."): digest(buffer) for key, buffer in value.items()}
            elif name not in (ours if layer is module else _OF_ANY_LAYER) and not is_derived:
                found[f"{prefix}.{name}".removeprefix(".")] = _deep_digest(value, depth=3)
    return {uncompiled(name): value for name, value in found.items()}


_OF_ANY_LAYER = {*vars(nn.Module()), "_flat_weights", "_flat_weight_refs"}


def _deep_digest(value: object, depth: int) -> str:
    if isinstance(value, torch.Generator):
        return digest(value.get_state())
    if isinstance(value, random.Random | np.random.Generator | np.random.RandomState):
        return digest(pickle.dumps(value))
    if isinstance(value, torch.Tensor | type | Trainer) or (callable(value) and not isinstance(value, nn.Module)):
        return digest(value)
    fields = dict(fields_of(list(value) if isinstance(value, set | deque) else value))
    members = fields or getattr(value, "__dict__", {})
    return digest([_deep_digest(member, depth - 1) for member in members.values()] if members and depth else value)
