"""Stepping schedulers at the right moments, which Lightning leaves undone in manual optimization."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import LRSchedulerConfig

from fulmen._support import messages
from fulmen._support.ranks import Ranks
from fulmen.engine.recording.monitor import infer_mode, read_monitor
from fulmen.engine.slot import Slot
from fulmen.optim.schedulers import build_scheduler, is_plateau
from fulmen.optim.warmup import Warmup


@dataclass
class Schedule(LRSchedulerConfig):
    """A scheduler that fulmen built from an entry."""

    length: int | None = None  # How often it is due over the run.
    last_position: int | None = None


def build_schedule(
    slot: Slot, length: int | None, module: LightningModule, warmup_share_as: int | None = None
) -> Schedule | None:
    """`warmup_share_as` is a count of steps to use where the config gives a share."""
    entry = slot.entry
    if entry is None or entry.scheduler is None:
        return None
    monitor = entry.scheduler.monitor or "val_loss"
    mode = infer_mode(module, monitor) or "min"
    spec = entry.scheduler
    if warmup_share_as is not None and isinstance(spec.warmup, float):
        spec = replace(spec, warmup=warmup_share_as)
    built = build_scheduler(slot.optimizer, spec, length, module=module, plateau_mode=mode)
    if built.scheduler is None:
        return None
    return Schedule(
        built.scheduler,
        name=f"lr-{slot.name}",
        interval=entry.interval,
        frequency=entry.scheduler_frequency,
        reduce_on_plateau=is_plateau(built.scheduler),
        monitor=monitor,
        length=length,
        last_position=built.last_position,
    )


def warn_of_endless_warmups(configs: list[LRSchedulerConfig]) -> None:
    for config in configs:
        steps = config.scheduler.steps if isinstance(config.scheduler, Warmup) else 0
        if isinstance(config, Schedule) and config.length is not None and steps > config.length:
            messages.warn(
                f"{config.name}: the warmup of {steps} is longer than the run's {config.length} {config.interval}s."
            )


class Schedules:
    """Steps whatever is in the list at that moment, because `lr_find` and others swap it."""

    def __init__(self, module: LightningModule, ranks: Ranks, configs: Callable[[], list[LRSchedulerConfig]]) -> None:
        self.module = module
        self.ranks = ranks
        self.configs = configs
        self.plateau_checks: dict[int, int] = {}  # By position in the list.

    def after_step(self, slot: Slot) -> None:
        for config in self.configs():
            is_its_own = config.interval == "step" and config.scheduler.optimizer is slot.optimizer
            if is_its_own and slot.steps_completed % config.frequency == 0:
                self.advance(config)

    def after_epoch(self, epochs_completed: int) -> None:
        for config in self.configs():
            if config.interval == "epoch" and epochs_completed % config.frequency == 0:
                self.advance_quietly(config, 1)

    def advance(self, config: LRSchedulerConfig) -> None:
        scheduler = config.scheduler
        if config.reduce_on_plateau and not isinstance(scheduler, Warmup):
            return
        last = config.last_position if isinstance(config, Schedule) else None
        if last is None or scheduler.last_epoch < last:
            self.module.lr_scheduler_step(scheduler, None)

    def advance_quietly(self, config: LRSchedulerConfig, steps: int) -> None:
        """For when the optimizer may not have stepped yet, which torch takes for a mistake."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="Detected call of `lr_scheduler.step")
            for _ in range(steps):
                self.advance(config)

    def report_to_plateaus(self, is_new: Callable[[str], bool]) -> None:
        """Called after each validation and each epoch; `is_new` says which values belong to that moment."""
        for index, config in enumerate(self.configs()):
            if config.reduce_on_plateau and is_new(str(config.monitor)):
                self._report(index, config)

    def _report(self, index: int, config: LRSchedulerConfig) -> None:
        trainer, monitor = self.module.trainer, str(config.monitor)
        if not config.strict and monitor not in trainer.callback_metrics:
            return
        value = read_monitor(trainer, self.ranks, monitor, "ReduceLROnPlateau")
        self.plateau_checks[index] = self.plateau_checks.get(index, 0) + 1
        if self.plateau_checks[index] % config.frequency == 0:
            self.module.lr_scheduler_step(config.scheduler, value)
