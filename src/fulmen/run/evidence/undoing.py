"""This file puts the user's objects back as they were given, after a folder has turned out to hold another run."""

import copy
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from fulmen._support import rng
from fulmen.data.datamodule import DataModule
from fulmen.data.rollouts import Rollouts
from fulmen.engine.attribute_copy import Attributes
from fulmen.engine.engine import engine_for
from fulmen.engine.flags import Flags
from fulmen.engine.keeping import WeightCopy
from fulmen.engine.meta_weights import has_meta_tensors
from fulmen.engine.module_state import UnsavedState, load_states
from fulmen.engine.parallel.fsdp_checkpoints import is_sharding


class Undo:
    """`Undo` copies the module, the callbacks and the data's state before `setup`. The weights take host memory."""

    def __init__(self, trainer: Trainer, module: LightningModule, callbacks: list[Any], data: list[Any]) -> None:
        self._module, self._adapter = module, engine_for(module, trainer).adapter
        self._is_placed_later = is_sharding(trainer) or has_meta_tensors(module)
        self._was_fresh, self._has_module = self._adapter.is_fresh(), False
        self._generators = rng.capture(None)
        self._owned = set(self._adapter.callbacks_modules), set(self._adapter.callbacks_metrics)
        holders = [*callbacks, *(one for one in data if hasattr(one, "prepare_data"))]
        trained_on = [one.datasets["train"] for one in data if isinstance(one, DataModule)]
        holders += [one.collector for one in trained_on if isinstance(one, Rollouts) and one.collector is not None]
        self._states = [(one, copy.deepcopy(one.state_dict())) for one in holders]
        networks = [
            value for one in holders for value in getattr(one, "__dict__", {}).values() if isinstance(value, nn.Module)
        ]
        self._weights = [WeightCopy(network) for network in dict.fromkeys(networks) if network is not module]
        layers = [one for one in module.modules() if not (self._is_placed_later or isinstance(one, LazyModuleMixin))]
        self._attributes = Attributes([*layers, *callbacks, *data])
        if not self._is_placed_later:
            self._copy_module()

    def see_placed_model(self) -> None:
        """Copy a model that has been sharded or has left the meta device. Neither can be undone."""
        if self._is_placed_later:
            self._copy_module()

    def _copy_module(self) -> None:
        module, self._has_module = self._module, True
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
        if self._has_module:
            self._put_module_back()
        containers = self._adapter.callbacks_modules, self._adapter.callbacks_metrics
        for container, names in zip(containers, self._owned, strict=True):
            for name in set(container) - names:
                del container[name]
        self._adapter.callbacks_modules.unclaimed.clear()
        if self._was_fresh:
            self._adapter.take_as_fresh()
        rng.restore(self._generators, None)

    def _put_module_back(self) -> None:
        self._unsaved.put_back(self._values, removes_new=True)
        load_states(self._unsaved.objects(), self._objects)
        Flags(self._module).set(self._flags)
        self._module.zero_grad()
        for layer in self._lazy:
            layer.reset_parameters()  # type: ignore[operator]
