"""A callback's update on an accelerator, for which the host never waits: the device itself decides to skip it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fulmen._support import lightning
from fulmen.engine.optimization import gradients
from fulmen.engine.optimization.optimizer import ManagedOptimizer
from fulmen.engine.optimization.timing import BatchInfo
from fulmen.engine.optimization.update import Update
from fulmen.engine.optimization.updater import Updater, UpdateResult
from fulmen.engine.recording.means import widest_float
from fulmen.engine.recording.train_log import TrainLog


def can_skip_on_device(managed: ManagedOptimizer) -> bool:
    """Fused Adam takes a flag for it, which is meant for fp16's overflows."""
    optimizer = managed.optimizer
    is_fused = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW) and optimizer.defaults["fused"]
    return bool(is_fused) and not any(parameter.is_cpu for parameter in managed.parameters)


class UnwaitingUpdater(Updater):
    """For one optimizer. Its schedule moves on also where the device has skipped the step."""

    _has_failed: Tensor | None = None

    def step(self, due: Sequence[ManagedOptimizer], batch: BatchInfo, log: TrainLog, *_: Any) -> UpdateResult:
        (managed,), ranks = due, self.reducer.ranks
        parameters = managed.parameters
        unused = self.reducer.average_gradients(parameters) if ranks.size > 1 or self.reducer.has_fixed_order else []
        gradients.drop_unused(parameters, ranks.exchange(unused))
        managed.count_due()
        if values := gradients.local_gradients(parameters):
            log.end_window_if(self._step(managed, values, log.unread_loss()))
        else:
            managed.times_idle += 1
        self.schedules.after_step(managed, is_idle=not values)
        log.end_window_unread()
        self.accumulator.clear(due)
        if (batch.is_logging_step or batch.ends_epoch) and self._has_failed is not None and self._has_failed:
            self.guard.tell_of_skips()  # type: ignore[attr-defined]
        rows = ranks.exchange(log.row_totals()) if batch.is_logging_step else []
        update = Update(batch.step, "applied", (managed.name,) * bool(values), 0, batch.ends_epoch, {}, {})
        return UpdateResult(update, rows, (), (), None)

    def _step(self, managed: ManagedOptimizer, values: list[Tensor], loss: Tensor | float) -> Tensor:
        """Returns whether the loss and the gradient were finite."""
        items = values[0].new_zeros((), dtype=widest_float(values[0])) + self.accumulator.pending_items[managed.name]
        items += 0 * loss  # NaN unless the loss is finite, which so reaches all ranks.
        self.reducer.ranks.add_up(items)  # Counts add up exactly, so the order of the ranks does not matter.
        is_finite = self.reducer.norm(managed.parameters, values).isfinite() & items.isfinite()
        gradients.multiply(values, (self.reducer.divisor / items).float())
        self.clip(managed, values, None)
        with lightning.overriding(managed.optimizer, found_inf=(~is_finite | (items == 0)).float(), grad_scale=None):
            managed.optimizer.step()
        managed.steps_completed += 1
        self.guard.restore_unless(is_finite)  # type: ignore[attr-defined]
        self._has_failed = ~is_finite if self._has_failed is None else self._has_failed | ~is_finite
        return is_finite
