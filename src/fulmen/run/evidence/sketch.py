"""A sketch is a few numbers that stand for a batch or a tensor. Unlike a hash, it allows for rounding."""

import math
import numbers
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fulmen._support.batch import fields_of
from fulmen._support.compare import digest
from fulmen._support.host_keys import is_path

TOLERANCE = 1e-3
_MOST_ELEMENTS = 2**16  # Of a larger tensor, evenly spaced ones stand for all.
_DEEPEST = 6


class Difference(NamedTuple):
    """`Difference` holds one way in which a call is not the run in a folder."""

    text: str  # For the user.
    test: str  # What was measured. Two calls' `values` can be compared if this is the same.
    values: list[float]
    tolerance: float = TOLERANCE


def are_close(first: Sequence[float], second: Sequence[float], tolerance: float = TOLERANCE) -> bool:
    return len(first) == len(second) and all(abs(a - b) <= tolerance for a, b in zip(first, second, strict=True))


def is_typed(number: float) -> bool:
    """Say whether a number has at most three digits, as one that a person has typed and few that are drawn."""
    return math.isclose(number, float(f"{number:.3g}"), rel_tol=1e-7)


def sketch(value: Any) -> list[float]:
    """Describe a batch. The names and the order of a dict's keys do not count, nor the folders in a path."""
    return sum(_of_leaves(value, _DEEPEST), np.zeros(4)).round(6).tolist()


def spaced(tensor: Tensor, count: int) -> Tensor:
    """Return at most `count` of a tensor's elements, as finite 64-bit numbers on the CPU."""
    flat = tensor.detach().to_dense().flatten()
    picked = flat[:: math.ceil(len(flat) / count) | 1].cpu()  # An even stride might meet only one column.
    return (picked.abs() if picked.is_complex() else picked).double().nan_to_num(0.5, 1e30, -1e30)


def glance(batch: Any) -> str:
    """Hash a few elements of each of a batch's tensors. It is quick enough for any batch, and exact."""
    if isinstance(batch, Tensor) and batch.layout == torch.strided and not batch.is_nested:
        flat = batch.flatten()
        return digest(flat[:: len(flat) // 32 | 1])
    fields = [field for _, field in fields_of(batch)]
    return digest(sorted(map(glance, fields[:32]))) if fields else digest(sketch(batch))


def _of_leaves(value: Any, depth: int) -> Iterator[np.ndarray]:
    if hasattr(value, "__array_interface__") or isinstance(value, numbers.Number):  # Images too.
        value = np.asarray(value)
        value = torch.from_numpy(value.astype(np.float64)) if value.dtype.kind in "biuf" else value.tolist()
    if isinstance(value, Tensor):
        yield from map(_of_tensor, value.unbind() if value.is_nested else [value])
    elif isinstance(value, str | bytes | os.PathLike):
        text = value if isinstance(value, bytes) else str(value)
        has_folders = isinstance(text, str) and (is_path(text) or " " not in text.rpartition("/")[2])
        yield np.full(4, _fraction(str(text).rpartition("/")[2] if has_folders else text))
    elif depth and isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from ((1 + index * 0.618 % 1) * leaf for leaf in _of_leaves(item, depth - 1))
    elif depth and not callable(value) and not isinstance(value, set | frozenset):
        members = value.values() if isinstance(value, Mapping) else [field for _, field in fields_of(value)]
        for member in members or getattr(value, "__dict__", {}).values():
            yield from _of_leaves(member, depth - 1)
    elif depth and hasattr(value, "num_nodes") and hasattr(value, "to_dict"):  # A graph.
        yield from _of_leaves(value.to_dict(), depth - 1)


def _of_tensor(tensor: Tensor) -> np.ndarray:
    """Return the logarithm of its norm, two projections of its direction, and a number for its shape."""
    elements, shape = spaced(tensor, _MOST_ELEMENTS).numpy(), _fraction(list(tensor.shape))
    if not (norm := np.linalg.norm(elements)):
        return np.array([0, 0, 0, shape])
    phases = (np.arange(1, len(elements) + 1) ** 2 % 9973) * 0.7548
    return np.array([math.log(norm), elements @ np.sin(phases) / norm, elements @ np.cos(phases) / norm, shape])


def _fraction(value: object) -> float:
    return int(digest(value), 16) / 2**64
