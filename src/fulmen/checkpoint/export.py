"""This file writes a run's final weights to a safetensors file of their own."""

import copy
import functools
import hashlib
import json
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save, save_file

from fulmen._support import files, messages
from fulmen._support.names import listing
from fulmen.checkpoint.owned import AVERAGE_OF
from fulmen.checkpoint.weights import is_callback_owned

FROZEN = "fulmen.frozen"  # In the metadata: the fingerprints of what `save_frozen=False` has left out.
BY_HOOKS = "fulmen.by_hooks"  # It is there if `on_train_end` has set the weights, so that no checkpoint has them.


def final_weights(weights: Mapping[str, Any]) -> OrderedDict[str, Any]:
    """Return a state dict with an EMA's averages, if it holds any, in place of the live weights."""
    final = copy.copy(weights) if isinstance(weights, OrderedDict) else OrderedDict(weights)
    for name, average in weights.items():
        if name.startswith(f"callbacks_modules.{AVERAGE_OF}"):
            final[name.rpartition(".")[2].replace("/", ".")] = average
    return final


def export(
    weights: Mapping[str, Any], path: Path, frozen: Mapping[str, str] | None = None, *, by_hooks: bool = False
) -> str:
    """Write the weights and return their hash. A tied one stands under each name, for a strict `load_state_dict`."""
    tensors, storages, left_out = {}, set(), []
    for name, tensor in weights.items():
        if is_callback_owned(name) or tensor is None:
            continue
        if isinstance(tensor, torch.Tensor) and _fits_the_format(tensor):
            storage = tensor.untyped_storage().data_ptr()
            tensors[name] = (tensor.clone() if storage in storages else tensor).contiguous()
            storages.add(storage)
        else:
            left_out.append(name)
    if left_out:
        messages.warn(
            f"{path.name} lacks {listing(left_out)}, which safetensors cannot hold. The checkpoints have all."
        )
    metadata = {"format": "pt"}
    if frozen:
        metadata[FROZEN] = json.dumps(frozen)
    if by_hooks:
        metadata[BY_HOOKS] = "yes"
    with files.replacing(path) as partial:
        save_file(tensors, partial, metadata=metadata)
    return hash_of(tensors)


def hash_of(tensors: Mapping[str, torch.Tensor]) -> str:
    """Hash the tensors' names, types, shapes and bits."""
    found = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        found.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        found.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return found.hexdigest()[:16]


def _fits_the_format(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_plain and not tensor.is_quantized and _has_dtype(tensor.dtype)


@functools.cache
def _has_dtype(dtype: torch.dtype) -> bool:
    try:
        return bool(load(save({"probe": torch.empty(1, dtype=dtype)})))
    except (KeyError, ValueError, SafetensorError):
        return False
