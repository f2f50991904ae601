"""Holds samples that torch would collate as whole columns, from which a batch is taken at one stroke."""

from typing import Any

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
    """Gives the batches that `default_collate` would, without going through their samples for each."""

    def __init__(self, tensors: list[Tensor], layout: Any) -> None:
        self._tensors, self._layout = tensors, layout

    @classmethod
    def of(cls, samples: Any) -> "Columns | None":
        """Return None unless all samples together collate to tensors."""
        try:
            columns = own_columns(samples) or default_collate(samples)
        except (RuntimeError, TypeError, LookupError, ValueError):  # Those of one batch may still fit together.
            return None
        tensors, layout = tree_flatten(columns)
        return cls(tensors, layout) if all(type(one) is Tensor for one in tensors) else None

    def batch(self, rows: list[int]) -> Any:
        index = torch.tensor(rows)
        return self._layout.unflatten([tensor.index_select(0, index.to(tensor.device)) for tensor in self._tensors])
