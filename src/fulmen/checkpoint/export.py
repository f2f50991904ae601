"""A run's final weights, and the file that holds them alone."""

import copy
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from fulmen._support import files
from fulmen.checkpoint.owned import AVERAGE_OF
from fulmen.checkpoint.weights import is_callback_owned

WEIGHTS = "model.safetensors"


def final_weights(weights: Mapping[str, Any]) -> OrderedDict[str, Any]:
    """A state dict with the averages that it holds in place of the live weights."""
    final = copy.copy(weights) if isinstance(weights, OrderedDict) else OrderedDict(weights)
    for name, average in weights.items():
        if name.startswith(f"callbacks_modules.{AVERAGE_OF}"):
            final[name.rpartition(".")[2].replace("/", ".")] = average
    return final


def export(weights: Mapping[str, Any], path: Path) -> None:
    """A tied weight is written under each of its names, so that a strict `load_state_dict` takes the file."""
    tensors, storages = {}, set()
    for name, tensor in weights.items():
        if isinstance(tensor, torch.Tensor) and not is_callback_owned(name):
            storage = tensor.untyped_storage().data_ptr()
            tensors[name] = (tensor.clone() if storage in storages else tensor).contiguous()
            storages.add(storage)
    with files.replacing(path) as partial:
        save_file(tensors, partial, metadata={"format": "pt"})
