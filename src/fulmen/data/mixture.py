"""A `Mixture` draws from several datasets in fixed shares, and the sources in this file go through one."""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from lightning.fabric.utilities.data import sized_len
from torch.utils.data import IterableDataset

from fulmen._support import config, rng
from fulmen._support.names import listing, unknown
from fulmen.data.batching import Batching, Place
from fulmen.data.datasets import check_dataset
from fulmen.data.indexed import IndexedLane
from fulmen.data.loader import Position
from fulmen.data.rollouts import Rollouts
from fulmen.data.shards import Shards, WholeStream, refuse_other_workers
from fulmen.data.shards_lane import ShardsLane, has_no_sample
from fulmen.data.source import Fetcher, Item, SharedSource, Source, samples_before


class Mixture(IterableDataset):
    """A mixture is training data for `DataModule` that draws from several sources in fixed shares.

    At any point of the run, each source has given its share to within one sample, and repeats nothing until it is used
    up. With `Shards` among the sources, that holds for each lane. An epoch has as many samples as all sources together,
    or `steps_per_epoch` batches, which a stream or `Shards` needs.

    Args:
        sources: `{name: dataset}`. Each is a dataset with indices, a stream, or `Shards`. A plain stream is copied and
            read whole by every rank or lane, and a resume reads it again up to its place.
        weights: `{name: number}`. They count samples, need not add up to 1, and may be 0. If a run goes on with other
            weights, they hold from there on, and each source keeps its place.

    Example:
        mixture = fulmen.Mixture({"web": web, "notes": notes}, weights={"web": 9, "notes": 1})
        data = fulmen.DataModule(mixture, batch_size=16, steps_per_epoch=1000)
    """

    def __init__(self, sources: Mapping[str, Any], weights: Mapping[str, float]) -> None:
        if not (isinstance(sources, Mapping) and sources and isinstance(weights, Mapping)):
            raise ValueError("Mixture: expected two dicts by name, as in Mixture({'web': a}, weights={'web': 1}).")
        self.sources = {str(name): source for name, source in sources.items()}
        given = {str(name): weight for name, weight in weights.items()}
        for name in given:
            if name not in self.sources:
                raise unknown(f"Mixture.weights.{name}", "source", name, self.sources)
        if missing := [name for name in self.sources if name not in given]:
            raise ValueError(f"Mixture.weights: {listing(missing)} has none. To leave a source out, give it 0.")
        for name, source in self.sources.items():
            if isinstance(source, Mixture):
                raise ValueError(f"Mixture.{name}: is a Mixture too. List its sources here, with their weights.")
            if isinstance(source, Rollouts):
                raise ValueError(
                    f"Mixture.{name}: Rollouts cannot be mixed. Have collect return the other samples too."
                )
            check_dataset(source, f"Mixture.{name}")
        numbers = {name: config.number(given[name], f"Mixture.weights.{name}", minimum=0) for name in self.sources}
        if not 0 < (total := math.fsum(numbers.values())) < math.inf:
            raise ValueError(f"Mixture.weights: they add up to {total:g}. Give at least one a positive number.")
        self.weights = {name: number / total for name, number in numbers.items()}

    @property
    def has_stream(self) -> bool:
        """Whether any source is a stream or `Shards`."""
        return any(isinstance(source, IterableDataset) for source in self.sources.values())

    def __len__(self) -> int:
        """Count the samples of an epoch."""
        if self.has_stream:
            raise TypeError("A Mixture with a stream has no length.")
        return sum(map(len, self.sources.values()))

    def __iter__(self) -> Iterator[Any]:
        """Give the samples unshuffled, and without end if there is a stream."""
        refuse_other_workers(self)
        lane = MixtureLane(self, Batching(1, 0, seed_samples=False), 0, 1, None)
        turns = itertools.count() if self.has_stream else range(len(self))
        return (lane.fetcher.samples(lane.take(1))[0] for _ in turns)


class _MixtureFetcher(Fetcher):
    """This fetcher hands each item, a pair of a source's name and that source's item, to the source's own fetcher."""

    def __init__(self, batching: Batching, fetchers: Mapping[str, Fetcher]) -> None:
        super().__init__(batching)
        self.fetchers = fetchers

    def samples(self, items: list[tuple[str, Item]]) -> list[Any]:
        fetched = {}
        for name, fetcher in self.fetchers.items():
            if own := [item for source, item in items if source == name]:
                fetched[name] = iter(fetcher.samples(own))
        return [next(fetched[name]) for name, _ in items]


class MixtureLane(Source):
    """This source is one lane's endless way through a mixture."""

    def __init__(self, mixture: Mixture, batching: Batching, lane: int, lanes: int, state: Position | None) -> None:
        self._weights = {name: weight for name, weight in mixture.weights.items() if weight}
        self._states = state["sources"] if state else {}  # A source that is left out for now keeps its place.
        if state and state["weights"] == self._weights:
            self._counts = dict(state["counts"])
        else:
            self._counts = dict.fromkeys(self._weights, 0)
        self._sources: dict[str, Source] = {}
        for name in self._weights:
            dataset, own_state = mixture.sources[name], self._states.get(name)
            endless = dataclasses.replace(batching, seed=rng.derive_seed(batching.seed, name), steps_per_epoch=1)
            if not isinstance(dataset, IterableDataset):
                self._sources[name] = IndexedLane(dataset, endless, lane, lanes, own_state)
                continue
            shards = dataset if isinstance(dataset, Shards) else WholeStream(dataset)
            # A rare source's turn may come only after hours, so it is tried at the start.
            if state is None and lane == 0 and has_no_sample(shards, endless):
                raise ValueError(f"Mixture.{name}: it has no sample. Check its path, or give it a weight of 0.")
            self._sources[name] = ShardsLane(shards, endless, lane, lanes, 0, own_state)
        self.fetcher = _MixtureFetcher(batching, {name: source.fetcher for name, source in self._sources.items()})

    def take(self, count: int) -> list[tuple[str, Item]]:
        names = list(self._choose(count))
        counts = Counter(names)
        taken = {name: iter(source.take(counts[name])) for name, source in self._sources.items()}
        self.gave_other_samples = any(source.gave_other_samples for source in self._sources.values())
        inner = {name: iter(source.names) for name, source in self._sources.items()}
        self.names = [(name, *own) if type(own := next(inner[name])) is tuple else (name, own) for name in names]
        return [(name, next(taken[name])) for name in names]

    def _choose(self, count: int) -> Iterator[str]:
        """Name the next sources by Tijdeman's rule: of those that are behind, the first to fall too far behind."""
        weights, counts = self._weights, self._counts
        margin, done = 1 / max(2, 2 * len(weights) - 2), sum(counts.values())
        for total in range(done + 1, done + count + 1):
            behind = (name for name, weight in weights.items() if weight * total - counts[name] > 0.99 * margin)
            name = min(behind, key=lambda name: (counts[name] + 1 - margin) / weights[name])
            counts[name] += 1
            yield name

    def state(self) -> Position:
        sources = self._states | {name: source.state() for name, source in self._sources.items()}
        return {"weights": self._weights, "counts": dict(self._counts), "sources": sources}


class MixtureSource(SharedSource):
    """This source serves a mixture without `Shards`. It is a single lane, which runs on from epoch to epoch."""

    kind = "a Mixture"

    def __init__(self, mixture: Mixture, batching: Batching) -> None:
        self.mixture, self.batching = mixture, batching
        self.reads_when_taking = mixture.has_stream
        self._places = range(0)  # Those of the latest `take`.

    def length(self) -> int | None:
        return sized_len(self.mixture)

    def seek(self, epoch: int, after: Position | None, is_mid_epoch: bool) -> None:
        self._lane = MixtureLane(self.mixture, self.batching, 0, 1, after["at"] if after else None)
        self.fetcher = self._lane.fetcher
        start = 0
        if after:
            start = after["samples"] if self._has_only_full_batches() else samples_before(after, len(self.mixture))
        self._places = range(start, start)

    def _has_only_full_batches(self) -> bool:
        return bool(self.batching.steps_per_epoch) or self.batching.drop_last

    def take(self, count: int) -> list[Item]:
        start = self._places.stop
        if not self._has_only_full_batches():
            count = min(count, len(self.mixture) - start % len(self.mixture))
        self._places = range(start, start + count)
        items = self._lane.take(count)
        self.gave_other_samples, self.names = self._lane.gave_other_samples, self._lane.names
        return items

    def place_of(self, row: int) -> Place:
        return (self._places.start + row,)

    def state(self) -> Position:
        return {"samples": self._places.stop, "at": self._lane.state()}

    def left_after(self, position: Position) -> int | None:
        if self._has_only_full_batches():
            return None
        return -samples_before(position, len(self.mixture)) % len(self.mixture)


def with_only_sources(position: Position, names: Collection[str], sample_count: int | None) -> Position:
    """Return the position for another mixture, in which the named sources keep their places and the others begin."""

    def of_lane(state: Position | None) -> Position | None:
        return state and {**state, "sources": {name: one for name, one in state["sources"].items() if name in names}}

    if "lanes" not in position:
        return {**position, "at": of_lane(position["at"]), "samples": 0, "sample_count": sample_count}
    lanes = [{**lane, "at": of_lane(lane["at"])} for lane in position["lanes"]]
    return {**position, "lanes": lanes, "shards": {n: one for n, one in position["shards"].items() if n in names}}
