"""Batches of a dataset with indices. A sample's place is (pass over the data, position in that pass)."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset

from fulmen._support import rng
from fulmen.data.batching import Batching, BatchLoader, LoadedBatch
from fulmen.data.datasets import sample_at


class _Request(NamedTuple):
    """One batch, as a worker is asked for it."""

    first: int  # The first sample's count from the run's start, as if every pass were whole.
    indices: list[int]
    is_filler: bool
    position: dict[str, Any]


class _Requests:
    def __init__(self, size: int, batching: Batching) -> None:
        self.size = size
        self.batching = batching
        self.start = self.stop = 0
        self._shuffled: tuple[int, torch.Tensor] | None = None

    def __iter__(self) -> Iterator[_Request]:
        step, start, stop = self.batching.global_size, self.start, self.stop
        for first in range(start, stop, step):
            count = min(step, stop - first)
            if count < step and self.batching.drop_last:
                return
            share = self.batching.share_of(count)
            rows = share or range(min(2, self.size))  # Two, because BatchNorm refuses one.
            begin = first + rows.start if share else first - first % self.size
            yield _Request(begin, self._indices(begin, len(rows)), not share, {"samples": first + count})

    def _indices(self, first: int, count: int) -> list[int]:
        number, start = divmod(first, self.size)
        stop = min(start + count, self.size)
        if self.batching.shuffle and (self._shuffled is None or self._shuffled[0] != number):
            self._shuffled = (number, rng.permutation(self.size, self.batching.seed, "order", number))
        found = self._shuffled[1][start:stop].tolist() if self._shuffled else list(range(start, stop))
        return found if len(found) == count else found + self._indices(first + len(found), count - len(found))


class _Fetcher(Dataset):
    def __init__(self, dataset: Any, batching: Batching) -> None:
        self.dataset = dataset
        self.batching = batching

    def __getitem__(self, request: _Request) -> LoadedBatch:
        dataset, batching = self.dataset, self.batching
        if type(dataset) is TensorDataset and batching.collate_fn is None:
            rows = torch.tensor(request.indices)
            return LoadedBatch([tensor[rows] for tensor in dataset.tensors], request.is_filler, request.position)
        if not batching.seed_samples and getattr(dataset, "__getitems__", None):
            samples = dataset.__getitems__(request.indices)
        else:
            samples = []
            for place, index in enumerate(request.indices, start=request.first):
                batching.seed_for(place)
                samples.append(sample_at(dataset, index))
        return LoadedBatch(batching.collate(samples, request.first), request.is_filler, request.position)


class IndexedLoader(BatchLoader):
    _workers: tuple[DataLoader, _Requests] | None = None

    def __len__(self) -> int:
        return self.batching.steps_per_epoch or self.batching.batches_in(len(self.dataset))

    def _open(self, epoch: int, after: dict[str, Any] | None, is_mid_epoch: bool) -> Iterator[LoadedBatch]:
        size, batching = len(self.dataset), self.batching
        requests = self._workers[1] if self._workers else _Requests(size, batching)
        if batching.steps_per_epoch:
            requests.start = after["samples"] if after else 0
            requests.stop = requests.start + batching.steps_per_epoch * batching.global_size
        else:
            requests.start, requests.stop = (
                after["samples"] if after and is_mid_epoch else epoch * size,
                (epoch + 1) * size,
            )
        fetcher = _Fetcher(self.dataset, batching)
        if not batching.num_workers:
            return map(fetcher.__getitem__, requests)
        self._workers = self._workers or (self._in_workers(fetcher, batching.num_workers, requests), requests)
        return iter(self._workers[0])

    def seek(self, position: dict[str, Any], *, is_mid_epoch: bool) -> int:
        size = len(self.dataset)
        passes, within = divmod(position["samples"], position["sample_count"] or size)
        return super().seek({**position, "samples": passes * size + min(within, size - 1)}, is_mid_epoch=is_mid_epoch)

    def close(self) -> None:
        self._workers = None

    def _batches_behind(self, position: dict[str, Any]) -> int:
        return len(self) - self.batching.batches_in(-position["samples"] % len(self.dataset))
