"""The size of a batch of any type, slices of it, and results joined again."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch

_ARRAYS = (torch.Tensor, np.ndarray)


def size_of(batch: Any) -> int | None:
    """The length of the first axis, or None where there is none."""
    if isinstance(batch, _ARRAYS):
        return batch.shape[0] if batch.ndim else None
    for _, field in _fields(batch):
        if isinstance(field, _ARRAYS) and field.ndim:
            return field.shape[0]
    return next(iter(_possible_sizes(batch) or _first_sizes(batch)), None)


def _fields(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, list | tuple):
        return zip(value._fields, value, strict=True) if hasattr(value, "_fields") else enumerate(value)
    if isinstance(value, Mapping):
        return value.items()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    return ()


def _is_plain_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) and not hasattr(value, "_fields")


def _possible_sizes(value: Any) -> list[int] | None:
    """The batch sizes that `value` could have, likeliest first. None: it fits any, as a constant does.

    A list may hold fields, such as two views of the batch, or one item per sample.
    """
    if isinstance(value, _ARRAYS):
        return [value.shape[0]] if value.ndim else None
    common = None
    for _, field in _fields(value):
        if (sizes := _possible_sizes(field)) is not None:
            common = sizes if common is None else [size for size in common if size in sizes]
    return [*(common or ()), len(value)] if _is_plain_sequence(value) and value else common


def _first_sizes(value: Any) -> list[int]:
    """For a batch whose fields disagree."""
    return next((sizes for _, field in _fields(value) if (sizes := _possible_sizes(field) or _first_sizes(field))), [])


def splittable_size(batch: Any) -> int:
    """The size of a batch all of whose fields agree on it; otherwise an error that names the field."""
    size = size_of(batch)
    if size is None:
        raise ValueError(f"micro_batch_size: the batch, a {type(batch).__name__}, has no first axis to split.")
    if size not in (_possible_sizes(batch) or ()) and _is_plain_sequence(batch) and _is_ragged(batch):
        return len(batch)
    return size


def _is_ragged(batch: Sequence[Any]) -> bool:
    """Samples of unequal length. Two tensors are taken for inputs and targets that disagree."""
    kinds = {(item.ndim, item.dtype) if isinstance(item, _ARRAYS) else None for item in batch}
    return len(batch) > 2 and len(kinds) == 1


def slice_batch(batch: Any, size: int, rows: slice, path: str = "batch") -> Any:
    """The same structure with only these rows of the `size` it has."""
    if isinstance(batch, _ARRAYS):
        if batch.ndim and batch.shape[0] != size:
            raise ValueError(
                f"micro_batch_size: {path} has {batch.shape[0]} rows where the batch has {size}, so the batch "
                "cannot be split. Give every field the same first axis, or keep this one on the module."
            )
        return batch[rows] if batch.ndim else batch
    if _is_plain_sequence(batch) and batch:
        sizes = [found for item in batch if (found := _possible_sizes(item)) is not None]
        holds_fields = bool(sizes) and all(size in found for found in sizes)
        if not holds_fields and len(batch) == size and not (path == "batch" and size <= 2 and sizes):
            return batch[rows]
        if not sizes and path != "batch":
            raise ValueError(
                f"micro_batch_size: {path} has {len(batch)} items where the batch has {size}, so the batch "
                "cannot be split. Give it one item per sample, or keep it on the module."
            )
    return _rebuild(batch, lambda key, field: slice_batch(field, size, rows, f"{path}[{key!r}]"))


def _rebuild(value: Any, change: Callable[[Any, Any], Any]) -> Any:
    fields = {key: change(key, field) for key, field in _fields(value)}
    if not fields:
        return value
    if isinstance(value, list | tuple):
        return type(value)(*fields.values()) if hasattr(value, "_fields") else type(value)(fields.values())
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return fields
    rebuilt = copy.copy(value)
    if isinstance(rebuilt, UserDict):
        rebuilt.data = fields
    elif isinstance(rebuilt, MutableMapping):
        for key, field in fields.items():
            rebuilt[key] = field
    else:
        for key, field in fields.items():
            object.__setattr__(rebuilt, key, field)  # It may be frozen.
    return rebuilt


def detached(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach() if value.requires_grad else value
    return _rebuild(value, lambda _, field: detached(field))


def first_rows(value: Any, count: int) -> Any:
    if isinstance(value, _ARRAYS):
        return value[:count] if value.ndim else value
    if _is_plain_sequence(value) and not _holds_fields([value]):
        return value[:count]
    return _rebuild(value, lambda _, field: first_rows(field, count))


def join(pieces: Sequence[Any], weights: Sequence[float]) -> Any:
    """What the whole batch would have given: rows are concatenated, and scalars averaged by `weights`."""
    present = [(piece, weight) for piece, weight in zip(pieces, weights, strict=True) if piece is not None]
    if not present:
        return None
    pieces, weights = zip(*present, strict=True)
    first = pieces[0]
    if isinstance(first, _ARRAYS) and first.ndim:
        if all(piece is first for piece in pieces):
            return first
        if any(piece.shape[1:] != first.shape[1:] for piece in pieces):
            return [row for piece in pieces for row in piece]
        return torch.cat(pieces) if isinstance(first, torch.Tensor) else np.concatenate(pieces)
    if isinstance(first, (*_ARRAYS, float, int)) and not isinstance(first, bool):
        if isinstance(first, int) and all(piece == first for piece in pieces):
            return first
        total = sum(weights)
        shares = [piece * (weight / total) for piece, weight in present if weight]
        return sum(shares) if shares else first
    if type(first) is dict:
        keys = dict.fromkeys(key for piece in pieces for key in piece)
        return {key: join([piece.get(key) for piece in pieces], weights) for key in keys}
    if _is_plain_sequence(first) and not _holds_fields(pieces):
        return type(first)(item for piece in pieces for item in piece)
    tables = [dict(_fields(piece)) for piece in pieces]
    return _rebuild(first, lambda key, _: join([table.get(key) for table in tables], weights))


def _holds_fields(pieces: Sequence[Sequence[Any]]) -> bool:
    """Lists of equal length whose items agree on a first axis, such as one tensor per layer."""
    return len({len(piece) for piece in pieces}) == 1 and all(len(_possible_sizes(piece) or ()) > 1 for piece in pieces)
