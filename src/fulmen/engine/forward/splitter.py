"""This file cuts a pass into micro-batches."""

import contextlib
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

_ENDED = -1


class Splitter:
    """`Splitter` knows the size of one stage's micro-batches, and how that stage's batches are laid out."""

    def __init__(self, size: int | None, lockstep: Ranks | None) -> None:
        """`lockstep` has the ranks if layers communicate, so that all of them must call forward equally often."""
        self.size = size
        self.lockstep = lockstep
        self.has_several_loaders = False  # Each field of a batch is then one loader's batch.
        self.is_time_major = False
        self._loader: object = None
        self._layout: dict[str, bool] = {}  # Whether each of a batch's lists holds samples.

    def begin_loader(self, first_batch: Any, loader: object) -> None:
        """Learn the layout from a loader's first batch."""
        self._loader, self._layout = loader, {}
        self.is_time_major = _is_time_major(first_batch, loader)

    def pad_passes(self, passes: list[Pass], device: device) -> list[Pass]:
        """Add fillers until this rank has as many passes as any other, if that is needed. It is then a collective."""
        if self.lockstep is None:
            return passes
        return self._padded(passes, self.lockstep.exchange(len(passes)), device)

    def fillers_after_end(self, device: device) -> list[Pass] | None:
        """Match the others' `pad_passes` once this rank's data has ended. It returns None when everyone's has."""
        counts = self.lockstep.exchange(_ENDED) if self.lockstep else [_ENDED]
        return None if max(counts) == _ENDED else self._padded([], counts, device)

    def _padded(self, passes: list[Pass], counts: list[int], device: device) -> list[Pass]:
        assert self.lockstep is not None
        spare = passes[-1].data if passes else None
        if min(counts) <= 0 < max(counts):
            lent = self.lockstep.broadcast(move_data_to_device(spare, "cpu"), source=counts.index(max(counts)))
            spare = spare if passes else move_data_to_device(lent, device)
        return passes + [Pass(0, spare, 0, is_filler=True) for _ in range(max(counts) - len(passes))]

    def split(self, one: Pass) -> list[MicroBatch]:
        """Cut a pass into micro-batches. Where layers communicate, weightless ones even out the ranks' counts."""
        weight = 0 if one.is_filler else 1
        if self.size is None:
            return [MicroBatch(one.data, one.seed, weight, batches.size_of(one.data), one)]
        size = self.splittable_size(one.data)
        found = [MicroBatch(one.data, one.seed, weight, size, one)]
        if size > self.size:
            spans = [slice(start, min(size, start + self.size)) for start in range(0, size, self.size)]
            found = [self._cut(one, rows, weight) for rows in spans]
        if self.lockstep:
            missing = max(self.lockstep.exchange(len(found))) - len(found)
            found += [dataclasses.replace(found[-1], weight=0) for _ in range(missing)]
        for micro_batch in found:
            micro_batch.siblings, micro_batch.ends_pass = len(found), micro_batch is found[-1]
        return found

    def _cut(self, one: Pass, rows: slice, weight: int) -> MicroBatch:
        data, seed = self.rows_of(one.data, rows), rng.derive_seed(one.seed, rows.start)
        return MicroBatch(data, seed, weight, rows.stop - rows.start, one, rows)

    def rows_of(self, batch: Any, rows: slice) -> Any:
        """Cut these samples out of a batch. Where a list is ambiguous, a batch of another size shows what it holds."""
        size = self.splittable_size(batch)
        try:
            return batches.slice_batch(batch, size, rows, self._layout)
        except batches.AmbiguousListError as error:
            path = str(error)
        if (other := _collated(self._loader, size + 1)) is not None:
            with contextlib.suppress(ValueError):
                batches.slice_batch(other, size + 1, rows, self._layout)
        if path not in self._layout and path != "batch":
            raise ValueError(
                f"micro_batch_size: {path} has {size} items of {size} rows, which may be samples or views of the "
                "batch. Stack samples into one tensor, or put views in a dict."
            )
        self._layout.setdefault(path, False)
        return self.rows_of(batch, rows)

    def first_rows_of(self, batch: Any) -> Any:
        """Return a batch's first micro-batch."""
        return self.rows_of(batch, slice(0, self.size)) if self.size else batch

    def columns_of(self, batch: Any) -> int | None:
        """Count the samples of a time-major batch."""
        arrays = [
            one for one in (batch, *(field for _, field in batches.fields_of(batch))) if getattr(one, "ndim", 0) > 1
        ]
        return arrays[0].shape[1] if arrays else None

    def halve(self, batch: Any, error: BaseException) -> None:
        """Halve the size after this batch has run out of memory. If it is down to one sample, `error` is raised."""
        failed = min(self.splittable_size(batch), self.size or math.inf)
        if failed <= 1:
            error.add_note(
                "micro_batch_size='auto' is down to one sample, and that does not fit. Try shorter samples, "
                "precision='bf16-mixed', activation checkpointing, or sharding with FSDP2."
            )
            raise error
        self.size = (int(failed) + 1) // 2

    def warn_unless_splittable(self, batch: Any) -> None:
        try:
            self.rows_of(batch, slice(0, 1))
        except ValueError as error:
            messages.warn_once(f"micro_batch_size='auto' will not help if memory runs out. {error}", topic="auto")

    def splittable_size(self, batch: Any) -> int:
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
    if _collate_of(loader) is default_collate:
        return False
    count = samples + 1
    if batches.size_of(batch) == count:  # It must differ from the length of both axes.
        count += 1
    other_batch = _collated(loader, count)
    return sized_len(loader) != 1 if other_batch is None else batches.is_time_major(other_batch, count)


def _collate_of(loader: Any) -> Any:
    if isinstance(loader, BatchLoader):
        return loader.batching.collate_fn or default_collate
    return getattr(loader, "collate_fn", None)


def _collated(loader: Any, count: int) -> Any:
    """Return a batch of this many of a loader's samples, or None if they cannot be had."""
    collate, dataset = _collate_of(loader), getattr(loader, "dataset", None)
    makes_batches = getattr(loader, "batch_size", None) or getattr(loader, "batch_sampler", None)
    if collate is None or not makes_batches or not sized_len(dataset) or isinstance(dataset, IterableDataset):
        return None
    with rng.set_aside():
        return collate([sample_at(dataset, index % len(dataset)) for index in range(count)])  # type: ignore[arg-type]
