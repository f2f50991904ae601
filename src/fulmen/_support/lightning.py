"""Every use of a private Lightning name, each with its reason.

`tests/_support/test_lightning.py` fails when Lightning moves one.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from lightning.fabric.utilities.data import sized_len
from lightning.fabric.utilities.logger import _convert_params, _flatten_dict
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import LearningRateFinder, ModelCheckpoint, Timer
from lightning.pytorch.core.mixins.hparams_mixin import _given_hyperparameters
from lightning.pytorch.core.optimizer import _configure_optimizers
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins.environments import ClusterEnvironment
from lightning.pytorch.profilers import Profiler
from lightning.pytorch.strategies import DDPStrategy, Strategy
from lightning.pytorch.trainer.connectors.data_connector import _get_distributed_sampler, _parse_num_batches
from lightning.pytorch.trainer.connectors.logger_connector.fx_validator import _FxValidator
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities import AttributeDict, CombinedLoader
from lightning.pytorch.utilities.data import _update_dataloader
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch.utils.data import DataLoader
from torchmetrics import Metric

CURRENT_HOOK = "_current_fx_name"  # Set dozens of times a step, where `nn.Module.__setattr__` is too slow.
_LOG_OPTIONS = ("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "add_dataloader_idx", "metric_attribute")


def callbacks_of(trainer: Trainer) -> list[Callback]:
    """Public, but missing from Trainer's annotations, as are the next few."""
    return trainer.callbacks  # type: ignore[attr-defined]


def set_callbacks(trainer: Trainer, callbacks: list[Callback]) -> None:
    trainer.callbacks = callbacks  # type: ignore[attr-defined]


def datamodule_of(trainer: Trainer) -> LightningDataModule | None:
    return trainer.datamodule  # type: ignore[attr-defined]


def profiler_of(trainer: Trainer) -> Profiler:
    return trainer.profiler  # type: ignore[attr-defined]


def is_fast_dev_run(trainer: Trainer) -> bool:
    return bool(trainer.fast_dev_run)  # type: ignore[attr-defined]


def logs_at(trainer: Trainer, steps_done: int) -> bool:
    """Whether the update that brings `global_step` to this count is a logging step."""
    every = trainer.log_every_n_steps  # type: ignore[attr-defined]
    return every > 0 and steps_done % every == 0


def is_validating_in_fit(trainer: Trainer) -> bool:
    """The sanity check does not count."""
    return trainer.state.fn == "fit" and trainer.validating


def is_fresh_fit(trainer: Trainer, stage: str) -> bool:
    """Asked in `setup`, which comes before a checkpoint is loaded. A Trainer's second `fit` is not fresh."""
    return stage == "fit" and trainer.global_step == 0


def attached_trainer(module: LightningModule) -> Trainer | None:
    try:
        return module.trainer
    except RuntimeError:
        return None


def has_validation_data(trainer: Trainer) -> bool:
    """`enable_validation` is also false when `limit_val_batches` is 0."""
    return trainer.fit_loop.epoch_loop.val_loop._data_source.is_defined()


def can_log(module: LightningModule) -> bool:
    """`self.log` raises in predict and between runs."""
    trainer = attached_trainer(module)
    is_logging_stage = trainer is not None and (trainer.training or trainer.evaluating or trainer.sanity_checking)
    return is_logging_stage and module._current_fx_name is not None


def send_to_loggers(trainer: Trainer, values: Mapping[str, Any]) -> None:
    """One row at Lightning's own x. `self.log` costs more per key than a small model's whole step."""
    trainer._logger_connector.log_metrics(dict(values))


def add_evaluation_results(trainer: Trainer, per_loader: list[dict[str, torch.Tensor]]) -> None:
    """What is logged at an epoch's end would be reported under every loader, not under its own."""
    outputs = _evaluation_loop_of(trainer)._logged_outputs
    outputs.extend({} for _ in range(len(per_loader) - len(outputs)))
    for output, values in zip(outputs, per_loader, strict=False):
        output.update(values)


def _evaluation_loop_of(trainer: Trainer) -> Any:
    if trainer.state.fn == "fit":
        return trainer.fit_loop.epoch_loop.val_loop
    return trainer.test_loop if trainer.testing else trainer.validate_loop


def split_optimizer_config(returned: Any) -> tuple[list[Any], list[Any], str | None]:
    """Optimizers, schedulers and `monitor` from any form that `configure_optimizers` may return."""
    return _configure_optimizers(returned)


def record_hparams(module: LightningModule, hparams: Mapping[str, Any], hide: Callable[[Any], Any]) -> None:
    """`save_hyperparameters` reads the caller's frames, and would collect the networks too. Loggers get them hidden."""
    module.hparams.update(hparams)
    module._hparams_initial = AttributeDict(hide(dict(module.hparams)))  # type: ignore[assignment]
    module._log_hyperparams = True


def is_cli_building() -> bool:
    """Whether LightningCLI is calling a module's `__init__`. Nothing public says so."""
    return _given_hyperparameters.get() is not None


def has_tracker_run(logger: Logger) -> bool:
    """Say whether the user has given a W&B or MLflow logger a run, or has opened one."""
    attributes = vars(logger)
    return any(attributes.get(name) is not None for name in ("_id", "_experiment", "_run_id"))


def point_tracker_at(logger: Logger, run_id: str | None) -> None:
    """Have a W&B or MLflow logger go on with this run when it is next used, or start one. It ends any that is open."""
    attributes = vars(logger)
    if "_wandb_init" not in attributes:
        attributes.update(_run_id=run_id, _initialized=False)
        return
    if attributes["_experiment"] is not None:
        attributes["_experiment"].finish()
    attributes["_wandb_init"]["id"] = run_id
    attributes.update(_id=run_id, _experiment=None)


def logged_checkpoints(logger: Logger) -> bool | str:
    """Return a tracker's `log_model`."""
    return vars(logger).get("_log_model", False)


def lr_to_adopt(finder: LearningRateFinder) -> float | None:
    """The finder's result, if the user asked for it to be applied."""
    return finder.optimal_lr.suggestion() if finder._update_attr and finder.optimal_lr else None


def ddp_settings(strategy: DDPStrategy) -> dict[str, Any]:
    """They must be refused before the wrapper, which has them in public, exists."""
    return {**strategy._ddp_kwargs, "model_averaging_period": strategy._model_averaging_period}


def has_communication_hook(strategy: Strategy) -> bool:
    """Given to the strategy, or registered with the wrapper."""
    return bool(getattr(strategy, "_ddp_comm_hook", None) or getattr(strategy.model, "_comm_hooks", None))


def transfer_batch(trainer: Trainer, batch: Any) -> Any:
    """What the training loop does to a batch before any hook of the step sees it."""
    batch = trainer.lightning_module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch), 0)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=0)


def loaders_of(trainer: Trainer) -> list[Any]:
    """The running loop's loaders, in the order of `dataloader_idx`."""
    loops = {RunningStage.TRAINING: trainer.fit_loop, RunningStage.PREDICTING: trainer.predict_loop, None: None}
    loop: Any = loops.get(trainer.state.stage, _evaluation_loop_of(trainer))
    combined = loop and loop._combined_loader
    return [] if combined is None else combined.flattened


def wrapping_time_check(
    timer: Timer, wrapper: Callable[[Callable[[Trainer], None], Trainer], None]
) -> contextlib.AbstractContextManager[None]:
    """Have `wrapper` called in place of the timer's check, which broadcasts. It gets that check and the Trainer."""
    return overriding(timer, _check_time_remaining=functools.partial(wrapper, timer._check_time_remaining))


def saves_shards(strategy: Strategy) -> bool:
    return getattr(strategy, "_save_distributed_checkpoint", False)


def saving_shards(strategy: Strategy, sharded: bool) -> contextlib.AbstractContextManager[None]:
    """Its default is to shard, which cannot be told from a user's choice."""
    return overriding(strategy, _save_distributed_checkpoint=sharded)


def has_checkpoint_io(strategy: object) -> bool:
    """The public property makes up a default."""
    return getattr(strategy, "_checkpoint_io", None) is not None


def cluster_environment(trainer: Trainer) -> ClusterEnvironment:
    """A single-device strategy does not expose it."""
    return trainer._accelerator_connector.cluster_environment


@contextlib.contextmanager
def overriding(owner: object, **attributes: object) -> Iterator[None]:
    """Set attributes on one object of the user's, and leave it as it was afterwards."""
    before = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            vars(owner).pop(name, None)
        vars(owner).update(before)


def standing_in(module: LightningModule, **methods: object) -> contextlib.AbstractContextManager[None]:
    """Replace methods of one module, like `overriding`. A copy or a pickle that is made meanwhile has its own."""
    replaced = {name: vars(module)[name] for name in methods if name in vars(module)}
    get_state = module.__getstate__

    def get_own_state() -> dict[str, Any]:
        state = {name: value for name, value in get_state().items() if name not in (*methods, "__getstate__")}
        return state | replaced

    return overriding(module, __getstate__=get_own_state, **methods)


def loading_loosely(module: LightningModule) -> contextlib.AbstractContextManager[None]:
    return overriding(module, _strict_loading=False)


def as_attached(module: LightningModule, trainer: Trainer) -> contextlib.AbstractContextManager[None]:
    return overriding(module, _trainer=trainer)


def call_before_each_run(trainer: Trainer, function: Callable[[Trainer], None]) -> None:
    """Call a function whenever a run has got its module, before any hook. Spawned ranks call it themselves."""
    vars(trainer._callback_connector)["_attach_model_callbacks"] = functools.partial(_before_run, trainer, function)


def _before_run(trainer: Trainer, function: Callable[[Trainer], None]) -> None:
    function(trainer)
    type(trainer._callback_connector)._attach_model_callbacks(trainer._callback_connector)


def mode_of(loaders: CombinedLoader) -> Any:
    return loaders._mode


def given_data(trainer: Trainer) -> tuple[object, object]:
    """What `fit` was given to train and to validate on."""
    return trainer.fit_loop._data_source.instance, trainer.fit_loop.epoch_loop.val_loop._data_source.instance


def without_signal_handlers(trainer: Trainer) -> contextlib.AbstractContextManager[None]:
    """Lightning's would save, broadcast or exit with 0 from inside the handler."""
    return overriding(trainer._signal_connector, register_signal_handlers=lambda: None)


def as_logged(params: Any) -> dict[str, Any]:
    """Hyperparameters under the names that Lightning's loggers give them."""
    return _flatten_dict(_convert_params(params))


def pass_on_sigterm(trainer: Trainer) -> None:
    """Lightning then raises after the current batch."""
    trainer._signal_connector.received_sigterm = True


def move_trainer(trainer: Trainer, folder: Path) -> None:
    """Give a Trainer another root folder before its first run. Building a new one would need a new strategy too."""
    trainer._default_root_dir = str(folder)  # type: ignore[attr-defined]


def timeout_of(strategy: Strategy) -> timedelta | None:
    return getattr(strategy, "_timeout", None)


def fit_loaders(trainer: Trainer) -> list[Any]:
    """The training and validation loaders, as far as they are set up."""
    found = (trainer.fit_loop._combined_loader, trainer.fit_loop.epoch_loop.val_loop._combined_loader)
    return [loader for combined in found if combined is not None for loader in combined.flattened]


def skips_backward(trainer: Trainer) -> bool:
    """`StochasticWeightAveraging` sets it for its epoch that only updates BatchNorm."""
    return trainer.fit_loop._skip_backward


def predicted_indices(loader: Any, batch_idx: int) -> list[int] | None:
    """In `predict`, Lightning wraps a DataLoader's batch sampler in one that remembers them."""
    seen = getattr(getattr(loader, "batch_sampler", None), "seen_batch_indices", None)
    return None if seen is None else list(seen[batch_idx])


def count_steps_both_ways(checkpoint: dict[str, Any]) -> None:
    """Put `global_step` in both of a checkpoint's counters. Automatic and manual optimization each have their own."""
    if loop := checkpoint.get("loops", {}).get("fit_loop"):
        steps = dict.fromkeys(("ready", "completed"), checkpoint["global_step"])
        loop["epoch_loop.manual_optimization.optim_step_progress"]["total"] = steps
        loop["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"]["total"] = steps


def moving_batches_with(
    module: LightningModule, prepare: Callable[..., Any], move: Callable[..., Any]
) -> contextlib.AbstractContextManager[None]:
    """Have Lightning's loops call these two functions in place of the module's ways to its transfer hooks."""
    return standing_in(module, _on_before_batch_transfer=prepare, _apply_batch_transfer_handler=move)


def call_before_transfer(module: LightningModule, batch: Any, dataloader_idx: int) -> Any:
    return type(module)._on_before_batch_transfer(module, batch, dataloader_idx)


def call_transfer(module: LightningModule, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
    return type(module)._apply_batch_transfer_handler(module, batch, device, dataloader_idx)


def has_transfer_hooks(module: LightningModule, datamodule: LightningDataModule | None) -> bool:
    hooks = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
    return any(is_overridden(hook, owner) for hook in hooks for owner in (module, datamodule))


def may_save_at(saver: ModelCheckpoint, step: int) -> bool:
    """Say whether a saver's interval in steps has come round, or it has one in seconds and monitors a value."""
    every = saver._every_n_train_steps
    return bool(every and step % every == 0) or (saver._train_time_interval is not None and saver.monitor is not None)


def noting_sigterm(trainer: Trainer, note: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
    """Have a SIGTERM only noted. On several ranks Lightning's handler broadcasts, and so hangs if one rank gets it."""
    return overriding(trainer._signal_connector, _sigterm_notifier_fn=lambda *_: note())


# Standing in for Lightning's fit loop


class InHook:
    """Inside this context, `self.log` takes its defaults from the named hook."""

    def __init__(self, module: LightningModule, hook: str) -> None:
        self.attributes, self.hook = vars(module), hook

    def __enter__(self) -> None:
        self.outer, self.attributes[CURRENT_HOOK] = self.attributes[CURRENT_HOOK], self.hook

    def __exit__(self, *_: object) -> None:
        self.attributes[CURRENT_HOOK] = self.outer


class UnopenedLoaders(CombinedLoader):
    """Lightning opens the training loaders as soon as it has set them up. Through this class, it opens nothing."""

    def __iter__(self) -> Any:
        return iter(())

    def __len__(self) -> int:
        lengths = [math.inf if (length := sized_len(one)) is None else length for one in self.flattened]
        limited = map(min, lengths, self.limits or lengths)
        return (min if self._mode == "min_size" else max)(limited)  # type: ignore[return-value]

    def _state_dicts(self) -> list[dict[str, Any]]:
        return []  # Their position is part of `Progress`.


@contextlib.contextmanager
def replacing_fit_loop(trainer: Trainer, run: Callable[[], None]) -> Iterator[None]:
    """Have the Trainer call `run` in place of its fit loop, and leave it to that to read the training loaders."""
    source = trainer.fit_loop._data_source

    def dataloader() -> UnopenedLoaders:
        given = type(source).dataloader(source)
        if not isinstance(given, CombinedLoader):
            return UnopenedLoaders(given, "max_size_cycle")
        if given._mode == "sequential":
            raise ValueError('train: a CombinedLoader cannot have mode="sequential". Use ConcatDataset, or a Mixture.')
        return UnopenedLoaders(given.iterables, given._mode)

    with overriding(trainer.fit_loop, run=run), overriding(source, dataloader=dataloader):
        yield


def begin_fit_loop(trainer: Trainer) -> None:
    """After a checkpoint was loaded, the validation loop would otherwise go on from its saved batch."""
    trainer.fit_loop.epoch_loop.restarting = False
    torch.set_grad_enabled(True)


def training_step_of(trainer: Trainer) -> Callable[[Any, int], Any]:
    """Return the strategy's way to `training_step`, through autocast and DDP. An override may take no `batch_idx`."""
    if is_param_in_hook_signature(trainer.lightning_module.training_step, "batch_idx", min_args=2):
        return trainer.strategy.training_step
    return lambda batch, _: trainer.strategy.training_step(batch)


class InTrainingStep:
    """Inside this context, Lightning and its profiler take the module to be in `training_step`.

    With `as_manual` Lightning also takes optimization for manual there, and so allows `manual_backward`.
    """

    def __init__(self, trainer: Trainer, *, as_manual: bool) -> None:
        self.attributes, self.profiler = vars(trainer.lightning_module), profiler_of(trainer)
        self.inside: dict[str, object] = {CURRENT_HOOK: "training_step"}
        self.outside: dict[str, object] = {CURRENT_HOOK: None}
        if as_manual:
            self.inside["_automatic_optimization"], self.outside["_automatic_optimization"] = False, True
        self.label = f"[Strategy]{type(trainer.strategy).__name__}.training_step"  # `PyTorchProfiler` counts these.

    def __enter__(self) -> None:
        self.attributes.update(self.inside)
        self.profiler.start("run_training_batch")
        self.profiler.start(self.label)

    def __exit__(self, *_: object) -> None:
        self.profiler.stop(self.label)
        self.profiler.stop("run_training_batch")
        self.attributes.update(self.outside)


@contextlib.contextmanager
def counting_manual_steps(trainer: Trainer) -> Iterator[None]:
    """Inside, each step of one of `self.optimizers()` raises `global_step`."""
    loop = trainer.fit_loop.epoch_loop.manual_optimization
    loop.on_run_start()
    try:
        yield
    finally:
        loop.on_run_end()


def set_up_training_data(trainer: Trainer) -> CombinedLoader | None:
    """Return the training loaders. Lightning asks for them at the first call, and again when a reload is due."""
    trainer.fit_loop.setup_data()
    return training_loaders(trainer)


def training_loaders(trainer: Trainer) -> CombinedLoader | None:
    return trainer.fit_loop._combined_loader


def measure_training_data(trainer: Trainer) -> None:
    """Have Lightning work out the epoch's length and the validation interval again, for the same loaders."""
    loop = trainer.fit_loop
    loaders, loop._combined_loader = loop._combined_loader, None
    with overriding(loop._data_source, dataloader=lambda: loaders), overriding(loop, _last_train_dl_reload_epoch=0):
        loop.setup_data()


def epochs_between_reloads(trainer: Trainer) -> int:
    return trainer.reload_dataloaders_every_n_epochs  # type: ignore[attr-defined]


def reload_as_of(trainer: Trainer, epoch: int) -> None:
    """Ask for the training loaders as that epoch did. A resumed run would count reloads from its own start."""
    loop = trainer.fit_loop
    with overriding(loop.epoch_progress.current, processed=epoch, completed=epoch):
        loop._combined_loader = None
        loop.setup_data()
    loop.epoch_loop.val_loop._last_val_dl_reload_epoch = epoch


def set_up_validation_data(trainer: Trainer) -> None:
    if trainer.val_dataloaders is None:
        with overriding(trainer.state, stage=RunningStage.VALIDATING):
            trainer.fit_loop.epoch_loop.val_loop.setup_data()


def seconds_between_validations(trainer: Trainer) -> float | None:
    """Return `val_check_interval` if it was given as a time."""
    return trainer._val_check_time_interval  # type: ignore[attr-defined]


@contextlib.contextmanager
def validating(trainer: Trainer) -> Iterator[Callable[[Callable[[], None]], None]]:
    """Inside, the Trainer is validating. The yielded function runs the loop, given one that calls the end hooks."""
    loop, connector = trainer.fit_loop.epoch_loop.val_loop, trainer._logger_connector

    def run(call_end_hooks: Callable[[], None]) -> None:
        def end() -> None:
            call_end_hooks()
            trainer.strategy.on_validation_end()
            connector.reset_results()

        module = trainer.lightning_module
        pending = [(parameter, parameter.grad) for parameter in module.parameters() if parameter.grad is not None]
        with InHook(module, "on_validation_model_zero_grad"):
            module.on_validation_model_zero_grad()
        for parameter, gradient in pending:  # A validation must not change what the next update is made of.
            parameter.grad = gradient
        with overriding(loop, _on_evaluation_end=end):
            loop.run()

    trainer.validating, is_first_batch = True, connector._first_loop_iter
    yield run
    trainer.training, connector._first_loop_iter = True, is_first_batch


def measure_evaluation_data(trainer: Trainer) -> None:
    """Count the running evaluation's batches again. Lightning does that only when it asks for new loaders."""
    loop = _evaluation_loop_of(trainer)
    most = getattr(trainer, f"limit_{loop._stage.dataloader_prefix}_batches")
    for index, loader in enumerate(loaders_of(trainer)):
        if math.isfinite(loop._max_batches[index]) and (length := sized_len(loader)) is not None:
            loop._max_batches[index] = _parse_num_batches(loop._stage, length, most)


class EvaluationWrapper(Protocol):
    """Each method stands in for one step of Lightning's evaluation loop, and is given that step to call."""

    def open_loaders(self, step: Callable[[], None], /) -> None: ...

    def begin(self, step: Callable[[], None], /) -> None: ...

    def end_epoch(self, step: Callable[[], None], /) -> None: ...

    def end(self, step: Callable[[], None], /) -> None: ...


@contextlib.contextmanager
def wrapping_evaluation(trainer: Trainer, wrapper: EvaluationWrapper) -> Iterator[None]:
    """Wrap four steps of the evaluation loops, since no callback can come both before and after all the others."""
    with contextlib.ExitStack() as stack:
        for loop in (trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
            wrapped = {
                "reset": functools.partial(wrapper.open_loaders, loop.reset),
                "on_run_start": functools.partial(wrapper.begin, loop.on_run_start),
                "_on_evaluation_epoch_end": functools.partial(wrapper.end_epoch, loop._on_evaluation_epoch_end),
                "_on_evaluation_end": functools.partial(wrapper.end, loop._on_evaluation_end),
            }
            stack.enter_context(overriding(loop, **wrapped))
        yield


# Lightning's counters, which its callbacks and `self.log` read


class Counters(NamedTuple):
    epochs: int  # Finished ones.
    batches_of_open_epoch: int
    total_batches: int
    logger_step: int


def read_counters(trainer: Trainer) -> Counters:
    epochs: Any = trainer.fit_loop.epoch_progress.current
    loop, batches = trainer.fit_loop.epoch_loop, trainer.fit_loop.epoch_loop.batch_progress
    done = batches.current.processed if epochs.ready > epochs.processed else 0  # type: ignore[attr-defined]
    return Counters(epochs.processed, done, batches.total.ready, loop._batches_that_stepped)


@contextlib.contextmanager
def keeping_counters(trainer: Trainer) -> Iterator[None]:
    """Afterwards the counters below are as they were."""
    loop, step, logger_step = trainer.fit_loop, trainer.global_step, trainer.fit_loop.epoch_loop._batches_that_stepped
    states = [(progress, progress.state_dict()) for progress in (loop.epoch_progress, loop.epoch_loop.batch_progress)]
    try:
        yield
    finally:
        for progress, state in states:
            progress.load_state_dict(state)
        write_global_step(trainer, step)
        write_logger_step(trainer, logger_step)


@contextlib.contextmanager
def with_limits(trainer: Trainer, max_epochs: int | None, max_steps: int) -> Iterator[None]:
    loop = trainer.fit_loop
    with overriding(loop, max_epochs=max_epochs), overriding(loop.epoch_loop, max_steps=max_steps):
        yield


def forget_failed_fit(trainer: Trainer) -> None:
    """Drop the checkpoint and the logged values that a fit has left in the Trainer."""
    trainer._checkpoint_connector._loaded_checkpoint = {}
    trainer.fit_loop.restarting = False
    trainer._logger_connector.reset_metrics()
    trainer.fit_loop.epoch_loop._results.clear()


def forget_experiment(logger: Logger) -> None:
    """Have a logger open a new one at its next use."""
    vars(logger)["_experiment"] = None


def is_tuning(trainer: Trainer) -> bool:
    """Say whether a `Tuner` has called `fit`. It adds a callback that will end the call before any training."""
    return any(getattr(callback, "_early_exit", False) for callback in callbacks_of(trainer))


def write_epochs(trainer: Trainer, *, finished: int, is_open: bool) -> None:
    progress = trainer.fit_loop.epoch_progress
    for tracker in (progress.current, progress.total):
        vars(tracker).update(
            ready=finished + is_open, started=finished + is_open, processed=finished, completed=finished
        )


def write_batches(trainer: Trainer, in_epoch: int, total: int) -> None:
    progress = trainer.fit_loop.epoch_loop.batch_progress
    for tracker, count in ((progress.current, in_epoch), (progress.total, total)):
        vars(tracker).update(ready=count, started=count, processed=count, completed=count)


def write_is_last_batch(trainer: Trainer, is_last: bool) -> None:
    trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = is_last


def write_global_step(trainer: Trainer, step: int) -> None:
    """Lightning reads one of two counters, by whether optimization is automatic at that moment."""
    loop = trainer.fit_loop.epoch_loop
    automatic, manual = (
        loop.automatic_optimization.optim_progress.optimizer.step,
        loop.manual_optimization.optim_step_progress,
    )
    automatic.total.ready = automatic.total.completed = manual.total.ready = manual.total.completed = step


def write_logger_step(trainer: Trainer, step: int) -> None:
    """Set the x of the rows that go to the loggers."""
    trainer.fit_loop.epoch_loop._batches_that_stepped = step


# The values of `self.log` during training


def begin_train_batch(trainer: Trainer, batch: Any) -> None:
    trainer._logger_connector.on_batch_start(batch)


def end_train_batch(trainer: Trainer, *, writes_row: bool) -> None:
    results = trainer.fit_loop.epoch_loop._results
    if not results:  # Nothing has called `self.log`.
        results.batch = None
        return
    trainer._logger_connector.on_batch_end()
    if writes_row:
        trainer._logger_connector.update_train_step_metrics()


def end_train_batches(trainer: Trainer) -> None:
    """From here on, the logged values are the epoch's."""
    trainer._logger_connector.epoch_end_reached()
    trainer.fit_loop.epoch_progress.increment_processed()


def log_train_epoch(trainer: Trainer) -> None:
    connector = trainer._logger_connector
    connector.on_epoch_end()
    connector.log_metrics(connector.metrics["log"])


def forget_train_epoch(trainer: Trainer) -> None:
    trainer._logger_connector.reset_results()


def logged_metrics(trainer: Trainer) -> list[Metric]:
    """Return the torchmetrics that `self.log` has been given in this epoch's training."""
    return [one.value for one in trainer.fit_loop.epoch_loop._results.values() if not (one.is_tensor or one.has_reset)]


def read_epoch_sums(trainer: Trainer) -> dict[str, dict[str, Any]]:
    """Return each name's `value` and `weight` so far, and the `options` that log it. A metric has its own state."""
    sums = {}
    for key, result in trainer.fit_loop.epoch_loop._results.items():
        meta = result.meta
        if result.has_reset or not (meta.on_epoch or not result.is_tensor):
            continue
        options = {name: getattr(meta, name) for name in _LOG_OPTIONS}
        options |= {"reduce_fx": meta.reduce_fx.__name__, "sync_dist": meta.sync.should and meta.sync.group is None}
        value, weight = result.value if result.is_tensor else None, getattr(result, "cumulated_batch_size", 0)
        sums[key] = {"options": options, "value": value, "weight": weight}
    return sums


def write_epoch_sums(trainer: Trainer, sums: Mapping[str, Mapping[str, Any]]) -> None:
    """Put the epoch's sums back to what `read_epoch_sums` has given, where they are no longer finite."""
    for key, result in trainer.fit_loop.epoch_loop._results.items():
        if result.is_tensor and result.meta.on_epoch and not result.value.isfinite().all():
            saved = sums.get(key) or {}
            result.value = torch.zeros_like(result.value) if saved.get("value") is None else saved["value"].clone()
            if result.meta.is_mean_reduction:
                result.cumulated_batch_size = torch.as_tensor(saved.get("weight", 0), device=result.value.device)


@contextlib.contextmanager
def continuing_epoch_sums(trainer: Trainer, waiting: dict[str, dict[str, Any]]) -> Iterator[None]:
    """Start each name's sum from the one in `waiting`, and remove it there, when the name is next logged."""
    results = trainer.fit_loop.epoch_loop._results

    def update_metrics(key: str, value: Any, batch_size: int) -> None:
        if (saved := waiting.pop(key, None)) and saved["value"] is not None:
            results[key].value = saved["value"].to(value.device)
            if results[key].meta.is_mean_reduction:
                results[key].cumulated_batch_size = torch.as_tensor(saved["weight"], device=value.device)
        type(results).update_metrics(results, key, value, batch_size)

    with overriding(results, update_metrics=update_metrics):
        yield


def log_nothing(trainer: Trainer, saved: Mapping[str, Any]) -> None:
    """Log a value that changes no sum, with the options of one of `read_epoch_sums` or `unsynced_sums`."""
    module, options = trainer.lightning_module, saved["options"]
    if options["metric_attribute"]:
        value: Any = module.get_submodule(options["metric_attribute"])
    else:
        value = torch.tensor({"max": -math.inf, "min": math.inf}.get(options["reduce_fx"], 0.0), device=module.device)
    results = trainer._results if "loader" in saved else trainer.fit_loop.epoch_loop._results
    assert results is not None
    with overriding(results, dataloader_idx=saved.get("loader", results.dataloader_idx)):
        results.log(value=value, batch_size=0, sync_dist_fn=trainer.strategy.reduce, **options)


def was_given_to_ddp(strategy: Any, name: str) -> bool:
    return name in strategy._ddp_kwargs


def logs_on_step(module: LightningModule, on_step: bool | None) -> bool:
    """Say whether a call of `self.log` in the current hook has a value for each step."""
    defaults = _FxValidator.functions.get(getattr(module, CURRENT_HOOK) or "")
    return bool(on_step if on_step is not None else defaults and defaults["default_on_step"])


def unsynced_sums(trainer: Trainer) -> dict[str, dict[str, Any]]:
    """Describe each epoch sum in the running loop that is this rank's own, as `read_epoch_sums` does."""
    sums = {}
    for key, result in (trainer._results or {}).items():
        meta = result.meta
        if (
            result.is_tensor
            and meta.on_epoch
            and not (result.has_reset or meta.sync.should or meta.sync.rank_zero_only)
        ):
            options = {name: getattr(meta, name) for name in _LOG_OPTIONS} | {"reduce_fx": meta.reduce_fx.__name__}
            weight = float(getattr(result, "cumulated_batch_size", 0))
            sums[key] = {
                "options": options,
                "value": float(result.value),
                "weight": weight,
                "loader": meta.dataloader_idx,
            }
    return sums


def set_epoch_values(trainer: Trainer, values: Mapping[str, float]) -> None:
    """Give these of `unsynced_sums` their results, which hold until the name is logged again."""
    for key, value in values.items():
        result = trainer._results[key]  # type: ignore[index]
        result._computed = result.value.new_tensor(value)
    if trainer.training or not values:
        return
    loop = _evaluation_loop_of(trainer)  # It has read each loader's values when that loader ended.
    for number in {trainer._results[key].meta.dataloader_idx for key in values} - {None}:  # type: ignore[index]
        with overriding(loop._results, dataloader_idx=number):
            shown = trainer._logger_connector.update_eval_epoch_metrics()
        if number < len(loop._logged_outputs):
            loop._logged_outputs[number].update(shown)


# Loaders whose length is an estimate


def shares_out_loaders(trainer: Trainer) -> bool:
    """Return the Trainer's `use_distributed_sampler`."""
    return trainer._accelerator_connector.use_distributed_sampler


def loader_of_rank(loader: DataLoader[Any], rank: int, ranks: int) -> DataLoader[Any]:
    """Return the training loader that Lightning makes of this one on a rank. It offers that only to the rank itself."""
    sampler = _get_distributed_sampler(loader, True, 0, RunningStage.TRAINING, num_replicas=ranks, rank=rank)
    return _update_dataloader(loader, sampler, RunningStage.TRAINING)


def set_training_length(trainer: Trainer, batches: int) -> None:
    """Have the Trainer expect this many batches in an epoch, whatever the loaders' `len` says."""
    trainer.fit_loop.max_batches = batches
    if trainer.val_check_batch is not None and isinstance(trainer.val_check_interval, float):
        trainer.val_check_batch = max(1, int(batches * trainer.val_check_interval))


def read_evaluation_loader_through(
    trainer: Trainer, number: int, read: Callable[[Iterator[Any], int], Iterator[Any]], most: float
) -> None:
    """Have the opened evaluation take up to `most` batches of one loader from `read`, and not stop at its `len`.

    `read` is given the loader's iterator, and the number of batches that have been taken from it.
    """
    loop = _evaluation_loop_of(trainer)
    turns, loader = loop._combined_loader._iterator, loop._combined_loader.flattened[number]
    if mode_of(loop._combined_loader) != "sequential" or number < turns._iterator_idx:
        return

    def open_later() -> Iterator[Any]:
        yield from read(iter(loader), 0)

    turns.limits, turns.iterables = list(turns.limits), list(turns.iterables)
    turns.limits[number], loop._data_fetcher.length = most, None
    if number == turns._iterator_idx:
        turns.iterators = [read(turns.iterators[0], turns._idx)]
    else:
        turns.iterables[number] = open_later()
