"""Calling the hooks at an epoch's start and end, so that what they do holds, once, after a resume.

A checkpoint cannot hold all that `on_train_epoch_start` may change, such as a data set's attributes. So a run that
resumes within an epoch calls it again: on the counters that it first found, and with all saved state put back after it.
"""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any

from lightning.pytorch.loggers.logger import DummyLogger
from torch import Tensor

from fulmen._support import lightning
from fulmen._support.batch import copied
from fulmen._support.names import uncompiled
from fulmen._support.sharding import local_part
from fulmen.checkpoint.schema import EpochStart
from fulmen.data.datamodule import DataModule
from fulmen.engine.forward.snapshot import Snapshot
from fulmen.engine.hooks import Audience, Listener
from fulmen.engine.module_state import load_states, states_of
from fulmen.engine.training import Training

_START, _END = "on_train_epoch_start", "on_train_epoch_end"


class EpochHooks:
    """Calls the hooks, and remembers which layers each has put in eval mode or frozen. It may do that only once."""

    def __init__(self, training: Training) -> None:
        self._training, self._module, self._hooks = training, training.module, training.hooks
        self.found_at_start: EpochStart | None = None
        self.flags: dict[str, dict[str, bool]] = {}  # By listener, the modes and `requires_grad` that it has set.
        self._has_applied_flags = False

    def call_start(self) -> None:
        self._apply_saved_flags()
        if listeners := self._hooks.listeners(_START):
            scalars = copied(self._module._own_scalars())
            self.found_at_start = {"scalars": scalars, "objects": states_of(self._objects())}
            self._call(listeners, {_START: ()}, self._training.progress.epoch)

    def call_end(self, calls: Mapping[str, tuple[object, ...]], epoch: int, audience: Audience) -> None:
        self._call(self._hooks.listeners(*calls, audience=audience), calls, epoch)

    def repeat_start(self) -> None:
        """Call the start hooks in a run that resumes within the epoch. They log nothing this time."""
        training, listeners = self._training, self._hooks.listeners(_START)
        self._apply_saved_flags()
        if not listeners:
            return
        flags = copy.deepcopy(self.flags)
        with self._keeping_saved_state(), self._without_logging():
            if self.found_at_start:
                self._set_scalars(self.found_at_start["scalars"])
                load_states(self._objects(), self.found_at_start["objects"])
            self._call(listeners, {_START: ()}, training.progress.epoch)
        self._set_flags(flags)  # A hook that switches one back and forth has now done so twice.

    def _call(self, listeners: list[Listener], calls: Mapping[str, tuple[object, ...]], epoch: int) -> None:
        before = self._read_flags() if listeners else {}
        for listener in listeners:
            place = (self._training.seed, epoch)
            self._hooks.call_one(listener, place, *calls[listener.hook], logs_as=list(calls)[-1])
            if (now := self._read_flags()) != before:
                self._note_flags(listener.key, {name: on for name, on in now.items() if before.get(name, on) != on})
                before = now

    # Modes and requires_grad

    def _flag_places(self) -> Iterator[tuple[str, object, str]]:
        yield from ((name, layer, "training") for name, layer in self._module.named_modules())
        yield from ((name, parameter, "requires_grad") for name, parameter in self._module.named_parameters())

    def _read_flags(self) -> dict[str, bool]:
        return {f"{uncompiled(name)}:{flag}": getattr(owner, flag) for name, owner, flag in self._flag_places()}

    def _note_flags(self, key: str, changed: Mapping[str, bool]) -> None:
        self.flags = {other: {n: on for n, on in own.items() if n not in changed} for other, own in self.flags.items()}
        self.flags[key] = self.flags.get(key, {}) | dict(changed)

    def _apply_saved_flags(self) -> None:
        """Once after a resume, set the flags of the listeners that are still part of the run."""
        if not self._has_applied_flags:
            self._has_applied_flags = True
            present = {listener.key for listener in self._hooks.listeners(_START, _END)}
            self._set_flags({key: own for key, own in self.flags.items() if key in present})

    def _set_flags(self, flags: dict[str, dict[str, bool]]) -> None:
        wanted = {name: on for own in flags.values() for name, on in own.items()}
        self.flags |= flags
        if wanted:
            for name, owner, flag in self._flag_places():
                setattr(owner, flag, wanted.get(f"{uncompiled(name)}:{flag}", getattr(owner, flag)))

    # Calling them again

    def _objects(self) -> dict[str, Any]:
        """Return all that has a `state_dict` and that a start hook is likely to change."""
        found = self._training.setup.unsaved_state.objects()
        found |= {one.key: one.owner for one in self._hooks.listeners(_START, audience="callbacks")}
        data = lightning.datamodule_of(self._training.trainer)
        return found if data is None or isinstance(data, DataModule) else found | {"datamodule 0": data}

    def _set_scalars(self, scalars: Mapping[str, Any]) -> None:
        live = self._module._own_scalars()
        for name in scalars.keys() & live.keys():
            if isinstance(live[name], Tensor):
                live[name].data.copy_(scalars[name])
            else:
                vars(self._module)[name] = scalars[name]

    @contextlib.contextmanager
    def _keeping_saved_state(self) -> Iterator[None]:
        """Afterwards the weights, buffers, optimizers, schedulers and counters are as the checkpoint had them."""
        module, optimizers = self._module, self._training.optimizers
        buffers, numbers, objects = Snapshot(module), module._own_numbers(), self._objects()
        buffers.take()
        states = {name: copy.deepcopy(one.state_dict()) for name, one in objects.items()}
        schedulers = [config.scheduler for config in self._training.trainer.lr_scheduler_configs]
        scheduler_states = [copy.deepcopy(scheduler.state_dict()) for scheduler in schedulers]
        groups = [managed.group_settings() for managed in optimizers]
        moments = [{key: copy.copy(own) for key, own in managed.optimizer.state.items()} for managed in optimizers]
        values = [
            value for state in moments for own in state.values() if isinstance(own, dict) for value in own.values()
        ]
        tensors = [local_part(one).detach() for one in (*module.parameters(), *values) if isinstance(one, Tensor)]
        copies = [tensor.to("cpu", copy=True) for tensor in tensors]
        yield
        for tensor, saved in zip(tensors, copies, strict=True):
            tensor.copy_(saved)
        for managed, own_groups, own_moments in zip(optimizers, groups, moments, strict=True):
            managed.optimizer.state.update(own_moments)
            for group, settings in zip(managed.optimizer.param_groups, own_groups, strict=False):
                group.update(settings)
        for scheduler, state in zip(schedulers, scheduler_states, strict=True):
            scheduler.load_state_dict(state)
        buffers.restore()
        vars(module).update(numbers)
        load_states(objects, states)

    @contextlib.contextmanager
    def _without_logging(self) -> Iterator[None]:
        training, trainer = self._training, self._training.trainer
        loggers, shown = trainer.loggers, training.shown.state_dict()
        trainer.loggers = [DummyLogger() for _ in loggers]
        try:
            with training.run.user_log.discarding():
                yield
        finally:
            trainer.loggers = loggers
        training.shown.load_state_dict(shown)
