"""Batches of a dataset with indices. A sample's place is (pass over the data, position in that pass)."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, Dataset

from fulmen.data.batching import Batching, BatchLoader, LoadedBatch
from fulmen.data.fetching import Fetcher
from fulmen.data.order import Order

_MOST_TO_STORE = 10_000_000  # Indices of a shuffled order.


class Request(NamedTuple):
    """One batch, as a worker is asked for it."""

    first: int  # The first sample's place, which seeds it.
    indices: list[Any]
    share: range  # Its rows of the batch over all ranks. Empty for a filler.
    position: dict[str, Any]


class _Batches(Dataset):
    def __init__(self, fetcher: Fetcher) -> None:
        self.fetcher = fetcher

    def __getitem__(self, request: Request) -> LoadedBatch:
        first, indices, share, position = request
        batch = self.fetcher.batching.batch_of(
            indices, share, lambda own, before: self.fetcher.batch(own, first + before)
        )
        return LoadedBatch(batch, not share, position)


class _Latest:
    """Workers outlive an epoch, and their loader cannot be given another sampler."""

    requests: Iterable[Request] = ()

    def __iter__(self) -> Iterator[Request]:
        return iter(self.requests)


class IndexedLoader(BatchLoader):
    def __init__(self, dataset: Any, batching: Batching, current_epoch: Callable[[], int]) -> None:
        super().__init__(dataset, batching, current_epoch)
        self.fetcher = Fetcher(dataset, batching)
        self._order = Order(len(dataset), batching.seed, shuffle=batching.shuffle, is_computed=False)
        self._latest = _Latest()
        self._workers: DataLoader | None = None

    def __len__(self) -> int:
        return self.batching.steps_per_epoch or self.batching.batches_in(len(self.dataset))

    def _open(self, epoch: int, after: dict[str, Any] | None, is_mid_epoch: bool) -> Iterator[LoadedBatch]:
        batching, batches, requests = self.batching, _Batches(self.fetcher), self._requests(epoch, after, is_mid_epoch)
        if not (batching.num_workers or batching.pin_memory):
            return map(batches.__getitem__, requests)
        self._latest.requests = requests
        if self._workers is None:
            self._workers = self._in_workers(batches, batching.num_workers, self._latest)
        return iter(self._workers)

    def _requests(self, epoch: int, after: dict[str, Any] | None, is_mid_epoch: bool) -> Iterator[Request]:
        size, batching, step = len(self.dataset), self.batching, self.batching.global_size
        if batching.steps_per_epoch:
            start = after["samples"] if after else 0
            stop = start + batching.steps_per_epoch * step
        else:
            start, stop = after["samples"] if after and is_mid_epoch else epoch * size, (epoch + 1) * size
        self._order.is_computed = after.get("is_computed", False) if after else size > _MOST_TO_STORE
        kind = {"is_computed": True} if self._order.is_computed else {}  # A run keeps the one that it began with.
        for first in range(start, stop, step):
            count = min(step, stop - first)
            if count < step and batching.drop_last:
                return
            share = batching.share_of(count)
            rows = share or range(min(2, size))  # Two, because BatchNorm refuses one.
            begin = first + rows.start if share else first - first % size
            indices = self._order.at(range(begin, begin + len(rows)))
            yield Request(begin, indices, share, {"samples": first + count, **kind})

    def _adapted(self, position: dict[str, Any]) -> dict[str, Any]:
        size = len(self.dataset)
        passes, within = divmod(position["samples"], position["sample_count"] or size)
        return {**position, "samples": passes * size + min(within, size - 1)}

    def close(self) -> None:
        self._workers, self._latest.requests = None, ()

    def _batches_behind(self, position: dict[str, Any]) -> int:
        return len(self) - self.batching.batches_in(-position["samples"] % len(self.dataset))
