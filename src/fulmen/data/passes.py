"""Under `global_batch_size` a loader gives passes: small batches that are the same on whichever rank they run."""

from typing import Any, NamedTuple

from fulmen._support.batch import join, size_of


class Passes(NamedTuple):
    """`Passes` holds one rank's part of an update."""

    indices: list[int]  # Their numbers in the update. Empty if this rank has none, and its one batch is a filler.
    batches: list[Any]  # One is None if the `collate_fn` gave None for it.

    def joined(self) -> Any:
        """Return the passes as one batch, without those that are None. If all are, return None."""
        batches = [batch for batch in self.batches if batch is not None]
        if len(batches) <= 1:
            return batches[0] if batches else None
        sizes = [size_of(batch) or 1 for batch in batches]
        return join(batches, sizes, sizes)


def check_sizes(global_batch_size: int | None, batch_size: int | str | None, batch_sampler: object) -> None:
    """Refuse a `batch_size` that cannot be the size of a pass."""
    if global_batch_size is None:
        return
    if isinstance(batch_size, str):
        raise ValueError(
            "batch_size: with global_batch_size, 'auto' would make the result depend on the device. Give a number, and "
            "if that does not fit in memory, Module(micro_batch_size=...)."
        )
    if batch_sampler is not None or batch_size is None:
        given = "batch_size=None" if batch_sampler is None else "a batch_sampler"
        raise ValueError(
            f"global_batch_size: it cannot go with {given}, whose batches have sizes of their own. Leave one out; "
            "accumulate_grad_batches joins such batches."
        )
    if global_batch_size % batch_size:
        fitting = next(
            size for size in range(min(batch_size, global_batch_size), 0, -1) if not global_batch_size % size
        )
        raise ValueError(
            f"batch_size: {batch_size} does not divide global_batch_size={global_batch_size}. It is the size of one "
            f"pass, on one device. Use one that does, such as {fitting}."
        )
