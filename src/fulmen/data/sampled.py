"""Batches in the order of a sampler or a batch sampler. Every rank draws the whole order, and takes its share."""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
from lightning.fabric.utilities.data import sized_len
from torch.utils.data import BatchSampler, IterableDataset

from fulmen._support import messages, rng
from fulmen.data.batching import Batching
from fulmen.data.indexed import IndexedLoader, Request
from fulmen.data.token_batches import TokenBatches

_ITEMS_PER_SEED = 1024
_MOST_ROWS = 2**24


def check_samplers(train: Any, sampler: Any, batch_sampler: Any, batch_size: object) -> None:
    if sampler is not None and batch_sampler is not None:
        raise ValueError("sampler: it cannot go with batch_sampler. Give it to the batch sampler, or leave one out.")
    name, given = ("sampler", sampler) if batch_sampler is None else ("batch_sampler", batch_sampler)
    if given is None:
        return
    if train is None or isinstance(train, IterableDataset):
        raise ValueError(f"{name}: needs a training set with indices. A stream or a Mixture has an order of its own.")
    if not isinstance(given, Iterable) or isinstance(given, Iterator | str):
        raise ValueError(f"{name}: expected something that can be iterated in each epoch, got {type(given).__name__}.")
    if sized_len(given) == 0:
        raise ValueError(f"{name}: it is empty.")
    if any(getattr(part, "num_replicas", 1) != 1 for part in rng.samplers_of(SimpleNamespace(sampler=given))):
        raise ValueError(f"{name}: it has one rank's part. Pass one over all the data, which DataModule shares out.")
    if isinstance(given, TokenBatches) and len(given.lengths) != len(train):
        raise ValueError(f"TokenBatches.lengths: it has {len(given.lengths)}, and train has {len(train)} samples.")
    if batch_sampler is not None and batch_size in (None, "auto"):
        raise ValueError(f"batch_size: {batch_size!r} cannot go with a batch_sampler. Leave it out.")
    if sampler is not None and batch_size is not None and isinstance(sampler, BatchSampler | TokenBatches):
        raise ValueError(f"sampler: a {type(sampler).__name__} gives whole batches. Pass it as batch_sampler.")


class SamplerPasses:
    """A sampler's items, for any pass and from any item on."""

    def __init__(self, sampler: Any, seed: int, *, gives_batches: bool) -> None:
        self.sampler = sampler
        self.seed = seed
        self.gives_batches = gives_batches
        self._parts = rng.samplers_of(SimpleNamespace(sampler=sampler))
        self._generators = {one: one.initial_seed() for one in rng.generators_of(SimpleNamespace(sampler=sampler))}
        self.length = sized_len(sampler)
        self._latest: tuple[int, list[Any]] = (-1, [])
        # One that is not told the epoch may count it itself, or draw from a generator of its own.
        self._needs_every_pass = not all(
            hasattr(part, "set_epoch") or type(part).__module__.startswith(("torch.", "builtins"))
            for part in self._parts
        )

    def items(self, number: int, start: int) -> Iterator[Any]:
        if self.length is None:  # It may be endless.
            return itertools.islice(self._draw(number), start, None)
        if self._latest[0] != number:
            for earlier in range(self._latest[0] + 1, number) if self._needs_every_pass else ():
                list(self._draw(earlier))
            self._latest = (number, list(self._draw(number)))
        return iter(self._latest[1][start:])

    def _draw(self, number: int) -> Iterator[Any]:
        source = None
        for chunk in itertools.count():
            with rng.HostApart():
                rng.seed_host(rng.derive_seed(self.seed, "sampler", number, chunk))
                source = self._open(number) if source is None else source
                found = list(itertools.islice(source, _ITEMS_PER_SEED if self.length is None else None))
            if not found:
                break
            yield from found
        for generator, seed in self._generators.items():
            generator.manual_seed(seed)

    def _open(self, number: int) -> Iterator[Any]:
        for index, generator in enumerate(sorted(self._generators, key=self._generators.__getitem__)):
            generator.manual_seed(rng.derive_seed(self.seed, "generator", index, number))
        for part in self._parts:
            if hasattr(part, "set_epoch"):
                part.set_epoch(number)
        if self.length is None:  # Its earlier passes cannot be run again, as they may not end.
            _seed_own_generators(self._parts, rng.derive_seed(self.seed, "own", number))
        return map(_copy_of_batch, self.sampler) if self.gives_batches else iter(self.sampler)


def _seed_own_generators(parts: Iterable[object], seed: int) -> None:
    for index, value in enumerate(value for part in parts for value in getattr(part, "__dict__", {}).values()):
        if isinstance(value, random.Random | np.random.RandomState):
            value.seed((seed + index) % 2**32)
        elif isinstance(value, np.random.Generator):
            value.bit_generator.state = type(value.bit_generator)(seed + index).state


def _copy_of_batch(indices: Any) -> list[Any]:
    """A batch sampler may fill the same list again."""
    if not isinstance(indices, Iterable):
        raise ValueError("batch_sampler: it gives single indices, not lists of them. Pass it as sampler.")
    return list(indices)


class SampledLoader(IndexedLoader):
    """A position counts the sampler's items. With a batch sampler, `batching` has one item for each rank."""

    def __init__(
        self, dataset: Any, batching: Batching, current_epoch: Callable[[], int], passes: SamplerPasses
    ) -> None:
        super().__init__(dataset, batching, current_epoch)
        self.passes = passes
        self.sample_count = passes.length
        self.unit = "batches from its sampler" if passes.gives_batches else "samples"
        self.kind = "a batch sampler" if passes.gives_batches else "a sampler"

    @property
    def batch_size(self) -> int | None:
        return None if self.passes.gives_batches else super().batch_size

    def __len__(self) -> int:
        if not self.batching.steps_per_epoch and self.passes.length is None:
            raise TypeError("The sampler has no length.")
        return self.batching.steps_per_epoch or self.batching.batches_in(self.passes.length or 0)

    def _requests(self, epoch: int, after: dict[str, Any] | None, is_mid_epoch: bool) -> Iterator[Request]:
        batching, goes_on = self.batching, after and (is_mid_epoch or self.batching.steps_per_epoch)
        items = self._items(*((after["pass"], after["items"]) if after and goes_on else (epoch, 0)))
        for _ in range(batching.steps_per_epoch) if batching.steps_per_epoch else itertools.count():
            taken = list(itertools.islice(items, batching.global_size))
            if not taken or (batching.drop_last and len(taken) < batching.global_size):
                return
            share = batching.share_of(len(taken))
            mine = taken[share.start : share.stop] or taken[:1] * 2  # Two, because BatchNorm refuses one.
            (number, count, _), gives_batches = taken[0], self.passes.gives_batches
            first = (number << 64) + (count + share.start) * (_MOST_ROWS if gives_batches else 1)
            position = {"pass": taken[-1][0], "items": taken[-1][1] + 1}
            yield Request(first, mine[0][2] if gives_batches else [index for *_, index in mine], share, position)

    def _items(self, number: int, start: int) -> Iterator[tuple[int, int, Any]]:
        """(pass, count in it, item)"""
        passes, count = self.passes, start - 1
        while True:
            if not self.batching.steps_per_epoch and passes.length is not None:
                self._check_length(sum(1 for _ in passes.items(number, 0)))
            for count, item in enumerate(passes.items(number, start), start):
                yield number, count, item
            if not self.batching.steps_per_epoch:
                return
            if count < 0:
                raise ValueError("sampler: it gives no index, or cannot be read a second time.")
            number, start, count = number + 1, 0, -1

    def _check_length(self, count: int) -> None:
        if self.batching.batches_in(count) > len(self):
            messages.warn_once(
                f"The sampler gives {count} items in this epoch, and its len() was {self.passes.length}, where the "
                "epoch ends. With steps_per_epoch the rest would run on into the next one.",
                topic="sampler's length",
            )
        elif self.batching.batches_in(count) < len(self):
            messages.warn_once(
                f"The sampler gives {count} items in this epoch, and its len() was {self.passes.length}. Such an epoch "
                "ends without a validation, and schedules end late. Give steps_per_epoch.",
                topic="sampler's length",
            )

    def _adapted(self, position: dict[str, Any]) -> dict[str, Any]:
        self.seeks_by_sample = position["sample_count"] == self.sample_count  # Otherwise the order is another.
        return position

    def _batches_behind(self, position: dict[str, Any]) -> int:
        if self.passes.length is None:
            return position["batches"]
        return len(self) - self.batching.batches_in(max(0, self.passes.length - position["items"]))
