"""This file recognizes running out of memory, and gets memory back."""

import gc
import resource
import sys
import weakref
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# Only the CUDA and XPU allocators raise `torch.OutOfMemoryError`; the others say it in a RuntimeError.
_PHRASES = (
    "DefaultCPUAllocator: can't allocate memory",
    "DefaultCPUAllocator: not enough memory",
    "CUDA out of memory",
    "CUDA error: out of memory",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "CUDNN_STATUS_ALLOC_FAILED",
    "CUDNN_STATUS_NOT_SUPPORTED",  # Also when no algorithm's workspace fits, as are the next two.
    "Unable to find a valid cuDNN algorithm",
    "was unable to find an engine to execute this computation",
    "MPS backend out of memory",
    "Invalid buffer size",  # MPS, for one tensor that is too large.
)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in _PHRASES)


def release_memory() -> None:
    """Give unused memory back. Call it outside the `except` block, whose traceback still holds the tensors."""
    gc.collect()
    torch.cuda.empty_cache()
    if torch.backends.mps.is_available():
        torch.mps.empty_cache()


def free_host_bytes() -> int:
    """Return how many bytes this process could still take, within its container's limit."""
    free = psutil.virtual_memory().available
    for limit, usage in (
        ("memory.max", "memory.current"),
        ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"),
    ):
        paths = [Path("/sys/fs/cgroup", name) for name in (limit, usage)]
        if paths[0].exists() and (text := paths[0].read_text().strip()).isdecimal():
            free = min(free, int(text) - int(paths[1].read_text()))
    return free


def peak_bytes(device: torch.device) -> int:
    """Return the most bytes that tensors have held on a CUDA device, or else the process's peak resident size."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class PeakTracker(TorchDispatchMode):
    """`PeakTracker` measures the most bytes that tensors made inside it hold at once.

    The CPU's allocator keeps no such count.
    """

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._held = 0
        self._known: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._known.update(_storages((args, kwargs)))
        result = operation(*args, **kwargs or {})
        for storage in _storages(result):
            if storage not in self._known:
                self._known.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self._held += size
        self.peak = max(self.peak, self._held)


def _storages(tree: Any) -> list[torch.UntypedStorage]:
    tensors = [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
    return [tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided]
