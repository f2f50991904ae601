"""A `Window` holds the batches of one update.

They are read as training needs them, and kept only if they will run again.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from fulmen.engine.batch import Batch, MicroBatch
from fulmen.engine.optimization.timing import UpdateSchedule


class Window:
    """Iterating a window reads batches until an optimizer is due. `Replay` runs the kept ones again."""

    def __init__(self, step: int, seed: int, source: Iterator[Batch], schedule: UpdateSchedule, number: int) -> None:
        self.number = number  # The updates before it.
        self.step = step  # `global_step` before its update.
        self.seed = seed  # Alike on all ranks.
        self.due: Sequence[int] | None = None  # The optimizers that step, once its last batch has been read.
        self.length = 0  # The batches read so far.
        self.position: dict[str, Any] | None = None  # The loader's, after them.
        self.ends_epoch = False
        self.batches: list[Batch] = []  # Those that are kept.
        self.micro_batches: list[MicroBatch] = []  # Those that the current phase may run again, without their data.
        self._source = source
        self._schedule = schedule

    def __iter__(self) -> Iterator[Batch]:
        for batch in self._source:
            self.length, self.position, self.ends_epoch = self.length + 1, batch.position, batch.ends_epoch
            batch.count = batch.index + 1
            if batch.is_window_bound is not None:
                size = self._schedule.window
                batch.count = self.number * size + (size if batch.is_window_bound else self.length)
            self.due = self._schedule.due(batch.count, batch.ends_epoch)
            batch.ends_window = self.due is not None
            yield batch
            if batch.ends_window:
                return

    def cut_short(self) -> None:
        """End the window and its epoch here, although no batch has said that it is the last."""
        self.ends_epoch, self.due = True, self._schedule.due(0, ends_epoch=True)
