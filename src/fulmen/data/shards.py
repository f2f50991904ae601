"""A stream in parts that are read in parallel, and one lane's way through them."""

import copy
import dataclasses
import functools
import itertools
import os
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset, get_worker_info

from fulmen._support import config, messages, rng
from fulmen._support.batch import fields_of
from fulmen._support.compare import digest
from fulmen.data import hugging_face
from fulmen.data.batching import ADVICE, Batching

_SAMPLES_PER_SEED = 16


class Shards(IterableDataset):
    """A stream for `DataModule` whose parts are read in parallel, by ranks and workers, and which resumes exactly.

    Args:
        source: A list, of files for example, or a Hugging Face `IterableDataset`.
        read: For a list: `read(item)` yields one item's samples, the same ones at every call.
        shuffle_buffer: How many samples each lane shuffles at a time.
    """

    def __init__(
        self, source: Any, read: Callable[[Any], Iterable[Any]] | None = None, *, shuffle_buffer: int = 0
    ) -> None:
        self.shuffle_buffer = config.whole_number(shuffle_buffer, "Shards.shuffle_buffer", minimum=0)
        if hugging_face.is_stream(source):
            if read is not None:
                raise ValueError("Shards.read: a Hugging Face stream reads itself. Use its .map, and leave read out.")
            if hugging_face.is_split_by_node(source):
                raise ValueError(f"Shards.source: the stream has been split by node. {ADVICE}")
            self.items: list[Any] = list(range(source.num_shards))
            self.read: Callable[[Any], Iterable[Any]] = functools.partial(source.shard, source.num_shards)
            if source.num_shards > 1 and (steps := hugging_face.steps_across_shards(source)):
                self.items, self.read = [source], copy.deepcopy
                messages.info(
                    f"Shards: with {steps[0]} the stream counts as one shard, which every lane reads. It is faster to "
                    "choose files than to skip or take, and to use fulmen.Mixture than to interleave."
                )
            names: list[Any] = [source.num_shards, *hugging_face.files_of(source)]
        elif isinstance(source, str | os.PathLike | IterableDataset | set | dict) or not isinstance(source, Iterable):
            raise ValueError(
                f"Shards.source: expected a list or a Hugging Face IterableDataset, got {type(source).__name__}. For a "
                "folder, pass sorted(Path(folder).glob('*.jsonl'))."
            )
        elif not callable(read):
            raise ValueError("Shards.read: a list needs a function that yields one item's samples. Pass read=...")
        else:
            self.items, self.read = list(source), read
            names = self.items
        if not self.items:
            raise ValueError("Shards.source: the list is empty. Check its path and its pattern.")
        self.identity = f"{len(self.items)} shards with hash {digest(_name_of(names, 2))[:8]}"
        self.location = digest(_name_of(names, 0))

    def __iter__(self) -> Iterator[Any]:
        """All samples, in the list's order."""
        refuse_other_workers(self)
        return (sample for item in self.items for sample in self.read(item))

    def _open(self, index: int, number: int) -> Iterable[Any]:
        samples = self.read(self.items[index])
        if isinstance(samples, str | bytes | dict) or hasattr(samples, "columns"):
            raise ValueError(f"read returned a {type(samples).__name__}. It must yield the samples, one by one.")
        return samples

    def _is_empty(self, batching: Batching) -> bool:
        once = dataclasses.replace(batching, shuffle=False, steps_per_epoch=None)
        return not ShardsLane(self, once, 0, 1, 0, None).take(1, [0])


class WholeStream(Shards):
    """Any other stream, as a single shard. Lanes read copies, as reading may move it on."""

    def __init__(self, stream: Any) -> None:
        self.items, self.shuffle_buffer, self.identity = [stream], 0, "a stream"

    def _open(self, index: int, number: int) -> Iterable[Any]:
        stream = copy.deepcopy(self.items[index])
        if hasattr(stream, "set_epoch"):
            stream.set_epoch(number)
        return stream


def refuse_other_workers(stream: object) -> None:
    if (worker := get_worker_info()) and worker.num_workers > 1:
        raise ValueError(f"Every worker would read all of this {type(stream).__name__}. Give it to fulmen.DataModule.")


def _name_of(item: object, parts: int) -> object:
    """A corpus may move, so only the last `parts` of a path count; 0 for all."""
    if isinstance(item, str | os.PathLike):
        return os.fspath(item).split("/")[-parts:]
    if isinstance(item, range | slice):
        return repr(item)
    return [_name_of(field, parts) for _, field in fields_of(item)] or item


class _Read(NamedTuple):
    shard: int  # Among the lane's.
    offset: int
    sample: Any


class ShardsLane:
    """One lane's samples. They are shuffled in blocks, because a block can be read again after a resume."""

    def __init__(
        self, shards: Shards, batching: Batching, lane: int, lanes: int, epoch: int, state: dict[str, Any] | None
    ) -> None:
        """Under `steps_per_epoch` it is endless, and `epoch` is 0."""
        self.shards, self.batching, self.lane, self.lanes, self.epoch = shards, batching, lane, lanes, epoch
        self._size = max(1, shards.shuffle_buffer) if batching.shuffle else 1  # Of the blocks that begin from now on.
        self._start = state or {
            "pass": 0,
            "block": 0,
            "shard": 0,
            "offset": 0,
            "given": 0,
            "spent": {},
            "size": self._size,
        }
        self._given = self._start["given"]
        self._in_block, self._left = Counter[int](), Counter[int]()  # Samples, by shard.
        self._upcoming: list[_Read] = []
        self._samples = self._passes()

    def take(self, count: int, rows: Sequence[int]) -> list[Any]:
        """Move on by `count` samples, and return these of them, as far as there are any."""
        found = list(itertools.islice(self._samples, count))
        return [found[row] for row in rows if row < len(found)]

    def state(self) -> dict[str, Any]:
        """`spent` has the block's shards that need not be opened again, with their counts."""
        ahead = [read.shard for read in self._upcoming[:1]]
        spent = {str(k): count for k, count in self._in_block.items() if not (self._left[k] or k in ahead)}
        return {**self._start, "given": self._given, "spent": spent} if self._in_block else self._start

    def _passes(self) -> Iterator[Any]:
        empty = 0
        while empty <= self.lanes:
            empty += 1
            for sample in self._blocks():
                empty = 0
                yield sample
            if not self.batching.steps_per_epoch:
                return
            self._begin({"pass": self._start["pass"] + 1, "block": 0, "shard": 0, "offset": 0})
        raise ValueError(f"A source has no sample: {self.shards.identity}, the first being {self.shards.items[0]!r}.")

    def _begin(self, start: dict[str, int]) -> None:
        self._start = {**self._start, **start, "given": 0, "spent": {}, "size": self._size}
        self._given, self._in_block = 0, Counter()

    def _blocks(self) -> Iterator[Any]:
        """For each sample that leaves, one is read for the next block, so the work is spread evenly."""
        source, self._upcoming = self._read(self._start), []
        while block := [*self._upcoming, *itertools.islice(source, self._start["size"] - len(self._upcoming))]:
            self._in_block = Counter(read.shard for read in block)
            if len(block) > 1:
                seed = rng.derive_seed(
                    self.batching.seed, self.epoch, self.lane, *map(self._start.get, ("pass", "block"))
                )
                random.Random(seed).shuffle(block)
            del block[len(block) - self._given :]
            self._left, self._upcoming = Counter(read.shard for read in block), []
            while block:
                read, self._given = block.pop(), self._given + 1
                self._left[read.shard] -= 1
                self._upcoming += itertools.islice(source, int(len(self._upcoming) < self._size))
                if not block:
                    shard, offset = self._upcoming[0][:2] if self._upcoming else (len(self.shards.items), 0)
                    self._begin({"block": self._start["block"] + 1, "shard": shard, "offset": offset})
                yield read.sample

    def _read(self, start: dict[str, Any]) -> Iterator[_Read]:
        indices, first, stride = self._share(start["pass"])
        for shard in range(start["shard"], len(indices)):
            offset = start["offset"] if shard == start["shard"] else 0
            if str(shard) in start["spent"]:
                yield from [_Read(shard, offset, None)] * start["spent"][str(shard)]
                continue
            samples = self._seeded(indices[shard], self.epoch + start["pass"])
            for at, sample in enumerate(itertools.islice(samples, first + offset * stride, None, stride), offset):
                yield _Read(shard, at, sample)

    def _share(self, number: int) -> tuple[list[int], int, int]:
        """This pass's shards, and the start and step of its samples in them. Each pass takes the next lane's."""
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

    def _seeded(self, index: int, number: int) -> Iterator[Any]:
        """What `read` draws depends on the place in the shard alone, however lanes take turns."""
        source = None
        for chunk in itertools.count():
            self.batching.seed_for("shard", number, index, chunk)
            try:
                source = iter(self.shards._open(index, number)) if source is None else source
                found = list(itertools.islice(source, _SAMPLES_PER_SEED))
            except Exception as error:
                item = self.shards.items[index]
                raise RuntimeError(f"Reading shard {item!r:.300} failed: {type(error).__name__}: {error}") from error
            yield from found
            if len(found) < _SAMPLES_PER_SEED:
                return
