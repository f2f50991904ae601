"""This file carries the sums behind `self.log(..., on_epoch=True)` through a checkpoint.

Lightning saves none of them.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import Trainer

from fulmen._support import lightning

Sums = dict[str, dict[str, Any]]  # By Lightning's key. `lightning.read_epoch_sums` says what each one has.
_JOINS: dict[str, Any] = {"mean": torch.sum, "sum": torch.sum, "max": torch.amax, "min": torch.amin}


class CarriedSums:
    """`CarriedSums` saves Lightning's sums over the epoch, and gives them back after a resume.

    A saved sum joins Lightning's at the next call of `self.log` for its name, or else at the epoch's end.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._waiting: Sums = {}
        self._undo = contextlib.ExitStack()

    def state_dict(self) -> Sums:
        return self._waiting | lightning.read_epoch_sums(self._trainer)

    def load_state_dict(self, by_rank: Sequence[Sums], rank: int, ranks: int) -> None:
        """Take this rank's saved sums. On another number of ranks, rank 0 takes over all those that are synced."""
        self._waiting = dict(by_rank[rank if len(by_rank) == ranks else 0])
        for key, own in list(self._waiting.items()):
            if len(by_rank) == ranks or not own["options"]["sync_dist"] or own["value"] is None:
                continue
            alike = [theirs[key] for theirs in by_rank if key in theirs]
            value = _JOINS[own["options"]["reduce_fx"]](torch.stack([one["value"].cpu() for one in alike]), dim=0)
            self._waiting[key] = own | {"value": value, "weight": sum(one["weight"] for one in alike)}
            if rank:
                self._waiting[key] = own | {"value": None, "weight": 0}
        if self._waiting:
            self._undo.enter_context(lightning.continuing_epoch_sums(self._trainer, self._waiting))

    def finish_epoch(self) -> None:
        """Hand Lightning the saved sums whose names have not been logged since the resume."""
        for own in list(self._waiting.values()):
            lightning.log_nothing(self._trainer, own)
        self.close()

    def close(self) -> None:
        self._undo.close()
