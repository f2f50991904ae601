"""This source goes through an `IterableDataset`. Every rank reads all of it."""

import contextlib
import copy
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from lightning.fabric.utilities.data import sized_len

from fulmen.data.batching import Batching, Place
from fulmen.data.datasets import can_seek
from fulmen.data.fingerprints import fingerprint
from fulmen.data.loader import Position
from fulmen.data.own_generators import OwnGenerators
from fulmen.data.source import Fetcher, SharedSource

_END = object()
_SAMPLES_TO_COMPARE = 8


class StreamSource(SharedSource):
    """A stream with a `state_dict` seeks by that. Any other is read again up to its place."""

    kind = "a stream"
    reads_when_taking = True

    def __init__(self, stream: Any, batching: Batching) -> None:
        self.stream, self.batching, self.fetcher = stream, batching, Fetcher(batching)
        if batching.replicas > 1:  # Ranks that drew otherwise would each keep their rows of another order.
            self.batching = dataclasses.replace(batching, seed_samples=True)
        self._first: list[str] = []  # The fingerprints of the pass's first samples.
        self._can_seek, self._own = False, OwnGenerators()
        self._pass = self._count = 0  # The current pass, and how many of its samples have been taken.
        self._last_taken = 0  # How many the latest `take` gave.
        self._positions: list[int] = []  # In their passes, of the samples that have been read and not yet taken.
        self._samples: Iterator[Any] = iter(())

    def length(self) -> int | None:
        return sized_len(self.stream)

    def seek(self, epoch: int, after: Position | None, is_mid_epoch: bool) -> None:
        self._can_seek = can_seek(self.stream)
        self._own = self.batching.own_generators(None if self._can_seek else self.stream)  # A state would have them.
        self.fetcher.inspect_dataset()
        if after and (is_mid_epoch or self.batching.steps_per_epoch):
            self._pass, self._count, state = after["pass"], after["samples"], after["state"]
            self._first = after.get("first", [])
        else:
            self._pass, self._count, self._first = epoch, 0, []
            state = after["state"] if after and after["pass"] < epoch else None
        self._positions = []
        self._samples = self._read_from(state if self._can_seek else None)

    def take(self, count: int) -> list[Any]:
        with self._own.going_on() if self._own else contextlib.nullcontext():
            taken = list(itertools.islice(self._samples, count))
        self._last_taken = len(taken)
        self.names, self._positions = self._positions[: len(taken)], self._positions[len(taken) :]
        return taken

    def place_of(self, row: int) -> Place:
        return (self._pass, self._count - self._last_taken + row)

    def state(self) -> Position:
        state = copy.deepcopy(self.stream.state_dict()) if self._can_seek else None
        return {"pass": self._pass, "samples": self._count, "state": state, "first": self._first}

    def left_after(self, position: Position) -> int | None:
        length = self.length()
        return None if length is None else length - position["samples"]

    def _read_from(self, state: object) -> Iterator[Any]:
        """Give the rest of the current pass, and under `steps_per_epoch` all later ones."""
        if state is None:
            yield from self._read_pass(first=0)
        else:
            self.stream.load_state_dict(copy.deepcopy(state))
            yield from self._read_pass(first=self._count) if self._count else self._read_new_epoch()
        while self.batching.steps_per_epoch:
            if not self._count:
                raise ValueError("The stream is empty, or cannot be read a second time.")
            self._pass, self._count, self._first = self._pass + 1, 0, []
            yield from self._read_pass(first=0)

    def _read_new_epoch(self) -> Iterator[Any]:
        """Go on from the state of the previous epoch's last batch. If no batch is left there, start the stream anew."""
        needed = self.batching.global_size if self.batching.drop_last else 1
        samples = self._read_pass(first=0)
        head = list(itertools.islice(samples, needed))
        if len(head) == needed:
            return itertools.chain(head, samples)
        self._count, self._positions = 0, []
        return self._read_pass(first=0)

    def _read_pass(self, first: int) -> Iterator[Any]:
        """Iterate the stream, which stands at sample `first` of the pass. Samples taken before are dropped."""
        if hasattr(self.stream, "set_epoch"):
            self.stream.set_epoch(self._pass)
        self.batching.seed_for("open", self._pass)
        self._own.seed(self.batching.seed, self._pass)
        samples = iter(self.stream)
        for place in itertools.count(first):
            self.batching.seed_for(self._pass, place)
            try:
                sample = next(samples, _END)
            except Exception as error:
                error.add_note(f"This came from reading sample {place} of the stream.")
                raise
            if sample is _END:
                return
            if place < _SAMPLES_TO_COMPARE and not self._can_seek:
                self._compare(place, sample)
            if place >= self._count:
                self._count = place + 1
                self._positions.append(place)
                yield sample

    def _compare(self, place: int, sample: Any) -> None:
        """Note one of a pass's first samples, or check it against the note if the pass is being read again."""
        if place == len(self._first):
            self._first = [*self._first, fingerprint(sample)]
        elif self.batching.seed_samples and self._first[place] != fingerprint(sample):
            self.gave_other_samples = True
