"""These functions look at the objects that a dataset or a sampler holds: has one changed, and is one a generator?"""

import functools
import itertools
import operator
import random
import types
from collections import deque
from collections.abc import Iterable

import numpy as np
import torch

from fulmen._support.compare import digest, write_mark

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_MOST_OBJECTS = 5000
_MOST_MEMBERS = 32  # A longer container holds data, and its first members stand for the rest.
_MOST_BYTES_TO_HASH = 2**24
_ATOMS = (str, bytes, int, float, type, types.ModuleType, torch.Tensor, np.ndarray, type(None))


def contents_of(*holders: object) -> list[object]:
    """List the holders, and what their attributes, containers and closures lead to, nearest first."""
    found: dict[int, object] = {}
    waiting = deque(holders)
    while waiting and len(found) < _MOST_OBJECTS:
        value = waiting.popleft()
        if id(value) not in found:
            found[id(value)] = value
            waiting.extend(_parts_of(value))
            waiting.extend(itertools.islice(_members_of(value), _MOST_MEMBERS))
    return list(found.values())


def _members_of(value: object) -> Iterable[object]:
    """Return what a container holds."""
    if isinstance(value, dict):
        return dict.values(value)
    if isinstance(value, list):
        return list.__iter__(value)  # A subclass's own `__iter__` may read samples.
    return value if isinstance(value, tuple) else ()


def _parts_of(value: object) -> Iterable[object]:
    """Return an object's attributes, or what a function is bound to."""
    if isinstance(value, _ATOMS):
        return ()
    if isinstance(value, types.FunctionType):
        return value.__closure__ or ()
    if isinstance(value, types.CellType):
        return [value.cell_contents] if value != types.CellType() else ()
    if isinstance(value, types.MethodType):
        return [value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    return getattr(value, "__dict__", {}).values()


class Snapshot:
    """A snapshot tells whether anything that some objects hold has been replaced or written to since it was taken."""

    def __init__(self, *holders: object) -> None:
        self._holders = holders
        contents = contents_of(*holders)
        self._members = [member for value in contents for member in (*_parts_of(value), *_members_of(value))]
        self._marks = [write_mark(value) for value in contents if isinstance(value, torch.Tensor)]
        arrays = [value for value in contents if isinstance(value, np.ndarray)]
        self._digests = [digest(array) for array in arrays if array.nbytes <= _MOST_BYTES_TO_HASH]

    def is_current(self) -> bool:
        now = Snapshot(*self._holders)
        if (now._marks, now._digests, len(now._members)) != (self._marks, self._digests, len(self._members)):
            return False
        return all(map(operator.is_, now._members, self._members))


def generators_in(*holders: object) -> list[object]:
    """List the random generators that the holders have for themselves."""
    return [value for value in contents_of(*holders) if isinstance(value, GENERATORS)]


def seed_generator(generator: object, seed: int) -> None:
    """Seed one of torch's, Python's or NumPy's generators in place."""
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed % 2**64)
    elif isinstance(generator, random.Random | np.random.RandomState):
        generator.seed(seed % 2**32)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
