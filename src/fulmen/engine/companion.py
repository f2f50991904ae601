"""A network that a callback trains beside the module: on the same windows, and apart in everything else.

It is outside DDP's reducer, FSDP2's units and the fp16 scaler, so nothing that happens to it reaches the model.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fulmen._support import messages
from fulmen.checkpoint.snapshot import loadable_settings, on_cpu
from fulmen.engine import assembly, gradients
from fulmen.engine.cadence import Cadence
from fulmen.engine.engine import Engine
from fulmen.engine.parallel.base import Parallel
from fulmen.engine.recording.train_log import TrainLog
from fulmen.engine.resume import saved_optimizers
from fulmen.engine.resume.saved_training import resume_schedules
from fulmen.engine.rollback import Rollback
from fulmen.engine.schedules import Schedules, build_schedule
from fulmen.engine.training import Training
from fulmen.optim.spec import Entry


class Companion:
    def __init__(self, network: nn.Module, entry: Entry, engine: Engine, training: Training) -> None:
        self.network = network
        self.engine = engine
        self.training = training
        (self.slot,) = assembly.build_slots(network, [entry])
        assembly.set_clipping(self.slot, training.trainer)
        self.log = TrainLog(training.trainer, engine.ranks, (), self.slot.named_rates)
        self.configs: list[Any] = []
        self.schedules = Schedules(engine.module, engine.ranks, lambda: self.configs)
        self._local = Parallel(engine.module, engine.ranks)
        self._buffers = Rollback(network, ())
        self._buffers.remember()

    def begin(self, saved: Mapping[str, Any] | None) -> None:
        slot, engine, training = self.slot, self.engine, self.training
        slot.clear()
        if saved is None:
            done = engine.position.batches_done if engine.position and not engine.position.epoch_is_closed else 0
            schedule = build_schedule(slot, training.schedule_length(slot, done, False), engine.module)
            self.configs = [schedule] if schedule else []
            return
        states, records, is_new = [saved["optimizer"]], {slot.name: saved["record"]}, engine.takes_new_settings
        saved_optimizers.fit_states([slot], self.network, [saved["record"]], states, is_new)
        slot.optimizer.load_state_dict(states[0])
        saved_optimizers.restore_counters([slot], records, training.trainer, is_new)
        same_limits = saved["limits"] == training.limits()
        self.configs = resume_schedules(training, [slot], records, engine.position, same_limits, is_new)
        self.schedules.plateau_checks = saved["plateau_checks"]
        if len(saved["ranks"]) == engine.ranks.size:  # On other ranks, a window that had begun is dropped.
            mine = saved["ranks"][training.trainer.global_rank]
            slot.pending_items = mine["items"]
            self.log.load_state_dict(mine["log"])
            for parameter, gradient in zip(slot.parameters, mine["gradients"], strict=True):
                parameter.grad = gradient if gradient is None else gradient.to(parameter.device, copy=True)

    def state_dict(self) -> dict[str, Any]:
        """A collective."""
        slot = self.slot
        mine = {
            "items": slot.pending_items,
            "log": self.log.state_dict(),
            "gradients": [p.grad for p in slot.parameters],
        }
        return loadable_settings(
            {
                "record": saved_optimizers.describe(slot, self.network, self.configs),
                "optimizer": slot.optimizer.state_dict(),
                "limits": self.training.limits(),
                "plateau_checks": self.schedules.plateau_checks,
                "ranks": self.engine.ranks.gather(on_cpu(mine)),
            }
        )

    def learn_from(self, loss: Tensor, items: float) -> None:
        if items:
            (loss * items).backward(inputs=[parameter for parameter in self.slot.parameters if parameter.requires_grad])
            self.slot.pending_items += items

    def end_batch(self) -> None:
        trainer, position = self.training.trainer, self.engine.position
        assert position is not None
        cadence = Cadence(trainer.accumulate_grad_batches, [self.slot.frequency])
        if cadence.due(position.batches_done, position.is_last_batch):
            self._update()
        if position.is_last_batch:
            self.schedules.after_epoch(trainer.current_epoch + 1)

    def _update(self) -> None:
        slot, ranks = self.slot, self.engine.ranks
        parameters = [parameter for parameter in slot.parameters if parameter.requires_grad]
        reports = ranks.exchange((slot.pending_items, [parameter.grad is not None for parameter in parameters]))
        items = sum(count for count, _ in reports)
        for parameter, *reached in zip(parameters, *(reached for _, reached in reports), strict=True):
            if parameter.grad is None and any(reached):
                parameter.grad = torch.zeros_like(parameter)
        slot.times_due += 1
        slot.note_rates()
        is_finite = True
        if values := gradients.local_gradients(parameters):
            ranks.average(values)
            gradients.multiply(values, ranks.size / items)
            norm = self._local.norm(parameters, values)
            if is_finite := math.isfinite(norm.item()):
                self._local.clip(slot, values, norm)
                slot.optimizer.step()
                slot.steps_completed += 1
                self.schedules.after_step(slot)
        if not is_finite:
            self._buffers.restore()
            messages.warn_once(f"{slot.name} has a gradient that is not finite, and skips such updates of its own.")
        self._buffers.remember()
        self.log.close_update(keep=is_finite)
        slot.clear()
