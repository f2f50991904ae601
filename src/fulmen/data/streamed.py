"""Batches of an `IterableDataset`. Every rank reads the whole stream and keeps its rows of each batch."""

import copy
import itertools
from collections.abc import Iterator, Sized
from typing import Any

from torch.utils.data import IterableDataset

from fulmen._support.compare import digest
from fulmen.data.batching import Batching, BatchLoader, LoadedBatch
from fulmen.data.datasets import can_seek

_END = object()


class _Reader(IterableDataset):
    def __init__(self, dataset: Any, batching: Batching, start: dict[str, Any]) -> None:
        self.dataset = dataset
        self.batching = batching
        self.number, self.read, self.state = start["pass"], start["samples"], start["state"]
        self.can_seek = can_seek(dataset)
        self.state = self.state if self.can_seek else None

    def __iter__(self) -> Iterator[LoadedBatch]:
        batching, samples = self.batching, self._samples()
        while taken := list(itertools.islice(samples, batching.global_size)):
            if len(taken) < batching.global_size and batching.drop_last:
                return
            share = batching.share_of(len(taken))
            mine = taken[share.start : share.stop] or taken[:1] * 2  # Two, because BatchNorm refuses one.
            state = copy.deepcopy(self.dataset.state_dict()) if self.can_seek else None
            position = {"pass": self.number, "samples": self.read, "state": state}
            first = self.read - len(taken)
            to_compare = digest(taken) if batching.replicas > 1 and batching.seed_samples and not first else None
            batch = batching.collated(mine, share, self.number, first + share.start)
            yield LoadedBatch(batch, not share, position, to_compare)

    def _samples(self) -> Iterator[Any]:
        if self.state is not None:
            self.dataset.load_state_dict(copy.deepcopy(self.state))
        is_new_epoch, samples = self.state is not None and not self.read, self._pass(reread=self.state is None)
        if is_new_epoch:  # The state is that of the last batch before it. What follows there may be too few to use.
            needed = self.batching.global_size if self.batching.drop_last else 1
            if len(first := list(itertools.islice(samples, needed))) < needed:
                self.read, first, samples = 0, [], self._pass(reread=False)
            yield from first
        yield from samples
        while self.batching.steps_per_epoch:
            if not self.read:
                raise ValueError("The stream is empty, or cannot be read a second time.")
            self.number, self.read = self.number + 1, 0
            yield from self._pass(reread=False)

    def _pass(self, *, reread: bool) -> Iterator[Any]:
        """`reread`: the stream cannot seek, so what was read before is read again and dropped."""
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(self.number)
        self.batching.seed_for("open", self.number)
        source = iter(self.dataset)
        for place in itertools.count(0 if reread else self.read):
            self.batching.seed_for(self.number, place)
            if (sample := next(source, _END)) is _END:
                return
            if place >= self.read:
                self.read = place + 1
                yield sample


class StreamLoader(BatchLoader):
    kind = "a stream"

    def __len__(self) -> int:
        if not (self.batching.steps_per_epoch or isinstance(self.dataset, Sized)):
            raise TypeError("The stream has no length.")
        return self.batching.steps_per_epoch or self.batching.batches_in(len(self.dataset))

    def _open(self, epoch: int, after: dict[str, Any] | None, is_mid_epoch: bool) -> Iterator[LoadedBatch]:
        if not (after and (is_mid_epoch or self.batching.steps_per_epoch)):
            is_later_epoch = after is not None and after["pass"] < epoch
            after = {"pass": epoch, "samples": 0, "state": after["state"] if after and is_later_epoch else None}
        source = self._in_one_worker(_Reader(self.dataset, self.batching, after))
        self._endless = source if self.batching.steps_per_epoch else None
        return source

    def _batches_behind(self, position: dict[str, Any]) -> int:
        if isinstance(self.dataset, Sized):
            return len(self) - self.batching.batches_in(len(self.dataset) - position["samples"])
        return position["samples"] // self.batching.global_size
