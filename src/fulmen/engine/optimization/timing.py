"""This file decides when each optimizer is due, and how often that will be over a run."""

import bisect
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler

from fulmen._support import lightning
from fulmen._support.config import limit
from fulmen.data.rounds import RoundLoader
from fulmen.engine.optimization.optimizer import ManagedOptimizer
from fulmen.engine.parallel.passes import PassPlan
from fulmen.engine.progress import Progress


class UpdateSchedule(NamedTuple):
    """`UpdateSchedule` says after which batches of an epoch each optimizer steps."""

    window: int  # The batches that are accumulated: `accumulate_grad_batches`.
    frequencies: Sequence[int]  # In windows, per optimizer. Empty when nothing is trained.
    always_updates: bool = False  # Also where no optimizer is due, as under `global_batch_size` or with `Rollouts`.

    @classmethod
    def of(cls, trainer: Trainer, optimizers: Sequence[ManagedOptimizer]) -> "UpdateSchedule":
        """Read the schedule from the Trainer. Do so for each use, as a callback may change the accumulation."""
        frequencies = [managed.frequency for managed in optimizers]
        is_rare = min(frequencies, default=1) > 1
        return cls(
            trainer.accumulate_grad_batches,
            frequencies,
            is_rare and (_has_rounds(trainer) or PassPlan.of(trainer) is not None),
        )

    @property
    def may_pass_over_windows(self) -> bool:
        """Whether accumulation can end with no optimizer due, so that an update spans several such stretches."""
        return min(self.frequencies, default=1) > 1 and not self.always_updates

    def due(self, batches_done: int, ends_epoch: bool) -> list[int] | None:
        """Return the indices of the optimizers that are due after this many batches, or None if no update is."""
        if ends_epoch:
            return list(range(len(self.frequencies)))
        windows, remainder = divmod(batches_done, self.window)
        if remainder:
            return None
        due = [index for index, frequency in enumerate(self.frequencies) if windows % frequency == 0]
        return due if due or not self.frequencies or self.always_updates else None

    def remaining(
        self, frequency: int, *, batches_per_epoch: float, batches_done: int, epochs: float, steps: float
    ) -> tuple[int | None, int | None]:
        """Count how often an optimizer will still be due, and how many epochs will still end or be cut short.

        `epochs` (with the current one) and `steps` are what is left. What is unlimited or unknown
        goes in as infinity, and comes out as None.
        """
        windows_done = batches_done // self.window
        due_before = windows_done // frequency
        steps += self.steps_in(windows_done)  # From here on, all is counted from the epoch's start.
        if math.isinf(batches_per_epoch) or (math.isinf(epochs) and math.isinf(steps)):
            due = None if math.isinf(steps) else self._windows_until(int(steps)) // frequency - due_before
            return due, None if math.isinf(epochs) else int(epochs)
        windows = max(1, math.ceil(batches_per_epoch / self.window))
        steps_per_epoch, due_per_epoch = int(self.steps_per_epoch(batches_per_epoch)), math.ceil(windows / frequency)
        whole_epochs, more_steps = divmod(int(min(steps, epochs * steps_per_epoch)), steps_per_epoch)
        due = whole_epochs * due_per_epoch + self._windows_until(more_steps) // frequency
        return due - due_before, whole_epochs + bool(more_steps)

    def steps_per_epoch(self, batches: float) -> float:
        return batches if math.isinf(batches) else self.steps_in(max(1, math.ceil(batches / self.window)) - 1) + 1

    def steps_in(self, windows: int) -> int:
        """Count how many of the first `windows` have some optimizer due, by inclusion and exclusion."""
        distinct = {1} if min(self.frequencies, default=1) == 1 or self.always_updates else set(self.frequencies)
        return sum(
            (-1) ** (count + 1) * (windows // math.lcm(*some))
            for count in range(1, len(distinct) + 1)
            for some in itertools.combinations(distinct, count)
        )

    def _windows_until(self, steps: int) -> int:
        """Count the windows that it takes to make this many updates."""
        return bisect.bisect_left(range(steps * min(self.frequencies, default=1) + 1), steps, key=self.steps_in)


def _has_rounds(trainer: Trainer) -> bool:
    return isinstance(getattr(lightning.training_loaders(trainer), "iterables", None), RoundLoader)


class RunLength:
    """`RunLength` works out how long the run is. `optimizers` are the model's, whose updates `global_step` counts."""

    def __init__(self, trainer: Trainer, optimizers: Sequence[ManagedOptimizer], progress: Progress) -> None:
        self.trainer = trainer
        self.progress = progress
        self.optimizers = optimizers
        self.is_manual = not trainer.lightning_module.automatic_optimization
        self.first_epoch = progress.epoch  # The one that the schedules began with.
        self._given_window = trainer.accumulate_grad_batches  # Before any hook has changed it.

    @property
    def epoch_batches(self) -> float:
        """The batches of an epoch, if its updates follow from them. The end of a round may cut a window short."""
        is_unknown = self.trainer.accumulate_grad_batches > 1 and _has_rounds(self.trainer)
        return math.inf if is_unknown else self.trainer.num_training_batches

    def total_steps(self) -> int | None:
        """Return the `global_step` at which the run will end, or None if that is unknown."""
        batches = self.epoch_batches
        by_epochs = sum(epochs * schedule.steps_per_epoch(batches) for schedule, epochs in self._stretches(0))
        if self.is_manual:  # Nobody knows how often it steps in a batch.
            by_epochs = math.inf
        total = min(by_epochs, limit(self.trainer.max_steps))
        return int(total) if math.isfinite(total) else None

    def limits(self) -> list[float | None]:
        """List the user's settings that the schedules' lengths follow from."""
        trainer, windows = self.trainer, [schedule.window for schedule, _ in self._stretches(0, self._given_window)]
        frequencies = [managed.frequency for managed in self.optimizers]
        return [trainer.max_epochs, trainer.max_steps, trainer.num_training_batches, *windows, *frequencies]

    def _stretches(self, first: int, window: int | None = None) -> list[tuple[UpdateSchedule, float]]:
        """Split the epochs from `first` on wherever a `GradientAccumulationScheduler` changes the window.

        Each stretch comes with its number of epochs. Without such a callback there is only one, which has `window` or
        else the Trainer's present one.
        """
        schedule, end = UpdateSchedule.of(self.trainer, self.optimizers), max(first, limit(self.trainer.max_epochs))
        for callback in lightning.callbacks_of(self.trainer):
            if isinstance(callback, GradientAccumulationScheduler):
                starts = [first, *(epoch for epoch in callback.epochs if first < epoch < end)]
                return [
                    (schedule._replace(window=callback.get_accumulate_grad_batches(start)), stop - start)
                    for start, stop in zip(starts, [*starts[1:], end], strict=True)
                ]
        return [(schedule._replace(window=window or schedule.window), end - first)]

    def _remaining(self, frequency: int, epoch: int, batches_done: int) -> tuple[int | None, int | None]:
        """Add up `UpdateSchedule.remaining` over the stretches from this place on."""
        batches, stretches = self.epoch_batches, self._stretches(epoch)
        steps = max(0, limit(self.trainer.max_steps) - self.progress.step)
        if math.isinf(batches):  # Nobody can tell at which step a stretch ends.
            stretches = [(stretches[0][0], sum(epochs for _, epochs in stretches))]
        all_due = all_ended = 0
        for schedule, epochs in stretches:
            due, ended = schedule.remaining(
                frequency, batches_per_epoch=batches, batches_done=batches_done, epochs=epochs, steps=steps
            )
            if due is None or ended is None:
                return due, ended
            all_due, all_ended = all_due + due, all_ended + ended
            in_stretch = epochs * schedule.steps_per_epoch(batches) - schedule.steps_in(batches_done // schedule.window)
            steps, batches_done = max(0, steps - in_stretch), 0
        return all_due, all_ended

    def of_schedule(self, managed: ManagedOptimizer) -> tuple[int, int | None]:
        """Count how often the optimizer's scheduler has stepped, and how often it is due over the whole run."""
        progress, entry = self.progress, managed.entry
        assert entry is not None
        is_trained = progress.epoch_stage == "trained"
        epoch = progress.epoch + is_trained
        steps, epochs = self._remaining(managed.frequency, epoch, 0 if is_trained else progress.batches_done)
        stepped, due, left = managed.steps_completed, managed.times_due, steps
        if entry.interval == "epoch":
            stepped, due, left = epoch - self.first_epoch, epoch - self.first_epoch, epochs
        every = entry.scheduler_frequency
        return stepped // every, None if left is None else max(1, math.ceil((due + left) / every))
