"""These sources go through a dataset with indices, pass after pass. A place counts samples from the run's start."""

from typing import Any

from fulmen.data.batching import Batching, Place
from fulmen.data.fetching import IndexFetcher, Pick
from fulmen.data.loader import Position
from fulmen.data.order import Order
from fulmen.data.source import SharedSource, Source, samples_before

_MOST_TO_STORE = 10_000_000  # A longer shuffled order is computed index by index.
_MOST_TO_STORE_PER_LANE = 100_000


class IndexedSource(SharedSource):
    """This source gives every index of a dataset once in each pass."""

    kind = "indexed data"
    fetcher: IndexFetcher

    def __init__(self, dataset: Any, batching: Batching) -> None:
        self.dataset, self.batching = dataset, batching
        self.fetcher = IndexFetcher(dataset, batching)
        self._order = Order(len(dataset), batching.seed, shuffle=batching.shuffle, is_computed=False)
        self._places = range(0)  # Those of the latest `take`.
        self._end: int | None = None

    def length(self) -> int:
        return len(self.dataset)

    def seek(self, epoch: int, after: Position | None, is_mid_epoch: bool) -> None:
        size, is_endless = self.length(), bool(self.batching.steps_per_epoch)
        if not size:
            raise ValueError(f"The dataset has become empty in epoch {epoch}. Check the hook that changes it.")
        self.fetcher.inspect_dataset()
        # A run keeps the kind of order that it began with.
        is_computed = after.get("is_computed", False) if after else size > _MOST_TO_STORE
        if (size, is_computed) != (self._order.size, self._order.is_computed):
            self._order = Order(size, self.batching.seed, shuffle=self.batching.shuffle, is_computed=is_computed)
        if after and (is_mid_epoch or is_endless):
            start = samples_before(after, size)
        else:
            start = 0 if is_endless else epoch * size
        self._places = range(start, start)
        self._end = None if is_endless else (start // size + 1) * size

    def take(self, count: int) -> list[Pick]:
        start = self._places.stop
        self._places = range(start, start + count if self._end is None else min(start + count, self._end))
        self.names = self._order.at(self._places)
        return list(zip(self.names, self._places, strict=True))

    def place_of(self, row: int) -> Place:
        return (self._places.start + row,)

    def state(self) -> Position:
        if self._order.is_computed:
            return {"samples": self._places.stop, "is_computed": True}
        return {"samples": self._places.stop}

    def left_after(self, position: Position) -> int:
        return -samples_before(position, self.length()) % self.length()


class IndexedLane(Source):
    """This source is one lane's part of a dataset in a `Mixture`. The lanes take the order's places in turn."""

    def __init__(self, dataset: Any, batching: Batching, lane: int, lanes: int, taken: int | None) -> None:
        self.lane, self.lanes, self.taken = lane, lanes, taken or 0
        self.fetcher, size = IndexFetcher(dataset, batching), len(dataset)
        self._order = Order(size, batching.seed, shuffle=batching.shuffle, is_computed=size > _MOST_TO_STORE_PER_LANE)

    def take(self, count: int) -> list[Pick]:
        start, self.taken = self.taken, self.taken + count
        places = range(self.lane + start * self.lanes, self.taken * self.lanes, self.lanes)
        self.names = self._order.at(places)
        return list(zip(self.names, places, strict=True))

    def state(self) -> int:
        return self.taken
