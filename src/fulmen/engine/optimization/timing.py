"""When each optimizer is due, and how often that will be over a run."""

import bisect
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from lightning.pytorch import Trainer

from fulmen._support.config import limit
from fulmen.engine.optimization.optimizer import ManagedOptimizer
from fulmen.engine.parallel.passes import PassPlan
from fulmen.engine.progress import Progress


class UpdateSchedule(NamedTuple):
    """Says after which batches of an epoch each optimizer steps."""

    window: int  # The batches that are accumulated: `accumulate_grad_batches`.
    frequencies: Sequence[int]  # In windows, per optimizer. Empty when nothing is trained.
    always_updates: bool = False  # Also where no optimizer is due, as under `global_batch_size`.

    @classmethod
    def of(cls, trainer: Trainer, optimizers: Sequence[ManagedOptimizer]) -> "UpdateSchedule":
        """Read the schedule from the Trainer. Do so for each use, as a callback may change the accumulation."""
        frequencies = [managed.frequency for managed in optimizers]
        is_rare = min(frequencies, default=1) > 1
        return cls(trainer.accumulate_grad_batches, frequencies, is_rare and PassPlan.of(trainer) is not None)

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
        steps += self._steps_in(windows_done)  # From here on, all is counted from the epoch's start.
        if math.isinf(batches_per_epoch) or (math.isinf(epochs) and math.isinf(steps)):
            due = None if math.isinf(steps) else self._windows_until(int(steps)) // frequency - due_before
            return due, None if math.isinf(epochs) else int(epochs)
        windows = max(1, math.ceil(batches_per_epoch / self.window))
        steps_per_epoch, due_per_epoch = int(self.steps_per_epoch(batches_per_epoch)), math.ceil(windows / frequency)
        whole_epochs, more_steps = divmod(int(min(steps, epochs * steps_per_epoch)), steps_per_epoch)
        due = whole_epochs * due_per_epoch + self._windows_until(more_steps) // frequency
        return due - due_before, whole_epochs + bool(more_steps)

    def steps_per_epoch(self, batches: float) -> float:
        return batches if math.isinf(batches) else self._steps_in(max(1, math.ceil(batches / self.window)) - 1) + 1

    def _steps_in(self, windows: int) -> int:
        """Count how many of the first `windows` have some optimizer due, by inclusion and exclusion."""
        distinct = {1} if min(self.frequencies, default=1) == 1 or self.always_updates else set(self.frequencies)
        return sum(
            (-1) ** (count + 1) * (windows // math.lcm(*some))
            for count in range(1, len(distinct) + 1)
            for some in itertools.combinations(distinct, count)
        )

    def _windows_until(self, steps: int) -> int:
        """Count the windows that it takes to make this many updates."""
        return bisect.bisect_left(range(steps * min(self.frequencies, default=1) + 1), steps, key=self._steps_in)


class RunLength:
    """Works out how long the run is. `optimizers` are the model's, whose updates `global_step` counts."""

    def __init__(self, trainer: Trainer, optimizers: Sequence[ManagedOptimizer], progress: Progress) -> None:
        self.trainer = trainer
        self.progress = progress
        self.optimizers = optimizers
        self.first_epoch = progress.epoch  # The one that the schedules began with.

    def total_steps(self) -> int | None:
        """Return the `global_step` at which the run will end, or None if that is unknown."""
        trainer = self.trainer
        per_epoch = UpdateSchedule.of(trainer, self.optimizers).steps_per_epoch(trainer.num_training_batches)
        total = min(limit(trainer.max_epochs) * per_epoch, limit(trainer.max_steps))
        return int(total) if math.isfinite(total) else None

    def limits(self) -> list[float | None]:
        """Return the settings that the schedules' lengths follow from, so that a resume can see if they changed."""
        trainer = self.trainer
        window, frequencies, _ = UpdateSchedule.of(trainer, self.optimizers)
        return [trainer.max_epochs, trainer.max_steps, trainer.num_training_batches, window, *frequencies]

    def of_schedule(self, managed: ManagedOptimizer) -> tuple[int, int | None]:
        """Count how often the optimizer's scheduler has stepped, and how often it is due over the whole run."""
        trainer, progress, entry = self.trainer, self.progress, managed.entry
        assert entry is not None
        is_trained = progress.epoch_stage == "trained"
        epoch = progress.epoch + 1 if is_trained else progress.epoch
        steps, epochs = UpdateSchedule.of(trainer, self.optimizers).remaining(
            managed.frequency,
            batches_per_epoch=trainer.num_training_batches,
            batches_done=0 if is_trained else progress.batches_done,
            epochs=max(0, limit(trainer.max_epochs) - epoch),
            steps=max(0, limit(trainer.max_steps) - progress.step),
        )
        stepped, due, left = managed.steps_completed, managed.times_due, steps
        if entry.interval == "epoch":
            stepped, due, left = epoch - self.first_epoch, epoch - self.first_epoch, epochs
        every = entry.scheduler_frequency
        return stepped // every, None if left is None else max(1, math.ceil((due + left) / every))
