"""Finishing a window: average, unscale, check, ask the callbacks, clip, step, schedule, zero."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.amp import GradScaler

from fulmen.engine.optimization import gradients
from fulmen.engine.optimization.accumulator import Accumulator
from fulmen.engine.optimization.guard import NonFiniteGuard
from fulmen.engine.optimization.hooks import LoopHooks
from fulmen.engine.optimization.lr_schedules import LRSchedules
from fulmen.engine.optimization.optimizer import ManagedOptimizer
from fulmen.engine.optimization.timing import BatchInfo
from fulmen.engine.optimization.update import Update, joined
from fulmen.engine.recording.means import Totals
from fulmen.engine.recording.train_log import TrainLog

# Steps an optimizer, given the first evaluation's loss. It returns what was not finite, if the step is taken back.
StepWithClosure = Callable[[ManagedOptimizer, float], str | None]


class UpdateResult(NamedTuple):
    update: Update
    rows: Sequence[Totals]  # By rank: the sums since the last logged row, on a logging step.
    sync_payloads: Sequence[Any]  # By rank.
    items: Sequence[float]  # By due optimizer, over all ranks.
    scale: Tensor | None  # fp16's, if there was a gradient to unscale.


class _Report(NamedTuple):
    """What a rank tells the others. It is the one small collective of an update."""

    items: list[float]  # By due optimizer.
    window_items: float
    losses: Totals  # Only if a callback reads updates.
    loss_is_finite: bool
    unused: list[int]
    row: Totals
    terms: Totals  # Under `global_batch_size`: each pass's values, which the other totals then lack.
    sync_payload: object


class _Step(NamedTuple):
    """An optimizer that is about to step."""

    managed: ManagedOptimizer
    gradients: list[Tensor]
    factor: float  # What turns its gradients into the mean.
    norm: Tensor | None  # Before that, if it is known.


class Updater:
    def __init__(
        self,
        trainer: Trainer,
        accumulator: Accumulator,
        guard: NonFiniteGuard,
        schedules: LRSchedules,
        hooks: LoopHooks,
        scaler: GradScaler | None,
    ) -> None:
        self.trainer = trainer
        self.accumulator = accumulator
        self.reducer = accumulator.reducer
        self.guard = guard
        self.schedules = schedules
        self.hooks = hooks
        self.scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self.applied = 0  # Updates in which some optimizer stepped.
        self.loss_scale: float | None = None  # At the latest update.

    def step(
        self,
        due: Sequence[ManagedOptimizer],
        batch: BatchInfo,
        log: TrainLog,
        payload: object,
        closure: StepWithClosure | None,
        is_idle: bool,
    ) -> UpdateResult:
        """Step the due optimizers. `payload` rides along to the other ranks. `is_idle`: none has a new gradient."""
        accumulator, ranks, is_read = self.accumulator, self.reducer.ranks, bool(self.hooks.reads_updates or closure)
        is_shared = self.reducer.has_fixed_order or (ranks.size > 1 and not is_idle)
        everything = [p for managed in accumulator.optimizers for p in managed.parameters] if is_shared else []
        unused = self.reducer.average_gradients(everything) if everything else []
        scale = self._unscale(due)
        is_checked = bool(accumulator.optimizers) and (self.guard.policy != "ignore" or scale is not None)
        norms = self._norms(due) if is_checked or is_read else {}
        on_host, loss_is_finite = self._check(norms, scale, log) if is_checked else ({}, True)

        terms = log.take_terms()
        losses = log.window_losses() if is_read else {}
        log.end_window(keep=loss_is_finite or self.guard.policy == "ignore")
        pending = [accumulator.pending_items[managed.name] for managed in due]
        row = log.row_totals() if batch.is_logging_step else {}
        reports = ranks.exchange(
            _Report(pending, accumulator.window_items, losses, loss_is_finite, unused, row, terms, payload)
        )
        if unused:
            gradients.drop_unused(everything, [report.unused for report in reports])
        counts, window_items, all_losses, are_finite, _, rows, all_terms, payloads = zip(*reports, strict=True)
        items, loss_is_finite = list(map(sum, zip(*counts, strict=True))), all(are_finite)
        if any(all_terms):
            whole, kept = log.add_terms(all_terms, keep=loss_is_finite or self.guard.policy == "ignore")
            all_losses, rows = (whole,), (*rows, kept)

        steps = []
        for managed, count in zip(due, items, strict=True):
            managed.count_due()
            if count and (values := gradients.local_gradients(managed.parameters)):
                steps.append(_Step(managed, values, accumulator.mean_factor(count), norms.get(managed)))
        update = Update(
            batch.step,
            "applied",
            tuple(step.managed.name for step in steps),
            sum(window_items[:: ranks.copies]),
            batch.ends_epoch,
            log.by_optimizer(all_losses) if is_read else {},
            {
                s.managed.name: (on_host.get(s.managed, s.norm), 1 / s.factor)
                for s in steps
                if is_read and s.norm is not None
            },
        )
        if not (all(map(math.isfinite, on_host.values())) and (loss_is_finite or self.guard.policy == "ignore")):
            update = self._reject(update, due, loss_is_finite)
        elif steps:
            update = self._apply(update, steps, closure)
        if update.status == "applied" and len(steps) < len(due):
            for managed in (managed for managed in due if managed.name not in update.optimizers):
                managed.times_idle += 1
                self.schedules.after_step(managed, is_idle=True)
        accumulator.clear(due)
        accumulator.begin_window(())
        return UpdateResult(update, rows, payloads, items, scale)

    def end_update(self, phases: Sequence[UpdateResult]) -> UpdateResult:
        """What happens once, however many phases have stepped."""
        result = phases[0]
        if len(phases) > 1:
            scale = next((phase.scale for phase in phases if phase.scale is not None), None)
            items = [count for phase in phases for count in phase.items]
            result = phases[-1]._replace(update=joined([phase.update for phase in phases]), items=items, scale=scale)
        if result.update.stepped:
            self.applied += 1
            if result.update.status == "applied":
                self.guard.accept()
        if self.scaler is not None and (scale := result.scale) is not None:
            self.scaler.update()
            if len(result.items) < len(self.accumulator.optimizers):
                self.accumulator.rescale_pending(self.scaler.scale(torch.ones_like(scale)) / scale)
        self.accumulator.begin_window(result.items)
        return result

    def _unscale(self, due: Sequence[ManagedOptimizer]) -> Tensor | None:
        """Returns the scale, if there was anything to unscale."""
        if self.scaler is None:
            return None
        found = [(managed, values) for managed in due if (values := gradients.local_gradients(managed.parameters))]
        if not found:
            return None
        scale = self.scaler.scale(torch.ones((), device=found[0][1][0].device))  # get_scale() would wait.
        for managed, _ in found:
            self.scaler.unscale_(managed.optimizer)
        return scale

    def _norms(self, optimizers: Sequence[ManagedOptimizer]) -> dict[ManagedOptimizer, Tensor]:
        norms = {}
        for managed in optimizers:
            parameters = managed.parameters
            if values := gradients.local_gradients(parameters):
                norms[managed] = self.reducer.norm(parameters, values)
        return norms

    def _check(
        self, norms: dict[ManagedOptimizer, Tensor], scale: Tensor | None, log: TrainLog
    ) -> tuple[dict[ManagedOptimizer, float], bool]:
        """The norms as floats, and whether this rank's losses are finite. The one wait for the device."""
        values = log.fetch([*norms.values(), *([] if scale is None else [scale])])
        if scale is not None:
            self.loss_scale = values.pop()
        return dict(zip(norms, values, strict=True)), log.loss_is_finite()

    def _apply(self, update: Update, steps: list[_Step], closure: StepWithClosure | None) -> Update:
        for step in steps:
            gradients.multiply(step.gradients, step.factor)
        # Every hook comes before any step, so each sees all gradients and all weights of this update.
        may_have_changed = False
        for step in steps:
            may_have_changed |= self.hooks.call("on_before_optimizer_step", step.managed.optimizer)
        if may_have_changed and self.hooks.reads_updates:
            norms = self._norms([step.managed for step in steps])
            update = dataclasses.replace(update, _norms={managed.name: (norm, 1) for managed, norm in norms.items()})
        if self.hooks.before_update:
            may_have_changed, reasons = True, list[str]()
            for hook in self.hooks.before_update:
                hook(dataclasses.replace(update, _skip_reasons=reasons))
            if reasons := [reason for theirs in self.reducer.ranks.exchange(reasons) for reason in theirs]:
                return self._skip(update, "; ".join(dict.fromkeys(reasons)))
        if closure:  # It must find the other optimizers' weights where their gradients were taken.
            steps = sorted(steps, key=lambda step: not step.managed.takes_closure)
        for managed, values, factor, norm in steps:
            if may_have_changed:
                values = gradients.local_gradients(managed.parameters)
            self.clip(managed, values, None if may_have_changed or factor != 1 else norm)
            if not (closure and managed.takes_closure):
                managed.optimizer.step()
            elif problem := closure(managed, _loss_of(update, managed)):
                self.guard.reject(update.step, problem)
                return dataclasses.replace(update, status="skipped")
            managed.steps_completed += 1
            self.schedules.after_step(managed)
            self.hooks.call("on_before_zero_grad", managed.optimizer)
        return update

    def clip(self, managed: ManagedOptimizer, values: list[Tensor], norm: Tensor | None) -> None:
        limit, algorithm = managed.clipping(self.trainer)
        if values and limit > 0 and algorithm == "norm":
            norm = self.reducer.norm(managed.parameters, values) if norm is None else norm
            gradients.clip_by_norm(values, limit, norm)
        elif values and limit > 0:
            gradients.clip_by_value(values, limit)

    def _skip(self, update: Update, reason: str) -> Update:
        # A slower optimizer has the same batches in its pending gradient.
        losses = update._losses
        self.accumulator.clear(m for m in self.accumulator.optimizers if None in losses or m.name in losses)
        self.guard.skip(update.step, f"was turned down by a callback ({reason})")
        return dataclasses.replace(update, status="skipped")

    def _reject(self, update: Update, due: Sequence[ManagedOptimizer], loss_is_finite: bool) -> Update:
        # A slower optimizer that caught the same values would otherwise spoil a later update as well.
        others = self._norms([managed for managed in self.accumulator.optimizers if managed not in due])
        self.accumulator.clear(managed for managed, norm in others.items() if not norm.isfinite())
        is_overflow = loss_is_finite and self.loss_scale is not None and self.loss_scale > 1
        if is_overflow or self.guard.policy == "ignore":
            return dataclasses.replace(update, status="overflow")
        self.guard.reject(update.step, "gradient" if loss_is_finite else "loss")
        return dataclasses.replace(update, status="skipped")

    def state_dict(self) -> dict[str, Any]:
        return {"applied": self.applied, "loss_scale": self.loss_scale}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.applied, self.loss_scale = state["applied"], state["loss_scale"]


def _loss_of(update: Update, managed: ManagedOptimizer) -> float:
    loss = update.loss
    assert loss is not None
    return loss[managed.name] if isinstance(loss, dict) else loss
