"""This file holds the parts that an update is made of, from the largest to the smallest.

A `Batch` is what the loader gives and what hooks see. It is one `Pass`, or several under `global_batch_size`. A pass
is one `MicroBatch`, or several under `micro_batch_size`. A micro-batch is one call of forward.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fulmen._support import rng
from fulmen._support.batch import size_of
from fulmen.data.origins import Origins


@dataclass(eq=False)
class Pass:
    """A pass holds the samples that were collated together."""

    number: int  # Under `global_batch_size`, its place in the update over all ranks. Otherwise its batch's index.
    data: Any
    seed: int
    is_filler: bool = False  # It only keeps this rank in step with the others, and counts for nothing.
    origins: Origins | None = None  # Which samples it has, if the loader can tell.
    kept: Any = None  # A copy of `data` that forward has not written to, if the window may run again.
    state: dict[str, Any] = field(default_factory=dict)  # What forward has returned for it, over all phases.

    @property
    def size(self) -> int:
        """The samples that count."""
        return 0 if self.is_filler else size_of(self.data) or 1


@dataclass(eq=False)
class MicroBatch:
    """A micro-batch is one call of forward. Its data and its seed are all that is needed to make the call again."""

    data: Any
    seed: int
    weight: int  # 1, or 0 if it only keeps this rank in step with the others.
    size: int | None  # Its rows, if its data has a first axis.
    source: Pass
    rows: slice | None = None  # Its part of the pass. None means all of it.
    siblings: int = 1  # The micro-batches of its pass, itself included.
    ends_pass: bool = True

    @property
    def first_row(self) -> int:
        return self.rows.start if self.rows else 0

    def backward_of(self, window_seed: int, phase: str | None) -> tuple[int, tuple[object, ...]]:
        """Return the seed of its backward, and the place of the hooks around that, which is alike on all ranks."""
        return rng.derive_seed(self.seed, phase, "backward"), (window_seed, phase, self.source.number, self.first_row)


@dataclass(eq=False)
class Batch:
    """A batch is one item of a loader. It has no pass if it is None, as from a `collate_fn` that read no sample."""

    index: int  # In its epoch, or in its evaluation loader.
    data: Any
    seed: int  # Alike on all ranks.
    is_filler: bool = False
    passes: list[Pass] = field(default_factory=list)
    is_in_passes: bool = False  # Whether it is this rank's share of a `global_batch_size`.
    ends_epoch: bool = False
    ends_window: bool = False
    is_window_bound: bool | None = None  # Whether the data wants the window to end here. None if it never does.
    count: int = 0  # The epoch's batches up to this one, as they count for accumulation. A short window counts as full.
    position: dict[str, Any] | None = None  # The loader's, after it.
    origins: Mapping[int | None, Origins] | None = None  # As the loader gave them.

    @property
    def has_samples(self) -> bool:
        return any(not one.is_filler for one in self.passes)
