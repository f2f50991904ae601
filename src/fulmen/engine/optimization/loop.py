"""The optimization loop. The model has one, and so has each network that a callback trains.

`run_batch` adds a batch's gradients to the window. `finish_window` turns them into an update.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fulmen.engine.forward.micro_batches import Learner
from fulmen.engine.forward.output import StepOutput
from fulmen.engine.optimization.optimizer import ManagedOptimizer
from fulmen.engine.optimization.timing import BatchInfo, UpdateSchedule
from fulmen.engine.optimization.updater import StepWithClosure, Updater, UpdateResult
from fulmen.engine.recording.train_log import TrainLog
from fulmen.engine.resume.position import Position

Forward = Callable[[Learner | None], StepOutput | None]  # It calls the learner's backward for each micro-batch.
_NO_CONTEXT = contextlib.nullcontext()


class OptimizationLoop:
    def __init__(self, updater: Updater, log: TrainLog) -> None:
        self.updater = updater
        self.log = log
        self.trainer, self.accumulator, self.reducer = updater.trainer, updater.accumulator, updater.reducer
        self.guard, self.schedules, self.optimizers = updater.guard, updater.schedules, self.accumulator.optimizers
        names = [managed.name for managed in self.optimizers]
        self._learner = Learner(names, self.backward, self.parameters) if names else None
        self._device_type = self.trainer.strategy.root_device.type
        self._update_follows = False

    def due(self, batches_done: int, ends_epoch: bool) -> list[ManagedOptimizer] | None:
        """The optimizers that are due after this many batches of an epoch. None: the window goes on."""
        indices = UpdateSchedule.of(self.trainer, self.optimizers).due(batches_done, ends_epoch)
        return None if indices is None else [self.optimizers[index] for index in indices]

    def run_batch(self, forward: Forward, *, update_follows: bool, updates_metrics: bool = True) -> StepOutput | None:
        """Forward and backward. Weights, optimizers and schedules stay as they are."""
        self._update_follows = update_follows
        self.updater.hooks.refresh()
        if not self.accumulator.batches_pending:
            self.guard.begin_window(may_be_skipped=bool(self.updater.hooks.before_update))
        self.log.begin_batch()
        self.reducer.note_trainable()
        output = forward(self._learner)
        self.accumulator.count(output)
        if output is not None:
            with self.full_precision():
                self.log.record(output, updates_metrics=updates_metrics)
        return output

    def add_term(self, output: StepOutput) -> None:
        """Count and log a loss of the whole window, whose gradient is in place."""
        self.accumulator.count_items(output)
        self.log.begin_batch()
        self.log.record(output, updates_metrics=False)

    def finish_window(self, due: Sequence[ManagedOptimizer], batch: BatchInfo, payload: object = None) -> UpdateResult:
        return self.end_update([self.step(due, batch, payload)], batch)

    def step(
        self,
        due: Sequence[ManagedOptimizer],
        batch: BatchInfo,
        payload: object,
        closure: StepWithClosure | None = None,
        is_idle: bool = False,
    ) -> UpdateResult:
        """The first half of `finish_window`, which comes once for each phase."""
        with self.full_precision():
            return self.updater.step(due, batch, self.log, payload, closure, is_idle)

    def end_update(self, phases: Sequence[UpdateResult], batch: BatchInfo) -> UpdateResult:
        result = self.updater.end_update(phases)
        if batch.is_logging_step:
            self.log.write_row(result.rows, self.gauges())
        return result

    def has_open_window(self) -> bool:
        """Whether any optimizer, on any rank, has batches that it has not stepped on. A collective."""
        pending = self.accumulator.batches_pending or any(self.accumulator.pending_items.values())
        return any(self.reducer.ranks.exchange(pending))

    def gauges(self) -> dict[str, float]:
        """What is logged as it stands, not as a mean."""
        values = {name: lr for managed in self.optimizers for name, lr in managed.named_lrs().items()}
        if self.updater.loss_scale is not None:
            values["loss_scale"] = self.updater.loss_scale
        if self.guard.skipped:
            values["skipped_updates"] = self.guard.skipped
        return values

    def backward(self, output: StepOutput, micro_batches: int, is_final: bool) -> None:
        with self.full_precision():
            window = self.trainer.accumulate_grad_batches
            self.accumulator.backward(output, micro_batches, window, is_last=is_final and self._update_follows)

    def parameters(self) -> list[Tensor]:
        return [parameter for managed in self.optimizers for parameter in managed.parameters]

    def full_precision(self) -> contextlib.AbstractContextManager[object]:
        """Lightning runs the whole step under autocast, which would change backward too."""
        if torch.is_autocast_enabled(self._device_type):
            return torch.autocast(self._device_type, enabled=False)
        return _NO_CONTEXT

    def state_dict(self) -> dict[str, Any]:
        """This rank's state. torch's optimizer states are not part of it."""
        return {
            **self.accumulator.state_dict(self.trainer.global_rank),
            **self.updater.state_dict(),
            **self.schedules.state_dict(),
            "optimizers": [m.state_dict() | {"schedule": self.schedules.state_of(m)} for m in self.optimizers],
            "guard": self.guard.state_dict(is_mid_window=self.accumulator.batches_pending > 0),
            "log": self.log.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any], position: Position | None, keep_config: bool) -> list[str]:
        """Called once torch's states are loaded. Unless `keep_config`, saved settings win; returns those that did."""
        records = {record["name"]: record for record in state["optimizers"]}
        changes = [c for m in self.optimizers for c in m.load_state_dict(records[m.name], keep_config)]
        self.accumulator.load_state_dict(state)
        self.updater.load_state_dict(state)
        self.schedules.load_state_dict(state, position, keep_config)
        self.guard.load_state_dict(state["guard"])
        self.log.load_state_dict(state["log"])
        return changes
