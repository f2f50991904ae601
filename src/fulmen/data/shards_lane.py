"""This source is one lane's way through `Shards`."""

import contextlib
import dataclasses
import itertools
import random
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from fulmen._support import rng
from fulmen.data.batching import Batching
from fulmen.data.fingerprints import fingerprint
from fulmen.data.loader import Position
from fulmen.data.shards import Shards
from fulmen.data.source import Fetcher, Source

_SAMPLES_PER_SEED = 16


class _Read(NamedTuple):
    """`_Read` holds a sample, and where it was read."""

    shard: int  # Its number among the lane's shards.
    offset: int
    sample: Any
    name: tuple[int | str, ...] = ()  # The shard's, and the sample's position in it.


class ShardsLane(Source):
    """A lane reads its shards in turn. It shuffles in blocks, because a block can be read again after a resume.

    Under `steps_per_epoch` it never ends, and `epoch` is 0. Its state has these keys:

        pass, block: The numbers of the current pass, and of the current block in it.
        shard, offset: Where that block begins.
        size, given: How many samples the block has, and how many of them have been taken.
        spent: The block's shards that need not be opened again, with their numbers of samples in it.
        first: The fingerprint of the first samples of the shard in which the block begins.
    """

    def __init__(
        self, shards: Shards, batching: Batching, lane: int, lanes: int, epoch: int, state: Position | None
    ) -> None:
        self.shards, self.batching, self.lane, self.lanes, self.epoch = shards, batching, lane, lanes, epoch
        self.fetcher = Fetcher(batching)
        self._size = max(1, shards.shuffle_buffer) if batching.shuffle else 1  # It holds from the next block on.
        beginning: Position = {
            "pass": 0,
            "block": 0,
            "shard": 0,
            "offset": 0,
            "given": 0,
            "spent": {},
            "size": self._size,
        }
        self._start: Position = state or beginning
        self._given: int = state["given"] if state else 0
        self._in_block = Counter[int]()  # How many samples each shard has in the block.
        self._left = Counter[int]()  # How many of those have not been taken.
        self._upcoming: list[_Read] = []  # What has been read of the next block.
        self._firsts: dict[int, str | None] = {self._start["shard"]: self._start.get("first")}  # Of this pass's shards.
        self._own = batching.own_generators(getattr(shards, "read", None))
        self._samples = self._passes()

    def take(self, count: int) -> list[Any]:
        taken = list(itertools.islice(self._samples, count))
        self.names = [read.name for read in taken]
        return [read.sample for read in taken]

    def state(self) -> Position:
        start = {**self._start, "first": self._firsts.get(self._start["shard"])}
        if not self._in_block:
            return start
        still_read = self._upcoming[0].shard if self._upcoming else None
        spent = {
            str(shard): count
            for shard, count in self._in_block.items()
            if not self._left[shard] and shard != still_read
        }
        return {**start, "given": self._given, "spent": spent}

    def _passes(self) -> Iterator[_Read]:
        """Give the samples of one pass, or under `steps_per_epoch` of one pass after another."""
        empty = 0
        while empty <= self.lanes:
            empty += 1
            for read in self._blocks():
                empty = 0
                yield read
            if not self.batching.steps_per_epoch:
                return
            self._firsts = {}
            self._begin({"pass": self._start["pass"] + 1, "block": 0, "shard": 0, "offset": 0})
        raise ValueError(f"A source has no sample: {self.shards.identity}, the first being {self.shards.items[0]!r}.")

    def _begin(self, start: dict[str, int]) -> None:
        self._start = {**self._start, **start, "given": 0, "spent": {}, "size": self._size}
        self._given, self._in_block = 0, Counter()

    def _blocks(self) -> Iterator[_Read]:
        """Give a pass's samples. For each that leaves, one is read for the next block, which spreads the work."""
        source, self._upcoming = self._read(self._start), []
        while block := [*self._upcoming, *itertools.islice(source, self._start["size"] - len(self._upcoming))]:
            self._in_block = Counter(read.shard for read in block)
            if len(block) > 1:
                place = (self.epoch, self.lane, self._start["pass"], self._start["block"])
                random.Random(rng.derive_seed(self.batching.seed, *place)).shuffle(block)
            del block[len(block) - self._given :]
            self._left, self._upcoming = Counter(read.shard for read in block), []
            while block:
                read, self._given = block.pop(), self._given + 1
                self._left[read.shard] -= 1
                if len(self._upcoming) < self._size:
                    self._upcoming += itertools.islice(source, 1)
                if not block:
                    shard, offset = self._upcoming[0][:2] if self._upcoming else (len(self.shards.items), 0)
                    self._begin({"block": self._start["block"] + 1, "shard": shard, "offset": offset})
                yield read

    def _read(self, start: Position) -> Iterator[_Read]:
        """Read the pass from a block's start on. A spent shard gives placeholders, which keep the block's order."""
        indices, first, stride = self._share(start["pass"])
        for shard in range(start["shard"], len(indices)):
            offset = start["offset"] if shard == start["shard"] else 0
            if str(shard) in start["spent"]:
                yield from itertools.repeat(_Read(shard, offset, None), start["spent"][str(shard)])
                continue
            samples = self._seeded(shard, indices[shard], self.epoch + start["pass"])
            name = self.shards.name_of(indices[shard])
            for at, sample in enumerate(itertools.islice(samples, first + offset * stride, None, stride), offset):
                yield _Read(shard, at, sample, (*name, first + at * stride))

    def _share(self, number: int) -> tuple[list[int], int, int]:
        """Return a pass's shards, and the start and step of its samples in them. Each pass takes the next lane's."""
        count, seed, slot = len(self.shards.items), self.batching.seed, (self.lane + number) % self.lanes
        order = list(range(count))
        if self.batching.shuffle:
            random.Random(rng.derive_seed(seed, "shards", self.epoch)).shuffle(order)
        if count < self.lanes:
            return [order[slot % count]], slot // count, len(range(slot % count, self.lanes, count))
        own = order[slot :: self.lanes]
        if self.batching.shuffle:
            random.Random(rng.derive_seed(seed, "shards", self.lane, number)).shuffle(own)
        return own, 0, 1

    def _seeded(self, shard: int, index: int, number: int) -> Iterator[Any]:
        """Read one shard. What `read` draws depends on the place in it alone, however the lanes take turns."""
        source = None
        for chunk in itertools.count():
            self.batching.seed_for("shard", number, index, chunk)
            found: list[Any] = []
            try:
                with self._own.set_aside() if self._own else contextlib.nullcontext():
                    self._own.seed(self.batching.seed, number, index, chunk)
                    source = iter(self.shards.open(index, number)) if source is None else source
                    found.extend(itertools.islice(source, _SAMPLES_PER_SEED))
            except Exception as error:
                item = self.shards.items[index]
                failure = RuntimeError(f"Reading shard {item!r:.300} failed: {type(error).__name__}: {error}")
                failure.add_note(f"This came from reading its sample {chunk * _SAMPLES_PER_SEED + len(found)}.")
                raise failure from error
            if not chunk and self.batching.is_training and self.batching.seed_samples:
                before, self._firsts[shard] = self._firsts.get(shard), fingerprint(found)
                self.gave_other_samples |= before not in (None, self._firsts[shard])
            yield from found
            if len(found) < _SAMPLES_PER_SEED:
                return


def has_no_sample(shards: Shards, batching: Batching) -> bool:
    """Look for a first sample in any of the shards."""
    once = dataclasses.replace(batching, shuffle=False, steps_per_epoch=None)
    return not ShardsLane(shards, once, 0, 1, 0, None).take(1)
