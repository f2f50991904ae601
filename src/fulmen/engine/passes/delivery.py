"""Lightning's hooks see a rank's passes joined, and forward sees them one by one."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from fulmen._support import messages
from fulmen._support.batch import fields_of, size_of, slice_batch, stacked_like
from fulmen._support.compare import digest, write_mark
from fulmen.data.passes import Passes


class Pass(NamedTuple):
    number: int  # Among the update's passes.
    batch: Any
    is_filler: bool


class Delivery:
    """Passes on the device, from their transfer until the step takes them."""

    def __init__(self, passes: Passes) -> None:
        self.passes = passes
        self.joined = passes.joined()
        self._marks = list(_marks_of(self.joined))

    def unpack(self, batch: Any, *, in_lockstep: bool) -> list[Pass]:
        """`batch` is what the step was given. `in_lockstep`: layers communicate, so all ranks run as many passes."""
        indices, batches = self.passes.indices, self.passes.batches
        if list(_marks_of(batch)) != self._marks:
            batches = self._split(batch)
        found = [Pass(index, one, not indices) for index, one in zip(indices or [0], batches, strict=True)]
        return found + [Pass(0, batches[-1], True)] * (self.passes.most - len(found) if in_lockstep else 0)

    def _split(self, batch: Any) -> list[Any]:
        advice = "Do that in forward, collate_fn or on_after_batch_transfer, which get one pass at a time."
        messages.warn_once(
            "global_batch_size: a hook or an overridden step changes the batch. It gets a rank's passes joined, so "
            f"the result depends on the ranks unless it treats each sample alone and draws nothing. {advice}"
        )
        if len(self.passes.batches) == 1:
            return [batch]
        sizes, start, found = [size_of(one) or 0 for one in self.passes.batches], 0, []
        if size_of(batch) != sum(sizes):
            raise ValueError(f"global_batch_size: the changed batch cannot be cut into its passes again. {advice}")
        for size in sizes:
            found.append(slice_batch(batch, sum(sizes), slice(start, start + size)))
            start += size
        return list(map(stacked_like, found, self.passes.batches))


def _marks_of(value: Any) -> Iterator[object]:
    """Not of the containers, which DDP may build anew."""
    if isinstance(value, Tensor):
        yield write_mark(value)
    elif isinstance(value, np.ndarray):
        yield digest(value)
    elif isinstance(value, str | int | float | None):
        yield repr(value)
    for key, field in fields_of(value):
        yield key
        yield from _marks_of(field)
