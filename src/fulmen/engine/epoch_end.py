"""`EpochEnd` finds the last batch of an epoch, where the loader's `len` may be wrong or unknown."""

import math
from collections.abc import Callable, Iterator, Sequence

from fulmen._support import messages
from fulmen.data.lengths import rest_after
from fulmen.data.loader import LoadedBatch, Position
from fulmen.engine.progress import Progress

Read = Callable[[Position | None, int], Iterator[LoadedBatch]]  # It is given a position, and the batches before it.


class EpochEnd:
    """This reads no batch ahead of training until the expected end is near. It notes in `Progress` what it finds."""

    def __init__(self, progress: Progress, read: Read, loaders: Sequence[object], *, never_ends: bool) -> None:
        self._progress, self._read, self._loaders, self._never_ends = progress, read, loaders, never_ends

    def mark(self, expected: float, most: float) -> Iterator[tuple[LoadedBatch, bool]]:
        """Yield the rest of the epoch, and say with each batch whether it is known to be the last.

        Args:
            expected: The number of batches that the epoch should have. It is infinite if nobody knows.
            most: The number at which the epoch is cut off. It equals `expected` if that is certain.
        """
        progress = self._progress
        if progress.data_end == "never" and math.isfinite(expected):
            most = expected
        if (count := progress.batches_done) >= most:
            return
        batches = self._read(progress.data, count)
        loaded = next(batches, None)
        while loaded is not None:
            count += 1
            if progress.data_reads_model:  # It must see every update, so its `len` has to be believed.
                most = min(most, expected)
            if expected <= count < most and progress.data_end == "unknown":
                batches = self._read_on(batches, loaded.position, count)
            may_look = not (self._never_ends or progress.data_reads_model)
            looks_ahead = may_look and count < most and (count >= expected or math.isinf(expected))
            following = next(batches, None) if looks_ahead else None
            if following is not None and math.isfinite(expected):
                progress.has_other_length = True
            is_last = following is None if looks_ahead else count >= most
            yield loaded, is_last
            if is_last:
                return
            loaded = following or next(batches, None)
        progress.has_other_length = count != expected

    def _read_on(self, batches: Iterator[LoadedBatch], position: Position, count: int) -> Iterator[LoadedBatch]:
        """Find out whether the data ends at all, and return what is left of the epoch."""
        rest = rest_after(count, batches, lambda: self._read(position, count), self._loaders)
        self._progress.data_end = "never" if rest is None else "exists"
        if rest is None:
            messages.info(f"train: the data goes on far past its len(), so an epoch is taken to have {count} batches.")
            return iter(())
        return rest
