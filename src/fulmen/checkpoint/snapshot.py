"""A checkpoint's tensors on the CPU, with shared memory still shared and live state untouched."""

import copy
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fulmen._support import config

_PLAIN = (bool, int, float, complex, str, bytes)


def on_cpu(checkpoint: Any, *, frozen: bool = False) -> Any:
    """The same structure on the CPU. `frozen` also copies what is there already, so training can go on."""
    copies: dict[tuple[torch.device, int], torch.UntypedStorage] = {}

    def move(tensor: Tensor) -> Tensor:
        if tensor.is_cpu and not frozen:
            return tensor
        tensor = tensor.detach()
        if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_quantized or not tensor.numel():
            return tensor.to("cpu", copy=True)
        storage = tensor.untyped_storage()
        key = (tensor.device, storage.data_ptr())
        if key not in copies:
            copies[key] = torch.UntypedStorage(storage.nbytes()).copy_(storage)
        view = torch.empty(0, dtype=tensor.dtype, device="cpu")
        return view.set_(copies[key], tensor.storage_offset(), tensor.size(), tensor.stride())

    return _map_tensors(checkpoint, move)


def _map_tensors(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, dict):
        rebuilt = copy.copy(value)  # Keeps the type, and a state dict's `_metadata`.
        for key, item in value.items():
            rebuilt[key] = _map_tensors(item, change)
        return rebuilt
    if isinstance(value, list | tuple):
        items = [_map_tensors(item, change) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def loadable_settings(value: Any) -> Any:
    """Optimizer or scheduler settings without the NumPy and OmegaConf values that `weights_only` refuses."""
    if type(value) is dict:
        return {key: loadable_settings(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(loadable_settings, value))
    return value if type(value) in _PLAIN or isinstance(value, dict | Tensor | None) else config.unwrap(value)


def is_loadable(value: object) -> bool:
    """Whether `weights_only` reads it."""
    if isinstance(value, dict | list | tuple) and type(value) in (dict, OrderedDict, list, tuple):
        return all(map(is_loadable, [*value, *value.values()] if isinstance(value, dict) else value))
    return value is None or isinstance(value, Tensor | torch.dtype | torch.device) or type(value) in _PLAIN
