"""This file handles tensors that may be sharded over ranks, as FSDP2's are."""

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
    """Return a copy of this rank's shard of a whole `saved` tensor, cut as `live` is. Anything else is unchanged.

    `saved` may be mapped from a file. On the CPU only the shard is then read.
    """
    if not (is_sharded(live) and type(saved) is Tensor and saved.shape == live.shape):
        return saved
    from torch.distributed.tensor import distribute_tensor  # Slow to import.

    return distribute_tensor(saved, live.device_mesh, live.placements, src_data_rank=None).clone()


def gathered(tensor: Any) -> Tensor:
    """Return a sharded tensor whole, on the CPU. All ranks must call this."""
    return tensor.to(tensor.device_mesh.device_type).full_tensor().cpu()
