"""This file holds the LightningModule that a forward function becomes."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, Self

import torch
from lightning.pytorch.core.saving import load_hparams_from_yaml
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from fulmen._support import config, environment, lightning
from fulmen._support.metrics import Metrics, parse_metrics
from fulmen.checkpoint import export, reading
from fulmen.checkpoint import format as checkpoint_format
from fulmen.checkpoint import hparams as hparam_objects
from fulmen.checkpoint.owned import CallbackModules
from fulmen.checkpoint.weights import load_weights
from fulmen.engine import keywords, module_hooks
from fulmen.engine.adapters.module import ModuleAdapter
from fulmen.engine.base import DEFAULT_POLICY, WORKING_DIR, ModuleBase, Parallelize
from fulmen.engine.engine import Engine, loop_of
from fulmen.engine.forward import phases
from fulmen.engine.forward.output import check_signature
from fulmen.engine.optimization.guard import POLICIES
from fulmen.engine.parallel import passes
from fulmen.optim.spec import parse_optim
from fulmen.run_folder.final import as_checkpoint

_OMITTED: Any = object()
_Forward = Callable[[Any, Any, str], Mapping[str, Any]]


class Module(ModuleBase):
    """A Module is a LightningModule made of a forward function and an optimizer config.

    It runs under `fulmen.fit` and under Lightning's own Trainer. `module(batch)` runs the stage "predict". A module can
    be deep-copied and pickled if its forward can.

    Args:
        forward: A callable `(self, batch, stage)` that returns a dict; see below. The batch may be of any type, and the
            stage is "fit", "validate", "test" or "predict". For optimizers that take turns, give
            `{optimizer's name: callable}`. These phases run in order, each followed by its optimizer's step.
        optim: The optimizers and their schedules; see `help(fulmen.optim)`. The default is AdamW with a cosine
            schedule. With None, nothing is trained and the networks run in eval mode.
        metrics: A dict of torchmetrics by stage: "fit" (or "train"), "validate" and "test". Each takes a metric, a
            list, a dict or a `MetricCollection`. A metric is updated with forward's "preds" and "target", or with other
            keys if you give it as `(metric, key, key)`. Forward finds it as `self.metrics[stage][name]`, and one that
            forward updates is not updated again. A "predict" entry exists for that use, and is never logged. Members of
            a collection, and a metric that is given twice, are copied. All compute in at least 32 bits.
        hparams: Your own settings, as a dict or a `DictConfig`. They are saved and logged as plain values, with the
            working folder as `system.working_dir`. A text from `${oc.env:NAME}` is saved as that reference, while
            `self.hparams` has its value, also after a load.
        micro_batch_size: Each batch goes through forward in parts of this size, in every stage; see below. "auto"
            starts with the whole batch. When memory runs out on any rank, it undoes that batch, halves the size and
            tries again, down to one sample. The size is remembered for each stage and rank. With accumulation, "auto"
            holds a second set of gradients.
        on_nonfinite: What happens to an update whose loss or gradient is NaN or infinite. "skip" drops it on all ranks,
            and leaves schedules, averages, buffers and metrics as they were. It raises `FloatingPointError` at the 25th
            skip in a row, and if most updates are skipped (from the 50th skip on, or from the 5th at the run's end).
            "raise" raises at once, and "ignore" does not look. Under all three, an fp16 overflow is dropped silently
            until the loss scale is down to 1.
        parallelize: A callable `(module, mesh)` that shards the module under `ModelParallelStrategy`.
        **attributes: These are set on the module, for forward to use: networks, loss functions, constants. A tensor, or
            a frozen network in a plain list or dict, moves to the device with the module, and is not in the state dict.
            Likely mistakes are refused: a name that the Module has already, a dict under a misspelt keyword, `lr` or
            `optimizer` without `optim`, and trainable networks in a plain list or dict.

    Callbacks get the dict that forward returns as `outputs`, without its graph. fulmen itself reads these keys:
        loss: A scalar for all optimizers, `{optimizer's name: scalar}`, or a `GlobalLoss`. It is required in "fit"
            unless `optim` is None. A loss of None, or a name that is left out, adds nothing from this batch. Named
            losses reach only their own optimizer's parameters, and are all differentiated at the same weights. They are
            logged as `val_loss_<optimizer>`, in place of `val_loss`.
        num_items: How many items, such as tokens, the loss is the mean of. Batches, micro-batches and ranks are
            weighted by it, and a batch with 0 adds nothing even if its mean is NaN.
        preds, target: The metrics are updated with these. None passes over this batch.
        log: `{name: scalar}`, which is recorded at far less cost than `self.log`.

    Without `num_items`, fulmen counts for itself. A mean `cross_entropy` or `nll_loss` counts what that call divides
    by. So does a multiple of one, or one with a further term of at most a quarter, such as a router's loss. Any other
    loss counts the batch's samples. If an update is split, that count is tested before the first step, by comparing the
    gradient of a few rows with those of their halves. The test calls forward about three to twelve more times, and
    leaves no trace. If it shows a mean over the terms of torch's losses, such as boxes, those count from then on.

    Each micro-batch gets its rows of every tensor, array, list of samples and registered type, and all of a number or a
    text. Tuples, dataclasses and mappings are split field by field, and a list of views tensor by tensor. A field that
    cannot be split is named in an error. Callbacks get the parts' dicts joined, so leave out large tensors that nobody
    reads. Rows are concatenated, and floats are averaged by `num_items`. A whole number may be a count, a maximum or a
    constant, so it becomes a list; under "log" it becomes `<name>_sum`, `<name>_min` and `<name>_max`.

    With phases, `global_step` rises once for all of them. Callbacks and metrics get their dicts merged, and a later
    phase wins a key; before an update's last batch only the first phase has run. A name that several phases log gets
    the phase added. `on_before_update` comes once for each phase. A skip drops that phase and the later ones, while
    earlier steps stand. Outside training, each phase runs once, and a gradient penalty needs `torch.enable_grad()`.

    A subclass may define `forward`, set `self.optim` and `self.metrics`, and override any event hook without calling
    `super()`. It may return its own optimizers from `configure_optimizers`, whose schedulers then keep Lightning's
    defaults. One such optimizer is named "default", and several "optimizer_0", "optimizer_1" and so on. An override of
    `training_step` must call the inherited one once and return its dict. Overrides of `optimizer_step`,
    `optimizer_zero_grad` and `configure_gradient_clipping` are refused.

    Attributes:
        callbacks_modules, callbacks_metrics: These hold what callbacks own. The module's optimizers never take from
            them, and `with_callbacks=False` leaves them out of `parameters` and `named_parameters`.
        task_id, validated_task_id: Under a `ModelUpdater`, the task that is being trained, and during its report the
            task whose data forward gets.

    Example:
        ```python
        def forward(self, batch, stage):
            x, y = batch
            return {"loss": F.cross_entropy(self.net(x), y)}

        module = fulmen.Module(forward=forward, net=nn.Linear(8, 2), optim={"type": "AdamW", "lr": 1e-3})
        fulmen.fit(module, loader, max_epochs=1)
        ```
    """

    _versions: Sequence[int] = ()
    optim: Any = "AdamW"
    task_id: str | int | None = None
    """The task that a `ModelUpdater` is training on."""
    validated_task_id: str | int | None = None
    """The task whose data forward gets, while a `ModelUpdater` reports on each task."""

    def __init__(
        self,
        *,
        forward: _Forward | Mapping[str, _Forward] | None = None,
        optim: Any = _OMITTED,
        metrics: Any = None,
        hparams: Any = None,
        micro_batch_size: int | str | None = None,
        on_nonfinite: str = DEFAULT_POLICY,
        parallelize: Parallelize | None = None,
        **attributes: Any,
    ) -> None:
        super().__init__()
        self._is_from_cli = lightning.is_cli_building()
        self._compile_options: dict[str, Any] | None = None
        self._forward_function = forward
        if isinstance(forward, Mapping) and forward:
            self._forward_function = {str(name): function for name, function in forward.items()}
            self._phases = tuple(self._forward_function)
        self._parallelize = parallelize
        self.micro_batch_size = micro_batch_size
        self.on_nonfinite = on_nonfinite
        self.metrics = metrics
        self.callbacks_modules = CallbackModules()
        self.callbacks_metrics = nn.ModuleDict()
        self._engine = Engine(ModuleAdapter(self))
        if optim is not _OMITTED:
            self.optim = optim
        for name, value in attributes.items():
            keywords.check_attribute(self, name, value)
            setattr(self, name, value)
        self._keywords = tuple(attributes)
        self._note_initial_weights()
        self._check_settings()
        saved = config.plain({} if hparams is None else hparams)
        if not isinstance(saved, dict):
            raise ValueError(f"hparams: expected a dict or a DictConfig, got {type(hparams).__name__}.")
        self._record_hparams({**saved, WORKING_DIR: str(Path.cwd())}, environment.references_in(hparams))

    @property
    def _adapter(self) -> ModuleAdapter:
        assert isinstance(self._engine.adapter, ModuleAdapter)
        return self._engine.adapter

    def _record_hparams(self, hparams: Mapping[str, Any], references: Mapping[str, str]) -> None:
        """Store the hparams. `references` maps values from the environment to the text that is stored instead."""
        self._references = {**self._references, **references}
        lightning.record_hparams(self, hparams, lambda values: environment.replaced(values, self._references))

    def _note_initial_weights(self) -> None:
        self._versions = [parameter._version for parameter in self.parameters(with_callbacks=False)]
        self._has_own_weights = False

    def _has_initial_weights(self) -> bool:
        """Say whether the weights are still those that it was built with. torch counts the writes to each tensor."""
        versions = [parameter._version for parameter in self.parameters(with_callbacks=False)]
        return not self._has_own_weights and versions[: len(self._versions)] == self._versions

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        module_hooks.install(cls)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "metrics" and not isinstance(value, Metrics):
            value = parse_metrics(value)
        if name == lightning.CURRENT_HOOK:
            vars(self)[name] = value
        else:
            super().__setattr__(name, module_hooks.for_instance(self, name, value))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call forward. With only a batch, the stage is "predict"."""
        if len(args) + len(kwargs) == 1:
            args, kwargs = (*args, *kwargs.values(), "predict"), {}
        return super().__call__(*args, **kwargs)

    def forward(self, batch: Any, stage: str = "predict") -> Any:
        if self._forward_function is None:
            raise ValueError("This Module has no forward. Pass forward=..., or define it in a subclass.")
        if self._phases:
            return phases.call_phases(self._forward_function, self, batch, stage)
        return self._forward_function(self, batch, stage)

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        """Call forward on one micro-batch. The loop does the rest: backward, the optimizers and the logging."""
        vars(self)["_training_step_calls"] = self._training_step_calls + 1
        return self(batch, "fit")

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int | None = None) -> dict[str, Any]:
        return self._engine.evaluator.evaluate("validate", batch, batch_idx, dataloader_idx)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int | None = None) -> dict[str, Any]:
        return self._engine.evaluator.evaluate("test", batch, batch_idx, dataloader_idx)

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> dict[str, Any]:
        return self._engine.evaluator.predict(batch, batch_idx, dataloader_idx)

    def configure_optimizers(self) -> Any:
        """Build the optimizers of `optim`. Their schedulers join when training starts and its length is known."""
        if self.optim is Module.optim and "optim" not in vars(self):
            keywords.refuse_stray_settings(self)
        return self._adapter.build_optimizers()

    def configure_model(self) -> None:
        """Shard the module under `ModelParallelStrategy`. It is also sharded if an override does not call this."""
        self._engine.shard()

    def on_history_load(self, history: list[dict[str, Any]]) -> None:
        """Override this to build the heads that saved weights need. A `ModelUpdater` calls it before it loads them.

        It is also called after a failed update, to take the module back to the last good state.

        Args:
            history: One dict per update that led to them, oldest first.
        """

    def on_update_start(self) -> None:
        """Override this to prepare for a task.

        A `ModelUpdater` calls it after it has loaded the weights and set `task_id`, and before the optimizers are
        built.
        """

    def on_update_end(self) -> Any:
        """Override this to finish a task. What it returns goes in the history.

        A `ModelUpdater` calls it when the final weights are in place, and not yet saved.
        """

    @property
    def skipped_updates(self) -> int:
        """How many updates the latest fit dropped: as not finite, or because a callback asked."""
        return self._engine.loop.training.updater.guard.skipped if self._engine.loop else 0

    def log(self, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        """Call Lightning's `log`. It does nothing where nothing is logged, so one forward serves every stage."""
        if lightning.can_log(self):
            self._engine.log(super().log, name, value, *args, **kwargs)

    def manual_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Call Lightning's `manual_backward`. From forward, that works only if an update is one batch."""
        trainer = self.trainer
        if self._engine.run.user_log.is_in_forward and trainer.training:
            if not self._training_step_calls:
                raise ValueError(
                    f"{type(self).__name__}.training_step does its own backward. Return the loss from forward."
                )
            if loop_of(self).training.is_split():
                raise ValueError(
                    "forward calls manual_backward, whose gradients cannot be weighed against the other parts of the "
                    "update: accumulated batches, micro-batches or ranks. Return the sum of the losses instead."
                )
        super().manual_backward(loss, *args, **kwargs)

    def all_gather(self, data: Any, *args: Any, **kwargs: Any) -> Any:
        """Call Lightning's `all_gather`, but refuse shapes that differ between ranks, which would abort the process."""
        run, shapes = self._engine.run, list[list[int]]()

        def note_shape(tensor: Tensor) -> None:
            shapes.append(list(tensor.shape))

        apply_to_collection(data, Tensor, note_shape)
        batch = run.batch if run.user_log.is_in_forward else None
        if batch and batch.is_in_passes:
            passes.check_collective(batch.passes, run.ranks, is_training=self.trainer.training)
        everyone = run.ranks.exchange(
            (shapes, bool(batch and batch.is_filler and any(shapes))), doing="calls all_gather"
        )
        if any(found != (shapes, False) for found in everyone) and not self._engine.evaluator.evens_out_gathers:
            raise ValueError(
                f"self.all_gather: the ranks have shapes {[shapes for shapes, _ in everyone]}, or one has only a "
                "filler batch, as happens at the end of the data. fulmen.callbacks.Context(self) has an all_gather "
                "for uneven shapes, and is_filler. For training, drop_last=True also helps."
            )
        return super().all_gather(data, *args, **kwargs)

    def compile(self, **options: Any) -> None:
        """Compile the forward function alone. No key of the state dict changes.

        A plain forward gives one graph. `self.log` breaks it, so return values under "log" instead. A pickled copy
        compiles itself again. Checkpoints load between compiled and plain models in both directions, also where a child
        is wrapped in `torch.compile`.

        Args:
            **options: These go to `torch.compile`.

        Example:
            ```python
            module.compile(mode="reduce-overhead")
            ```
        """
        self._compile_options = options
        is_injected = type(self).forward is Module.forward and self._forward_function is not None
        function: Any = self._forward_function if is_injected else type(self).forward
        if isinstance(function, dict):
            compiled = {name: torch.compile(phase, **options) for name, phase in function.items()}
            vars(self)["forward"] = functools.partial(phases.call_phases, compiled, self)
        else:
            vars(self)["forward"] = functools.partial(torch.compile(function, **options), self)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        del state["_engine"]
        state["_has_own_weights"] = not self._adapter.is_fresh()
        if self._compile_options is not None or getattr(state.get("forward"), "__self__", None) is self:
            state.pop("forward", None)  # Compiled code does not pickle; DDP leaves a bound method here.
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._engine = Engine(ModuleAdapter(self))
        self._versions = [parameter._version for parameter in self.parameters(with_callbacks=False)]
        if self._compile_options is not None:
            self.compile(**self._compile_options)

    @classmethod
    def load_from_checkpoint(
        cls,
        checkpoint_path: str | Path | IO,
        map_location: Any = None,
        hparams_file: str | Path | None = None,
        strict: bool | None = None,
        weights_only: bool | None = None,
        **kwargs: Any,
    ) -> Self:
        """Build a module, and load a checkpoint's weights and hparams.

        A checkpoint holds no code, so give forward and the networks again. Tied weights stay tied, and hparams that
        were enums or dtypes come back as such. If the run was scored on the average of an `EMA(source)`, that is
        loaded.

        Args:
            checkpoint_path: A path, a URL or an open file. Or a run's folder or its model.safetensors, for the final
                weights.
            map_location: As for `torch.load`. Default: the CPU.
            weights_only: Only with False may the file run code. Hparams that were classes or other objects need that,
                unless you pass them again.
            hparams_file: A YAML file to take the hparams from instead.
            strict: Whether the checkpoint must have exactly this module's weights. Default: yes.
            **kwargs: For `__init__`: forward and the networks. Saved hparams fill a subclass's other arguments.

        Example:
            ```python
            module = fulmen.Module.load_from_checkpoint("runs/first", forward=forward, net=nn.Linear(8, 2))
            ```
        """
        checkpoint = as_checkpoint(checkpoint_path)
        checkpoint = checkpoint or reading.load(checkpoint_path, map_location or "cpu", weights_only)
        saved = load_hparams_from_yaml(hparams_file) if hparams_file else checkpoint.get("hyper_parameters", {})
        part = checkpoint_format.own_part(checkpoint)
        resolved = environment.resolve(part.get("from_environment", ()))
        saved = environment.replaced(config.plain(saved), resolved)
        checkpoint["state_dict"] = export.final_weights(checkpoint["state_dict"])  # An EMA's are the scored ones.
        arguments = inspect.signature(cls.__init__).parameters if cls.__init__ is not Module.__init__ else {}
        from_saved = {name: value for name, value in {"hparams": saved, **saved}.items() if name in arguments}
        for name, one in part.get("hparam_objects", {}).items():
            if name in from_saved and name not in kwargs and not hparams_file:
                from_saved[name] = hparam_objects.restored(name, one, runs_code=weights_only is False)
        module = cls(**{**from_saved, **kwargs})
        module._record_hparams({**saved, **module.hparams}, {value: text for text, value in resolved.items()})
        if strict is not None:
            module.strict_loading = strict
        module.configure_model()
        module.on_load_checkpoint(checkpoint)
        load_weights(module, checkpoint["state_dict"], strict=module.strict_loading)
        return module.to(map_location) if isinstance(map_location, str | torch.device) else module

    def _check_settings(self) -> None:
        """Check and parse the settings. It runs at construction and before each run, as a subclass may set them."""
        for name in self._phases:
            check_signature(self._forward_function[name], f"forward.{name}")
        if self._forward_function is not None and not self._phases:
            check_signature(self._forward_function)
        if type(self).forward is not Module.forward:
            check_signature(type(self).forward)
        if self._parallelize is not None and not callable(self._parallelize):
            raise ValueError(f"parallelize: expected a callable (module, mesh), got {self._parallelize!r}.")
        entries = parse_optim(self.optim)
        if "optim" in vars(self):  # Otherwise a subclass may still set it.
            phases.check_names(self._phases, [entry.name for entry in entries])
        size = self.micro_batch_size
        self.micro_batch_size = None if config.is_none(size) else config.count_or_auto(size, "micro_batch_size")
        if self.on_nonfinite is not DEFAULT_POLICY:
            self.on_nonfinite = config.choice(self.on_nonfinite, "on_nonfinite", POLICIES)


module_hooks.install(Module)
