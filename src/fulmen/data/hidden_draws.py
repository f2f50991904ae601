"""Whether a dataset may draw in a way that the global generators' states would not show afterwards."""

import functools
import inspect
import itertools
import random
import types
from collections import deque
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch.utils.data import Dataset

_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState, Iterator)
_STATE_READERS = {"getstate", "get_state"}
_LIBRARIES = ("builtins", "abc", "typing", "collections", "pathlib", "torch", "numpy", "pandas", "PIL")
_MOST_OBJECTS, _MOST_MEMBERS = 5000, 32


def may_hide_draws(dataset: object) -> bool:
    """It has a generator of its own, or code that reads a global one's state, as one does to put it back."""
    if getattr(type(dataset), "__getitem__", Dataset.__getitem__) is Dataset.__getitem__:
        return True
    waiting, seen = deque([dataset]), dict[int, object]()
    while waiting and len(seen) < _MOST_OBJECTS:
        if id(value := waiting.popleft()) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, _GENERATORS) or (inspect.iscode(value) and _STATE_READERS.intersection(value.co_names)):
            return True
        waiting.extend(_members(value))
    return bool(waiting)


def _members(value: object) -> Iterator[object]:
    if isinstance(value, types.FunctionType):
        yield value.__code__
        yield from (value.__globals__.get(name) for name in value.__code__.co_names)
        yield from (*(value.__defaults__ or ()), *inspect.getclosurevars(value).nonlocals.values())
    elif isinstance(value, types.CodeType):
        yield from filter(inspect.iscode, value.co_consts)
    elif isinstance(value, types.MethodType | functools.partial):
        yield from (getattr(value, name, None) for name in ("__self__", "__func__", "func", "args", "keywords"))
    elif isinstance(value, dict | list | tuple):
        yield from itertools.islice(value.values() if isinstance(value, Mapping) else value, _MOST_MEMBERS)
    elif isinstance(value, type):
        owners = (owner for owner in value.__mro__ if owner.__module__.partition(".")[0] not in _LIBRARIES)
        members = (member for owner in owners for name, member in vars(owner).items() if name != "__init__")
        yield from (getattr(member, "__wrapped__", member) for member in members)
    elif not isinstance(value, types.ModuleType):
        yield from (type(value), *getattr(value, "__dict__", {}).values())
