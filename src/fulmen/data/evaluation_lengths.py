"""An evaluation goes on to the end of a loader whose `len` is too small. Lightning's loop would stop at `len`."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Trainer

from fulmen._support import lightning
from fulmen.data.lengths import has_exact_length, holds_iterator, most_batches, rest_after


class EvaluationLengths:
    """This remembers which evaluation loaders are endless, so that each is read past its `len` in vain only once."""

    def __init__(self) -> None:
        self._is_endless: dict[int, tuple[object, bool]] = {}  # By a loader's place in the list, with that loader.

    def extend(self, trainer: Trainer) -> None:
        """Let the running evaluation go past its loaders' lengths. Call this once Lightning has opened them."""
        if trainer.sanity_checking:
            return
        limit = trainer.limit_test_batches if trainer.testing else trainer.limit_val_batches
        for number, loader in enumerate(lightning.loaders_of(trainer)):
            length = sized_len(loader)
            if not length or has_exact_length(loader) or holds_iterator(loader):
                continue
            if (most := most_batches(limit, length)) > length:
                read = functools.partial(self._read, number, loader, length)
                lightning.read_evaluation_loader_through(trainer, number, read, most)

    def _read(self, number: int, loader: Any, length: int, batches: Iterator[Any], done: int) -> Iterator[Any]:
        """Give the loader's batches, of which `done` have been taken."""
        yield from itertools.islice(batches, length - done)
        known, is_endless = self._is_endless.get(number, (None, False))
        if known is loader:
            rest = None if is_endless else batches
        else:
            rest = rest_after(length, batches, lambda: itertools.islice(loader, length, None), [loader])
            self._is_endless[number] = (loader, rest is None)
        if rest is not None:
            yield from rest
