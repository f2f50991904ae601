"""This file keeps the latest rows of training over all ranks, with no collective until they are needed."""

import math
from collections import deque
from typing import Any

import torch
from torch import Tensor

from fulmen.callbacks._shared.reader import Reader
from fulmen.engine.callback import Context


class Queue:
    """`Queue` keeps the latest `length` rows of training. Each rank gathers its own, and `merged` joins them."""

    def __init__(self, name: str, length: int) -> None:
        self.name = name
        self.length = length
        self._recent: deque[tuple[int, dict[str, Tensor]]] = deque()  # This rank's batches since the last merge.
        self._rows = 0

    def clear(self, context: Context) -> None:
        self._recent, self._rows = deque(), 0
        context.callbacks_modules.held(self.name).tensors = {}

    def append(self, context: Context, read: Reader, **columns: Tensor) -> None:
        shapes = {key: column.shape[1:] for key, column in columns.items()}
        if self._recent and shapes != {key: column.shape[1:] for key, column in self._recent[-1][1].items()}:
            raise read.error("needs rows of the same shape in every batch.")
        kept = {key: column[-self.length :] for key, column in columns.items()}
        self._recent.append((context.trainer.fit_loop.total_batch_idx, kept))
        self._rows += _count(kept)
        while self._rows - _count(self._recent[0][1]) >= self.length:
            self._rows -= _count(self._recent.popleft()[1])

    def merged(self, context: Context, before: float = math.inf) -> dict[str, Tensor]:
        """Return all ranks' rows, in the order that one rank would have seen them in. All ranks must call this.

        The run's batches from number `before` on are left for a later call.
        """
        held = context.callbacks_modules.held(self.name)
        mine = [batch for batch in self._recent if batch[0] < before]
        batches = [batch for theirs in context.all_gather(mine) for batch in theirs]
        batches.sort(key=lambda batch: batch[0])
        parts = [columns for columns in (held.tensors, *(columns for _, columns in batches)) if columns]
        if parts:
            held.tensors = {
                key: torch.cat([part[key].to(context.module.device) for part in parts])[-self.length :].clone()
                for key in parts[0]
            }
        else:
            held.tensors = {}
        self._recent = deque(batch for batch in self._recent if batch[0] >= before)
        self._rows = sum(_count(columns) for _, columns in self._recent)
        return held.tensors

    def save_into(self, context: Context, checkpoint: dict[str, Any]) -> None:
        """Write the queue as of the window's start into a checkpoint, whose state dict Lightning has taken already."""
        for key, column in self.merged(context, context.total_batches).items():
            checkpoint["state_dict"][f"callbacks_modules.{self.name}.{key}"] = column


def _count(columns: dict[str, Tensor]) -> int:
    return len(next(iter(columns.values())))
