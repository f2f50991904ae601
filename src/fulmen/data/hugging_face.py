"""This file has all that fulmen knows of Hugging Face's datasets. It never imports them itself."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import IterableDataset

_PLAIN_FEATURES = ("Value", "ClassLabel", "Array2D", "Array3D", "Array4D", "Array5D")
_STEPS_ACROSS_SHARDS = {
    "SkipExamplesIterable": "skip",
    "TakeExamplesIterable": "take",
    "CyclingMultiSourcesExamplesIterable": "interleave_datasets",
    "HorizontallyConcatenatedMultiSourcesExamplesIterable": "added columns",
}


def _is_instance(value: object, name: str, module: str = "datasets") -> bool:
    """Check against a class of the library. If the user has not imported it, nothing is an instance."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_dataset(value: object) -> bool:
    return _is_instance(value, "Dataset") or is_stream(value)


def is_dict_of_splits(value: object) -> bool:
    return _is_instance(value, "DatasetDict")


def is_alike_in_batches(dataset: Any) -> bool:
    """Say whether `dataset[indices]` has the rows that fetching them one by one gives."""
    if type(dataset) is not getattr(sys.modules.get("datasets"), "Dataset", None):
        return False
    kind, names = dataset.format["type"], dataset.format["columns"]
    if kind is None:
        return True
    # A transform may draw or pad. In an array, one missing value turns a whole column into floats.
    return kind in ("torch", "numpy") and all(
        _is_plain(dataset.features[name]) and not any(map(_has_nulls, dataset.data.column(name).chunks))
        for name in names
    )


def _is_plain(feature: Any, is_in_list: bool = False) -> bool:
    """Say whether a column holds only numbers, lists of numbers, or texts."""
    if hasattr(feature, "feature"):
        return _is_plain(feature.feature, is_in_list=True)
    is_text = "string" in str(getattr(feature, "dtype", ""))
    is_number = str(getattr(feature, "dtype", "")).startswith(("int", "uint", "float", "bool"))
    is_known = any(_is_instance(feature, name) for name in _PLAIN_FEATURES)
    return is_known and (is_number or (is_text and not is_in_list))


def _has_nulls(array: Any) -> bool:
    array = getattr(array, "storage", array)
    return bool(array.null_count) or (hasattr(array, "values") and _has_nulls(array.values))


class TensorColumns:
    """This reads many rows of a dataset whose columns are all tensors, faster than its own row-by-row formatting."""

    def __init__(self, dataset: Any) -> None:
        self.dataset, self._tables, self._first = dataset, dataset.with_format("arrow"), dataset[0]

    @staticmethod
    def suits(dataset: Any) -> bool:
        is_plain = dataset.format["type"] == "torch" and not dataset.format["format_kwargs"]
        return is_plain and all(isinstance(value, torch.Tensor) for value in dataset[0].values())

    def __getitem__(self, indices: list[int]) -> dict[str, Any]:
        table, columns = self._tables[indices], {}
        for name, first in self._first.items():
            array = table.column(name).combine_chunks()
            array = getattr(array, "storage", array)
            for length in first.shape:
                if (array.value_lengths().to_numpy() != length).any():
                    return self.dataset[indices]
                array = array.flatten()
            values = torch.from_numpy(array.to_numpy(zero_copy_only=False, writable=True))
            columns[name] = values.to(first.dtype).view(len(indices), *first.shape)
        return columns


def rows_of(columns: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def is_stream(source: object) -> bool:
    return _is_instance(source, "IterableDataset")


def is_split_by_node(stream: object) -> bool:
    return is_stream(stream) and getattr(stream, "_distributed", None) is not None


def _steps_of(value: object) -> Iterator[object]:
    """Give a stream's chain of steps, outermost first. The stream may be inside a loader or another stream."""
    yield value
    own = getattr(value, "__dict__", {})
    inner = [own.get("_ex_iterable"), own.get("ex_iterable"), *own.get("ex_iterables", ())]
    inner += [member for member in own.values() if isinstance(member, IterableDataset) and member is not value]
    for member in inner:
        if member is not None:
            yield from _steps_of(member)


def _has_step(stream: object, name: str) -> bool:
    return any(_is_instance(step, name, "datasets.iterable_dataset") for step in _steps_of(stream))


def has_shuffle_buffer(stream: object) -> bool:
    return _has_step(stream, "BufferShuffledExamplesIterable")


def steps_across_shards(stream: object) -> list[str]:
    """Name the steps that count or mix a stream's samples. Each shard would apply them again, and give others."""
    return [method for name, method in _STEPS_ACROSS_SHARDS.items() if _has_step(stream, name)]


def files_of(value: Any) -> Iterator[str]:
    """Give a stream's files. It has no public list, so they are the texts among its innermost reader's arguments."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple | dict):
        for member in value.values() if isinstance(value, dict) else value:
            yield from files_of(member)
    else:
        for name in ("_ex_iterable", "ex_iterable", "ex_iterables", "kwargs", "args"):
            yield from files_of(getattr(value, "__dict__", {}).get(name, ()))
