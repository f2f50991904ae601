"""This file copies a checkpoint's tensors to the CPU, without touching the live state."""

import copy
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fulmen._support import config

_PLAIN = frozenset[type]({bool, int, float, complex, str, bytes, type(None)})
_spare: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def on_cpu(checkpoint: Any, *, frozen: bool = False) -> Any:
    """Return the same structure with its tensors on the CPU. `frozen` also copies those that are there already."""
    return map_leaves(checkpoint, Tensor, _Copier(copies_cpu=frozen))


def snapshot_of(checkpoint: dict[str, Any]) -> tuple[dict[str, Any], int]:
    """Return a copy on the CPU that further training cannot change, and the bytes that its tensors take."""
    copier = _Copier(copies_cpu=True)
    return map_leaves(checkpoint, Tensor, copier), copier.size


def mark_as_copy(tensor: Tensor) -> Tensor:
    """Note that a CPU tensor was made for a checkpoint alone, as a gathered one is. A snapshot takes it as it is."""
    _spare[id(tensor)] = tensor
    return tensor


class _Copier:
    """`_Copier` copies tensors to the CPU one storage at a time, so that tied weights stay tied."""

    def __init__(self, *, copies_cpu: bool) -> None:
        self.copies_cpu = copies_cpu
        self.size = 0
        self._copies: dict[tuple[torch.device, int], torch.UntypedStorage] = {}

    def __call__(self, tensor: Tensor) -> Tensor:
        if tensor.is_cpu and not self.copies_cpu:
            return tensor
        if _spare.get(id(tensor)) is tensor:
            self.size += tensor.nbytes
            return tensor
        tensor = tensor.detach()
        if not _is_view_of_storage(tensor):
            self.size += tensor.numel() * tensor.element_size()
            return tensor.to("cpu", copy=True)
        storage = tensor.untyped_storage()
        key = (tensor.device, storage.data_ptr())
        if key not in self._copies:
            self.size += storage.nbytes()
            if tensor.nbytes == storage.nbytes() and tensor.is_contiguous():
                whole = tensor.to("cpu", copy=True)  # The usual case takes one call in place of four.
                self._copies[key] = whole.untyped_storage()
                return whole
            self._copies[key] = torch.UntypedStorage(storage.nbytes()).copy_(storage)
        view = torch.empty(0, dtype=tensor.dtype, device="cpu")
        return view.set_(self._copies[key], tensor.storage_offset(), tensor.size(), tensor.stride())


def _is_view_of_storage(tensor: Tensor) -> bool:
    """Say whether a tensor's storage, shape and strides tell all about it. After `conj`, for one, they do not."""
    is_dense = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_quantized
    return is_dense and tensor.numel() > 0 and not (tensor.is_conj() or tensor.is_neg())


def map_leaves(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """Rebuild nested containers with each value of this kind changed. torch's tree walk would lose `_metadata`."""
    return _map_leaves(value, kind, change, untouched=_PLAIN - {kind})


def _map_leaves(value: Any, kind: type, change: Callable[[Any], Any], untouched: frozenset[type]) -> Any:
    """Walk the containers. Most values are `untouched`, and a call for each would double the time.

    An inner function that called itself would be a reference cycle, and keep `change` and all its tensors in memory
    until the next full garbage collection.
    """
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, dict):
        rebuilt = value.copy() if type(value) is dict else copy.copy(value)
        if untouched.issuperset(map(type, value.values())):
            return rebuilt
        for key, item in value.items():
            if type(item) not in untouched:
                rebuilt[key] = _map_leaves(item, kind, change, untouched)
        return rebuilt
    if isinstance(value, (list, tuple)):
        items = [item if type(item) in untouched else _map_leaves(item, kind, change, untouched) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def loadable_settings(value: Any) -> Any:
    """Return settings with plain values in place of the NumPy and OmegaConf ones that `weights_only` refuses."""
    if type(value) is dict and _PLAIN.issuperset(map(type, value.values())):
        return value.copy()
    if type(value) is dict:
        return {key: item if type(item) in _PLAIN else loadable_settings(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(value if _PLAIN.issuperset(map(type, value)) else map(loadable_settings, value))
    return value if type(value) in _PLAIN or isinstance(value, dict | Tensor) else config.unwrap(value)


def is_loadable(value: object) -> bool:
    """Return whether `torch.load(weights_only=True)` can read this value."""
    if isinstance(value, dict | list | tuple) and type(value) in (dict, OrderedDict, list, tuple):
        return all(map(is_loadable, [*value, *value.values()] if isinstance(value, dict) else value))
    return isinstance(value, Tensor | torch.dtype | torch.device) or type(value) in _PLAIN
