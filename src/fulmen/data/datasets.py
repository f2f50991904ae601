"""What counts as a dataset, and how one is read."""

from collections.abc import Mapping, Sized
from pathlib import Path
from typing import Any

import numpy as np
from lightning.fabric.utilities.data import sized_len
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset


def several(given: object) -> list[Any]:
    """A list of datasets, as opposed to a list that is itself the data."""
    if not isinstance(given, list | tuple):
        return []
    return list(given) if all(isinstance(item, Dataset) or hasattr(item, "__getitems__") for item in given) else []


def datasets_in(given: Any, split: str) -> dict[str | int | None, Any]:
    """By name or by number. None is the key of an only one."""
    if split in ("val", "test") and isinstance(given, dict) and given and _is_dict_of_datasets(given):
        return {str(name): dataset for name, dataset in given.items()}
    return {} if given is None else dict(enumerate(several(given))) or {None: given}


def _is_dict_of_datasets(given: object) -> bool:
    is_by_index = isinstance(given, dict) and 0 in given and not several([given[0]])
    return isinstance(given, dict) and not is_by_index and type(given).__getitem__.__qualname__.startswith(_DICTS)


def check_dataset(dataset: object, split: str) -> None:
    if isinstance(dataset, DataLoader):
        raise ValueError(f"{split}: expected a dataset, got a DataLoader. Pass its .dataset.")
    if isinstance(dataset, str | bytes | Path):
        raise ValueError(f"{split}: expected a dataset, got {dataset!r}. Load it first.")
    if _is_dict_of_datasets(dataset):
        raise ValueError(f"{split}: expected a dataset, got a dict. Pass one of its values, or use it as val.")
    refuse_columns(dataset, split)
    has_indices = hasattr(dataset, "__getitem__") or hasattr(dataset, "__getitems__")
    if not (isinstance(dataset, IterableDataset) or (isinstance(dataset, Sized) and has_indices)):
        raise ValueError(f"{split}: expected an IterableDataset, or a dataset with a length and indices.")
    if sized_len(dataset) == 0:
        raise ValueError(f"{split}: the dataset is empty. Check its path or its split.")


_DICTS = ("dict.", "DatasetDict.")


def refuse_columns(data: object, path: str) -> None:
    """Indexing or iterating these gives whole columns, or their names, in place of samples."""
    if hasattr(data, "columns") and hasattr(data, "to_numpy"):
        raise ValueError(
            f"{path}: got a {type(data).__name__}, whose items are columns. Make a TensorDataset of "
            "torch.tensor(frame[...].to_numpy()) for the inputs and the labels, and pass it to fulmen.DataModule."
        )
    if not (isinstance(data, list | tuple) and 1 < len(data) < 5 and all(map(is_array, data))):
        return
    is_unlike = len({(array.shape, array.dtype) for array in data}) > 1
    if len({len(array) for array in data}) == 1 and (is_unlike or isinstance(data, tuple)):
        raise ValueError(
            f"{path}: got {len(data)} arrays of {len(data[0])} rows, which would be taken for {len(data)} samples. "
            "Join them: fulmen.DataModule(torch.utils.data.TensorDataset(x, y))."
        )


def is_array(value: object) -> bool:
    return isinstance(value, Tensor | np.ndarray) and value.ndim > 0


def sample_at(dataset: Any, index: int) -> Any:
    if getattr(type(dataset), "__getitem__", Dataset.__getitem__) is Dataset.__getitem__:
        return dataset.__getitems__([index])[0]
    return dataset[index]


def can_seek(stream: object) -> bool:
    """Whether its `state_dict` can be trusted. That of a shuffled Hugging Face stream leaves the buffer out."""
    return hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict") and not has_shuffle_buffer(stream)


def has_shuffle_buffer(stream: object) -> bool:
    own: Mapping[str, Any] = getattr(stream, "__dict__", {})
    inner = [own.get("_ex_iterable"), own.get("ex_iterable"), *own.get("ex_iterables", ())]
    inner += [value for value in own.values() if isinstance(value, IterableDataset) and value is not stream]
    return "BufferShuffled" in type(stream).__name__ or any(has_shuffle_buffer(one) for one in inner if one is not None)
