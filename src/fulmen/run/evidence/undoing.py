"""Puts the user's objects back as they were given, after a folder has turned out to hold another run."""

import argparse
import copy
import dataclasses
import types
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.utils.data import DataLoader, Dataset, Sampler

from fulmen._support import rng, values
from fulmen._support.compare import is_same
from fulmen.data.contents import GENERATORS
from fulmen.engine.engine import engine_for
from fulmen.engine.flags import Flags
from fulmen.engine.keeping import WeightCopy
from fulmen.engine.module_state import UnsavedState, load_states
from fulmen.engine.parallel.fsdp_checkpoints import is_sharding

_ENTERED = (DataLoader, Dataset, Sampler, CombinedLoader, argparse.Namespace, types.SimpleNamespace)
_LONGEST = 10_000  # A longer container or tensor holds data, and is left alone.
_MOST_OBJECTS = 200_000


class Attributes:
    """Remembers the attributes of some objects, and the containers, generators and datasets that those lead to.

    It enters no other object, since that may stand for something outside the process, such as a connection.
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
        """A parametrization gives its layer another class."""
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
        elif isinstance(value, _ENTERED) or dataclasses.is_dataclass(type(value)):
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


class Undo:
    """Copies the module, the callbacks and the data's state before `setup`. The weights take host memory."""

    def __init__(self, trainer: Trainer, module: LightningModule, callbacks: list[Any], data: list[Any]) -> None:
        self._module, self._adapter = module, engine_for(module, trainer).adapter
        self._is_sharding, self._was_fresh = is_sharding(trainer), self._adapter.is_fresh()
        self._generators = rng.capture(None)
        self._owned = set(self._adapter.callbacks_modules), set(self._adapter.callbacks_metrics)
        holders = [*callbacks, *(one for one in data if hasattr(one, "prepare_data"))]
        self._states = [(one, copy.deepcopy(one.state_dict())) for one in holders]
        networks = [value for one in holders for value in vars(one).values() if isinstance(value, nn.Module)]
        self._weights = [WeightCopy(network) for network in dict.fromkeys(networks) if network is not module]
        layers = [] if self._is_sharding else [one for one in module.modules() if not isinstance(one, LazyModuleMixin)]
        self._attributes = Attributes([*layers, *callbacks, *data])
        if not self._is_sharding:
            self._copy_module()

    def see_built_model(self) -> None:
        """Sharding cannot be undone, so a model that gets sharded goes back only to where `configure_model` left it."""
        if self._is_sharding:
            self._copy_module()

    def _copy_module(self) -> None:
        module = self._module
        self._weights.append(WeightCopy(module))
        self._unsaved = UnsavedState(module)
        self._values = self._unsaved.copy_values()
        self._objects = {name: copy.deepcopy(one.state_dict()) for name, one in self._unsaved.objects().items()}
        self._flags = Flags(module).read()
        self._lazy = [one for one in module.modules() if isinstance(one, LazyModuleMixin)]

    def apply(self) -> None:
        for holder, state in self._states:
            if state:
                holder.load_state_dict(state)
        self._attributes.put_back()
        for weights in self._weights:
            weights.put_back()
        self._unsaved.put_back(self._values, removes_new=True)
        load_states(self._unsaved.objects(), self._objects)
        Flags(self._module).set(self._flags)
        self._module.zero_grad()
        for layer in self._lazy:
            layer.reset_parameters()  # type: ignore[operator]
        containers = self._adapter.callbacks_modules, self._adapter.callbacks_metrics
        for container, names in zip(containers, self._owned, strict=True):
            for name in set(container) - names:
                del container[name]
        self._adapter.callbacks_modules.unclaimed.clear()
        if self._was_fresh:
            self._adapter.take_as_fresh()
        rng.restore(self._generators, None)
