"""This file finds the size of a batch of any type, slices it, and joins results again."""

import contextlib
import copy
import dataclasses
import enum
import inspect
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

from fulmen._support.batch_types import batch_type_of

_ARRAYS = (torch.Tensor, np.ndarray)


def size_of(batch: Any) -> int | None:
    """Return a batch's number of samples, usually the length of its first axis, or None if it has none."""
    if isinstance(batch, _ARRAYS):
        return batch.shape[0] if batch.ndim else None
    if (count := _own_count(batch)) is not None:
        return count
    arrays = [field for _, field in fields_of(batch) if isinstance(field, _ARRAYS) and field.ndim]
    if not arrays:
        return next(iter(_possible_sizes(batch) or _first_sizes(batch)), None)
    size = arrays[0].shape[0]
    if len({array.shape[0] for array in arrays}) > 1 and _is_plain_sequence(batch):
        # Alike but for their length, they are samples; otherwise fields that disagree.
        is_ragged = len(arrays) == len(batch) and len({(array.shape[1:], array.dtype) for array in arrays}) == 1
        return len(batch) if is_ragged else size
    return size


def _own_count(batch: Any) -> int | None:
    """Return the size that a registered batch type or a batch of graphs gives for itself, and otherwise None."""
    return int(kind.size(batch)) if (kind := batch_type_of(batch)) else getattr(batch, "num_graphs", None)


def has_doubtful_size(batch: Any, has_several_loaders: bool = False) -> bool:
    """Say whether `size_of` is only a guess at the number of samples."""
    size = size_of(batch)
    if hasattr(batch, "num_graphs"):
        rows = size_of(getattr(batch, "y", None))
        return not (rows == size or (rows is None and batch_type_of(batch)))
    if isinstance(batch, PackedSequence) or size is None:
        return True
    if batch_type_of(batch):
        return False
    fields = [field for _, field in fields_of(batch)]
    is_samples = not has_several_loaders and size == len(fields) and _is_plain_sequence(batch) and _are_alike(batch)
    return not (is_samples or all(size in (_possible_sizes(field) or [size]) for field in fields))


def _holds_samples(value: Any) -> bool:
    """Say whether a value is or contains an object of unknown type with data in it, as opposed to a setting."""
    if value is None or isinstance(value, (str, bytes, type, enum.Enum, *_ARRAYS)):
        return False
    if callable(value) and _is_code(value):
        return False
    members = [field for _, field in fields_of(value)]
    if members or isinstance(value, list | tuple | Mapping):
        return any(map(_holds_samples, members))
    return isinstance(value, Sized) or any(map(_has_array, getattr(value, "__dict__", {}).values()))


def _is_code(value: Any) -> bool:
    return isinstance(value, torch.nn.Module) or inspect.isroutine(value)


def _are_alike(items: Sequence[Any]) -> bool:
    """Say whether the arrays among the items agree in dimensions and dtype. Samples do; input and label do not."""
    return len({(item.ndim, item.dtype) for item in items if isinstance(item, _ARRAYS)}) < 2


def fields_of(value: Any) -> Iterable[tuple[Any, Any]]:
    """Return the keys and values of a list, tuple, mapping or dataclass. Anything else has none."""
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
    """Return the batch sizes that `value` could have, likeliest first, or None if it fits any, as a constant does.

    A list may hold fields, such as two views of the batch, or one item per sample.
    """
    if isinstance(value, _ARRAYS):
        return [value.shape[0]] if value.ndim else None
    if (count := _own_count(value)) is not None:
        return [count]
    if _is_plain_sequence(value) and value:
        sizes = _sizes_as_fields(value)
        if _are_alike(value):
            return [*sizes, len(value)]
        return sizes
    return _common_sizes(value)


def _common_sizes(value: Any) -> list[int] | None:
    """Return the batch sizes that all of a value's fields could have, or None if they fit any."""
    common = None
    for _, field in fields_of(value):
        if (sizes := _possible_sizes(field)) is not None:
            common = sizes if common is None else [size for size in common if size in sizes]
    lists = [field for _, field in fields_of(value) if _is_plain_sequence(field) and field]
    is_detection = len({isinstance(items[0], Mapping) for items in lists}) > 1  # Images, beside a dict for each.
    return [len(lists[0])] if is_detection and len(lists[0]) in (common or ()) else common


def _sizes_as_fields(items: Sequence[Any]) -> list[int]:
    """Return the batch sizes that a list could have if its items are fields of the batch.

    There are none if the items must be samples: they disagree, or each still has a label that no one collated.
    """
    if all(any(_is_single(field) for _, field in fields_of(item)) and _has_array(item) for item in items):
        return []
    return _common_sizes(items) or []


def _is_single(value: Any) -> bool:
    return value.ndim == 0 if isinstance(value, _ARRAYS) else isinstance(value, int | float | str)


def _has_array(value: Any) -> bool:
    return isinstance(value, _ARRAYS) or any(_has_array(field) for _, field in fields_of(value))


def _first_sizes(value: Any) -> list[int]:
    """Return the possible sizes of the first field that has any, for a batch whose fields disagree."""
    found = (_possible_sizes(field) or _first_sizes(field) for _, field in fields_of(value))
    return next(filter(None, found), [])


class AmbiguousListError(ValueError):
    """A list has as many items as each of them has rows, so its items may be samples or fields."""


def slice_batch(batch: Any, size: int, rows: slice, layout: dict[str, bool] | None = None) -> Any:
    """Return the same structure with only these `rows` of the `size` that it has.

    `layout` says by a list's path whether its items are samples. It is filled in wherever this batch shows that, and
    must have each list that could be either. Without it, such a list is taken for fields.
    """
    return _sliced(batch, size, rows, "batch", layout, among_samples=False)


def _sliced(batch: Any, size: int, rows: slice, path: str, layout: dict[str, bool] | None, among_samples: bool) -> Any:
    """Take some rows of a value.

    `among_samples` says that a neighbouring list has samples, which settles three images of three channels.
    """
    if isinstance(batch, _ARRAYS):
        if batch.ndim and batch.shape[0] != size:
            raise _cannot_split(f"{path} has {batch.shape[0]} rows", size)
        return batch[rows] if batch.ndim else batch
    if kind := batch_type_of(batch):
        if kind.size(batch) != size:
            raise _cannot_split(f"{path} has {kind.size(batch)} samples", size)
        return kind.split(batch, *rows.indices(size)[:2])
    if not list(fields_of(batch)) and _holds_samples(batch):
        raise ValueError(
            f"micro_batch_size: {path} is a {type(batch).__name__}, which cannot be split by sample. Say how with "
            "fulmen.register_batch_type, or use a smaller batch_size with accumulate_grad_batches."
        )
    if _is_plain_sequence(batch) and batch:
        has_samples = len(batch) == size and _are_alike(batch)
        has_samples &= path != "batch" or len({type(item) for item in batch}) == 1
        if has_samples and not among_samples and size in _sizes_as_fields(batch):
            if layout is not None and path not in layout:
                raise AmbiguousListError(path)
            has_samples = layout is not None and layout[path]
        elif layout is not None:
            layout[path] = has_samples
        if has_samples:
            return batch[rows]
        if _common_sizes(batch) is None and path != "batch":
            raise _cannot_split(f"{path} has {len(batch)} items", size)
    fields = [field for _, field in fields_of(batch)]
    among_samples = not any(isinstance(field, _ARRAYS) and field.ndim for field in fields) and any(
        _is_plain_sequence(field) and _has_array(field) and size not in _sizes_as_fields(field) for field in fields
    )
    return _rebuild(batch, lambda key, field: _sliced(field, size, rows, f"{path}[{key!r}]", layout, among_samples))


def _cannot_split(what: str, size: int) -> ValueError:
    return ValueError(
        f"micro_batch_size: {what} where the batch has {size}, so the batch cannot be split. "
        "Give every field the same first axis, or keep this one on the module."
    )


def splittable_size(batch: Any) -> int:
    """Return a batch's number of samples, or raise if it has no first axis."""
    size = size_of(batch)
    if size is None:
        raise ValueError(f"micro_batch_size: the batch, a {type(batch).__name__}, has no first axis to split.")
    return size


def _rebuild(value: Any, change: Callable[[Any, Any], Any]) -> Any:
    """Return a container of the same kind, with `change(key, field)` for each field. Other values stay as they are."""
    fields = {key: change(key, field) for key, field in fields_of(value)}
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
    """Return the same structure with every tensor detached from its graph."""
    if isinstance(value, torch.Tensor):
        return value.detach() if value.requires_grad else value
    return _rebuild(value, lambda _, field: detached(field))


def copied(value: Any) -> Any:
    """Return the same structure with a detached copy of every tensor."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    return _rebuild(value, lambda _, field: copied(field))


class _CopyingViews(TorchFunctionMode):
    """`_CopyingViews` makes `copy.deepcopy` clone only the elements that each tensor shows."""

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.__deepcopy__ and type(args[0]) is torch.Tensor:
            return duplicate(args[0])
        return function(*args, **(kwargs or {}))


def deep_copy(samples: Any) -> Any:
    """Return a deep copy. For a row of a tensor, `copy.deepcopy` would copy the whole tensor, which is the data set."""
    with _CopyingViews():
        return copy.deepcopy(samples)


def duplicate(batch: Any) -> Any:
    """Return a copy that stays as it is when forward writes to the batch. What cannot be copied is shared."""
    if isinstance(batch, torch.Tensor):
        return batch.detach().clone().requires_grad_(batch.requires_grad)
    with contextlib.suppress(TypeError, RuntimeError):
        if list(fields_of(batch)):
            return _rebuild(batch, lambda _, field: duplicate(field))
        return deep_copy(batch) if isinstance(batch, np.ndarray) or _holds_samples(batch) else batch
    return batch


def without_rows(value: Any) -> Any:
    """Return the same structure with no samples in it."""
    if isinstance(value, _ARRAYS):
        return value[:0] if value.ndim else value
    if _is_plain_sequence(value) and not _sizes_as_fields(value):
        return value[:0]
    return _rebuild(value, lambda _, field: without_rows(field))


def join(parts: Sequence[Any], weights: Sequence[float | torch.Tensor], sizes: Sequence[int]) -> Any:
    """Join the results for a batch's parts into the result for all of it.

    Rows are concatenated, and scalars are averaged by `weights`. `sizes` are the parts' numbers of samples.
    """
    present = [entry for entry in zip(parts, weights, sizes, strict=True) if entry[0] is not None]
    if not present:
        return None
    parts, weights, sizes = zip(*present, strict=True)
    first = parts[0]
    if isinstance(first, _ARRAYS) and first.ndim:
        return _join_arrays(parts)
    if isinstance(first, (*_ARRAYS, float, int)) and not isinstance(first, bool):
        if isinstance(first, int) and all(part == first for part in parts):
            return first
        if any(isinstance(weight, torch.Tensor) for weight in weights):
            return _mean_on_device(parts, weights)
        shares = [part * (weight / sum(weights)) for part, weight, _ in present if weight]
        return sum(shares) if shares else first
    if type(first) is dict:
        keys = dict.fromkeys(key for part in parts for key in part)
        return {key: join([part.get(key) for part in parts], weights, sizes) for key in keys}
    if _is_plain_sequence(first) and not _are_fields(parts, sizes):
        return type(first)(item for part in parts for item in part)
    if batch_type_of(first) or (not list(fields_of(first)) and _holds_samples(first)):
        return list(parts)  # Such as graphs, which only their own library can join.
    tables = [dict(fields_of(part)) for part in parts]
    return _rebuild(first, lambda key, _: join([table.get(key) for table in tables], weights, sizes))


def _mean_on_device(parts: Sequence[Any], weights: Sequence[Any]) -> torch.Tensor:
    """Average without reading the weights. A part that has no weight may be NaN."""
    total = sum(weights)
    shares = [(part, (weight / total).float()) for part, weight in zip(parts, weights, strict=True)]
    return torch.stack([torch.where(share > 0, part * share, 0) for part, share in shares]).sum(0)


def stacked_like(value: Any, original: Any) -> Any:
    """Stack a list of rows that `join` has made into an array again, wherever `original` has an array."""
    if isinstance(original, _ARRAYS) and isinstance(value, list):
        return torch.stack(value) if isinstance(original, torch.Tensor) else np.stack(value)
    known = dict(fields_of(original))
    return _rebuild(value, lambda key, field: stacked_like(field, known.get(key)))


def _join_arrays(parts: Sequence[Any]) -> Any:
    """Concatenate arrays. If their rows differ in shape, return a list of the rows."""
    first = parts[0]
    if isinstance(first, torch.Tensor) and all(part.is_set_to(first) for part in parts):
        return first  # A constant, such as a weight.
    if any(part.shape[1:] != first.shape[1:] for part in parts):
        return [row for part in parts for row in part]
    return torch.cat(list(parts)) if isinstance(first, torch.Tensor) else np.concatenate(parts)


def _are_fields(parts: Sequence[Sequence[Any]], sizes: Sequence[int]) -> bool:
    """Say whether the parts' lists hold fields, such as one tensor per layer, and not one item per sample."""
    if len({len(part) for part in parts}) > 1:
        return False
    if set(sizes) != {len(parts[0])}:
        return _has_array(parts[0])
    return sizes[0] > 1 and all(sizes[0] in _sizes_as_fields(part) for part in parts)


def is_time_major(batch: Any, samples: int | None) -> bool:
    """Say whether every array has this many `samples` on its second axis, and not on its first."""
    candidates = [batch, *(field for _, field in fields_of(batch))]
    arrays = [one for one in candidates if isinstance(one, _ARRAYS) and one.ndim]
    return bool(arrays) and all(array.ndim > 1 and array.shape[0] != samples == array.shape[1] for array in arrays)
