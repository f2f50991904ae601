"""A run's final weights, and the file that holds them alone."""

import copy
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from fulmen._support import files
from fulmen.checkpoint import format as checkpoint_format
from fulmen.checkpoint.weights import is_callback_owned


def final_weights(checkpoint: Mapping[str, Any]) -> OrderedDict[str, Any]:
    """The saved weights, and over them those that a callback offers in their place, such as an average."""
    weights = copy.copy(checkpoint["state_dict"])
    weights.update(checkpoint_format.own_part(checkpoint).get("final_weights", {}))
    return weights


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
