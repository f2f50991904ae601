"""One update: unscale, average, check finite, `on_before_optimizer_step`, clip, step, schedule, zero."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.amp import GradScaler

from fulmen.engine import gradients
from fulmen.engine.accumulator import Accumulator
from fulmen.engine.guard import Guard
from fulmen.engine.recording.means import loss_name
from fulmen.engine.recording.train_log import TrainLog
from fulmen.engine.slot import Slot


class _Report(NamedTuple):
    """What a rank tells the others. It is the one small collective of an update."""

    items: list[float]  # Per due optimizer.
    loss_is_finite: bool
    unused: list[int]
    row: Any
    news: Any


class Updater:
    def __init__(
        self,
        accumulator: Accumulator,
        guard: Guard,
        log: TrainLog,
        scaler: GradScaler | None,
        hook: Callable[[str, Slot], bool],
        after_step: Callable[[Slot], None],
    ) -> None:
        """`hook(name, slot)` calls a Lightning hook, and says whether anyone was listening."""
        self.accumulator = accumulator
        self.slots = accumulator.slots
        self.parallel = accumulator.parallel
        self.guard = guard
        self.log = log
        self.scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self.hook = hook
        self.after_step = after_step
        self.observers: list[Callable[[Slot, bool], None]] = []  # (slot, is_clipped), before and after clipping.
        self.applied = 0  # Updates in which some optimizer stepped.
        self.loss_scale: float | None = None  # At the latest update.
        self._loss_names = [loss_name("train", name) for name in (None, *(slot.name for slot in self.slots))]

    def update(self, due: Sequence[Slot], news: Any = None) -> list[Any]:
        """Step the due optimizers. `news` rides along to the other ranks, and every rank's is returned."""
        ranks = self.parallel.ranks
        everything = [parameter for slot in self.slots for parameter in slot.parameters] if ranks.size > 1 else []
        unused = self.parallel.average_gradients(everything) if self.slots else []
        scale = self._unscale(due)
        norms = self._norms(due) if self.guard.policy != "ignore" or scale is not None else None
        gradient_is_finite, loss_is_finite = self._check(norms, scale)
        self.log.close_update(keep=loss_is_finite or self.guard.policy == "ignore")

        row = self.log.row.on_host() if self.log.row_is_due() else None
        reports = ranks.exchange(_Report([slot.pending_items for slot in due], loss_is_finite, unused, row, news))
        if unused:  # The wrapper left zeros there, on which weight decay and momentum would act.
            for index in set(unused).intersection(*(report.unused for report in reports)):
                everything[index].grad = None
        items = [sum(counts) for counts in zip(*(report.items for report in reports), strict=True)]
        loss_is_finite = all(report.loss_is_finite for report in reports)

        for slot in due:
            slot.times_due += 1
            slot.note_rates()
        if gradient_is_finite and (loss_is_finite or self.guard.policy == "ignore"):
            self._apply(due, items, norms or {})
        else:
            self._drop(due, loss_is_finite)
        self._prepare_next(due, items, scale)
        if row is not None:
            self.log.write_row(report.row for report in reports)
        return [report.news for report in reports]

    def _unscale(self, due: Sequence[Slot]) -> Tensor | None:
        """Returns the scale, if there was anything to unscale."""
        if self.scaler is None:
            return None
        found = [(slot, values) for slot in due if (values := gradients.local_gradients(slot.parameters))]
        if not found:
            return None
        scale = self.scaler.scale(torch.ones((), device=found[0][1][0].device))  # get_scale() would wait.
        for slot, _ in found:
            self.scaler.unscale_(slot.optimizer)
        return scale

    def _norms(self, slots: Sequence[Slot]) -> dict[Slot, Tensor]:
        norms = {}
        for slot in slots:
            parameters = slot.parameters
            if values := gradients.local_gradients(parameters):
                norms[slot] = self.parallel.norm(parameters, values)
        return norms

    def _check(self, norms: dict[Slot, Tensor] | None, scale: Tensor | None) -> tuple[bool, bool]:
        """Whether the gradients and this rank's losses are finite. The one wait for the device."""
        if norms is None or not self.slots:
            return True, True
        values = self.log.update.fetch([*norms.values(), *([] if scale is None else [scale])])
        if scale is not None:
            self.loss_scale = values.pop()
        return all(map(math.isfinite, values)), self.log.loss_is_finite(self._loss_names)

    def _apply(self, due: Sequence[Slot], items: list[float], norms: dict[Slot, Tensor]) -> None:
        stepping = []
        for slot, count in zip(due, items, strict=True):
            if count and (values := gradients.local_gradients(slot.parameters)):
                factor = self.accumulator.mean_factor(count)
                gradients.multiply(values, factor)
                stepping.append((slot, values, norms.get(slot) if factor == 1 else None))
        # Every hook comes before any step, so each sees all gradients and all weights of this update.
        anyone_listened = sum(self.hook("on_before_optimizer_step", slot) for slot, _, _ in stepping)
        for slot, values, norm in stepping:
            if anyone_listened:  # It may have changed the gradients.
                values, norm = gradients.local_gradients(slot.parameters), None
            for observe in self.observers:
                observe(slot, False)
            self.parallel.clip(slot, values, norm)
            for observe in self.observers:
                observe(slot, True)
            slot.optimizer.step()
            slot.steps_completed += 1
            self.after_step(slot)
            self.hook("on_before_zero_grad", slot)
        if stepping:
            self.applied += 1
            self.guard.accept()

    def _drop(self, due: Sequence[Slot], loss_is_finite: bool) -> None:
        # A slower optimizer that caught the same values would otherwise spoil a later update as well.
        for slot, norm in self._norms([slot for slot in self.slots if slot not in due]).items():
            if not norm.isfinite():
                slot.clear()
        is_overflow = loss_is_finite and self.loss_scale is not None and self.loss_scale > 1
        if not is_overflow and self.guard.policy != "ignore":
            self.guard.reject(self.log.trainer.global_step, "gradient" if loss_is_finite else "loss")

    def _prepare_next(self, due: Sequence[Slot], items: list[float], scale: Tensor | None) -> None:
        for slot in due:
            slot.clear()
        if self.scaler is not None and scale is not None:
            self.scaler.update()
            if len(due) < len(self.slots):
                self.accumulator.rescale_pending(self.scaler.scale(torch.ones_like(scale)) / scale)
        if any(items):
            self.accumulator.set_unit(min(count for count in items if count))
