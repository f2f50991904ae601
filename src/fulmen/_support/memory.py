"""Running out of memory, and getting it back."""

import gc

import torch

# Only the CUDA and XPU allocators raise `torch.OutOfMemoryError`; the others say it in a RuntimeError.
_PHRASES = (
    "DefaultCPUAllocator: can't allocate memory",
    "DefaultCPUAllocator: not enough memory",
    "CUDA out of memory",
    "CUDA error: out of memory",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "CUDNN_STATUS_ALLOC_FAILED",
    "MPS backend out of memory",
)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in _PHRASES)


def release_memory() -> None:
    """Call it outside the `except` block: the traceback there still holds the failed step's tensors."""
    gc.collect()
    torch.cuda.empty_cache()
