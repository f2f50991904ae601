"""This file stands for a tensor that is still in its file, so that a large model can be loaded one tensor at a time."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from fulmen._support.sharding import is_sharded, local_part, sharded_like


class Stored:
    """`Stored` names one tensor in a folder of shards, or in a safetensors file.

    `layout` is the name of the module's weight that it was sharded like, and `fill` reads it into a given tensor.
    """

    def __init__(self, shape: torch.Size, dtype: torch.dtype, layout: str, fill: Callable[[Tensor], None]) -> None:
        self.shape, self.dtype, self.layout, self._fill = shape, dtype, layout, fill

    def __deepcopy__(self, _: object) -> Self:
        return self

    def read(self, like: Any = None) -> Tensor:
        """Read this rank's shard if `like` is a sharded tensor of the same shape, and otherwise all of it."""
        if is_sharded(like) and like.shape == self.shape:
            tensor = torch.empty_like(like, dtype=self.dtype, device=like.device_mesh.device_type)
        else:
            tensor = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        self._fill(tensor)
        return tensor


def in_safetensors(path: Path) -> dict[str, Stored]:
    """Return a file's tensors by name. The file is mapped anew for each, so what has been read does not add up."""
    fill = functools.partial(_fill_from_safetensors, path.resolve())
    return {
        name: Stored(one.shape, one.dtype, name, functools.partial(fill, name)) for name, one in load_file(path).items()
    }


def _fill_from_safetensors(path: Path, name: str, into: Tensor) -> None:
    with safe_open(path, "pt") as file:
        local_part(into).copy_(local_part(sharded_like(into, file.get_tensor(name))))


def loaded(value: Any, like: Any = None) -> Any:
    """Return a checkpoint's value ready for use: read if it is `Stored`, and sharded if `like` is."""
    return value.read(like) if isinstance(value, Stored) else sharded_like(like, value)
