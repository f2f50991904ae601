"""Stands for a tensor that is still in its file, so that a large model can be loaded one tensor at a time."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from fulmen._support.sharding import is_sharded, sharded_like


class Stored:
    """Names one tensor in a folder of shards.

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


def loaded(value: Any, like: Any = None) -> Any:
    """Return a checkpoint's value ready for use: read if it is `Stored`, and sharded if `like` is."""
    return value.read(like) if isinstance(value, Stored) else sharded_like(like, value)
