"""Puts the user's objects back as they were given, after a checkpoint has turned out to be another run's."""

import copy

from lightning.pytorch import LightningModule
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from fulmen._support import lightning
from fulmen.engine.engine import engine_of
from fulmen.engine.flags import Flags
from fulmen.engine.keeping import WeightCopy
from fulmen.engine.module_state import UnsavedState


class Undo:
    """Copies the module, the callbacks and the DataModule's state when it is made, which takes host memory."""

    def __init__(self, module: LightningModule) -> None:
        self._module, self._adapter = module, engine_of(module).adapter
        holders = [*lightning.callbacks_of(module.trainer), lightning.datamodule_of(module.trainer)]
        self._states = [(one, copy.deepcopy(one.state_dict())) for one in holders if one is not None]
        networks = [value for one, _ in self._states for value in vars(one).values() if isinstance(value, nn.Module)]
        self._weights = [WeightCopy(network) for network in dict.fromkeys([module, *networks])]
        self._attributes = UnsavedState(module)
        self._values = self._attributes.copy_values()
        self._flags = Flags(module).read()
        self._lazy = [one for one in module.modules() if isinstance(one, LazyModuleMixin)]
        self._owned = set(self._adapter.callbacks_modules), set(self._adapter.callbacks_metrics)
        self._was_fresh = self._adapter.is_fresh()

    def apply(self) -> None:
        for holder, state in self._states:
            if state:
                holder.load_state_dict(state)
        for weights in self._weights:
            weights.put_back()
        self._attributes.put_back(self._values, removes_new=True)
        Flags(self._module).set(self._flags)
        for layer in self._lazy:
            layer.reset_parameters()  # type: ignore[operator]
        containers = self._adapter.callbacks_modules, self._adapter.callbacks_metrics
        for container, names in zip(containers, self._owned, strict=True):
            for name in set(container) - names:
                del container[name]
        self._adapter.callbacks_modules.unclaimed.clear()
        if self._was_fresh:
            self._adapter.take_as_fresh()
