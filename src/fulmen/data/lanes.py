"""Batches of `Shards`, or of a `Mixture` that has some.

The data is dealt to lanes, the lanes to ranks, and a rank's lanes to its workers. Each batch comes from one lane,
and a rank's lanes take turns. Ranks tell each other where their lanes stand, so any number of them can resume.
"""

import heapq
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch.utils.data import IterableDataset

from fulmen._support import messages
from fulmen._support.ranks import Ranks
from fulmen.data.batching import Batching, BatchLoader, LoadedBatch
from fulmen.data.mixture import Mixture, MixtureLane
from fulmen.data.shards import Shards, ShardsLane

_LANES_PER_RANK = (8, 12, 10, 6, 4, 9, 7, 5, 3, 2)  # By preference: workers divide even numbers better.
_EVEN_ENOUGH = 0.85
_FEW_SHORT_BATCHES = 0.1


def shards_in(dataset: object) -> dict[str, Shards]:
    sources = dataset.sources if isinstance(dataset, Mixture) else {"": dataset}
    return {name: source for name, source in sources.items() if isinstance(source, Shards)}


def count_lanes(shard_counts: Sequence[int], ranks: int) -> int:
    """Several for each rank, so that workers can help, if all get about as many shards. The workers have no say."""

    def is_even(lanes: int) -> bool:
        return all(lanes <= count >= _EVEN_ENOUGH * lanes * -(-count // lanes) for count in shard_counts)

    return next(filter(is_even, (ranks * count for count in _LANES_PER_RANK)), ranks)


class _Reader(IterableDataset):
    """Some lanes' batches. The lane that has given the fewest is next. A lane's end is a batch of None."""

    def __init__(self, dataset: Any, batching: Batching, epoch: int, states: list[Any], lanes: Sequence[int]) -> None:
        self.dataset, self.batching, self.epoch, self.states, self.lanes = dataset, batching, epoch, states, lanes

    def __iter__(self) -> Iterator[LoadedBatch]:
        kind, batching = MixtureLane if isinstance(self.dataset, Mixture) else ShardsLane, self.batching
        readers, turns = {}, _turns(self.states, self.lanes)
        for lane in self.lanes:
            readers[lane] = kind(self.dataset, batching, lane, len(self.states), self.epoch, self.states[lane]["at"])
        while turns:
            given, lane = heapq.heappop(turns)
            samples = readers[lane].take(batching.batch_size, range(batching.batch_size))
            if len(samples) < (batching.batch_size if batching.drop_last else 1):
                yield LoadedBatch(None, True, {})
                continue
            heapq.heappush(turns, (given + 1, lane))
            batch = batching.collate(samples, self.epoch, lane, given)
            yield LoadedBatch(batch, False, {"batches": given + 1, "at": readers[lane].state()})


def _turns(states: Sequence[Mapping[str, Any]], lanes: Sequence[int]) -> list[tuple[int, int]]:
    return sorted((states[lane]["batches"], lane) for lane in lanes)


class LaneLoader(BatchLoader):
    def __init__(self, dataset: Any, batching: Batching, current_epoch: Callable[[], int]) -> None:
        super().__init__(dataset, batching, current_epoch)
        self._identities = {name: shards.identity for name, shards in shards_in(dataset).items()}
        self._ranks = Ranks(batching.replicas)
        self.kind = "a Mixture with Shards" if isinstance(dataset, Mixture) else "Shards"
        self.kind += " under steps_per_epoch" * bool(batching.steps_per_epoch)

    def __len__(self) -> int:
        if not self.batching.steps_per_epoch:
            raise TypeError("Shards have no length.")
        return self.batching.steps_per_epoch

    def _adapted(self, position: dict[str, Any]) -> dict[str, Any]:
        for name, identity in self._identities.items():
            if (before := position["shards"].get(name, identity)) != identity:
                raise ValueError(
                    f"{f'Mixture.{name}' if name else 'Shards'}: the checkpoint's run read {before}, and this list "
                    f"has {identity}. Pass the same list in the same order (sort it), or start a new run."
                )
        return position

    def _batches_behind(self, position: dict[str, Any]) -> int:
        return position["batches"]

    def _open(self, epoch: int, after: dict[str, Any] | None, is_mid_epoch: bool) -> Iterator[LoadedBatch]:
        ranks, is_endless = self.batching.replicas, bool(self.batching.steps_per_epoch)
        if any(theirs != self._identities for theirs in self._ranks.exchange(self._identities)):
            raise ValueError("Shards: the ranks have different lists. Give each the whole list, sorted.")
        counts = [len(shards.items) for shards in shards_in(self.dataset).values()]
        lanes = len(after["lanes"]) if after else count_lanes(counts, ranks)
        if lanes < ranks:
            messages.warn_once(f"Shards: the run began with {lanes} lanes, so {ranks - lanes} rank(s) get no data.")
        states = after["lanes"] if after and (is_mid_epoch or is_endless) else [{"batches": 0, "at": None}] * lanes
        batches = self._of_all_ranks(0 if is_endless else epoch, states)
        self._endless = batches if is_endless else None
        return batches

    def _of_all_ranks(self, epoch: int, states: list[Any]) -> Iterator[LoadedBatch]:
        mine, short, total = self._of_this_rank(epoch, states), 0, 0
        while True:
            lane, loaded = next(mine, (None, None))
            moves = self._ranks.exchange(loaded and (lane, loaded.position))
            if not any(moves):
                break
            moved, batch = dict(filter(None, moves)), loaded and loaded.batch
            states = [moved.get(lane, state) for lane, state in enumerate(states)]
            if not all(moves):  # A filler must be the same after a resume, as its shape decides what the step draws.
                spare = self._ranks.broadcast(batch, source=list(map(bool, moves)).index(True))
                batch, short = batch if loaded else spare, short + 1
            total += 1
            yield LoadedBatch(batch, loaded is None, {"lanes": states, "shards": self._identities})
        if self.batching.is_training and short > max(2, _FEW_SHORT_BATCHES * total):
            messages.warn_once(
                f"Shards: in {short} of this epoch's {total} batches some ranks had run out of data, so those updates "
                "were short. Use more shards, of like sizes, or steps_per_epoch.",
                topic="short updates",
            )

    def _of_this_rank(self, epoch: int, states: list[Any]) -> Iterator[tuple[int, LoadedBatch]]:
        batching = self.batching
        lanes = range(batching.rank, len(states), batching.replicas)
        count = max(1, min(batching.num_workers, len(lanes)))
        # A loader for each worker: one for all would take from them in its own order, not in the lanes'.
        readers = [_Reader(self.dataset, batching, epoch, states, lanes[worker::count]) for worker in range(count)]
        sources, turns = list(map(self._in_one_worker, readers)), _turns(states, lanes)
        while turns:
            given, lane = heapq.heappop(turns)
            if not (loaded := next(sources[lanes.index(lane) % count])).is_filler:
                heapq.heappush(turns, (given + 1, lane))
                yield lane, loaded
