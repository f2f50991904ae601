"""Cutting a pass into micro-batches."""

import dataclasses
import math
from typing import Any

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.utilities import move_data_to_device
from torch import device
from torch.utils.data import IterableDataset, default_collate

from fulmen._support import batch as batches
from fulmen._support import messages, rng
from fulmen._support.names import listing
from fulmen._support.ranks import Ranks
from fulmen.data.batch_loader import BatchLoader
from fulmen.data.datasets import sample_at
from fulmen.engine.batch import MicroBatch, Pass


class Splitter:
    """Knows the size of one stage's micro-batches, and how that stage's batches are laid out."""

    def __init__(self, size: int | None, lockstep: Ranks | None) -> None:
        """`lockstep` has the ranks if layers communicate, so that all of them must call forward equally often."""
        self.size = size
        self.lockstep = lockstep
        self.has_several_loaders = False  # Each field of a batch is then one loader's batch.
        self.is_time_major = False
        self.is_only_batch = False  # Whether one batch on one rank is all of the data.

    def begin_loader(self, first_batch: Any, loader: object, ranks: Ranks) -> None:
        """Learn the layout from a loader's first batch."""
        self.is_only_batch = sized_len(loader) == 1 and ranks.size == 1
        self.is_time_major = _is_time_major(first_batch, loader)

    def pad_passes(self, passes: list[Pass], device: device) -> list[Pass]:
        """Add fillers until this rank has as many passes as any other, if that is needed. It is then a collective."""
        if self.lockstep is None:
            return passes
        counts = self.lockstep.exchange(len(passes))
        spare = passes[-1].data if passes else None
        if min(counts) == 0 < max(counts):
            lent = self.lockstep.broadcast(move_data_to_device(spare, "cpu"), source=counts.index(max(counts)))
            spare = spare if passes else move_data_to_device(lent, device)
        return passes + [Pass(0, spare, 0, is_filler=True) for _ in range(max(counts) - len(passes))]

    def split(self, one: Pass) -> list[MicroBatch]:
        """Cut a pass into micro-batches. Where layers communicate, weightless ones even out the ranks' counts."""
        weight = 0 if one.is_filler else 1
        if self.size is None:
            return [MicroBatch(one.data, one.seed, weight, batches.size_of(one.data), one)]
        size = self._splittable_size(one.data)
        found = [MicroBatch(one.data, one.seed, weight, size, one)]
        if size > self.size:
            spans = [slice(start, min(size, start + self.size)) for start in range(0, size, self.size)]
            found = [self._cut(one, size, rows, weight) for rows in spans]
        if self.lockstep:
            missing = max(self.lockstep.exchange(len(found))) - len(found)
            found += [dataclasses.replace(found[-1], weight=0) for _ in range(missing)]
        for micro_batch in found:
            micro_batch.siblings, micro_batch.ends_pass = len(found), micro_batch is found[-1]
        return found

    def _cut(self, one: Pass, size: int, rows: slice, weight: int) -> MicroBatch:
        data, seed = batches.slice_batch(one.data, size, rows), rng.derive_seed(one.seed, rows.start)
        return MicroBatch(data, seed, weight, rows.stop - rows.start, one, rows)

    def halve(self, batch: Any, error: BaseException) -> None:
        """Halve the size after this batch has run out of memory. If it is down to one sample, `error` is raised."""
        failed = min(self._splittable_size(batch), self.size or math.inf)
        if failed <= 1:
            error.add_note(
                "micro_batch_size='auto' is down to one sample, and that does not fit. Try shorter samples, "
                "precision='bf16-mixed', activation checkpointing, or sharding with FSDP2."
            )
            raise error
        self.size = (int(failed) + 1) // 2

    def warn_unless_splittable(self, batch: Any) -> None:
        try:
            batches.slice_batch(batch, self._splittable_size(batch), slice(0, 1))
        except ValueError as error:
            messages.warn_once(f"micro_batch_size='auto' will not help if memory runs out. {error}", topic="auto")

    def _splittable_size(self, batch: Any) -> int:
        """Return the batch's number of samples, or raise if its first axis cannot be cut."""
        if self.is_time_major:
            raise ValueError(
                "micro_batch_size: the batch has its samples on the second axis, so splitting the first would cut "
                "the sequences. Use batch_first=True, or a smaller batch_size with accumulate_grad_batches."
            )
        if self.has_several_loaders:
            sizes = {batches.size_of(field) or 0 for _, field in batches.fields_of(batch)}
            if len(sizes) > 1 and max(sizes) > (self.size or 1):
                raise ValueError(
                    f"micro_batch_size: the training loaders give batches of {listing(sorted(sizes))} samples, which "
                    "cannot be split alike. Give them one batch size, or use smaller batches with "
                    "accumulate_grad_batches."
                )
        return batches.splittable_size(batch)


def _is_time_major(batch: Any, loader: Any) -> bool:
    """Say whether a loader puts the samples on the second axis.

    Its batch then has `batch_size` columns. So has a short batch of samples that happen to be that wide, and
    collating another number of samples tells the two apart.
    """
    samples = getattr(loader, "batch_size", None)
    if samples is None or samples == 1 or not batches.is_time_major(batch, samples):
        return False
    collate = loader.batching.collate_fn if isinstance(loader, BatchLoader) else getattr(loader, "collate_fn", None)
    dataset = getattr(loader, "dataset", None)
    if collate is default_collate or (collate is None and isinstance(loader, BatchLoader)):
        return False
    if collate is None or dataset is None or isinstance(dataset, IterableDataset):
        return sized_len(loader) != 1
    count = samples + 1
    if batches.size_of(batch) == count:  # It must differ from the length of both axes.
        count += 1
    with rng.set_aside():
        other_batch = collate([sample_at(dataset, index % len(dataset)) for index in range(count)])
        return batches.is_time_major(other_batch, count)
