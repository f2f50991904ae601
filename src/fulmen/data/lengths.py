"""This file decides what a loader's `len` means.

It may be exact. It may be an estimate, as for a stream whose workers each end with a short batch. Or the loader is
endless, and `len` is the length of an epoch. Only reading on past `len` tells the last two apart.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from lightning.fabric.utilities.data import sized_len
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from fulmen._support import rng
from fulmen.data.contents import contents_of
from fulmen.data.loader import Loader

T = TypeVar("T")
_TRUSTED_PACKAGES = ("builtins", "numpy", "torch", "torchdata", "lightning", "fulmen")
_FEWEST_TO_TRY = 100  # A loader is endless if it goes past its `len` by `len`, and by this many batches.
_MOST_TO_KEEP = 16  # More batches than this are not held in memory, but read again.


def is_stream(loader: object) -> bool:
    """Say whether a plain loader has no sampler that decides its batches."""
    return not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset)


def has_exact_length(loader: Any) -> bool:
    """Say whether the loader gives just `len` batches for sure, as none of the user's code decides their number."""
    if isinstance(loader, Loader):
        return not loader.may_misstate_length
    if isinstance(loader, DataLoader) and is_stream(loader):
        return False
    return all(map(is_trusted, (loader, *rng.samplers_of(loader))))


def is_trusted(iterable: object) -> bool:
    """Say whether both its length and its iteration are those of a library that keeps the two in line."""
    owners = (
        next((base for base in type(iterable).__mro__ if name in vars(base)), type(iterable))
        for name in ("__len__", "__iter__")
    )
    return all(owner.__module__.partition(".")[0] in _TRUSTED_PACKAGES for owner in owners)


def holds_iterator(loader: object) -> bool:
    """Say whether a loader is an iterator with no length, or holds one of Python's own, such as a generator."""
    if isinstance(loader, Loader):
        return False
    if isinstance(loader, Iterator):
        return sized_len(loader) is None
    held = (one for one in contents_of(loader) if type(one).__module__ in ("builtins", "itertools"))
    return any(isinstance(one, Iterator) for one in held)


def most_batches(limit: float, length: float) -> float:
    """Return the number of batches at which one of the Trainer's `limit_*_batches` cuts a loader off."""
    if isinstance(limit, int):
        return limit
    return math.inf if limit == 1 else length


def rest_after(
    length: int, batches: Iterator[T], read_again: Callable[[], Iterator[T]], loaders: Sequence[object]
) -> Iterator[T] | None:
    """Return the batches that follow the first `length`, or None if they never end.

    Args:
        length: How many have been taken from `batches`.
        batches: They are read on, to see whether they end.
        read_again: Opens them again after the first `length`.
        loaders: Where they come from. If that is endless, it gets its attributes back, so that a counter in it goes on
            from the last batch that was used.
    """
    holders: list[object] = [one for one in contents_of(*loaders) if isinstance(one, Dataset | Sampler)]
    holders += [one for one in loaders if not isinstance(one, DataLoader | Loader)]
    before = [(vars(one), dict(vars(one))) for one in holders if hasattr(one, "__dict__")]
    kept = list(itertools.islice(batches, _MOST_TO_KEEP + 1))
    if len(kept) <= _MOST_TO_KEEP:
        return iter(kept)
    left = max(length, _FEWEST_TO_TRY) + 1 - len(kept)
    kept.clear()
    if sum(1 for _ in itertools.islice(batches, left)) < left:
        return read_again()
    for attributes, values in before:
        attributes.update(values)
    return None
