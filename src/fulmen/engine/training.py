"""One fit's training: a batch goes through forward and backward, and sometimes ends in an update."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from fulmen._support import lightning, messages
from fulmen.engine.accumulator import Accumulator
from fulmen.engine.assembly import unowned_parameters
from fulmen.engine.cadence import Cadence, limit
from fulmen.engine.guard import Guard
from fulmen.engine.parallel.base import Parallel
from fulmen.engine.parallel.strategies import backward_is_plain
from fulmen.engine.pieces import Learner, Pieces
from fulmen.engine.recording.metrics import StageMetrics
from fulmen.engine.recording.train_log import TrainLog
from fulmen.engine.schedules import Schedules
from fulmen.engine.slot import Slot
from fulmen.engine.state import Outcome
from fulmen.engine.updater import Updater

_BACKWARD_HOOKS = ("on_before_backward", "on_after_backward")


class Training:
    def __init__(
        self,
        module: LightningModule,
        slots: Sequence[Slot],
        parallel: Parallel,
        pieces: Pieces,
        metrics: StageMetrics | None,
        on_nonfinite: str,
    ) -> None:
        self.module = module
        self.trainer: Any = module.trainer
        trainer = module.trainer
        self.slots = slots
        self.parallel = parallel
        self.pieces = pieces
        self.metrics = metrics
        self.on_nonfinite = on_nonfinite
        self.has_stepped = False  # Whether the current batch came through `step`.
        self.news: Callable[[], Any] | None = None  # What this rank tells the others at each update.
        self.latest_news: list[Any] = []  # What all ranks said at this batch's update, if it had one.
        self.ends_epoch = False  # Whether the latest batch does.
        self.latest_items: float = 0  # In this rank's latest batch.
        self._unowned = unowned_parameters(module, slots)
        self._learner = Learner([slot.name for slot in slots], self._backward, self._parameters)
        self._device_type = trainer.strategy.root_device.type
        self._is_plain = backward_is_plain(module)
        self._update_follows = False
        self._listeners: tuple[Any, dict[str, bool]] = (None, {})
        self.reset()

    def reset(self) -> None:
        """Also called as training starts, because a tuner may have trained with this object before."""
        trainer, slots, parallel = self.trainer, self.slots, self.parallel
        for slot in slots:
            slot.clear()
            slot.times_due = slot.steps_completed = 0
        self.log = TrainLog(trainer, parallel.ranks, self.pieces.user_log.names, self._gauges)
        self.guard = Guard(self.on_nonfinite, self.module)
        self.accumulator = Accumulator(slots, parallel)
        self.schedules = Schedules(self.module, parallel.ranks, lambda: trainer.lr_scheduler_configs)
        self.updater = Updater(
            self.accumulator, self.guard, self.log, trainer.scaler, self._hook, self.schedules.after_step
        )
        self.read_cadence()
        self.first_epoch = trainer.current_epoch
        self.batches_pending = 0  # Since the last update.

    def read_cadence(self) -> None:
        self.cadence = Cadence(self.trainer.accumulate_grad_batches, [slot.frequency for slot in self.slots])

    def step(self, batch: Any, batch_idx: int, is_filler: bool) -> Outcome:
        trainer = self.trainer
        if trainer.accumulate_grad_batches != self.cadence.window:  # A callback has changed it.
            self.read_cadence()
        self.has_stepped = True
        ends_epoch = self.ends_epoch = trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches
        due = self.cadence.due(batch_idx + 1, ends_epoch)
        self._update_follows = due is not None
        if not self.batches_pending:
            self.guard.remember_statistics()
        if self.metrics:
            self.metrics.note_counts()
        learns = bool(self.slots) and not lightning.skips_backward(trainer)
        self.parallel.note_trainable()
        outcome = self.pieces.run(batch, self._learner if learns else None, is_filler=is_filler)
        self.batches_pending += 1
        self.latest_news, self.latest_items = [], outcome.num_items
        with self._full_precision():
            self.accumulator.count(outcome)
            self.log.update.record(outcome, "train")
            if self.metrics:
                self.metrics.update_from(outcome)
            if due is not None:
                self._update([self.slots[index] for index in due])
        if ends_epoch:
            self.schedules.after_epoch(trainer.current_epoch + 1)
        return outcome

    def end_epoch_early(self) -> None:
        """For an epoch whose last batch did not know it was the last, as when a loader overstates its length."""
        if self.batches_pending or any(self.parallel.ranks.exchange(any(s.pending_items for s in self.slots))):
            self._update(self.slots)
        self.schedules.after_epoch(self.trainer.current_epoch + 1)

    def warn_of_idle_optimizers(self) -> None:
        if self.guard.skipped or self.updater.scaler or self.trainer.fast_dev_run:
            return
        for slot in self.slots:
            if not slot.steps_completed and any(parameter.requires_grad for parameter in slot.parameters):
                messages.warn(f"Optimizer {slot.name} got no gradient in the whole first epoch.")

    def run_length(self) -> float:
        """The `global_step` at which the run will end, or infinity."""
        trainer = self.trainer
        by_epochs = limit(trainer.max_epochs) * self.cadence.steps_per_epoch(trainer.num_training_batches)
        return min(by_epochs, limit(trainer.max_steps))

    def limits(self) -> list[Any]:
        """What the schedules' lengths follow from."""
        trainer, cadence = self.trainer, self.cadence
        return [
            trainer.max_epochs,
            trainer.max_steps,
            trainer.num_training_batches,
            cadence.window,
            *cadence.frequencies,
        ]

    def schedule_length(self, slot: Slot, batches_done: int, ends_epoch: bool) -> int | None:
        """How often the slot's scheduler is due, from the optimizer's first step to the end of the run."""
        assert slot.entry is not None
        trainer = self.trainer
        epoch = trainer.current_epoch + ends_epoch
        steps, epochs = self.cadence.remaining(
            slot.frequency,
            batches_per_epoch=trainer.num_training_batches,
            batches_done=0 if ends_epoch else batches_done,
            epochs=max(0, limit(trainer.max_epochs) - epoch),
            steps=max(0, limit(trainer.max_steps) - trainer.global_step),
        )
        done, left = (slot.times_due, steps) if slot.entry.interval == "step" else (epoch - self.first_epoch, epochs)
        return None if left is None else max(1, math.ceil((done + left) / slot.entry.scheduler_frequency))

    def _backward(self, outcome: Outcome, pieces: int, is_final: bool) -> None:
        with self._full_precision():
            is_whole_batch = pieces == 1 and not self.batches_pending
            self.accumulator.add(
                outcome,
                backwards_per_window=pieces * self.cadence.window,
                is_last=is_final and self._update_follows,
                is_only=is_whole_batch and self._update_follows,
                is_direct=self._is_plain and not any(map(self._has_listener, _BACKWARD_HOOKS)),
            )

    def _update(self, due: Sequence[Slot]) -> None:
        self.latest_news = self.updater.update(due, self.news and self.news())
        for parameter in self._unowned:
            parameter.grad = None
        self.batches_pending = 0
        lightning.count_global_step(self.trainer)

    def _parameters(self) -> list[Tensor]:
        return [parameter for slot in self.slots for parameter in slot.parameters]

    def _full_precision(self) -> contextlib.AbstractContextManager[Any]:
        """Lightning runs the whole step under autocast, which would change backward too."""
        if torch.is_autocast_enabled(self._device_type):
            return torch.autocast(self._device_type, enabled=False)
        return contextlib.nullcontext()

    def _hook(self, name: str, slot: Slot) -> bool:
        if is_heard := self._has_listener(name):
            lightning.call_hook(self.trainer, name, slot.optimizer)
        return is_heard

    def _has_listener(self, hook: str) -> bool:
        if self._listeners[0] != self.trainer.callbacks:
            self._listeners = (list(self.trainer.callbacks), {})
        known = self._listeners[1]
        if hook not in known:
            known[hook] = lightning.has_listener(self.trainer, hook)
        return known[hook]

    def _gauges(self) -> dict[str, float]:
        values = {name: rate for slot in self.slots for name, rate in slot.named_rates().items()}
        if self.updater.loss_scale is not None:
            values["loss_scale"] = self.updater.loss_scale
        if self.guard.skipped:
            values["skipped_updates"] = self.guard.skipped
        return values
