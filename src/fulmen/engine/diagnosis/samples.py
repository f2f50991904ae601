"""This file cuts a pass into its samples, and gives each the name that the user knows it by."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.data import default_collate

from fulmen._support import lightning
from fulmen.data.origins import Name
from fulmen.engine.batch import Batch, Pass
from fulmen.engine.diagnosis.tracing import tensors_in
from fulmen.engine.training import Training

_ROWS_TO_TRY = 4


class Sample(NamedTuple):
    """`Sample` holds one sample of a pass, under the name that the user knows."""

    name: Name
    data: Any  # A batch of this sample alone, or None if it cannot be had.
    is_row: bool = True  # Otherwise it has been read again, and its place in the batch is unknown.


def samples_of(training: Training, batch: Batch, one: Pass) -> list[Sample]:
    """Return the pass's samples in the order of its rows. If those cannot be told, they are read again."""
    names, rows = one.origins.names if one.origins else [], _rows_of(training, one)
    can_read = one.origins is not None and one.origins.items is not None
    read = functools.cache(functools.partial(_read_alone, training, one))
    if len(names) == 1 and len(rows) != 1:  # The data's item is a whole batch.
        return [Sample(names[0], _data_of(one))]
    if getattr(training.data.parts[0], "collate_fn", None) in (None, default_collate) and rows:
        names = names[: len(rows)]  # A stream's last batch may be short.
    elif can_read and rows and (ordered := _in_order_of_rows(names, rows, read)):
        names = ordered
    elif can_read or not rows:
        found = [Sample(name, read(row) if can_read else None, is_row=False) for row, name in enumerate(names)]
        if can_read and any(sample.data is not None for sample in found):
            return [sample for sample in found if sample.data is not None]
        if not rows:
            return found or [Sample(_place_of(training, batch), _data_of(one))]
        names = []
    if len(names) != len(rows):
        names = [f"{_place_of(training, batch)}, row {row}" for row in range(len(rows))]
    return list(map(Sample, names, rows))


def _data_of(one: Pass) -> Any:
    return one.data if one.kept is None else one.kept


def _place_of(training: Training, batch: Batch) -> str:
    return f"rank {training.ranks.own}, batch {batch.index}" if training.ranks.size > 1 else f"batch {batch.index}"


def _rows_of(training: Training, one: Pass) -> list[Any]:
    splitter, data = training.runner.splitter, _data_of(one)
    try:
        return [splitter.rows_of(data, slice(row, row + 1)) for row in range(splitter.splittable_size(data))]
    except ValueError:
        return []


def _read_alone(training: Training, one: Pass, row: int) -> Any:
    assert one.origins is not None
    with contextlib.suppress(Exception):  # The dataset may work only in a worker, or the collate_fn only on several.
        return lightning.transfer_batch(training.trainer, training.data.loader.read_alone(one.origins.items, row))
    return None


def _in_order_of_rows(names: list[Name], rows: list[Any], read: Callable[[int], Any]) -> list[Name]:
    """Follow a `collate_fn` that sorts its samples or drops some. The list is empty if too few rows can be traced."""

    def source_of(row: int) -> int | None:
        own_first = sorted(range(len(names)), key=lambda source: source != row)
        fitting = (source for source in own_first if source not in taken and _begins_with(rows[row], read(source)))
        return next(fitting, None)

    taken: dict[int, int] = {}  # The row of each sample that has been found.
    for row in range(len(rows)):
        if (source := source_of(row)) is not None:
            taken[source] = row
        elif row >= _ROWS_TO_TRY and not taken:  # The samples are others at each reading.
            break
    left = iter([name for source, name in enumerate(names) if source not in taken])
    by_row = {row: names[source] for source, row in taken.items()}
    keeps_order = 2 * len(taken) >= len(rows) and all(source == row for source, row in taken.items())
    if len(taken) < len(rows) and (len(rows) != len(names) or not (keeps_order or len(taken) == len(rows) - 1)):
        return []
    return [by_row[row] if row in by_row else next(left) for row in range(len(rows))]


def _begins_with(row: Any, alone: Any) -> bool:
    """Say whether a batch's row is this sample, but for padding at the end of each axis."""
    padded, own = list(tensors_in(row)), list(tensors_in(alone))
    if not own or len(padded) != len(own):
        return False
    for large, small in zip(padded, own, strict=True):
        if large.ndim != small.ndim or large.dtype != small.dtype:
            return False
        part = large[tuple(map(slice, small.shape))]
        if part.shape != small.shape or not torch.isclose(part, small, 0, 0, equal_nan=True).all():
            return False
    return True
