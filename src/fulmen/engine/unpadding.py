"""This file keeps an evaluation from counting twice the samples that a `DistributedSampler` repeats as padding."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DistributedSampler

from fulmen._support import lightning, rng
from fulmen._support.ranks import Ranks


def leave_out_padding(loader: Any, undo: contextlib.ExitStack) -> float:
    """Take this rank's repeated sample out of a loader until `undo` closes. As a rule, it keeps as many batches.

    If that sample is a whole batch, it stays, and the batch's index is returned: it is a filler. Otherwise the result
    is infinite.
    """
    batcher = getattr(loader, "batch_sampler", None)
    for sampler in rng.samplers_of(loader):
        if not isinstance(sampler, DistributedSampler) or sampler.total_size <= (size := len(sampler.dataset)):  # type: ignore[arg-type]
            continue
        if type(batcher) is not BatchSampler or batcher.sampler is not sampler or batcher.drop_last:
            own = len(range(sampler.rank, size, sampler.num_replicas))  # This rank may then have a batch less.
            undo.enter_context(lightning.overriding(sampler, total_size=size, num_samples=own))
            break
        count = len(range(sampler.rank, size, sampler.num_replicas))
        if count < len(sampler) and count % batcher.batch_size == 0:
            return count // batcher.batch_size
        undo.enter_context(lightning.overriding(batcher, sampler=_FirstIndices(sampler, count)))
    return math.inf


def has_padding(loader: Any) -> bool:
    samplers = [one for one in rng.samplers_of(loader) if isinstance(one, DistributedSampler)]
    return any(sampler.total_size > len(sampler.dataset) for sampler in samplers)  # type: ignore[arg-type]


def gather_evenly(all_gather: Callable[..., Tensor], ranks: Ranks, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Stand in for the strategy's `all_gather`, which needs equal shapes. A short rank repeats its last row."""
    if (
        tensor.ndim
        and (missing := max(ranks.exchange(len(tensor), doing="calls all_gather")) - len(tensor))
        and len(tensor)
    ):
        tensor = torch.cat([tensor, tensor[-1:].expand(missing, *tensor.shape[1:])])
    return all_gather(tensor, *args, **kwargs)


class _FirstIndices:
    """`_FirstIndices` gives only the first indices of a sampler, whose padding comes last."""

    def __init__(self, sampler: DistributedSampler[Any], count: int) -> None:
        self.sampler, self._count = sampler, count

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self.sampler, self._count)

    def __len__(self) -> int:
        return self._count
