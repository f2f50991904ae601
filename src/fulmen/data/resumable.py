"""What the engine needs of a loader to resume it exactly, and to leave its filler batches out."""

import random
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator


class ResumableLoader(ABC):
    """`__iter__` must be a generator: Lightning opens a loader before the epoch and position are known."""

    global_size: int  # Samples in a batch over all ranks; 0 where that is unknown.
    sample_count: int | None  # In the dataset.
    filler_index: int | None = None  # The batch that this rank has only to keep in step with the others.

    @abstractmethod
    def __iter__(self) -> Iterator[Any]: ...

    @abstractmethod
    def position_after(self, batches_done: int) -> dict[str, Any]:
        """Where it stands once that many batches of the current epoch are trained on, whatever is prefetched."""

    @abstractmethod
    def seek(self, position: dict[str, Any], *, is_mid_epoch: bool) -> int:
        """Make the next pass go on from there. Returns how many of its batches that leaves behind."""

    def close(self) -> None:  # noqa: B027
        """Called when the run is over."""

    # With these two Lightning does not warn that the loader cannot resume. The engine saves the position.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        pass


class DataRandomness:
    """A context in which loading may seed and draw as it likes, unseen by training."""

    def __init__(self) -> None:
        self._scratch = np.random.MT19937(0)

    def __enter__(self) -> None:
        self._saved = (torch.get_rng_state(), random.getstate(), get_bit_generator())
        set_bit_generator(self._scratch)  # Copying NumPy's state would take 0.3 ms.

    def __exit__(self, *_: object) -> None:
        torch.set_rng_state(self._saved[0])
        random.setstate(self._saved[1])
        set_bit_generator(self._saved[2])
