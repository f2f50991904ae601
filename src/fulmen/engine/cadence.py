"""When each optimizer is due, and how often that will be over a run. Arithmetic only."""

import bisect
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass


def limit(value: float | None) -> float:
    """Lightning says "no limit" with None or -1."""
    return math.inf if value is None or value == -1 else value


@dataclass(frozen=True)
class Cadence:
    window: int  # Batches.
    frequencies: Sequence[int]  # In windows, per optimizer. Empty when nothing is trained.

    def due(self, batches_done: int, ends_epoch: bool) -> list[int] | None:
        """The optimizers due after this many batches of an epoch. None: `global_step` stays."""
        if ends_epoch:
            return list(range(len(self.frequencies)))
        windows, remainder = divmod(batches_done, self.window)
        if remainder:
            return None
        due = [index for index, frequency in enumerate(self.frequencies) if windows % frequency == 0]
        return due if due or not self.frequencies else None

    def remaining(
        self, frequency: int, *, batches_per_epoch: float, batches_done: int, epochs: float, steps: float
    ) -> tuple[int | None, int | None]:
        """How often an optimizer will still be due, and how many epochs will still end or be cut short.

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
        """How many of the first `windows` have some optimizer due, by inclusion and exclusion."""
        distinct = {1} if min(self.frequencies, default=1) == 1 else set(self.frequencies)
        return sum(
            (-1) ** (count + 1) * (windows // math.lcm(*some))
            for count in range(1, len(distinct) + 1)
            for some in itertools.combinations(distinct, count)
        )

    def _windows_until(self, steps: int) -> int:
        return bisect.bisect_left(range(steps * min(self.frequencies, default=1) + 1), steps, key=self._steps_in)
