"""Batches of a `Mixture` without `Shards`. It is one sequence, and each rank keeps its rows of each batch."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import IterableDataset

from fulmen.data.batching import Batching, BatchLoader, LoadedBatch
from fulmen.data.mixture import Mixture, MixtureLane


class _Reader(IterableDataset):
    """One worker's batches. It passes over the others', without reading their samples."""

    def __init__(self, mixture: Mixture, batching: Batching, start: dict[str, Any], worker: int, workers: int) -> None:
        self.mixture, self.batching, self.start, self.worker, self.workers = mixture, batching, start, worker, workers

    def __iter__(self) -> Iterator[LoadedBatch]:
        batching, done = self.batching, self.start["samples"]
        lane = MixtureLane(self.mixture, batching, 0, 1, 0, self.start["at"])
        for number in itertools.count():
            count = batching.global_size
            if not (batching.steps_per_epoch or batching.drop_last):
                count = min(count, len(self.mixture) - done % len(self.mixture))
            share, first, done = batching.share_of(count), done, done + count
            if number % self.workers != self.worker:
                lane.take(count, ())
                continue
            samples = lane.take(count, share) if share else lane.take(count, [0]) * 2  # BatchNorm refuses one.
            batch = batching.collated(samples, share, first + share.start)
            yield LoadedBatch(batch, not share, {"samples": done, "at": lane.state()})


class MixedLoader(BatchLoader):
    kind = "a Mixture"

    def __init__(self, mixture: Mixture, batching: Batching, current_epoch: Callable[[], int]) -> None:
        super().__init__(mixture, batching, current_epoch)
        self.mixture = vars(self).pop("dataset")  # Under that name, Lightning would warn that it has a length.

    def __len__(self) -> int:
        return self.batching.steps_per_epoch or self.batching.batches_in(len(self.mixture))

    def _batches_per_epoch(self) -> int:
        return len(self)

    def _open(self, epoch: int, after: dict[str, Any] | None, is_mid_epoch: bool) -> Iterator[LoadedBatch]:
        workers = max(1, self.batching.num_workers) if self.sample_count else 1  # A stream cannot be passed over.
        start = after or {"samples": 0, "at": None}
        readers = [_Reader(self.mixture, self.batching, start, worker, workers) for worker in range(workers)]
        self._endless = map(next, itertools.cycle(list(map(self._in_one_worker, readers))))
        return self._endless

    def _batches_behind(self, position: dict[str, Any]) -> int:
        if self.batching.drop_last:
            return min(len(self) - 1, position["batches"] * position["global_size"] // self.global_size)
        return len(self) - self.batching.batches_in(-position["samples"] % len(self.mixture))
