"""`SamplerPasses` draws a sampler's order alike on every rank, and again after a resume."""

import itertools
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities.data import sized_len
from torch.utils import data

from fulmen._support import rng
from fulmen.data.contents import Snapshot, seed_generator

_ITEMS_PER_CHUNK = 1024
_WITHOUT_MEMORY = (
    *(list, tuple, range, torch.Tensor, np.ndarray, data.BatchSampler, data.SequentialSampler),
    *(data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler),
)


def parts_of(sampler: object) -> list[Any]:
    """Return the sampler and those inside it."""
    return rng.samplers_of(SimpleNamespace(sampler=sampler))


class SamplerPasses:
    """This gives a sampler's items for any pass and from any item on. It draws only as far as it is read."""

    def __init__(self, sampler: Any, seed: int, *, gives_batches: bool) -> None:
        self.sampler, self.seed, self.gives_batches = sampler, seed, gives_batches
        self.parts = parts_of(sampler)
        self._generators = sorted(rng.generators_of(SimpleNamespace(sampler=sampler)), key=torch.Generator.initial_seed)
        # A sampler that is not told the epoch may count it itself, or draw from a generator of its own.
        self._has_memory = not all(hasattr(part, "set_epoch") or type(part) in _WITHOUT_MEMORY for part in self.parts)
        self._number = -1  # The pass that is open.
        self._drawn: list[Any] = []  # Its items so far.
        self._chunks: Iterator[list[Any]] = iter(())  # The rest of them.
        self._snapshot: Snapshot | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the open pass, which cannot be copied. It is drawn again if it is needed."""
        return vars(self) | {"_number": -1, "_drawn": [], "_chunks": iter(()), "_snapshot": None}

    def items(self, number: int, start: int, *, is_epoch: bool) -> Iterator[Any]:
        """Give the items of one pass, from this one on. If the pass `is_epoch`, an endless one stops at `len`."""
        if sized_len(self.sampler) is None:  # It may be endless, so nothing of it is kept.
            return itertools.islice(itertools.chain.from_iterable(self._draw(number)), start, None)
        if not self._is_open(number):
            self._open_pass(number, is_epoch)
        items = _items_from(start, self._drawn, self._chunks)
        return self._unless_endless(items, start) if is_epoch else items

    def _unless_endless(self, items: Iterator[Any], start: int) -> Iterator[Any]:
        """Give the items up to the sampler's `len`, and the others too if they come to an end."""
        drawn, chunks, length = self._drawn, self._chunks, len(self.sampler)
        yield from itertools.islice(items, max(0, length - start))
        for chunk in chunks:
            drawn += chunk
        if len(drawn) < self._most_chunks() * _ITEMS_PER_CHUNK:
            yield from items

    def _most_chunks(self) -> int:
        """Return the number of chunks at which a sampler with a length is taken to be endless."""
        return 2 * len(self.sampler) // _ITEMS_PER_CHUNK + 2

    def _draw_epoch(self, number: int) -> Iterator[list[Any]]:
        """Draw a pass, but no further than it takes to see that it is endless."""
        for count, chunk in enumerate(self._draw(number), 1):
            yield chunk
            if count >= self._most_chunks():
                return

    def _is_open(self, number: int) -> bool:
        """Say whether this pass can go on. One is drawn again if a hook has changed the sampler, and that is safe."""
        if number != self._number:
            return False
        return self._snapshot is None or self._snapshot.is_current()

    def _open_pass(self, number: int, is_epoch: bool) -> None:
        draw = self._draw_epoch if is_epoch else self._draw
        if self._has_memory:
            for chunk in self._chunks:
                self._drawn += chunk
            for earlier in range(self._number + 1, number):
                deque(draw(earlier), maxlen=0)
        self._number, self._chunks = number, draw(number)
        self._drawn = next(self._chunks, [])
        self._snapshot = None if self._has_memory else Snapshot(self.sampler)

    def _draw(self, number: int) -> Iterator[list[Any]]:
        """Draw a pass in chunks. Between two chunks, all generators are as the user left them."""
        has_length = sized_len(self.sampler) is not None
        items: Iterator[Any] | None = None
        put_back: Callable[[], None] | None = None
        own_states = [
            torch.Generator().manual_seed(rng.derive_seed(self.seed, "generator", index, number)).get_state()
            for index in range(len(self._generators))
        ]
        for chunk_number in itertools.count():
            with rng.HostApart(), rng.in_states(self._generators, own_states):
                if put_back and has_length:
                    put_back()
                else:
                    rng.seed_host(rng.derive_seed(self.seed, "sampler", number, chunk_number))
                if items is None:
                    items = self._start_sampler(number, has_length)
                chunk = list(itertools.islice(items, _ITEMS_PER_CHUNK))
                put_back = _note_global_states()
            yield chunk
            if len(chunk) < _ITEMS_PER_CHUNK:
                return

    def _start_sampler(self, number: int, has_length: bool) -> Iterator[Any]:
        for part in self.parts:
            if hasattr(part, "set_epoch"):
                part.set_epoch(number)
        if not has_length:  # Its earlier passes cannot be run again, as they may not end.
            seed = rng.derive_seed(self.seed, "own", number)
            attributes = (value for part in self.parts for value in getattr(part, "__dict__", {}).values())
            for index, value in enumerate(attributes):
                if not isinstance(value, torch.Generator):
                    seed_generator(value, seed + index)
        return map(_copy_of_batch, self.sampler) if self.gives_batches else iter(self.sampler)


def _items_from(start: int, drawn: list[Any], chunks: Iterator[list[Any]]) -> Iterator[Any]:
    """Give the items of `drawn`, and add a chunk to it whenever it runs out."""
    for count in itertools.count(start):
        while count >= len(drawn):
            chunk = next(chunks, None)
            if chunk is None:
                return
            drawn += chunk
        yield drawn[count]


def _note_global_states() -> Callable[[], None]:
    """Return a function that sets the global generators to the states that they have now."""
    of_torch, of_python, of_numpy = torch.get_rng_state(), random.getstate(), np.random.get_state()

    def put_back() -> None:
        torch.set_rng_state(of_torch)
        random.setstate(of_python)
        np.random.set_state(of_numpy)

    return put_back


def _copy_of_batch(indices: object) -> list[Any]:
    """Copy a batch sampler's list, since it may fill the same one again."""
    if not isinstance(indices, Iterable):
        raise ValueError("batch_sampler: it gives single indices, not lists of them. Pass it as sampler.")
    return list(indices)
