"""This file sends a batch from a `DataModule`'s worker to the training process, with small tensors in the message.

torch sends each tensor in shared memory, and the receiver has to ask the busy worker for its file descriptor. That
takes longer than copying a small tensor, and a batch of many tensors can use up the process's descriptors.
"""

import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

_MOST_BYTES = 2**19  # From about this size on, shared memory is faster.


class PickledBatch:
    """`PickledBatch` carries a batch out of a worker, and arrives as the batch itself.

    It pickles at once, so that a batch that cannot be sent raises an error. The queue's thread would only print it.
    """

    def __init__(self, batch: object) -> None:
        try:
            self._pickled = bytes(_Pickler.dumps(batch))
        except (TypeError, AttributeError, pickle.PicklingError) as error:
            raise TypeError(
                f"A worker cannot send its batch to the training process: {error}. Let the dataset and collate_fn "
                "return only what can be pickled, or set num_workers=0."
            ) from error

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._pickled,)


class _Pickler(ForkingPickler):
    def reducer_override(self, value: object) -> Any:
        if isinstance(value, torch.UntypedStorage) and value.device.type == "cpu" and value.nbytes() <= _MOST_BYTES:
            return _storage_of, (torch.empty(0, dtype=torch.uint8, device="cpu").set_(value).numpy().tobytes(),)
        return NotImplemented


def _storage_of(data: bytes) -> torch.UntypedStorage:
    """Copy bytes into torch's own memory. Kernels may round differently on memory that is aligned in another way."""
    return torch.UntypedStorage.from_buffer(data, dtype=torch.uint8)
