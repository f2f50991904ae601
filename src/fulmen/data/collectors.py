"""This file finds the objects with a `state_dict` that a `collect` function works with, and saves them as one."""

import functools
import inspect
from collections.abc import Iterator
from typing import Any

from lightning.pytorch import Callback, LightningDataModule, LightningModule
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

_SAVED_BY_THE_RUN = (LightningModule, LightningDataModule, Callback, Optimizer, LRScheduler, type)


def collector_of(collect: Any) -> Any:
    """Return the object whose `state_dict` is that of `collect`, or None if it has no state."""
    found = list({id(one): one for one in _objects_of(collect)}.values())
    return _Several(found) if len(found) > 1 else next(iter(found), None)


def _objects_of(collect: Any) -> Iterator[Any]:
    """Yield what `collect` is or is a method of, or else what a wrapper around it has been given or refers to."""
    used: list[Any] = []
    if isinstance(collect, functools.partial):
        yield from _objects_of(collect.func)
        used = [*collect.args, *collect.keywords.values()]
    elif _has_state(owner := getattr(collect, "__self__", collect)):
        yield owner
    elif inspect.isfunction(collect):
        used = _variables_of(collect)
    for value in used:
        owner = value.__self__ if inspect.ismethod(value) else value
        if _has_state(owner) and hasattr(owner, "load_state_dict") and not isinstance(owner, nn.Module):
            yield owner


def _variables_of(function: Any) -> list[Any]:
    """Return the values of the variables around a function that it uses, in an order that every process has."""
    try:
        variables = inspect.getclosurevars(function)
    except ValueError:  # One of them has no value yet.
        return []
    return [value for _, value in sorted({**variables.globals, **variables.nonlocals}.items())]


def _has_state(value: object) -> bool:
    return hasattr(type(value), "state_dict") and not isinstance(value, _SAVED_BY_THE_RUN)


class _Several:
    """`_Several` stands for several objects.

    Their states go by their classes' names, which outlast a renamed variable.
    """

    def __init__(self, objects: list[Any]) -> None:
        self._objects = sorted(objects, key=lambda one: type(one).__name__)

    def state_dict(self) -> dict[int, Any]:
        return {number: one.state_dict() for number, one in enumerate(self._objects)}

    def load_state_dict(self, state: dict[int, Any]) -> None:
        for number, one in enumerate(self._objects):
            one.load_state_dict(state[number])
