"""This source gives indices in the order of the user's sampler or batch sampler."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from lightning.fabric.utilities.data import sized_len
from torch.utils.data import BatchSampler, IterableDataset

from fulmen.data.batching import Batching, Place
from fulmen.data.fetching import IndexFetcher, Pick
from fulmen.data.loader import Position
from fulmen.data.sampler_passes import SamplerPasses, parts_of
from fulmen.data.source import SharedSource
from fulmen.data.token_batches import TokenBatches

_MOST_ROWS = 2**24  # Each batch of a batch sampler has this many places for its samples.


def check_samplers(train: Any, sampler: object, batch_sampler: object, batch_size: object) -> None:
    """Refuse a sampler that does not fit the training set or the other arguments."""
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
    if any(getattr(part, "num_replicas", 1) != 1 for part in parts_of(given)):
        raise ValueError(f"{name}: it has one rank's part. Pass one over all the data, which DataModule shares out.")
    if isinstance(given, TokenBatches) and len(given.lengths) != len(train):
        raise ValueError(f"TokenBatches.lengths: it has {len(given.lengths)}, and train has {len(train)} samples.")
    if batch_sampler is not None and batch_size in (None, "auto"):
        raise ValueError(f"batch_size: {batch_size!r} cannot go with a batch_sampler. Leave it out.")
    if sampler is not None and batch_size is not None and isinstance(sampler, BatchSampler | TokenBatches):
        raise ValueError(f"sampler: a {type(sampler).__name__} gives whole batches. Pass it as batch_sampler.")


class _ListFetcher(IndexFetcher):
    """This fetcher serves a batch sampler, whose one item for a rank is a list of indices."""

    def batch(self, items: list[Pick], place: Place) -> Any:
        return super().batch(self.one_by_one(items), place)

    def one_by_one(self, items: Sequence[Pick]) -> list[Pick]:
        indices, first = items[0]
        return list(zip(indices, itertools.count(first)))


class SampledSource(SharedSource):
    """`SampledSource` counts its position in the sampler's items.

    With a batch sampler, `batching` must have one item for each rank.
    """

    fetcher: IndexFetcher

    def __init__(self, dataset: Any, batching: Batching, passes: SamplerPasses) -> None:
        self.batching, self.passes = batching, passes
        if passes.gives_batches:
            self.kind, self.unit = "a batch sampler", "batches from its sampler"
            self.fetcher, self._stride = _ListFetcher(dataset, batching), _MOST_ROWS
        else:
            self.kind = "a sampler"
            self.fetcher, self._stride = IndexFetcher(dataset, batching), 1
        self._pass = self._count = 0  # The current pass, and how many of its items have been taken.
        self._first = 0  # The place of the first item of the latest `take`.
        self._items: Iterator[Any] = iter(())

    def length(self) -> int | None:
        return sized_len(self.passes.sampler)

    def seek(self, epoch: int, after: Position | None, is_mid_epoch: bool) -> None:
        self.fetcher.inspect_dataset()
        if not (after and (is_mid_epoch or self.batching.steps_per_epoch)):
            self._go_to(epoch, 0)
        elif is_mid_epoch or after["sample_count"] == self.length():
            self._go_to(after["pass"], after["items"])
        else:  # The rest of that pass may name samples that are gone.
            self._go_to(after["pass"] + 1, 0)

    def _go_to(self, number: int, count: int) -> None:
        self._pass, self._count = number, count
        self._items = self.passes.items(number, count, is_epoch=not self.batching.steps_per_epoch)

    def take(self, count: int) -> list[Pick]:
        taken: list[Any] = []
        while len(taken) < count:
            if not taken:
                self._first = (self._pass << 64) + self._count * self._stride
            more = list(itertools.islice(self._items, count - len(taken)))
            taken, self._count = taken + more, self._count + len(more)
            if not self.batching.steps_per_epoch:
                break
            if not self._count:
                raise ValueError("sampler: it gives no index, or cannot be read a second time.")
            if len(taken) < count:
                self._go_to(self._pass + 1, 0)
        self.names = taken
        return list(zip(taken, itertools.count(self._first, self._stride)))

    def place_of(self, row: int) -> Place:
        return (self._first + row * self._stride,)

    def state(self) -> Position:
        return {"pass": self._pass, "items": self._count}

    def left_after(self, position: Position) -> int | None:
        length = self.length()
        return None if length is None else max(0, length - position["items"])
