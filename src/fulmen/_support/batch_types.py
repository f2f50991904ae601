"""This file handles kinds of batches that only their users can count and split."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence


class BatchType(NamedTuple):
    """`BatchType` holds the two functions that were registered for one kind of batch."""

    size: Callable[[Any], int]
    split: Callable[[Any, int, int], Any]


def _split_packed(batch: PackedSequence, start: int, stop: int) -> PackedSequence:
    return pack_sequence(unpack_sequence(batch)[start:stop], enforce_sorted=batch.sorted_indices is None)


_registered: dict[type, BatchType] = {PackedSequence: BatchType(lambda batch: int(batch.batch_sizes[0]), _split_packed)}


def register_batch_type(cls: type, *, size: Callable[[Any], int], split: Callable[[Any, int, int], Any]) -> None:
    """Teach fulmen a kind of batch, for counting and micro-batches, wherever it appears in a batch.

    Args:
        cls: Its class. Subclasses count too.
        size: `size(batch)` is its number of samples.
        split: `split(batch, start, stop)` is a batch of those samples.

    Example:
        ```python
        from torch_geometric.data import Batch

        fulmen.register_batch_type(
            Batch, size=len, split=lambda batch, start, stop: Batch.from_data_list(batch[start:stop])
        )
        ```
    """
    if not (isinstance(cls, type) and callable(size) and callable(split)):
        raise ValueError("register_batch_type: expected a class, size(batch) and split(batch, start, stop).")
    _registered[cls] = BatchType(size, split)


def batch_type_of(value: object) -> BatchType | None:
    for cls in type(value).__mro__:
        if cls in _registered:
            return _registered[cls]
    return None
