"""Telling whether tensors or samples are the same, within a process or across ranks."""

import hashlib
from typing import Any

import numpy as np
import torch

from fulmen._support.batch import fields_of


def is_same(first: torch.Tensor | None, second: torch.Tensor | None) -> bool:
    """To the bit, on whichever devices. NaN equals NaN."""
    if first is None or second is None or (first.shape, first.dtype) != (second.shape, second.dtype):
        return first is second
    first, second = first.detach().to_dense(), second.detach().to_dense().to(first.device)
    return bool(((first == second) | ((first != first) & (second != second))).all())


def digest(value: Any) -> str:
    """Equal for equal samples, in any process. Of an object that we do not know it takes only the type."""
    if isinstance(value, torch.Tensor):
        value = value.detach().to_dense().cpu().contiguous().flatten().view(torch.uint8).numpy()
    if isinstance(value, np.ndarray) and value.dtype != object:
        content = value.tobytes()
    elif isinstance(value, str | bytes | int | float | np.generic):
        content = ascii(value).encode()
    else:
        content = "".join([type(value).__name__, *(digest(field) for _, field in fields_of(value))]).encode()
    return hashlib.blake2b(content, digest_size=8).hexdigest()
