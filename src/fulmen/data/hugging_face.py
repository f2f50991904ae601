"""What fulmen knows of Hugging Face's datasets. It never imports them itself."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch

_ACROSS_SHARDS = {"Skip": "skip", "Take": "take", "Cycling": "interleave_datasets", "Horizontally": "added columns"}
_PLAIN_FEATURES = ("Value", "ClassLabel", "Array2D", "Array3D", "Array4D", "Array5D")


def is_alike_in_batches(dataset: Any) -> bool:
    """Whether `dataset[indices]` has the rows that fetching them one by one gives."""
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
    if hasattr(feature, "feature"):
        return _is_plain(feature.feature, is_in_list=True)
    is_text = "string" in str(getattr(feature, "dtype", ""))
    is_number = str(getattr(feature, "dtype", "")).startswith(("int", "uint", "float", "bool"))
    return type(feature).__name__ in _PLAIN_FEATURES and (is_number or (is_text and not is_in_list))


def _has_nulls(array: Any) -> bool:
    array = getattr(array, "storage", array)
    return bool(array.null_count) or (hasattr(array, "values") and _has_nulls(array.values))


class TensorColumns:
    """A dataset in torch format whose columns are all tensors. Its own formatting handles each row of a list alone."""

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
    return isinstance(source, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def is_split_by_node(stream: object) -> bool:
    return is_stream(stream) and getattr(stream, "_distributed", None) is not None


def steps_across_shards(value: object) -> list[str]:
    """Those of a stream that count or mix its samples. Each shard would apply them again, and give other samples."""
    own = getattr(value, "__dict__", {})
    inner = [own.get("_ex_iterable"), own.get("ex_iterable"), *own.get("ex_iterables", ())]
    found = [name for word, name in _ACROSS_SHARDS.items() if word in type(value).__name__]
    return found + [name for one in inner if one is not None for name in steps_across_shards(one)]


def files_of(value: Any) -> Iterator[str]:
    """A stream's. It has no public list of them: they are the texts among its innermost reader's arguments."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple | dict):
        for member in value.values() if isinstance(value, dict) else value:
            yield from files_of(member)
    else:
        for name in ("_ex_iterable", "ex_iterable", "ex_iterables", "kwargs", "args"):
            yield from files_of(getattr(value, "__dict__", {}).get(name, ()))
