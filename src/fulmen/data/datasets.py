"""These functions tell what counts as a dataset, and how one can be read."""

import inspect
from collections.abc import Sized
from pathlib import Path
from typing import Any

import numpy as np
from lightning.fabric.utilities.data import sized_len
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from fulmen.data import hugging_face

ADVICE = (
    "DataModule gives each rank its share, so ranks must hold the same data, or part of it is never seen. Leave out "
    "split_dataset_by_node and any other sharding, and seed whatever makes or splits the data. To keep data "
    "that each rank has for itself, pass a DataLoader in place of the DataModule, with use_distributed_sampler=False."
)


def several(given: object) -> list[Any]:
    """Return the datasets in a list of them, and none for a list that is itself the data."""
    if not isinstance(given, list | tuple):
        return []
    return list(given) if all(isinstance(item, Dataset) or hasattr(item, "__getitems__") for item in given) else []


def datasets_in(given: Any, split: str) -> dict[str | int | None, Any]:
    """Return a split's datasets by name or by number. If there is only one, its key is None."""
    if split in ("val", "test") and isinstance(given, dict) and given and _is_dict_of_datasets(given):
        return {str(name): dataset for name, dataset in given.items()}
    if given is None:
        return {}
    return dict(enumerate(several(given))) or {None: given}


def _is_dict_of_datasets(given: object) -> bool:
    """Say whether a dict names several datasets.

    One from indices to samples, or with its own `__getitem__`, is a single one.
    """
    if not isinstance(given, dict) or (0 in given and not several([given[0]])):
        return False
    return type(given).__getitem__ is dict.__getitem__ or hugging_face.is_dict_of_splits(given)


def check_dataset(dataset: object, split: str) -> None:
    """Refuse what is not a dataset, and say what to pass instead."""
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


def refuse_columns(data: object, path: str) -> None:
    """Refuse a data frame or a tuple of arrays, which would give whole columns in place of samples."""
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


def has_getitem(dataset: object) -> bool:
    """Say whether the dataset gives single samples. Some have only `__getitems__`."""
    return getattr(type(dataset), "__getitem__", Dataset.__getitem__) is not Dataset.__getitem__


def sample_at(dataset: Any, index: int) -> Any:
    return dataset[index] if has_getitem(dataset) else dataset.__getitems__([index])[0]


def can_seek(stream: object) -> bool:
    """Say whether a stream has a `state_dict` that can be trusted.

    A shuffled Hugging Face stream's leaves the buffer out. litData's must be told by its loader where it stands.
    """
    if not (hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")):
        return False
    return not (_needs_arguments(stream.state_dict) or hugging_face.has_shuffle_buffer(stream))


def _needs_arguments(function: Any) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    except ValueError:  # It has no signature.
        pass
    return False
