"""What training changes in a module and its state dict lacks. Each rank saves its own.

That is: buffers that are not persistent, frozen networks in plain containers, attributes that are tensors or numbers
or have a `state_dict`, and ordinary buffers where ranks do not share them. DDP shares them after each update.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset

from fulmen._support import messages
from fulmen._support.compare import is_large, is_same, write_mark
from fulmen._support.names import uncompiled
from fulmen._support.sharding import is_sharded
from fulmen.checkpoint.schema import ModuleState
from fulmen.checkpoint.snapshot import is_loadable, loadable_settings, on_cpu
from fulmen.engine.base import ModuleBase
from fulmen.engine.forward.snapshot import Place, layers_of

_SAVED_ELSEWHERE = (nn.Module, type, LightningDataModule, DataLoader, Dataset, LRScheduler)
_LARGEST_COUNTER = 64  # Elements.


class UnsavedState:
    """Compares the module with how it was when its optimizers were built, and saves the differences."""

    def __init__(self, module: ModuleBase) -> None:
        self._module, wrapper = module, module.trainer.strategy.model
        shares_buffers = isinstance(wrapper, DistributedDataParallel) and wrapper.broadcast_buffers
        self._has_own_buffers = not (shares_buffers or module.trainer.is_global_zero)  # The state dict has rank 0's.
        attributes = module._own_attributes().items()
        self._attributes = {name: value for name, value in attributes if type(value) in (Tensor, int, float, bool)}
        found = {name: table[key] for name, (table, key) in self._places()}
        self._marks = {name: write_mark(tensor) for name, tensor in found.items() if is_large(tensor)}
        self._at_start = on_cpu({name: found[name] for name in found.keys() - self._marks.keys()}, frozen=True)

    def _places(self) -> Iterator[tuple[str, Place]]:
        """Yield the name and the place of each tensor that the state dict lacks."""
        registered = set(self._module.modules())
        for prefix, layer in layers_of(self._module, with_callbacks=False):
            for key, buffer in layer._buffers.items():
                is_left_out = (
                    self._has_own_buffers or layer not in registered or key in layer._non_persistent_buffers_set
                )
                if is_left_out and not is_sharded(buffer):
                    yield uncompiled(f"{prefix}.{key}".removeprefix(".")), (layer._buffers, key)
        for name in self._attributes:
            if type(vars(self._module).get(name)) is Tensor:
                yield name, (vars(self._module), name)

    def _has_changed(self, name: str, tensor: Tensor | None) -> bool:
        if name in self._marks:
            return write_mark(tensor) != self._marks[name]
        return not is_same(tensor, self._at_start.get(name))

    def objects(self) -> dict[str, Any]:
        """Return the module's attributes that have a `state_dict` and that nobody else saves."""
        found = {name: value for name, value in vars(self._module).items() if _has_state(value)}
        optimizers = self._module.trainer.optimizers
        return {name: one for name, one in found.items() if not (isinstance(one, Optimizer) and one in optimizers)}

    def state_dict(
        self, earlier_tensors: Mapping[str, Tensor | None], numbers: Mapping[str, Any], objects: Mapping[str, Any]
    ) -> ModuleState:
        """Return what has changed. `earlier_tensors` stand in for the live ones, and `objects` are their states."""
        tensors = {name: earlier_tensors.get(name, table[key]) for name, (table, key) in self._places()}
        states = {}
        for name, state in objects.items():
            state = loadable_settings(state)
            if is_loadable(state):
                states[name] = state
            else:
                messages.warn_once(
                    f"{name}.state_dict() holds more than tensors and plain values, so no checkpoint has it, and it "
                    "starts again at a resume. Save what it needs in on_save_checkpoint."
                )
        return {
            "tensors": {
                name: None if tensor is None else tensor.detach()
                for name, tensor in tensors.items()
                if self._has_changed(name, tensor)
            },
            "numbers": {
                name: value
                for name, value in numbers.items()
                if name in self._attributes and repr(value) != repr(self._attributes[name])
            },
            "objects": states,
        }

    def load_state_dict(self, saved: ModuleState) -> None:
        vars(self._module).update({name: one for name, one in saved["numbers"].items() if name in self._attributes})
        for name, (table, key) in list(self._places()):
            if name not in saved["tensors"]:
                continue
            live, value = table[key], saved["tensors"][name]
            if live is not None and value is not None and live.shape == value.shape and live.is_contiguous():
                with torch.no_grad():
                    live.copy_(value)  # In place, as something else may hold it too.
            else:
                table[key] = value if value is None else value.to(self._module.device, copy=True)
        load_states(self.objects(), saved["objects"])


def states_of(objects: Mapping[str, Any]) -> dict[str, Any]:
    """Return these objects' states, copied far enough that counters and lists can move on without changing them."""
    return {name: _copy_counters(one.state_dict()) for name, one in objects.items()}


def load_states(objects: Mapping[str, Any], states: Mapping[str, Any]) -> None:
    """Give each object a copy of its state, if `states` has one under its name."""
    for name, one in objects.items():
        if states.get(name):
            tensors = getattr(one, "shadow_params", None)
            one.load_state_dict(on_cpu(states[name], frozen=True))
            if tensors and hasattr(one, "to"):  # diffusers' EMAModel takes the saved tensors where they are.
                one.to(tensors[0].device)


def _copy_counters(value: Any) -> Any:
    """Copy a state's containers and small tensors.

    Larger tensors are shared. They are typically weights, which change only at updates and would be slow to copy.
    """
    if isinstance(value, Tensor):
        return value.detach().clone() if value.numel() <= _LARGEST_COUNTER else value
    if type(value) is dict:
        return {key: _copy_counters(item) for key, item in value.items()}
    if type(value) is list and value and isinstance(value[0], dict | list | Tensor):
        return list(map(_copy_counters, value))
    return value.copy() if isinstance(value, dict | list | set) else value


def _has_state(value: object) -> bool:
    kind = type(value)  # Asking the value itself might run a `__getattr__` of the user's.
    return hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict") and not issubclass(kind, _SAVED_ELSEWHERE)
