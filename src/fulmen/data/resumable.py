"""What the engine needs of a loader to resume it exactly, and to leave its filler batches out."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any


class ResumableLoader(ABC):
    """`__iter__` must be a generator: Lightning opens a loader before the epoch and position are known."""

    global_size: int  # Samples in a batch over all ranks; 0 where that is unknown.
    sample_count: int | None  # In the dataset.
    unit = "samples"  # Of that count.
    seeks_by_sample = False  # Whether its position means the same on other ranks, and in other batches.
    first_filler = math.inf  # From this batch of the epoch on, this rank only keeps in step with the others.
    name: str | None = None  # Of a validation or test set.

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
