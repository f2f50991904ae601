"""Batches of `Shards`, or of a `Mixture` that has some.

The data is dealt to lanes, the lanes to ranks, and a rank's lanes to its workers. Each batch comes from one lane,
and a rank's lanes take turns. Ranks tell each other where their lanes stand, so any number of them can resume.
Under `global_batch_size` there is one lane for each pass.
"""

import dataclasses
import heapq
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch.utils.data import IterableDataset

from fulmen._support import messages
from fulmen._support.compare import digest
from fulmen._support.ranks import Ranks
from fulmen.data.batching import Batching, BatchLoader, LoadedBatch, even_share
from fulmen.data.mixture import Mixture, MixtureLane
from fulmen.data.passes import Passes
from fulmen.data.shards import Shards, ShardsLane

_LANES_PER_RANK = (8, 12, 10, 6, 4, 9, 7, 5, 3, 2)  # By preference: workers divide even numbers better.
_EVEN_ENOUGH = 0.85
_FEW_SHORT_BATCHES = 0.1
_Found = list[tuple[int, int, LoadedBatch]]  # One rank's passes of a batch: (number, lane, batch).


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
        self.source = vars(self).pop("dataset")  # Under that name, Lightning would warn that the loader has a length.
        self._identities = {name: shards.identity for name, shards in shards_in(dataset).items()}
        self._location = digest([shards.location for shards in shards_in(dataset).values()])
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
        if position["location"] != self._location and position["shards"] == self._identities:
            messages.warn(
                "Shards: the files have the same names, and are in another folder now. The run goes on from its place "
                "in them. If they are another corpus, start a new run."
            )
        return position

    def _batches_behind(self, position: dict[str, Any]) -> int:
        return position["batches"]

    def _open(self, epoch: int, after: dict[str, Any] | None, is_mid_epoch: bool) -> Iterator[LoadedBatch]:
        ranks, is_endless = self.batching.replicas, bool(self.batching.steps_per_epoch)
        if any(theirs != self._identities for theirs in self._ranks.exchange(self._identities)):
            raise ValueError("Shards: the ranks have different lists. Give each the whole list, sorted.")
        counts = [len(shards.items) for shards in shards_in(self.source).values()]
        batching, in_passes = self.batching, bool(self.batching.global_batch_size)
        lanes = len(after["lanes"]) if after else batching.passes if in_passes else count_lanes(counts, ranks)
        if in_passes and lanes != batching.passes:
            messages.warn_once(
                f"Shards: the run began with {lanes} lanes, and now has {batching.passes} passes. No sample is lost or "
                "repeated, but their order now depends on the number of ranks."
            )
        if lanes < (readers := min(ranks, batching.passes)):
            messages.warn_once(f"Shards: the run began with {lanes} lanes, so {readers - lanes} rank(s) get no data.")
        states = [{"batches": 0, "at": None}] * lanes
        if after and (is_mid_epoch or is_endless):  # The lanes' places mean something only in the order that they had.
            states, batching = after["lanes"], dataclasses.replace(batching, shuffle=after["shuffle"])
        batches = self._of_all_ranks(batching, 0 if is_endless else epoch, states)
        self._endless = batches if is_endless else None
        return batches

    def _of_all_ranks(self, batching: Batching, epoch: int, states: list[Any]) -> Iterator[LoadedBatch]:
        mine, spare, short, total = self._of_this_rank(batching, epoch, states), None, 0, 0
        settings = {"shards": self._identities, "location": self._location, "shuffle": batching.shuffle}
        for found, moves in self._with_moves(mine):
            if not any(moves):
                break
            moved, batches = dict(ChainMap(*moves)), [loaded.batch for *_, loaded in found]
            states = [moved.get(lane, state) for lane, state in enumerate(states)]
            # Outside passes, a filler's shape decides what its rank draws next, so a resume must get the same one.
            if not all(moves) and (spare is None or not batching.global_batch_size):
                spare = self._ranks.broadcast(batches[:1], source=list(map(bool, moves)).index(True))
            short, total = short + (len(moved) < min(batching.passes, len(states))), total + 1
            passes = Passes([number for number, *_ in found], batches or spare or [])
            batch = passes if batching.global_batch_size else passes.batches[0]
            yield LoadedBatch(batch, not found, {"lanes": states, **settings})
        if not (total or batching.is_training):
            which = f"the set {self.name!r}" if self.name else "the data to evaluate"
            raise ValueError(f"Shards: {which} has no sample. Check its files and read.")
        if batching.is_training and short > max(2, _FEW_SHORT_BATCHES * total):
            messages.warn_once(
                f"Shards: in {short} of this epoch's {total} batches some lanes had run out of data, so those updates "
                "were short. Use more shards, of like sizes, or steps_per_epoch.",
                topic="short updates",
            )

    def _with_moves(self, mine: Iterator[_Found]) -> Iterator[tuple[_Found, list[dict[int, Any]]]]:
        """With every rank's new places. The next batch is read while they travel, so no rank idles for the answer."""
        # Under steps_per_epoch that batch may be the next epoch's, whose hooks must come before its collate_fn.
        ahead, reads_ahead = None, self._ranks.size > 1 and not self.batching.steps_per_epoch
        while True:
            found = next(mine, []) if ahead is None else ahead
            moves = self._ranks.start_exchange({lane: loaded.position for _, lane, loaded in found})
            ahead = next(mine, []) if reads_ahead else None
            yield found, moves()

    def _of_this_rank(self, batching: Batching, epoch: int, states: list[Any]) -> Iterator[_Found]:
        passes = even_share(batching.passes, batching.rank, batching.replicas)
        has_lane_per_pass = bool(batching.global_batch_size) and len(states) == batching.passes
        readers = min(batching.replicas, batching.passes)
        lanes = passes if has_lane_per_pass or not passes else range(batching.rank, len(states), readers)
        count = max(1, min(batching.num_workers, len(lanes)))
        # A loader for each worker: one for all would take from them in its own order, not in the lanes'.
        groups = [lanes[worker::count] for worker in range(count) if lanes]
        sources = [self._in_one_worker(_Reader(self.source, batching, epoch, states, group)) for group in groups]
        turns, found, last = _turns(states, lanes), _Found(), 0
        while turns:
            given, lane = heapq.heappop(turns)
            if not (loaded := next(sources[lanes.index(lane) % count])).is_filler:
                heapq.heappush(turns, (given + 1, lane))
                found.append((lane if has_lane_per_pass else passes[len(found)], lane, loaded))
                last = given
            if found and (len(found) == len(passes) or not turns or (has_lane_per_pass and turns[0][0] > last)):
                yield found
                found = []
