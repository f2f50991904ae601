"""Several sources in fixed shares, and one lane's way through them."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch.utils.data import IterableDataset

from fulmen._support import config, rng
from fulmen._support.names import listing, unknown
from fulmen.data.batching import Batching
from fulmen.data.datasets import check_dataset
from fulmen.data.fetching import Fetcher
from fulmen.data.order import Order
from fulmen.data.shards import Shards, ShardsLane, WholeStream, refuse_other_workers

_MOST_TO_STORE = 100_000  # Indices of a shuffled order, which every lane would hold.


class Mixture(IterableDataset):
    """Training data for `DataModule`, drawn from several sources in fixed shares.

    Args:
        sources: `{name: dataset}`. Each is a dataset with indices, a stream, or `Shards`.
        weights: `{name: number}`. They count samples, need not add up to 1, and may be 0.
    """

    def __init__(self, sources: Mapping[str, Any], weights: Mapping[str, float]) -> None:
        if not (isinstance(sources, Mapping) and sources and isinstance(weights, Mapping)):
            raise ValueError("Mixture: expected two dicts by name, as in Mixture({'web': a}, weights={'web': 1}).")
        self.sources, given = {str(n): one for n, one in sources.items()}, {str(n): one for n, one in weights.items()}
        for name in given.keys() - self.sources.keys():
            raise unknown(f"Mixture.weights.{name}", "source", name, self.sources)
        if missing := [name for name in self.sources if name not in given]:
            raise ValueError(f"Mixture.weights: {listing(missing)} has none. To leave a source out, give it 0.")
        for name, source in self.sources.items():
            if isinstance(source, Mixture):
                raise ValueError(f"Mixture.{name}: is a Mixture too. List its sources here, with their weights.")
            check_dataset(source, f"Mixture.{name}")
        numbers = {name: config.number(given[name], f"Mixture.weights.{name}", minimum=0) for name in self.sources}
        if not 0 < (total := math.fsum(numbers.values())) < math.inf:
            raise ValueError(f"Mixture.weights: they add up to {total:g}. Give at least one a positive number.")
        self.weights = {name: number / total for name, number in numbers.items()}

    def __len__(self) -> int:
        """The samples of an epoch."""
        if any(isinstance(source, IterableDataset) for source in self.sources.values()):
            raise TypeError("A Mixture with a stream has no length.")
        return sum(map(len, self.sources.values()))

    def __iter__(self) -> Iterator[Any]:
        """Unshuffled, and endless if there is a stream."""
        refuse_other_workers(self)
        lane = MixtureLane(self, Batching(1, 0, seed_samples=False), 0, 1, 0, None)
        has_stream = any(isinstance(source, IterableDataset) for source in self.sources.values())
        return (lane.take(1, [0])[0] for _ in (itertools.count() if has_stream else range(len(self))))


class _IndexedLane:
    """Lanes take the places of the source's order in turn."""

    def __init__(self, dataset: Any, batching: Batching, lane: int, lanes: int, _: int, taken: int | None) -> None:
        self.lane, self.lanes, self.taken = lane, lanes, taken or 0
        self._fetcher, size = Fetcher(dataset, batching), len(dataset)
        self._order = Order(size, batching.seed, shuffle=batching.shuffle, is_computed=size > _MOST_TO_STORE)

    def take(self, count: int, rows: Sequence[int]) -> list[Any]:
        """`rows` are consecutive."""
        start, self.taken = self.taken, self.taken + count
        if not rows:
            return []
        places = range(self.lane + (start + rows[0]) * self.lanes, self.taken * self.lanes, self.lanes)[: len(rows)]
        return self._fetcher.samples(self._order.at(places), places)

    def state(self) -> int:
        return self.taken


class MixtureLane:
    def __init__(
        self, mixture: Mixture, batching: Batching, lane: int, lanes: int, _: int, state: dict[str, Any] | None
    ) -> None:
        self._weights = {name: weight for name, weight in mixture.weights.items() if weight}
        self._states = state["sources"] if state else {}  # A source that is left out for now keeps its place.
        is_same = state and state["weights"] == self._weights
        self._counts = dict(state["counts"]) if state and is_same else dict.fromkeys(self._weights, 0)
        self._sources: dict[str, Any] = {}
        for name in self._weights:
            source, kind = mixture.sources[name], ShardsLane
            if not isinstance(source, IterableDataset):
                kind = _IndexedLane  # type: ignore[assignment]
            elif not isinstance(source, Shards):
                source = WholeStream(source)
            endless = dataclasses.replace(batching, seed=rng.derive_seed(batching.seed, name), steps_per_epoch=1)
            self._sources[name] = kind(source, endless, lane, lanes, 0, self._states.get(name))
            # A rare source's turn may come only after hours.
            if state is None and lane == 0 and isinstance(source, Shards) and source._is_empty(endless):
                raise ValueError(f"Mixture.{name}: it has no sample. Check its path, or give it a weight of 0.")

    def take(self, count: int, rows: Sequence[int]) -> list[Any]:
        """Move on by `count` samples, and return these consecutive ones. Of indexed sources, no others are read."""
        names, found = list(self._choose(count)), dict[int, Any]()
        for name, source in self._sources.items():
            own = [row for row, chosen in enumerate(names) if chosen == name]
            wanted = [number for number, row in enumerate(own) if row in rows]
            found |= dict(zip((own[number] for number in wanted), source.take(len(own), wanted), strict=True))
        return [found[row] for row in rows]

    def _choose(self, count: int) -> Iterator[str]:
        """Tijdeman's rule: of the sources that are behind, the one that would be the first to fall too far behind."""
        weights, counts = self._weights, self._counts
        margin, done = 1 / max(2, 2 * len(weights) - 2), sum(counts.values())
        for total in range(done + 1, done + count + 1):
            behind = (name for name, weight in weights.items() if weight * total - counts[name] > 0.99 * margin)
            name = min(behind, key=lambda name: (counts[name] + 1 - margin) / weights[name])
            counts[name] += 1
            yield name

    def state(self) -> dict[str, Any]:
        sources = self._states | {name: source.state() for name, source in self._sources.items()}
        return {"weights": self._weights, "counts": dict(self._counts), "sources": sources}
