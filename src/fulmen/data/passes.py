"""What a loader gives under `global_batch_size`: batches that are the same on whichever rank they run."""

from typing import Any, NamedTuple

from fulmen._support.batch import join, size_of


class Passes(NamedTuple):
    """One rank's part of an update."""

    indices: list[int]  # Among the update's passes. Empty if this rank has none, and its one batch is a filler.
    batches: list[Any]
    most: int = 1  # How many the busiest rank may have.
    seed: int = 0  # Of this update, and alike on all ranks.

    def joined(self) -> Any:
        if len(self.batches) == 1:
            return self.batches[0]
        sizes = [size_of(batch) or 1 for batch in self.batches]
        return join(self.batches, sizes, sizes)


def check_sizes(global_batch_size: int | None, batch_size: Any, batch_sampler: object) -> None:
    if global_batch_size is None:
        return
    if batch_size == "auto":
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
