"""This file holds samples that torch would collate as whole columns, from which a batch is taken at one stroke."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten
from torch.utils.data import StackDataset, TensorDataset, default_collate


def own_columns(samples: object) -> Any:
    """Return the tensors of a dataset that is nothing but those, in the form of its batches. Otherwise return None."""
    if type(samples) is TensorDataset:
        return list(samples.tensors)
    if type(samples) is StackDataset:
        columns = samples.datasets if isinstance(samples.datasets, dict) else list(samples.datasets)
        return columns if all(type(one) is Tensor for one in tree_flatten(columns)[0]) else None
    return None


class Columns:
    """`Columns` gives the batches that `default_collate` would, without going through their samples for each."""

    def __init__(self, tensors: list[Tensor], assemble: Callable[[list[Tensor]], Any]) -> None:
        """`assemble` makes a batch of one piece of each tensor."""
        self._tensors, self._assemble = tensors, assemble

    @classmethod
    def of(cls, samples: Any) -> "Columns | None":
        """Return None unless all samples together collate to tensors."""
        try:
            columns = own_columns(samples) or default_collate(samples)
        except (RuntimeError, TypeError, LookupError, ValueError):  # Those of one batch may still fit together.
            return None
        tensors, layout = tree_flatten(columns)
        if not all(type(one) is Tensor for one in tensors):
            return None
        is_flat = type(columns) is list and all(type(one) is Tensor for one in columns)
        return cls(tensors, list if is_flat else layout.unflatten)

    def batch(self, rows: np.ndarray) -> Any:
        index = torch.from_numpy(rows)
        return self._assemble(
            [one.index_select(0, index if one.is_cpu else index.to(one.device)) for one in self._tensors]
        )
