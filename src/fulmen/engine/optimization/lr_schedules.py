"""This file builds, steps and resumes a network's schedulers."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import LRSchedulerConfig

from fulmen._support import messages
from fulmen._support.monitor import infer_mode
from fulmen.checkpoint.schema import SchedulesState
from fulmen.engine.logging.monitor import MonitorTracker
from fulmen.engine.optimization.optimizer import ManagedOptimizer
from fulmen.engine.optimization.timing import RunLength
from fulmen.optim.schedulers import build_scheduler, carry_plateau, is_plateau
from fulmen.optim.warmup import Warmup, set_lr


@dataclass
class Schedule(LRSchedulerConfig):
    """`Schedule` holds a scheduler that fulmen has built from an entry of `optim`."""

    length: int | None = None  # How often it is due over the run.
    last_position: int | None = None
    is_inferred: bool = False  # It must end with the run, so it moves also when its optimizer has no gradient.
    awaits_length: bool = False  # It becomes the default cosine once the run's length is known.


class LRSchedules:
    """`LRSchedules` builds, steps, saves and resumes the schedulers of one network's optimizers."""

    def __init__(
        self,
        module: LightningModule,
        optimizers: Sequence[ManagedOptimizer],
        run_length: RunLength,
        configs: Callable[[], list[LRSchedulerConfig]],
    ) -> None:
        """`configs` gives the list to fill and step. It is asked each time, because `lr_find` swaps the Trainer's."""
        self.module = module
        self.optimizers = optimizers
        self.run_length = run_length
        self.configs = configs
        self._plateau_checks: dict[int, int] = {}  # By position in the list.
        self._epoch_length: float | None = None  # The one that the schedules' lengths have followed from.
        self._accumulation = run_length.trainer.accumulate_grad_batches  # Likewise.

    def start(self) -> None:
        """Build the schedulers of optimizers that have not stepped yet."""
        self._epoch_length = self.run_length.trainer.num_training_batches
        for managed in self.optimizers:
            managed.read_base_lrs(managed.optimizer.param_groups)
            if managed.entry:
                self._add(managed, self.run_length.of_schedule(managed)[1])

    def follow_epoch_length(self) -> None:
        """Fit the schedules to the run again, if an epoch now has another number of batches."""
        before, self._epoch_length = self._epoch_length, self.run_length.trainer.num_training_batches
        if before != self._epoch_length:
            self._fit_to_run()

    def follow_accumulation(self) -> None:
        """Fit the schedules to the run again, if a hook has changed how many batches make an update.

        Where an epoch's updates cannot be counted ahead, the schedules keep their lengths.
        """
        before, self._accumulation = self._accumulation, self.run_length.trainer.accumulate_grad_batches
        if before != self._accumulation and math.isfinite(self.run_length.epoch_batches):
            self._fit_to_run()

    def _fit_to_run(self) -> None:
        """Build those schedules again that follow from the run's length, if that has changed or become known."""
        configs = self.configs()
        for index, config in enumerate(list(configs)):
            if not (isinstance(config, Schedule) and (config.is_inferred or config.awaits_length)):
                continue
            (managed,) = (one for one in self.optimizers if one.optimizer is config.scheduler.optimizer)
            if (length := self.run_length.of_schedule(managed)[1]) == config.length:
                continue
            self.resume(managed, {"schedule": self.state_of(managed), "base_rates": managed.base_lrs})
            configs[index] = configs.pop()
            if length is None:
                messages.info(
                    f"{config.name}: the data now has no length, so the rate goes back to the configured one and stays "
                    "there. With max_steps, the cosine would go on."
                )

    def warn_of_endless_warmups(self) -> None:
        for config in self.configs():
            steps = config.scheduler.steps if isinstance(config.scheduler, Warmup) else 0
            if isinstance(config, Schedule) and config.length is not None and steps > config.length:
                messages.warn(
                    f"{config.name}: the warmup of {steps} is longer than the run's {config.length} {config.interval}s."
                )

    def after_step(self, managed: ManagedOptimizer, *, is_idle: bool = False) -> None:
        """Step an optimizer's per-step schedulers. `is_idle` says that it was due, but had no gradient."""
        for config in self.configs():
            if config.interval != "step" or config.scheduler.optimizer is not managed.optimizer:
                continue
            counts_idle = isinstance(config, Schedule) and config.is_inferred
            steps = managed.steps_completed
            if counts_idle:
                steps += managed.times_idle
            if steps % config.frequency:
                continue
            if managed.times_idle and counts_idle:
                self._advance_quietly(config, 1)
            elif not is_idle:
                self._advance(config)

    def after_update(self, batches_done: int) -> None:
        """Hear that a window has ended after this many of the epoch's batches. Only `PlainSchedules` steps here."""

    def report_after_window(self, monitors: MonitorTracker, batches_done: int) -> None:
        """Hear that a window's hooks and any validation after it are over. Only `PlainSchedules` steps here."""

    def after_epoch(self, epochs_completed: int) -> None:
        for config in self.configs():
            if config.interval == "epoch" and epochs_completed % config.frequency == 0:
                self._advance_quietly(config, 1)

    def report_to_plateaus(self, monitors: MonitorTracker, is_ready: Callable[[str], bool]) -> None:
        """Give each plateau scheduler its monitored value, if that is new and `is_ready` accepts its name.

        The loop calls this after each validation and each epoch.
        """
        for index, config in enumerate(self.configs()):
            if not is_ready(str(config.monitor)):
                continue
            if not config.reduce_on_plateau:
                continue
            if not config.strict and config.monitor not in monitors.trainer.callback_metrics:
                continue
            if (value := monitors.read(str(config.monitor), "ReduceLROnPlateau")) is not None:
                self._plateau_checks[index] = self._plateau_checks.get(index, 0) + 1
                if self._plateau_checks[index] % config.frequency == 0:
                    self.module.lr_scheduler_step(config.scheduler, value)

    def _add(
        self, managed: ManagedOptimizer, length: int | None, warmup: int | None = None, *, has_had_one: bool = False
    ) -> Schedule | None:
        """Build the scheduler that an optimizer's entry asks for, if any, and add it to the list.

        `warmup` is a count of steps to use where the config gives a share of the run.
        """
        entry = managed.entry
        if entry is None or (spec := entry.scheduler) is None:
            return None
        monitor = spec.monitor or "val_loss"
        if warmup is not None and isinstance(spec.warmup, float):
            spec = replace(spec, warmup=warmup)
        mode = infer_mode(self.module, monitor) or "min"
        built = build_scheduler(
            managed.optimizer, spec, length, module=self.module, plateau_mode=mode, has_had_one=has_had_one
        )
        if built.scheduler is None:
            return None
        schedule = Schedule(
            built.scheduler,
            name=f"lr-{managed.name}",
            interval=entry.interval,
            frequency=entry.scheduler_frequency,
            reduce_on_plateau=is_plateau(built.scheduler),
            monitor=monitor,
            length=length,
            last_position=built.last_position,
            is_inferred=built.is_inferred,
            awaits_length=built.awaits_length,
        )
        self.configs().append(schedule)
        return schedule

    def _advance(self, config: LRSchedulerConfig) -> None:
        """Step a scheduler once, unless it is at its end or waits for a monitored value."""
        scheduler = config.scheduler
        if config.reduce_on_plateau and not isinstance(scheduler, Warmup):
            return
        last = config.last_position if isinstance(config, Schedule) else None
        if last is None or scheduler.last_epoch < last:
            self.module.lr_scheduler_step(scheduler, None)

    def _advance_quietly(self, config: LRSchedulerConfig, steps: int) -> None:
        """Step a scheduler without torch's warning that its optimizer has not stepped yet."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="Detected call of `lr_scheduler.step")
            for _ in range(steps):
                self._advance(config)

    def state_dict(self) -> SchedulesState:
        return {
            "limits": self.run_length.limits(),
            "accumulation": self._accumulation,
            "plateau_checks": dict(self._plateau_checks),
        }

    def state_of(self, managed: ManagedOptimizer) -> dict[str, Any] | None:
        """Return the state of an optimizer's scheduler, which is saved in that optimizer's record as "schedule"."""
        for one in self.configs():
            if isinstance(one, Schedule) and one.scheduler.optimizer is managed.optimizer:
                return {"length": one.length, "last_position": one.last_position, "state": one.scheduler.state_dict()}
        return None

    def load_state_dict(self, state: SchedulesState, records: Mapping[str, Any], *, keep_config: bool) -> None:
        """Build all schedulers where a checkpoint has left them. `records` are those of the optimizers, by name."""
        self._plateau_checks = dict(state["plateau_checks"])
        self._epoch_length = self.run_length.trainer.num_training_batches
        keeps_length = state["limits"] == self.run_length.limits() and not keep_config
        if keeps_length:
            self._accumulation = state.get("accumulation", self._accumulation)
        for managed in self.optimizers:
            if managed.entry:
                self.resume(managed, records[managed.name], keeps_length=keeps_length, keep_config=keep_config)

    def resume(
        self,
        managed: ManagedOptimizer,
        record: Mapping[str, Any],
        *,
        keeps_length: bool = False,
        keep_config: bool = False,
    ) -> None:
        """Build one schedule, as far along as its optimizer is. Without a saved one in `record`, it is replayed."""
        groups, saved, loaded = managed.optimizer.param_groups, record.get("schedule"), managed.group_settings()
        if keep_config:
            managed.take_configured_settings()
        elif saved is None and record.get("settings"):
            return  # A constant learning rate, loaded with the optimizer.
        for group, lr in zip(groups, managed.base_lrs, strict=False):
            group.pop("initial_lr", None)
            if lr is not None:
                set_lr(group, lr)

        steps, length = self.run_length.of_schedule(managed)
        length = saved["length"] if saved and keeps_length else length
        has_had_one = bool(saved) and not keep_config
        schedule = self._add(managed, length, _finished_warmup(saved, steps), has_had_one=has_had_one)
        if schedule is None:
            return
        if saved and not keep_config and (saved["length"] == length or schedule.reduce_on_plateau):
            for group, settings in zip(groups, loaded, strict=True):
                group.update(settings)
            schedule.scheduler.load_state_dict(saved["state"])
            schedule.last_position = saved["last_position"]
            return
        if schedule.is_inferred and schedule.interval == "step":
            steps = (managed.steps_completed + managed.times_idle) // schedule.frequency
        self._advance_quietly(schedule, steps)  # Only stepping tells where an arbitrary scheduler would stand.
        if saved and schedule.reduce_on_plateau:
            carry_plateau(schedule.scheduler, saved["state"], record["base_rates"][0])


def _finished_warmup(saved: Mapping[str, Any] | None, steps_done: int) -> int | None:
    """Return the length of the saved warmup if it is over, and otherwise None.

    A warmup that is given as a share would grow with a longer run, and so begin again.
    """
    steps = saved["state"]["steps"] if saved and "after" in saved["state"] else None
    return steps if steps is not None and steps <= steps_done else None
