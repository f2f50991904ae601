"""This file tells whether tensors or samples are the same, within a process or across ranks."""

import hashlib
import weakref
from typing import Any

import numpy as np
import torch

from fulmen._support.batch import fields_of


def is_same(first: torch.Tensor | None, second: torch.Tensor | None) -> bool:
    """Say whether two tensors have exactly the same values, on whichever devices. NaN equals NaN."""
    if first is None or second is None or (first.shape, first.dtype) != (second.shape, second.dtype):
        return first is second
    first, second = first.detach().to_dense(), second.detach().to_dense().to(first.device)
    return bool(((first == second) | ((first != first) & (second != second))).all())


def digest(value: Any) -> str:
    """Return a hash that is equal for equal samples, in any process. Of an unknown object, only the type counts."""
    if hasattr(value, "num_nodes") and hasattr(value, "to_dict"):  # A graph.
        value = value.to_dict()
    if isinstance(value, torch.Tensor):
        value = value.detach().to_dense().cpu().contiguous().flatten().view(torch.uint8).numpy()
    if isinstance(value, np.ndarray) and value.dtype != object:
        content = value.tobytes()
    elif isinstance(value, str | bytes | int | float | np.generic):
        content = ascii(value).encode()
    else:
        content = "".join([type(value).__name__, *(digest(field) for _, field in fields_of(value))]).encode()
    return hashlib.blake2b(content, digest_size=8).hexdigest()


def is_large(value: object) -> bool:
    """Say whether a value is a tensor that is too large to copy only to see whether it changes."""
    return isinstance(value, torch.Tensor) and value.numel() > 2**20 and not value.is_inference()


def write_mark(value: Any) -> tuple[object, ...]:
    """Return a value that changes when a tensor is replaced or written to, except through `.data`."""
    if not isinstance(value, torch.Tensor):
        return (id(value),)
    # A new tensor may get the id of a dead one. Their weak references then differ.
    return id(value), 0 if value.is_inference() else value._version, weakref.ref(value)
