"""This file makes a `Batch` of what the hooks have seen.

They see a rank's passes joined, and forward sees them one by one.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor

from fulmen._support import messages, rng
from fulmen._support.batch import fields_of, size_of, slice_batch, stacked_like
from fulmen._support.compare import digest, write_mark
from fulmen.data.passes import Passes
from fulmen.engine.batch import Batch, Pass


class Delivery:
    """`Delivery` holds the passes of one batch on the device, from their transfer until the step takes them."""

    def __init__(self, passes: Passes) -> None:
        self.joined = passes.joined()
        self.is_filler = not passes.indices
        numbered = zip(passes.indices or [0], passes.batches, strict=True)
        self._passes = {number: data for number, data in numbered if data is not None}
        self._marks = list(_marks_of(self.joined))

    def unpack(self, batch: Any) -> dict[int, Any]:
        """Return the passes by number. `batch` is `joined` as the hooks have left it."""
        if list(_marks_of(batch)) == self._marks:
            return self._passes
        return dict(zip(self._passes, self._split(batch), strict=True))

    def _split(self, batch: Any) -> list[Any]:
        """Cut a batch that a hook has changed into its passes again."""
        advice = "Do that in forward, collate_fn or on_after_batch_transfer, which get one pass at a time."
        messages.warn_once(
            "global_batch_size: a hook or an overridden step changes the batch. It gets a rank's passes joined, so "
            f"the result depends on the ranks unless it treats each sample alone and draws nothing. {advice}"
        )
        if len(self._passes) == 1:
            return [batch]
        sizes, start, found = [size_of(one) or 0 for one in self._passes.values()], 0, []
        if size_of(batch) != sum(sizes):
            raise ValueError(f"global_batch_size: the changed batch cannot be cut into its passes again. {advice}")
        for size in sizes:
            found.append(slice_batch(batch, sum(sizes), slice(start, start + size)))
            start += size
        return list(map(stacked_like, found, self._passes.values()))


def passes_of(batch: Batch, delivery: Delivery | None, rank: int) -> list[Pass]:
    """Return a batch's passes. Their seeds follow from their global numbers, or else from the rank."""
    origins = batch.origins or {}
    if delivery:
        return [
            Pass(number, data, rng.derive_seed(batch.seed, number), batch.is_filler, origins.get(number))
            for number, data in delivery.unpack(batch.data).items()
        ]
    if batch.data is None:
        return []
    return [Pass(batch.index, batch.data, rng.derive_seed(batch.seed, rank), batch.is_filler, origins.get(None))]


def _marks_of(value: Any) -> Iterator[object]:
    """Yield what changes when a hook changes the batch. Containers do not count, as DDP may build them anew."""
    if isinstance(value, Tensor):
        yield write_mark(value)
    elif isinstance(value, np.ndarray):
        yield digest(value)
    elif isinstance(value, str | int | float | None):
        yield repr(value)
    for key, field in fields_of(value):
        yield key
        yield from _marks_of(field)
