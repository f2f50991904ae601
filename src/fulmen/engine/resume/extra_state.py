"""What training changes in a module and its state dict lacks. Each rank saves its own.

That is: buffers that are not persistent, tensors and frozen networks given as keywords, attributes that have a
`state_dict`, and ordinary buffers where ranks do not share them.
"""

from collections.abc import Iterator, MutableMapping
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset

from fulmen._support import messages
from fulmen._support.compare import is_same
from fulmen._support.names import uncompiled
from fulmen._support.sharding import is_sharded
from fulmen.checkpoint.snapshot import is_loadable, loadable_settings, on_cpu
from fulmen.checkpoint.weights import is_callback_owned
from fulmen.engine.base import ModuleBase

_SAVED_ELSEWHERE = (nn.Module, type, LightningDataModule, DataLoader, Dataset, LRScheduler)


class ExtraState:
    def __init__(self, module: ModuleBase) -> None:
        self.module = module
        trainer, wrapper = module.trainer, module.trainer.strategy.model
        shares_buffers = isinstance(wrapper, DistributedDataParallel) and wrapper.broadcast_buffers
        self._has_own_buffers = trainer.global_rank > 0 and not shares_buffers
        self._at_start = on_cpu({name: table[key] for name, table, key in self._places()}, frozen=True)

    def _places(self) -> Iterator[tuple[str, MutableMapping[str, Any], str]]:
        """Each tensor's name, and the dict and key that hold it."""
        loose = self.module._loose_attributes()
        for root_name, root in [("", self.module), *((n, v) for n, v in loose.items() if isinstance(v, nn.Module))]:
            for prefix, layer in root.named_modules(prefix=root_name):
                for key, buffer in layer._buffers.items() if not is_callback_owned(prefix) else ():
                    is_left_out = root_name or self._has_own_buffers or key in layer._non_persistent_buffers_set
                    if is_left_out and not is_sharded(buffer):
                        yield uncompiled(f"{prefix}.{key}".removeprefix(".")), layer._buffers, key
        yield from ((name, vars(self.module), name) for name in self.module._keywords if self._is_tensor(name))

    def _is_tensor(self, name: str) -> bool:
        return isinstance(vars(self.module).get(name), Tensor)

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
            for name, table, key in self._places()
            if not is_same(table[key], self._at_start.get(name))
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
        return {"extra": {"tensors": tensors, "objects": objects}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved = state.get("extra", {"tensors": {}, "objects": {}})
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
