"""This file says which samples a batch is made of, so that an error or a report can name them."""

import collections
import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from fulmen._support import lightning

# A dataset's index, a stream's position, `(shard, position)`, or one of those after the name of a Mixture's source.
Name = Any
_MOST_TO_LIST = 64


class Origins:
    """`Origins` holds the names of the samples that were collated together, in the order in which they were read.

    It is no tuple, since torch would go through all of one to pin memory.
    """

    def __init__(
        self, names: Sequence[Name] | np.ndarray, items: Sequence[Any] | None = None, source: str | None = None
    ) -> None:
        """With `items`, the loader can read each sample again. A `source` comes before each name."""
        self._names, self.items, self._source = names, items, source

    @property
    def names(self) -> list[Name]:
        """One name for each sample. A batch sampler has given a single item, which lists them."""
        names = self._names.tolist() if isinstance(self._names, np.ndarray) else self._names
        if self._source is not None:
            names = [(self._source, name) for name in names]
        is_listed = len(names) == 1 and (isinstance(names[0], list) or getattr(names[0], "ndim", 0) > 0)
        return [name.tolist() if hasattr(name, "tolist") else name for name in (names[0] if is_listed else names)]

    def __str__(self) -> str:
        names = self.names
        more = f" and {len(names) - _MOST_TO_LIST} more" if len(names) > _MOST_TO_LIST else ""
        return f"{'sample' if len(names) == 1 else 'samples'} {', '.join(map(repr, names[:_MOST_TO_LIST]))}{more}"


def note_unreadable(error: Exception, origins: Origins, read_row: Callable[[int], object]) -> None:
    """Add to a batch's error which of its samples fail when they are read alone, or else name all of them."""
    failing = []
    for row, name in enumerate(origins.names):
        try:
            read_row(row)
        except Exception as own:  # noqa: BLE001  # The user's dataset may raise anything.
            if isinstance(own, type(error)):
                failing.append(name)
    error.add_note(f"This came from reading {Origins(failing) if failing else f'the batch of {origins}'}.")


class DrawnIndices:
    """`DrawnIndices` stands in for a plain loader's sampler while the loader starts, and notes its indices."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        self._attribute = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self._sampler: Any = getattr(loader, self._attribute)
        self._waiting = collections.deque[Any]()  # Workers are given indices some batches ahead.

    @staticmethod
    def suits(loader: object) -> bool:
        """Say whether it is a loader that gives one batch for each item of its sampler, in their order."""
        if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
            return False
        is_torchs = all(getattr(type(loader), one) is getattr(DataLoader, one) for one in ("__iter__", "_get_iterator"))
        return is_torchs and getattr(loader, "in_order", True)

    def standing_in(self) -> contextlib.AbstractContextManager[None]:
        return lightning.overriding(self._loader, **{self._attribute: self})

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        self._waiting.clear()
        return self._noted(iter(self._sampler))

    def _noted(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            self._waiting.append(item)
            yield item

    def take(self) -> Origins | None:
        """Return the samples of the batch that the loader has just given, or has failed to give."""
        if not self._waiting:
            return None
        item = self._waiting.popleft()
        if self._attribute == "sampler":
            return Origins([item])
        return Origins(item, item) if isinstance(item, Sized) else None  # type: ignore[arg-type]
