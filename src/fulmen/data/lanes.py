"""`LaneLoader` gives the batches of `Shards`, or of a `Mixture` that has some.

The data is dealt to lanes, the lanes to ranks, and a rank's lanes to its workers. Each batch comes from one lane,
and a rank's lanes take turns. Ranks tell each other where their lanes stand, so any number of them can resume.
Under `global_batch_size` there is one lane for each pass.
"""

import dataclasses
import heapq
from collections import ChainMap
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from fulmen._support import messages
from fulmen._support.ranks import Ranks
from fulmen.data.batch_loader import BatchLoader, OpenBatches
from fulmen.data.batching import Batching, even_share
from fulmen.data.fingerprints import warn_of_unrepeatable
from fulmen.data.loader import LoadedBatch, Position
from fulmen.data.mixture import Mixture, MixtureLane
from fulmen.data.origins import Origins
from fulmen.data.passes import Passes
from fulmen.data.processes import read_in_one_worker
from fulmen.data.shards import Shards
from fulmen.data.shards_lane import ShardsLane
from fulmen.data.source import Source

_LANES_PER_RANK = (8, 12, 10, 6, 4, 9, 7, 5, 3, 2)  # By preference: workers divide even numbers better.
_EVEN_ENOUGH = 0.85
_FEW_SHORT_BATCHES = 0.1


class _Pass(NamedTuple):
    """`_Pass` holds what one lane adds to a batch. Without `global_batch_size`, a rank's batch is one of these."""

    number: int
    lane: int
    data: Any
    state: Position  # The lane's, after this pass.
    origins: Origins


def shards_in(dataset: object) -> dict[str, Shards]:
    """Return the `Shards` of a mixture by name, or the dataset itself under the name "" if it is `Shards`."""
    sources = dataset.sources if isinstance(dataset, Mixture) else {"": dataset}
    return {name: source for name, source in sources.items() if isinstance(source, Shards)}


def count_lanes(shard_counts: Sequence[int], ranks: int) -> int:
    """Choose several lanes for each rank, so that workers can help, if all then get about as many shards."""

    def is_even(lanes: int) -> bool:
        return all(lanes <= count and count >= _EVEN_ENOUGH * lanes * -(-count // lanes) for count in shard_counts)

    return next(filter(is_even, (ranks * count for count in _LANES_PER_RANK)), ranks)


@dataclasses.dataclass
class _Reader(IterableDataset):
    """A reader gives the batches of one worker's lanes. Where a lane ends, it gives a filler without data."""

    dataset: Shards | Mixture
    batching: Batching
    epoch: int
    states: list[Position]  # Those of all lanes.
    lanes: Sequence[int]

    def __iter__(self) -> Iterator[LoadedBatch]:
        batching, turns = self.batching, _turns(self.states, self.lanes)
        sources = {lane: self._source(lane) for lane in self.lanes}
        while turns:
            given, lane = heapq.heappop(turns)
            items = sources[lane].take(batching.batch_size)
            if not items or (batching.drop_last and len(items) < batching.batch_size):
                yield LoadedBatch(None, True, {})
                continue
            heapq.heappush(turns, (given + 1, lane))
            origins = Origins(sources[lane].names)
            data = sources[lane].fetcher.named_batch(items, (self.epoch, lane, given), origins)
            state = {"batches": given + 1, "at": sources[lane].state()}
            yield LoadedBatch(data, False, state, None, sources[lane].gave_other_samples, {None: origins})

    def _source(self, lane: int) -> Source:
        if isinstance(self.dataset, Mixture):
            return MixtureLane(self.dataset, self.batching, lane, len(self.states), self.states[lane]["at"])
        return ShardsLane(self.dataset, self.batching, lane, len(self.states), self.epoch, self.states[lane]["at"])


def _turns(states: Sequence[Position], lanes: Sequence[int]) -> list[tuple[int, int]]:
    """Return a heap of (batches given, lane): the lane that has given the fewest is next."""
    return sorted((states[lane]["batches"], lane) for lane in lanes)


class LaneLoader(BatchLoader):
    """In this loader each rank reads only its own lanes."""

    stands_for_ranks: int | None = None  # It is set if the passes stand for the batches of that many ranks.

    def __init__(self, dataset: Shards | Mixture, batching: Batching) -> None:
        super().__init__(dataset, batching)
        self._identities = {name: shards.identity for name, shards in shards_in(dataset).items()}
        self._ranks = Ranks.joined() if batching.replicas > 1 else Ranks(1)
        self.kind = "a Mixture with Shards" if isinstance(dataset, Mixture) else "Shards"
        if batching.steps_per_epoch:
            self.kind += " under steps_per_epoch"

    @property
    def sample_count(self) -> None:
        return None

    def changes_since(self, position: Position) -> list[str]:
        """Describe the changes as any loader does, but refuse another list of shards."""
        if self.understands(position):
            self._refuse_other_lists(position)
        return super().changes_since(position)

    def _changed_lists(self, position: Position) -> list[str]:
        return [name for name, now in self._identities.items() if position["shards"].get(name, now) != now]

    def _refuse_other_lists(self, position: Position) -> None:
        if changed := self._changed_lists(position):
            name = changed[0]
            raise ValueError(
                f"{f'Mixture.{name}' if name else 'Shards'}: the checkpoint's run read {position['shards'][name]}, and "
                f"this list has {self._identities[name]}. Pass the same list in the same order (sort it), or start a "
                "new run."
            )

    def _batches_behind_at_new_size(self, position: Position) -> int:
        return position["batches"]

    def _can_stay_open(self) -> bool:
        return bool(self.batching.steps_per_epoch)

    def _is_unchanged(self, kept: OpenBatches) -> bool:
        return all(self._ranks.exchange(super()._is_unchanged(kept)))  # Opening needs all ranks.

    def _open(self, epoch: int, after: Position | None, is_mid_epoch: bool, count: int | None) -> Iterator[LoadedBatch]:
        batching, is_endless = self.batching, bool(self.batching.steps_per_epoch)
        if any(theirs != self._identities for theirs in self._ranks.exchange(self._identities)):
            raise ValueError("Shards: the ranks have different lists. Give each the whole list, sorted.")
        if after and is_mid_epoch:
            self._refuse_other_lists(after)
        lanes = self._number_of_lanes(after)
        if after and (is_mid_epoch or is_endless) and not self._changed_lists(after):
            # The lanes' places mean something only in the order that they had.
            states, batching = after["lanes"], dataclasses.replace(batching, shuffle=after["shuffle"])
        else:
            states = [{"batches": 0, "at": None} for _ in range(lanes)]
        return self._batches(batching, 0 if is_endless else epoch, states)

    def _number_of_lanes(self, after: Position | None) -> int:
        """Return the number that the run began with, and warn if it does not suit the ranks or the passes now."""
        batching = self.batching
        if after:
            lanes = len(after["lanes"])
        elif batching.global_batch_size and not self.stands_for_ranks:
            lanes = batching.passes
        else:
            counts = [len(shards.items) for shards in shards_in(self._dataset).values()]
            lanes = count_lanes(counts, self.stands_for_ranks or batching.replicas)
        if batching.global_batch_size and lanes != batching.passes:
            messages.warn_once(
                f"Shards: the run began with {lanes} lanes, and now has {batching.passes} passes. No sample is lost or "
                "repeated, but their order now depends on the number of ranks."
            )
        if lanes < (readers := min(batching.replicas, batching.passes)):
            messages.warn_once(f"Shards: the run began with {lanes} lanes, so {readers - lanes} rank(s) get no data.")
        return lanes

    def _batches(self, batching: Batching, epoch: int, states: list[Position]) -> Iterator[LoadedBatch]:
        """Give this rank's batches, and fillers once its lanes have ended, until all ranks' lanes have."""
        settings = {"shards": self._identities, "shuffle": batching.shuffle}
        filler: list[Any] = []
        short = total = 0
        for passes, moves in self._with_moves(self._own_passes(batching, epoch, states)):
            if not any(moves):
                break
            moved, batches = dict(ChainMap(*moves)), [one.data for one in passes]
            states = [moved.get(lane, state) for lane, state in enumerate(states)]
            # Outside passes a filler may move its rank's buffers, so a resumed run must get the same one.
            if not all(moves) and not (filler and batching.global_batch_size):
                first_with_data = next(rank for rank, theirs in enumerate(moves) if theirs)
                filler = self._ranks.broadcast(batches[:1], source=first_with_data)
            total += 1
            if len(moved) < min(batching.passes, len(states)):
                short += 1
            data = Passes([one.number for one in passes], batches or filler)
            position = {"lanes": states, **settings}
            is_in_passes = bool(batching.global_batch_size)
            origins = {one.number if is_in_passes else None: one.origins for one in passes}
            yield LoadedBatch(data if is_in_passes else data.batches[0], not passes, position, origins=origins)
        self._judge_epoch(short, total)

    def _judge_epoch(self, short: int, total: int) -> None:
        if not (total or self.batching.is_training):
            which = f"the set {self.name!r}" if self.name else "the data to evaluate"
            raise ValueError(f"Shards: {which} has no sample. Check its files and read.")
        if self.batching.is_training and short > max(2, _FEW_SHORT_BATCHES * total):
            messages.warn_once(
                f"Shards: in {short} of this epoch's {total} batches some lanes had run out of data, so those updates "
                "were short. Use more shards, of like sizes, or steps_per_epoch.",
                topic="short updates",
            )

    def _with_moves(self, own: Iterator[list[_Pass]]) -> Iterator[tuple[list[_Pass], list[dict[int, Position]]]]:
        """Add every rank's new lane states to each batch. The next one is read while they travel, so no rank idles."""
        # Under steps_per_epoch that batch may be the next epoch's, whose hooks must come before its collate_fn.
        ahead, reads_ahead = None, self._ranks.size > 1 and not self.batching.steps_per_epoch
        while True:
            passes = next(own, []) if ahead is None else ahead
            wait_for_moves = self._ranks.start_exchange({one.lane: one.state for one in passes})
            ahead = next(own, []) if reads_ahead else None
            yield passes, wait_for_moves()

    def _own_passes(self, batching: Batching, epoch: int, states: list[Position]) -> Iterator[list[_Pass]]:
        """Give this rank's passes of one batch after another."""
        numbers = even_share(batching.passes, batching.rank, batching.replicas)
        has_lane_per_pass = bool(batching.global_batch_size) and len(states) == batching.passes
        if has_lane_per_pass or not numbers:
            lanes = numbers
        else:
            lanes = range(batching.rank, len(states), min(batching.replicas, batching.passes))
        # Each worker has a DataLoader of its own: one for all would take from them in its order, not in the lanes'.
        workers = min(max(1, batching.num_workers), len(lanes))
        readers = [_Reader(self._dataset, batching, epoch, states, lanes[first::workers]) for first in range(workers)]
        opened = [read_in_one_worker(reader, batching, (epoch, number)) for number, reader in enumerate(readers)]
        turns, passes, latest = _turns(states, lanes), list[_Pass](), 0
        while turns:
            given, lane = heapq.heappop(turns)
            loaded = next(opened[lanes.index(lane) % workers])
            if loaded.is_after_other_samples:
                warn_of_unrepeatable()
            if not loaded.is_filler:
                heapq.heappush(turns, (given + 1, lane))
                number = lane if has_lane_per_pass else numbers[len(passes)]
                assert loaded.origins is not None
                passes.append(_Pass(number, lane, loaded.data, loaded.position, loaded.origins[None]))
                latest = given
            if passes and (len(passes) == len(numbers) or not turns or (has_lane_per_pass and turns[0][0] > latest)):
                yield passes
                passes = []
