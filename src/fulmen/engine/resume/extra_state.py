"""What training changes in a module and its state dict lacks. Each rank saves its own.

That is: buffers that are not persistent, frozen networks in plain containers, attributes that are tensors or numbers
or have a `state_dict`, and ordinary buffers where ranks do not share them. DDP does after each update.
"""

from collections.abc import Callable, Iterator, MutableMapping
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
from fulmen.checkpoint.snapshot import is_loadable, loadable_settings, on_cpu
from fulmen.checkpoint.weights import is_callback_owned
from fulmen.engine.base import ModuleBase

_SAVED_ELSEWHERE = (nn.Module, type, LightningDataModule, DataLoader, Dataset, LRScheduler)


class ExtraState:
    def __init__(self, module: ModuleBase, is_between_updates: Callable[[], bool]) -> None:
        self.module = module
        self._is_between_updates = is_between_updates
        trainer, wrapper = module.trainer, module.trainer.strategy.model
        self._shares_buffers = isinstance(wrapper, DistributedDataParallel) and wrapper.broadcast_buffers
        self._is_first_rank = trainer.is_global_zero
        self._attributes = {n: v for n, v in module._own_attributes().items() if type(v) in (Tensor, int, float, bool)}
        found = {name: table[key] for name, table, key in self._places()}
        self._marks = {name: write_mark(tensor) for name, tensor in found.items() if is_large(tensor)}
        self._at_start = on_cpu({name: found[name] for name in found.keys() - self._marks.keys()}, frozen=True)

    def _places(self, *, as_first_rank: bool = False) -> Iterator[tuple[str, MutableMapping[str, Any], str]]:
        """Each tensor's name, and the dict and key that hold it. The state dict has the first rank's buffers."""
        has_own_buffers = not (as_first_rank or self._is_first_rank)
        loose = self.module._loose_attributes()
        for root_name, root in [("", self.module), *((n, v) for n, v in loose.items() if isinstance(v, nn.Module))]:
            for prefix, layer in root.named_modules(prefix=root_name):
                for key, buffer in layer._buffers.items() if not is_callback_owned(prefix) else ():
                    is_left_out = root_name or has_own_buffers or key in layer._non_persistent_buffers_set
                    if is_left_out and not is_sharded(buffer):
                        yield uncompiled(f"{prefix}.{key}".removeprefix(".")), layer._buffers, key
        yield from (
            (name, vars(self.module), name) for name in self._attributes if type(vars(self.module).get(name)) is Tensor
        )

    def _has_changed(self, name: str, tensor: Tensor | None) -> bool:
        return (
            write_mark(tensor) != self._marks[name]
            if name in self._marks
            else not is_same(tensor, self._at_start.get(name))
        )

    def _objects(self) -> dict[str, Any]:
        optimizers = self.module.trainer.optimizers
        return {
            name: value
            for name, value in vars(self.module).items()
            if hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")
            if not isinstance(value, _SAVED_ELSEWHERE) and not (isinstance(value, Optimizer) and value in optimizers)
        }

    def state_dict(self) -> dict[str, Any]:
        tensors = {
            name: None if table[key] is None else table[key].detach()
            for name, table, key in self._places(as_first_rank=self._shares_buffers and not self._is_between_updates())
            if self._has_changed(name, table[key])
        }
        objects = {}
        for name, value in self._objects().items():
            if is_loadable(state := loadable_settings(value.state_dict())):
                objects[name] = state
            else:
                messages.warn_once(
                    f"{name}.state_dict() holds more than tensors and plain values, so no checkpoint has it, and it "
                    "starts again at a resume. Save what it needs in on_save_checkpoint."
                )
        now = {name: vars(self.module).get(name) for name in self._attributes}
        numbers = {
            n: v for n, v in now.items() if type(v) in (int, float, bool) and repr(v) != repr(self._attributes[n])
        }
        return {"extra": {"tensors": tensors, "objects": objects, "numbers": numbers}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved = state.get("extra", {"tensors": {}, "objects": {}, "numbers": {}})
        vars(self.module).update({name: value for name, value in saved["numbers"].items() if name in self._attributes})
        for name, table, key in list(self._places()):
            if name not in saved["tensors"]:
                continue
            live, value = table[key], saved["tensors"][name]
            if live is not None and value is not None and live.shape == value.shape and live.is_contiguous():
                with torch.no_grad():
                    live.copy_(value)  # In place, as something else may hold it too.
            else:
                table[key] = value if value is None else value.to(self.module.device, copy=True)
        for name, value in self._objects().items():
            if name in saved["objects"]:
                tensors = getattr(value, "shadow_params", None)
                value.load_state_dict(on_cpu(saved["objects"][name], frozen=True))
                if tensors and hasattr(value, "to"):  # diffusers' EMAModel takes the saved tensors where they are.
                    value.to(tensors[0].device)
