"""This file gives a call's new settings to the optimizers and schedulers that `configure_optimizers` has built itself.

That is for `resume_hparams="config"` and for branches. The engine does the same for those that it builds from `optim`.
"""

import copy
import warnings
from typing import Any

from lightning.pytorch.utilities.types import LRSchedulerConfig

from fulmen._support import lightning
from fulmen.engine.optimization.lr_schedules import Schedule
from fulmen.engine.optimization.optimizer import ManagedOptimizer
from fulmen.engine.state import saved_training
from fulmen.engine.training import Training
from fulmen.optim.schedulers import carry_plateau_counts
from fulmen.optim.warmup import set_lr

_WithStates = list[tuple[LRSchedulerConfig, dict[str, Any]]]  # Schedulers, each with its saved state or an empty one.


class NewSettings:
    """`NewSettings` keeps Lightning from loading the schedulers, and later steps them to where the run stands."""

    def __init__(self, checkpoint: dict[str, Any], *, is_branch: bool) -> None:
        """`checkpoint` is about to be loaded, and loses its schedulers' states."""
        self._is_branch = is_branch
        self._states: list[dict[str, Any]] = copy.deepcopy(checkpoint.get("lr_schedulers", []))
        checkpoint["lr_schedulers"] = []
        saved = saved_training(checkpoint)
        records = saved["shared"]["model"]["optimizers"] if saved else []
        self._base_lrs: dict[str, list[float | None]] = {record["name"]: record["base_rates"] for record in records}

    def apply(self, training: Training) -> None:
        """Call this once the run is restored."""
        configs = [one for one in training.trainer.lr_scheduler_configs if not isinstance(one, Schedule)]
        states = self._states + [{}] * len(configs)
        for managed in training.optimizers:
            own = [
                pair for pair in zip(configs, states, strict=False) if pair[0].scheduler.optimizer is managed.optimizer
            ]
            if managed.entry is None:
                self._apply_to(training, managed, own)
                continue
            for config, state in own:
                if state:
                    config.scheduler.load_state_dict(state)
        training.progress.write_to(training.trainer)

    def _apply_to(self, training: Training, managed: ManagedOptimizer, own: _WithStates) -> None:
        groups, count = managed.optimizer.param_groups, len(managed.configured)
        loaded_lrs, added = [group.get("lr") for group in managed.group_settings()], groups[count:]
        managed.take_configured_settings()
        del groups[count:]  # A callback has added these during the run, with rates of its own.
        try:
            for config, state in own:
                if not config.reduce_on_plateau:
                    _replay(training, config, _times_stepped(training, managed, config, state))
                elif not self._is_branch and carry_plateau_counts(config.scheduler, state):
                    self._carry_cuts(managed, loaded_lrs)
        finally:
            groups.extend(added)

    def _carry_cuts(self, managed: ManagedOptimizer, loaded_lrs: list[Any]) -> None:
        """Put each rate as far below its new start as a plateau had brought it below the old one."""
        starts = zip(self._base_lrs.get(managed.name, ()), managed.base_lrs, strict=False)
        for group, loaded, (before, now) in zip(managed.optimizer.param_groups, loaded_lrs, starts, strict=False):
            if before and now:
                set_lr(group, float(loaded) * (now / before))


def _times_stepped(
    training: Training, managed: ManagedOptimizer, config: LRSchedulerConfig, saved: dict[str, Any]
) -> int:
    """Count how often this scheduler would have stepped so far, had the run always had it."""
    progress, frequency = training.progress, config.frequency
    if training.adapter.is_manual:
        if "last_epoch" not in saved:
            raise ValueError(
                f"configure_optimizers: the module steps its {type(config.scheduler).__name__} itself, and the "
                "checkpoint does not say how often it has, so new settings cannot be applied. To start from the "
                "weights alone, use fulmen.Run(...).load_into(module)."
            )
        return int(saved["last_epoch"])
    if config.interval == "epoch":
        epochs = progress.epoch + (progress.epoch_stage == "trained")
        return epochs // frequency - training.run_length.first_epoch // frequency
    if not training.adapter.is_plain:
        return managed.steps_completed // frequency
    if frequency > 1 and "last_epoch" in saved:  # Lightning counts it in each epoch's batches.
        return int(saved["last_epoch"])
    return managed.times_due // frequency


def _replay(training: Training, config: LRSchedulerConfig, times: int) -> None:
    """Step a scheduler, with the Trainer's counter as it was each time, since `lr_scheduler_step` may read that."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Detected call of `lr_scheduler.step")
        for count in range(1, times + 1):
            if config.interval == "epoch":
                lightning.write_epochs(training.trainer, finished=count * config.frequency - 1, is_open=True)
            else:
                lightning.write_global_step(training.trainer, count * config.frequency)
            training.module.lr_scheduler_step(config.scheduler, None)
