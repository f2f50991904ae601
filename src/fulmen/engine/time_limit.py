"""This file keeps `max_time` from costing a collective after every batch, which would also wait for the device."""

import contextlib
from collections.abc import Callable

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Timer

from fulmen._support import lightning


class TimeLimit:
    """`TimeLimit` lets Lightning's timers consult the other ranks only once an update has found that time is up."""

    def __init__(self, trainer: Trainer, undo: contextlib.ExitStack) -> None:
        callbacks = lightning.callbacks_of(trainer) if trainer.world_size > 1 else []
        self._timers = [one for one in callbacks if type(one) is Timer and one.time_remaining() is not None]
        self.is_up_on_first_rank = False
        for timer in self._timers:
            undo.enter_context(lightning.wrapping_time_check(timer, self._check_if_up))

    def is_up(self) -> bool:
        """Say whether time is up by this rank's clock."""
        return bool(self._timers) and any((timer.time_remaining() or 0) <= 0 for timer in self._timers)

    def _check_if_up(self, check: Callable[[Trainer], None], trainer: Trainer) -> None:
        if self.is_up_on_first_rank:
            check(trainer)
