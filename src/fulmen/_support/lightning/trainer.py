"""This file reads and sets what a Trainer, its module and its callbacks keep to themselves."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import LearningRateFinder, ModelCheckpoint
from lightning.pytorch.core.mixins.hparams_mixin import _given_hyperparameters
from lightning.pytorch.core.optimizer import _configure_optimizers
from lightning.pytorch.profilers import Profiler
from lightning.pytorch.utilities import AttributeDict


def callbacks_of(trainer: Trainer) -> list[Callback]:
    """Return the Trainer's callbacks. They are public but missing from its annotations, as are the next few."""
    return trainer.callbacks  # type: ignore[attr-defined]


def set_callbacks(trainer: Trainer, callbacks: list[Callback]) -> None:
    trainer.callbacks = callbacks  # type: ignore[attr-defined]


def datamodule_of(trainer: Trainer) -> LightningDataModule | None:
    return trainer.datamodule  # type: ignore[attr-defined]


def profiler_of(trainer: Trainer) -> Profiler:
    return trainer.profiler  # type: ignore[attr-defined]


def is_fast_dev_run(trainer: Trainer) -> bool:
    return bool(trainer.fast_dev_run)  # type: ignore[attr-defined]


def is_validating_in_fit(trainer: Trainer) -> bool:
    """Say whether a fit is validating. The sanity check does not count."""
    return trainer.state.fn == "fit" and trainer.validating


def is_fresh_fit(trainer: Trainer, stage: str) -> bool:
    """Say in `setup`, before any checkpoint is loaded, whether this is the Trainer's first fit."""
    return stage == "fit" and trainer.global_step == 0


def attached_trainer(module: LightningModule) -> Trainer | None:
    try:
        return module.trainer
    except RuntimeError:
        return None


def evaluation_loop_of(trainer: Trainer) -> Any:
    if trainer.state.fn == "fit":
        return trainer.fit_loop.epoch_loop.val_loop
    return trainer.test_loop if trainer.testing else trainer.validate_loop


def split_optimizer_config(returned: Any) -> tuple[list[Any], list[Any], str | None]:
    """Return the optimizers, schedulers and `monitor` from any result of `configure_optimizers`."""
    return _configure_optimizers(returned)


def record_hparams(module: LightningModule, hparams: Mapping[str, Any], hide: Callable[[Any], Any]) -> None:
    """Store hparams, and `hide` them for the loggers. `save_hyperparameters` would collect the networks too."""
    module.hparams.update(hparams)
    module._hparams_initial = AttributeDict(hide(dict(module.hparams)))  # type: ignore[assignment]
    module._log_hyperparams = True


def is_cli_building() -> bool:
    """Say whether LightningCLI is calling a module's `__init__`. Nothing public says so."""
    return _given_hyperparameters.get() is not None


def lr_to_adopt(finder: LearningRateFinder) -> float | None:
    """Return the finder's result, if the user has asked for it to be applied."""
    return finder.optimal_lr.suggestion() if finder._update_attr and finder.optimal_lr else None


def pass_on_sigterm(trainer: Trainer) -> None:
    """Tell Lightning of a SIGTERM. It then raises after the current batch."""
    trainer._signal_connector.received_sigterm = True


def move_trainer(trainer: Trainer, folder: Path) -> None:
    """Give a Trainer another root folder before its first run. Building a new one would need a new strategy too."""
    trainer._default_root_dir = str(folder)  # type: ignore[attr-defined]


def skips_backward(trainer: Trainer) -> bool:
    """Say whether `StochasticWeightAveraging` is in its epoch that only updates BatchNorm."""
    return trainer.fit_loop._skip_backward


def may_save_at(saver: ModelCheckpoint, step: int) -> bool:
    """Say whether a saver's interval in steps has come round, or it has one in seconds and monitors a value."""
    every = saver._every_n_train_steps
    return bool(every and step % every == 0) or (saver._train_time_interval is not None and saver.monitor is not None)


def forget_failed_fit(trainer: Trainer) -> None:
    """Drop the checkpoint and the logged values that a fit has left in the Trainer."""
    trainer._checkpoint_connector._loaded_checkpoint = {}
    trainer.fit_loop.restarting = False
    trainer._logger_connector.reset_metrics()
    trainer.fit_loop.epoch_loop._results.clear()


def is_tuning(trainer: Trainer) -> bool:
    """Say whether a `Tuner` has called `fit`. It adds a callback that will end the call before any training."""
    return any(getattr(callback, "_early_exit", False) for callback in callbacks_of(trainer))
