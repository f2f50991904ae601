"""Every use of a private Lightning name, each with its reason.

`tests/_support/test_lightning.py` fails when Lightning moves one.
"""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.utilities.cloud_io import _load
from lightning.fabric.utilities.logger import _convert_params, _flatten_dict
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import LearningRateFinder, ModelCheckpoint
from lightning.pytorch.core.mixins.hparams_mixin import _given_hyperparameters
from lightning.pytorch.core.optimizer import _configure_optimizers
from lightning.pytorch.loops.evaluation_loop import RestartStage
from lightning.pytorch.plugins.environments import ClusterEnvironment
from lightning.pytorch.strategies import DDPStrategy, Strategy
from lightning.pytorch.trainer.connectors.data_connector import _process_dataloader
from lightning.pytorch.trainer.states import RunningStage, TrainerFn
from lightning.pytorch.utilities import AttributeDict, CombinedLoader, move_data_to_device
from lightning.pytorch.utilities.model_helpers import is_overridden

CURRENT_HOOK = "_current_fx_name"  # Set dozens of times a step, where `nn.Module.__setattr__` is too slow.


def callbacks_of(trainer: Trainer) -> list[Callback]:
    """Public, but missing from Trainer's annotations, as are the next few."""
    return trainer.callbacks  # type: ignore[attr-defined]


def set_callbacks(trainer: Trainer, callbacks: list[Callback]) -> None:
    trainer.callbacks = callbacks  # type: ignore[attr-defined]


def datamodule_of(trainer: Trainer) -> LightningDataModule | None:
    return trainer.datamodule  # type: ignore[attr-defined]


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


def count_global_step(trainer: Trainer) -> None:
    """Lightning would count each optimizer's step, and none where nothing steps."""
    progress = trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
    progress.increment_ready()
    progress.increment_completed()


def has_listener(trainer: Trainer, hook: str) -> bool:
    return is_overridden(hook, trainer.lightning_module) or any(
        is_overridden(hook, callback, Callback) for callback in callbacks_of(trainer)
    )


def call_hook(trainer: Trainer, hook: str, *args: Any) -> None:
    """Lightning's own optimizer step leaves no room to clip between this hook and the step."""
    module = trainer.lightning_module
    outer, module._current_fx_name = module._current_fx_name, hook  # `self.log` takes its defaults from it.
    for callback in callbacks_of(trainer):
        getattr(callback, hook)(trainer, module, *args)
    getattr(module, hook)(*args)
    module._current_fx_name = outer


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


def is_after_last_batch(trainer: Trainer) -> bool:
    return trainer.lightning_module._current_fx_name in ("on_train_epoch_end", "on_train_end")


def send_last_row_to_loggers(trainer: Trainer, values: Mapping[str, Any]) -> None:
    """At an epoch's end the x-axis has already moved on, and Lightning steps back for its own row too."""
    loop = trainer.fit_loop.epoch_loop
    loop._batches_that_stepped -= 1
    send_to_loggers(trainer, values)
    loop._batches_that_stepped += 1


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


def read_checkpoint(source: Any, map_location: Any, weights_only: bool | None) -> dict[str, Any]:
    """Takes a path, a URL or an open file, as Lightning's `load_from_checkpoint` does."""
    return _load(source, map_location=map_location, weights_only=weights_only)


def lr_to_adopt(finder: LearningRateFinder) -> float | None:
    """The finder's result, if the user asked for it to be applied."""
    return finder.optimal_lr.suggestion() if finder._update_attr and finder.optimal_lr else None


def checkpoint_triggers(callback: ModelCheckpoint) -> tuple[int, float | None]:
    """Its interval in steps (0 for none) and in seconds."""
    interval = callback._train_time_interval
    return callback._every_n_train_steps, None if interval is None else interval.total_seconds()


def save_with(callback: ModelCheckpoint, trainer: Trainer) -> None:
    """Under manual optimization it ignores `train_time_interval`."""
    if callback._should_skip_saving_checkpoint(trainer):
        return
    candidates = callback._monitor_candidates(trainer)
    if callback.monitor is not None and callback.monitor not in candidates:
        callback._defer_save_until_validation = True
        return
    callback._save_topk_checkpoint(trainer, candidates)
    callback._save_last_checkpoint(trainer, candidates)


def ddp_settings(strategy: DDPStrategy) -> dict[str, Any]:
    """They must be refused before the wrapper, which has them in public, exists."""
    return {**strategy._ddp_kwargs, "model_averaging_period": strategy._model_averaging_period}


def has_communication_hook(strategy: Strategy) -> bool:
    """Given to the strategy, or registered with the wrapper."""
    return bool(getattr(strategy, "_ddp_comm_hook", None) or getattr(strategy.model, "_comm_hooks", None))


def logger_step(trainer: Trainer) -> int:
    """The loggers' x. It counts windows, and rises after a window's last `on_train_batch_end`."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def validation_is_scheduled(trainer: Trainer) -> bool:
    """Whether one follows this batch, apart from the one that Lightning adds when asked to stop."""
    should_stop, trainer.should_stop = trainer.should_stop, False
    assert trainer.fit_loop._data_fetcher is not None
    is_scheduled = trainer.fit_loop.epoch_loop._should_check_val_fx(trainer.fit_loop._data_fetcher)
    trainer.should_stop = should_stop
    return is_scheduled


def validation_may_follow(trainer: Trainer) -> bool:
    is_timed = trainer.val_check_batch is None
    return trainer.should_stop or is_timed or validation_is_scheduled(trainer)


def rewrite_loop_state(
    state: dict[str, Any],
    *,
    epochs_done: int,
    batches_done: int,
    total_batches: int,
    logger_step: int,
    is_last: bool,
) -> None:
    """Make saved loop counters say "between two batches", whichever hook saved them.

    Left alone, Lightning guesses the hook from the counters, and may skip or repeat validation, an epoch's
    end or a batch.
    """

    def counted(count: int, begun: int = 0) -> dict[str, int]:
        return {"ready": count + begun, "started": count + begun, "processed": count, "completed": count}

    is_mid_epoch = int(batches_done > 0)
    state["epoch_progress"] = {
        "total": counted(epochs_done, is_mid_epoch),
        "current": counted(epochs_done, is_mid_epoch),
    }
    state["epoch_loop.batch_progress"] = {
        "total": counted(total_batches),
        "current": counted(batches_done),
        "is_last_batch": is_last,
    }
    state["epoch_loop.val_loop.batch_progress"] = {
        "total": counted(0),
        "current": counted(0),
        "is_last_batch": False,
    }
    state["epoch_loop.state_dict"] = {**state["epoch_loop.state_dict"], "_batches_that_stepped": logger_step}


def resume_at_epoch_start(trainer: Trainer) -> None:
    """Make Lightning open the loader anew, after the sampler has its epoch, as an unbroken run does."""
    trainer.fit_loop._resuming_from_checkpoint = False
    trainer.fit_loop.epoch_loop.restarting = False


def reopen_train_loader(trainer: Trainer, skip: int = 0) -> None:
    """Lightning opened it before the epoch and the position were known."""
    fetcher = trainer.fit_loop._data_fetcher
    assert fetcher is not None
    iter(fetcher)
    for _ in range(skip):
        next(fetcher, None)
    fetcher.fetched -= skip  # The loop adds the batches done again.


def training_batches(trainer: Trainer) -> Iterator[Any]:
    """A new pass over the training loaders, apart from the loop's own."""
    combined = trainer.fit_loop._combined_loader
    assert combined is not None
    return (batch for batch, _, _ in CombinedLoader(combined.iterables, mode_of(combined)))


def transfer_batch(trainer: Trainer, batch: Any) -> Any:
    """What the training loop does to a batch before any hook of the step sees it."""
    batch = trainer.lightning_module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch), 0)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=0)


def resume_within_epoch(trainer: Trainer, batches_done: int, *, ends_window: bool, validate_first: bool) -> None:
    """Where validation is due, Lightning's first iteration after a restart trains nothing: it validates or not."""
    loop, fetcher = trainer.fit_loop.epoch_loop, trainer.fit_loop._data_fetcher
    assert fetcher is not None
    loop.batch_progress.current.reset()
    loop.batch_progress.current.increment_by(batches_done)
    if loop.batch_progress.is_last_batch:
        fetcher.reset()
        fetcher.done = True
    if validation_is_scheduled(trainer):
        loop._batches_that_stepped -= ends_window  # That iteration counts the window again.
        if validate_first:
            loop.val_loop._restart_stage = RestartStage.RESTARTED_MID_EVALUATION


def loaders_of(trainer: Trainer) -> list[Any]:
    """The running loop's loaders, in the order of `dataloader_idx`."""
    loops = {RunningStage.TRAINING: trainer.fit_loop, RunningStage.PREDICTING: trainer.predict_loop, None: None}
    loop: Any = loops.get(trainer.state.stage, _evaluation_loop_of(trainer))
    combined = loop and loop._combined_loader
    return [] if combined is None else combined.flattened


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


def is_stopping(trainer: Trainer) -> bool:
    """`should_stop` waits for `min_epochs` and `min_steps`."""
    epochs = trainer.fit_loop.epoch_progress.current.processed  # type: ignore[attr-defined]
    has_minimum = epochs >= (trainer.min_epochs or 0) and trainer.global_step >= (trainer.min_steps or 0)
    return trainer.should_stop and has_minimum


def write_pending_row(trainer: Trainer) -> None:
    """Lightning writes a step's `self.log` values after the hook in which a signalled run leaves."""
    trainer._logger_connector.update_train_step_metrics()


@contextlib.contextmanager
def wrapping_train_loader(trainer: Trainer, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Wrap the loader after Lightning has given it a distributed sampler, and before it is opened."""
    source = trainer.fit_loop._data_source
    process = functools.partial(_process_dataloader, trainer, TrainerFn.FITTING, RunningStage.TRAINING)

    def dataloader() -> Any:
        loader = type(source).dataloader(source)
        if not isinstance(loader, Mapping | list | tuple | CombinedLoader):
            return wrap(process(loader))
        combined = loader if isinstance(loader, CombinedLoader) else CombinedLoader(loader, "max_size_cycle")
        combined = CombinedLoader(combined.iterables, mode_of(combined))
        combined.flattened = list(map(process, combined.flattened))
        return wrap(combined)

    with overriding(source, dataloader=dataloader):
        yield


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


def mode_of(loaders: CombinedLoader) -> Any:
    return loaders._mode


def given_data(trainer: Trainer) -> tuple[object, object]:
    """What `fit` was given to train and to validate on."""
    return trainer.fit_loop._data_source.instance, trainer.fit_loop.epoch_loop.val_loop._data_source.instance


def reload_as_of(trainer: Trainer, epoch: int) -> None:
    """Ask for the training loader again, as that epoch did. A resumed run would count reloads from its own start."""
    loop, progress = trainer.fit_loop, trainer.fit_loop.epoch_progress.current
    with overriding(progress, processed=epoch, completed=epoch):
        loop._combined_loader = None
        loop.setup_data()
    loop.epoch_loop.val_loop._last_val_dl_reload_epoch = epoch


def validate_now(trainer: Trainer) -> None:
    """One more validation, from `on_train_epoch_end`. Its values join the last row."""
    loop = trainer.fit_loop.epoch_loop
    trainer.validating = True
    with overriding(loop, _batches_that_stepped=loop._batches_that_stepped - 1):
        loop.val_loop.run()
    trainer.training = True


class ValidationClock:
    """With a timed `val_check_interval` each rank would read its own clock, and several times for one batch."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.last = time.monotonic()

    def is_due(self) -> bool:
        if math.isfinite(last := self.trainer._last_val_time):  # Lightning sets it after each validation.
            self.last = last
        return time.monotonic() - self.last >= self.trainer._val_check_time_interval

    def decide(self, is_due: bool) -> None:
        self.trainer._last_val_time = -math.inf if is_due else math.inf


def without_signal_handlers(trainer: Trainer) -> contextlib.AbstractContextManager[None]:
    """Lightning's would save, broadcast or exit with 0 from inside the handler."""
    return overriding(trainer._signal_connector, register_signal_handlers=lambda: None)


def as_logged(params: Any) -> dict[str, Any]:
    """Hyperparameters under the names that Lightning's loggers give them."""
    return _flatten_dict(_convert_params(params))


@contextlib.contextmanager
def without_sigterm_broadcasts(trainer: Trainer, note: Callable[[], None]) -> Iterator[None]:
    """On several ranks Lightning broadcasts its flag before every batch and waits for it, and again in the handler."""
    with (
        overriding(trainer.fit_loop.epoch_loop, _broadcast_sigterm_tensor=lambda: None),
        overriding(trainer._signal_connector, _sigterm_notifier_fn=lambda *_: note()),
    ):
        yield


def pass_on_sigterm(trainer: Trainer) -> None:
    """Lightning then raises after the current batch."""
    trainer._signal_connector.received_sigterm = True


def move_trainer(trainer: Trainer, folder: Path) -> None:
    """Before its first run. Building another would need another strategy, which is the user's."""
    trainer._default_root_dir = str(folder)  # type: ignore[attr-defined]


def timeout_of(strategy: Strategy) -> timedelta | None:
    return getattr(strategy, "_timeout", None)


def fit_loaders(trainer: Trainer) -> list[Any]:
    """The training and validation loaders, as far as they are set up."""
    found = (trainer.fit_loop._combined_loader, trainer.fit_loop.epoch_loop.val_loop._combined_loader)
    return [loader for combined in found if combined is not None for loader in combined.flattened]


def set_up_validation_data(trainer: Trainer) -> None:
    trainer.fit_loop.epoch_loop.val_loop.setup_data()


def skips_backward(trainer: Trainer) -> bool:
    """`StochasticWeightAveraging` sets it for its epoch that only updates BatchNorm."""
    return trainer.fit_loop._skip_backward


def predicted_indices(loader: Any, batch_idx: int) -> list[int] | None:
    """In `predict`, Lightning wraps a DataLoader's batch sampler in one that remembers them."""
    seen = getattr(getattr(loader, "batch_sampler", None), "seen_batch_indices", None)
    return None if seen is None else list(seen[batch_idx])


def count_steps_as_manual(checkpoint: dict[str, Any]) -> None:
    """Automatic and manual optimization keep `global_step` in different counters."""
    if loop := checkpoint.get("loops", {}).get("fit_loop"):
        steps = dict.fromkeys(("ready", "completed"), checkpoint["global_step"])
        loop["epoch_loop.manual_optimization.optim_step_progress"]["total"] = steps


def restore_finished_run(trainer: Trainer, module: LightningModule, checkpoint: Mapping[str, Any]) -> None:
    """So that a later `test` finds the module, and logs at the run's last step."""
    trainer.strategy.connect(module)
    trainer.fit_loop.load_state_dict(checkpoint["loops"]["fit_loop"])
    trainer.fit_loop.restarting = trainer.fit_loop._resuming_from_checkpoint = False


class QuickTransfer(LightningModule):
    """Moves batches without Lightning's three hooks where none is overridden. They cost 5% of a small step."""

    moves_batches_plainly = False

    def _on_before_batch_transfer(self, batch: Any, dataloader_idx: int = 0) -> Any:
        return batch if self.moves_batches_plainly else super()._on_before_batch_transfer(batch, dataloader_idx)

    def _apply_batch_transfer_handler(
        self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0
    ) -> Any:
        if not self.moves_batches_plainly:
            return super()._apply_batch_transfer_handler(batch, device, dataloader_idx)
        device = device or self.device
        if type(batch) in (list, tuple) and all(type(x) is torch.Tensor and x.device == device for x in batch):
            return type(batch)(batch)
        return move_data_to_device(batch, device)


def has_transfer_hooks(module: LightningModule, datamodule: LightningDataModule | None) -> bool:
    hooks = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
    return any(is_overridden(hook, owner) for hook in hooks for owner in (module, datamodule))
