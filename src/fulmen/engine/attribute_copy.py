"""This file remembers the attributes of the user's objects, so that code which has run once too often can be undone."""

import argparse
import copy
import dataclasses
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from lightning.pytorch import Callback
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Sampler

from fulmen._support import values
from fulmen._support.compare import is_same
from fulmen.data.contents import GENERATORS

INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_ENTERED = (DataLoader, Dataset, Sampler, CombinedLoader, argparse.Namespace, types.SimpleNamespace)
_LONGEST = 10_000  # A longer container or tensor holds data, and is left alone.
_MOST_OBJECTS = 200_000


class Attributes:
    """`Attributes` remembers the attributes of some objects, and the containers, generators and datasets in them.

    It also enters objects of the user's own classes. A library's may stand for something outside the process, such as
    a connection, and is left alone.
    """

    def __init__(self, holders: Iterable[object]) -> None:
        self._steps: list[Callable[[], object]] = []
        waiting, seen = deque[object](), set[int]()
        for holder in holders:
            waiting.append(getattr(holder, "__dict__", holder))
            self._keep_class(holder)
        while waiting and len(seen) < _MOST_OBJECTS:
            if type(value := waiting.popleft()) not in values.ATOMS and id(value) not in seen:
                seen.add(id(value))
                waiting.extend(self._keep(value))

    def _keep_class(self, holder: object) -> None:
        """Note an object's class, since a parametrization gives its layer another."""
        if isinstance(holder, nn.Module):
            kind = type(holder)
            self._steps.append(lambda: object.__setattr__(holder, "__class__", kind))

    def _keep(self, value: Any) -> Iterable[object]:
        """Remember one value, and return those that it leads to."""
        if type(value) in values.CONTAINERS:
            if len(value) > _LONGEST:
                return ()
            if not isinstance(value, tuple | frozenset):
                contents = copy.copy(value)
                self._steps.append(lambda: _refill(value, contents))
            return value.values() if isinstance(value, dict) else value
        if type(value) in GENERATORS:
            state = values.to_saved(value)
            self._steps.append(lambda: values.from_saved(state, value, torch.device("cpu")))
        elif isinstance(value, nn.Parameter):
            hooks = dict(value._backward_hooks or {})
            self._steps.append(lambda: _refill(value._backward_hooks or {}, hooks))
        elif type(value) is Tensor and value.numel() <= _LONGEST and not (value.is_meta or value.requires_grad):
            saved = value.clone()
            self._steps.append(lambda: _refill_tensor(value, saved))
        elif isinstance(value, _ENTERED) or dataclasses.is_dataclass(type(value)) or _is_helper(type(value)):
            return [getattr(value, "__dict__", None)]
        return ()

    def put_back(self) -> None:
        for step in self._steps:
            step()


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list | deque) else container.update)(contents)


def _refill_tensor(tensor: Tensor, saved: Tensor) -> None:
    if not is_same(tensor, saved):
        tensor.data = saved


def _is_helper(kind: type) -> bool:
    """Say whether a class is the user's own, and none of those whose state fulmen knows how to keep."""
    if issubclass(kind, nn.Module | Callback | Logger | type) or kind.__module__.startswith(("fulmen.", "builtins")):
        return False
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return kind.__module__ == "__main__" or (file is not None and not file.startswith(INSTALLED))


def _held_by(network: nn.Module) -> Iterator[object]:
    """Yield the attributes of a network's layers, and the items of those that are short containers."""
    for layer in network.modules():
        for name, value in vars(layer).items():
            if type(value) in (list, tuple, dict) and len(value) < 100 and name[0] != "_":
                yield from value.values() if isinstance(value, dict) else value
            elif type(value) not in values.ATOMS:
                yield value


def helpers_of(network: nn.Module) -> list[object]:
    """Return the objects of the user's own classes that a network holds, such as a schedule that counts its calls."""
    return [one for one in _held_by(network) if _is_helper(type(one)) and not isinstance(one, Dataset | DataLoader)]


def holds_iterator(network: nn.Module) -> bool:
    """Say whether a network or one of its helpers has an iterator, from which nothing can be given back."""
    inner = [one for helper in helpers_of(network) for one in getattr(helper, "__dict__", {}).values()]
    return any(isinstance(one, Iterator) and not hasattr(one, "write") for one in (*_held_by(network), *inner))
