"""Tensors that may be sharded over ranks, as FSDP2's are."""

from typing import Any

import torch
from torch import Tensor


def is_sharded(tensor: object) -> bool:
    return hasattr(tensor, "to_local")  # Importing DTensor to ask would slow `import fulmen` down.


def local_part(tensor: Tensor) -> Tensor:
    """Return this rank's shard, which shares the tensor's memory, or the tensor itself if it is not sharded."""
    with torch.no_grad():
        return tensor.to_local() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def sharded_like(live: Any, saved: Any) -> Any:
    """Shard a whole `saved` tensor as `live` is sharded. Anything else is returned unchanged."""
    if not (is_sharded(live) and type(saved) is Tensor and saved.shape == live.shape):
        return saved
    from torch.distributed.tensor import distribute_tensor  # Slow to import.

    return distribute_tensor(saved.to(live.device, copy=True), live.device_mesh, live.placements, src_data_rank=None)
