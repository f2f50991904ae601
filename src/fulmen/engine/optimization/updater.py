"""`Updater` turns a window's gradients into an update: it averages, checks, asks the callbacks, clips and steps."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.amp import GradScaler

from fulmen._support import lightning, rng
from fulmen.checkpoint.schema import UpdaterState
from fulmen.engine.forward.output import StepOutput
from fulmen.engine.hooks import Hooks
from fulmen.engine.logging import means
from fulmen.engine.logging.means import Term, Terms
from fulmen.engine.logging.train_log import TrainLog
from fulmen.engine.logging.update_log import UpdateLog, has_bad_loss
from fulmen.engine.optimization import gradients
from fulmen.engine.optimization.accumulator import Accumulator
from fulmen.engine.optimization.guard import NonFiniteGuard
from fulmen.engine.optimization.lr_schedules import LRSchedules
from fulmen.engine.optimization.optimizer import ManagedOptimizer
from fulmen.engine.optimization.plain_hooks import OptimizerHooks
from fulmen.engine.optimization.update import Moment, Update, joined

# Steps an optimizer, given the first evaluation's loss. It returns what was not finite, if the step is taken back.
StepWithClosure = Callable[[ManagedOptimizer, float], str | None]


class UpdateResult(NamedTuple):
    """`UpdateResult` holds an update, and what the loop and `Updater.end_update` need to know beside it."""

    update: Update
    payloads: Sequence[Any]  # What each rank has sent along.
    items: Sequence[float]  # Behind each due optimizer, over all ranks.
    scale: Tensor | None  # fp16's, if there was a gradient to unscale.
    steps: int = 1  # By how much `global_step` rises. Only manual optimization has another number.
    is_read: bool = False  # Whether the update's values are on the host, and cover all ranks.


class _Report(NamedTuple):
    """`_Report` holds what a rank tells the others in the one small collective of an update."""

    items: list[float]  # Behind each due optimizer.
    window_items: float
    unused: list[int]  # The parameters that it had no gradient for.
    terms: Terms  # Its losses and logged values, if they are on the host.
    payload: object


class _Ready(NamedTuple):
    """`_Ready` holds an optimizer that is about to step, with its gradients."""

    managed: ManagedOptimizer
    gradients: list[Tensor]
    factor: float | Tensor  # What turns its gradients into the mean.
    norm: Tensor | None  # Their norm before that, if it is known.


@dataclasses.dataclass
class Updater:
    """`Updater` steps the optimizers of one network.

    The model has one, and so has each network that a callback trains.
    """

    trainer: Trainer
    accumulator: Accumulator
    guard: NonFiniteGuard
    schedules: LRSchedules
    log: TrainLog
    hooks: Hooks | None = None  # Nobody listens to a callback's updates.
    scaler: GradScaler | None = None
    # The device itself then skips a step that is not finite, and the host never waits. The schedule moves on anyway.
    skips_on_device: bool = False
    plain_hooks: OptimizerHooks | None = None  # Those of a module that is no `fulmen.Module`.
    history: UpdateLog | None = None  # Only the model's updates are kept.
    is_watched: bool = False  # Whether the next update's loss and norms will be read, though no hook listens.
    loss_scale: float | None = None  # At the latest update.

    def __post_init__(self) -> None:
        self.reducer, self.optimizers = self.accumulator.reducer, self.accumulator.optimizers

    # Each pass of a window

    def begin_batch(self, index: int = 0) -> None:
        """Prepare the guard, the reducer and the log for a batch's passes."""
        if self.plain_hooks:
            self.plain_hooks.batch_index = index
        if not self.accumulator.passes_pending:
            self.guard.begin_window(may_be_skipped=self._has_listener("on_before_update"))
        self.reducer.note_trainable()
        self.log.begin_pass()

    def record(self, output: StepOutput, *, updates_metrics: bool = True) -> None:
        """Count and log an output whose gradient is in place."""
        self.accumulator.count_items(output)
        if self.plain_hooks:
            self.plain_hooks.loss = output.losses.get(None)
        self.log.record(output, updates_metrics=updates_metrics)

    # The window's end

    def has_open_window(self) -> bool:
        """Say whether any optimizer, on any rank, has batches that it has not stepped on. All ranks must call this."""
        pending = self.accumulator.passes_pending or any(self.accumulator.pending_items.values())
        return any(self.reducer.ranks.exchange(bool(pending)))

    def step(
        self,
        due: Sequence[ManagedOptimizer],
        moment: Moment,
        payload: object = None,
        closure: StepWithClosure | None = None,
        *,
        is_idle: bool = False,
    ) -> UpdateResult:
        """Step the due optimizers, or drop the update. All ranks must call this.

        `payload` rides along to the other ranks. `is_idle` says that no rank has a new gradient.
        """
        accumulator, ranks = self.accumulator, self.reducer.ranks

        # Average the gradients over the ranks, and take fp16's scale off.
        is_reduced = self.reducer.has_fixed_order or (ranks.size > 1 and not is_idle)
        parameters = accumulator.parameters() if is_reduced else []
        unused = self.reducer.average_gradients(parameters) if parameters else []
        scale, terms = self._unscale(due), self.log.take_window()

        # The host waits for the device only to check for non-finite values, or to share what a hook or closure reads.
        is_guarded = self.guard.policy != "ignore"
        is_checked = bool(self.optimizers) and (is_guarded or bool(self.scaler)) and not self.skips_on_device
        is_read = bool(closure) or self.is_watched or self._has_listener("on_before_update", "on_after_update")
        is_kept = self.history is not None and self.history.wants(moment)
        found = self._gradients(due)
        norms = self._norms(found) if is_checked or is_read or is_kept else {}
        counts = [] if self.skips_on_device else accumulator.counts_on_device()
        waits = is_checked or (is_read and ranks.size > 1) or bool(counts)
        norms_on_host = self._fetch_to_host(norms, scale, terms, counts) if waits else {}

        # Learn from the other ranks how many items are behind the gradients, and what their losses were.
        pending = [0 if self.skips_on_device else accumulator.pending_items[managed.name] for managed in due]
        reports = ranks.exchange(
            _Report(
                pending,
                0 if self.skips_on_device else accumulator.window_items,
                unused,
                terms if waits else {},
                payload,
            )
        )
        if unused:
            gradients.drop_unused(parameters, [report.unused for report in reports])
            found = self._gradients(due)
        items = [sum(counts) for counts in zip(*(report.items for report in reports), strict=True)]
        if waits and ranks.size > 1:
            terms = means.joined(report.terms for report in reports)
        losses = self.log.losses_in(terms)
        loss_is_finite = not (waits and has_bad_loss(losses))
        if waits:
            self.log.add_window(terms, counts=loss_is_finite or not (is_guarded and is_checked))
        else:
            self.log.add_unread_window(terms)

        # Describe the update. A due optimizer without a gradient has no part in it, unless the module is a plain one.
        ready = []
        for managed, count in zip(due, items, strict=True):
            managed.count_due()
            values = found[managed]
            if values and (count or self.skips_on_device):
                ready.append(_Ready(managed, values, accumulator.mean_factor(count or 1), norms.get(managed)))
            elif self.plain_hooks:
                ready.append(_Ready(managed, values, 1, norms.get(managed)))
        update = Update(
            step=moment.step,
            status="applied",
            optimizers=tuple(one.managed.name for one in ready),
            num_items=sum(report.window_items for report in reports[:: ranks.copies]),
            ends_epoch=moment.ends_epoch,
            _losses=losses,
            _norms={
                one.managed.name: (norms_on_host.get(one.managed, one.norm), 1 / one.factor)
                for one in ready
                if one.norm is not None
            },
        )

        # Apply it or drop it.
        if is_checked and not (all(map(math.isfinite, norms_on_host.values())) and (loss_is_finite or not is_guarded)):
            update = self._reject(update, due, loss_is_finite)
        elif self.skips_on_device:
            update = self._apply_unless_nonfinite(update, ready, moment, terms)
        elif ready:
            update = self._apply(update, ready, moment, closure)
        for managed in due:
            if update.status == "applied" and managed.name not in update.optimizers:
                managed.times_idle += 1
                self.schedules.after_step(managed, is_idle=True)
        if self.plain_hooks and update.status == "applied":
            accumulator.spend(due, will_be_dropped=not self.plain_hooks.zeroes)
        else:
            accumulator.clear(due)
        accumulator.begin_window(())
        return UpdateResult(update, [report.payload for report in reports], items, scale, 1, waits)

    def end_update(self, phases: Sequence[UpdateResult], moment: Moment) -> UpdateResult:
        """Do what happens once for an update, however many phases have stepped."""
        result = phases[0]
        if len(phases) > 1:
            scale = next((phase.scale for phase in phases if phase.scale is not None), None)
            items = [count for phase in phases for count in phase.items]
            update, is_read = joined([phase.update for phase in phases]), all(phase.is_read for phase in phases)
            result = phases[-1]._replace(update=update, items=items, scale=scale, is_read=is_read)
        if self.history:
            self.history.add(result.update, moment, is_read=result.is_read)
        if result.update.stepped and result.update.status == "applied":
            self.guard.accept()
        if self.scaler is not None and (scale := result.scale) is not None:
            self.scaler.update()
            if len(result.items) < len(self.optimizers):
                self.accumulator.rescale_pending(self.scaler.scale(torch.ones_like(scale)) / scale)
        self.accumulator.begin_window(result.items)
        if moment.is_logging_step or moment.ends_epoch:
            self.guard.report_skips_on_device()
        if moment.is_logging_step:
            self.log.write_row(self.gauges())
        return result

    def _has_listener(self, *hooks: str) -> bool:
        return self.hooks is not None and bool(self.hooks.listeners(*hooks))

    def _unscale(self, due: Sequence[ManagedOptimizer]) -> Tensor | None:
        """Take fp16's scale off the gradients, and return it if there were any."""
        if self.scaler is None:
            return None
        found = [(managed, values) for managed, values in self._gradients(due).items() if values]
        if not found:
            return None
        scale = self.scaler.scale(torch.ones((), device=found[0][1][0].device))  # get_scale() would wait.
        for managed, _ in found:
            self.scaler.unscale_(managed.optimizer)
        return scale

    def _gradients(self, optimizers: Sequence[ManagedOptimizer]) -> dict[ManagedOptimizer, list[Tensor]]:
        return {managed: gradients.local_gradients(managed.parameters) for managed in optimizers}

    def _norms(self, found: dict[ManagedOptimizer, list[Tensor]]) -> dict[ManagedOptimizer, Tensor]:
        return {managed: self.reducer.norm(managed.parameters, values) for managed, values in found.items() if values}

    def _fetch_to_host(
        self, norms: dict[ManagedOptimizer, Tensor], scale: Tensor | None, terms: Terms, counts: list[Tensor]
    ) -> dict[ManagedOptimizer, float]:
        """Bring these values to the host. This is the update's one wait for the device."""
        tensors = list(norms.values())
        if scale is not None:
            tensors.append(scale)
        values = means.fetch([terms], tensors + counts)
        if counts:
            self.accumulator.take_counts(values[len(tensors) :])
            del values[len(tensors) :]
        if scale is not None:
            self.loss_scale = values.pop()
        return dict(zip(norms, values, strict=True))

    def _apply(self, update: Update, ready: list[_Ready], moment: Moment, closure: StepWithClosure | None) -> Update:
        """Turn the gradients into means, let the hooks see them, and then clip and step each optimizer."""
        for one in ready:
            gradients.multiply(one.gradients, one.factor)
        # Every hook comes before any step, so that each sees all gradients and all weights of this update.
        may_have_changed = self._has_listener("on_before_optimizer_step", "on_before_update")
        if self.hooks and may_have_changed:
            update = self._ask_hooks(self.hooks, update, [one.managed for one in ready], moment)
            if update.status == "skipped":
                return update
        if closure:  # It must find the other optimizers' weights where their gradients were taken.
            ready = sorted(ready, key=lambda one: not one.managed.takes_closure)
        for managed, values, factor, norm in ready:
            if may_have_changed:
                values = gradients.local_gradients(managed.parameters)
            is_norm_current = norm is not None and factor == 1 and not may_have_changed
            rng.seed_on(self.trainer.strategy.root_device, rng.derive_seed(moment.seed, "optimizer", managed.name))
            self.clip(managed, values, norm if is_norm_current else None)
            if not (closure and managed.takes_closure):
                self.step_optimizer(managed, None)
            elif problem := closure(managed, _loss_of(update, managed)):
                self.guard.reject(update, problem)
                return dataclasses.replace(update, status="skipped")
            managed.steps_completed += 1
            self.schedules.after_step(managed)
        return update

    def step_optimizer(self, managed: ManagedOptimizer, closure: Callable[[], Any] | None) -> None:
        if self.plain_hooks:
            self.plain_hooks.step(managed.optimizer, closure)
        elif closure:
            managed.optimizer.step(closure)
        else:
            managed.optimizer.step()

    def _ask_hooks(self, hooks: Hooks, update: Update, stepping: list[ManagedOptimizer], moment: Moment) -> Update:
        """Call the two hooks that come before a step. They may change the gradients, or turn the update down."""
        is_read = self.is_watched or self._has_listener("on_before_update", "on_after_update")
        for managed in stepping:
            hooks.call("on_before_optimizer_step", (moment.seed, managed.name), managed.optimizer)
        if is_read and hooks.has_listener("on_before_optimizer_step"):
            norms = {managed.name: (norm, 1) for managed, norm in self._norms(self._gradients(stepping)).items()}
            update = dataclasses.replace(update, _norms=norms)
        if not hooks.has_listener("on_before_update"):
            return update
        reasons: list[str] = []
        hooks.call("on_before_update", (moment.seed, update.optimizers), dataclasses.replace(update, _reasons=reasons))
        reasons = [reason for theirs in self.reducer.ranks.exchange(reasons) for reason in theirs]
        if not reasons:
            return update
        # A slower optimizer has the same batches in its pending gradient.
        self.accumulator.clear(one for one in self.optimizers if None in update._losses or one.name in update._losses)
        self.guard.skip(update, f"was turned down by a callback ({'; '.join(dict.fromkeys(reasons))})")
        return dataclasses.replace(update, status="skipped")

    def _apply_unless_nonfinite(self, update: Update, ready: list[_Ready], moment: Moment, terms: Terms) -> Update:
        """Step the only optimizer, and let the device skip the step if it is not finite.

        This uses `found_inf`, the flag that fused kernels take for fp16's overflows, so the host never waits.
        """
        (managed,) = self.optimizers
        if not (values := gradients.local_gradients(managed.parameters)):
            return update
        items = values[0].new_zeros((), dtype=means.widest_float(values[0]))
        items += self.accumulator.pending_items[managed.name]
        for own in self.log.losses_in(terms).values():
            for loss, weight in own:  # A loss that is not finite makes the count NaN, and so reaches all ranks.
                items += torch.where(items.new_zeros(()) + weight > 0, 0 * loss, 0)
        self.reducer.ranks.add_up(items)  # Counts add up exactly, so the order of the ranks does not matter.
        is_finite = self.reducer.norm(managed.parameters, values).isfinite() & items.isfinite()
        self.guard.skip_unless(is_finite)
        for own in terms.values():
            own[:] = [Term(value, weight * is_finite) for value, weight in own]
        ready = [one._replace(factor=(self.reducer.divisor / items).float()) for one in ready]
        with lightning.overriding(managed.optimizer, found_inf=(~is_finite | (items == 0)).float(), grad_scale=None):
            return self._apply(update, ready, moment, None)

    def clip(self, managed: ManagedOptimizer, values: list[Tensor], norm: Tensor | None) -> None:
        """Clip an optimizer's gradient `values` as its settings say. `norm` is theirs, if it is known already."""
        if self.plain_hooks and self.plain_hooks.clips:
            self.plain_hooks.clip(managed.optimizer)
            return
        limit, algorithm = managed.clipping(self.trainer)
        if not (values and limit > 0):
            return
        if algorithm == "norm":
            norm = self.reducer.norm(managed.parameters, values) if norm is None else norm
            gradients.clip_by_norm(values, limit, norm)
        else:
            gradients.clip_by_value(values, limit)

    def _reject(self, update: Update, due: Sequence[ManagedOptimizer], loss_is_finite: bool) -> Update:
        """Drop an update that is not finite: as an overflow of fp16, or else as the guard's policy says."""
        # A slower optimizer that has caught the same values would otherwise spoil a later update as well.
        others = self._norms(self._gradients([managed for managed in self.optimizers if managed not in due]))
        self.accumulator.clear(managed for managed, norm in others.items() if not norm.isfinite())
        is_overflow = loss_is_finite and self.loss_scale is not None and self.loss_scale > 1
        if is_overflow or self.guard.policy == "ignore":
            return dataclasses.replace(update, status="overflow")
        self.guard.reject(update, "gradient" if loss_is_finite else "loss")
        return dataclasses.replace(update, status="skipped")

    def gauges(self) -> dict[str, float]:
        """Return what is logged as it stands, and not as a mean. All ranks must call this."""
        values = {name: lr for managed in self.optimizers for name, lr in managed.named_lrs().items()}
        if (norm := self.latest_norm()) is not None:
            values["grad_norm"] = norm
        if self.loss_scale is not None:
            values["loss_scale"] = self.loss_scale
        if self.guard.skipped:
            values["skipped_updates"] = self.guard.skipped
        return values

    def latest_norm(self) -> float | None:
        """Return the gradient norm of the latest update that was applied. All ranks must call this."""
        if self.history is None:
            return None
        self.history.read(also=self.log.unread)
        return self.history.grad_norm

    def state_dict(self) -> UpdaterState:
        """Return what all ranks share between two updates, without torch's own states. All ranks must call this."""
        return {
            "optimizers": [one.state_dict() | {"schedule": self.schedules.state_of(one)} for one in self.optimizers],
            "schedules": self.schedules.state_dict(),
            "guard": self.guard.state_dict(),
            "grad_norm": self.latest_norm(),
            "log": self.log.state_dict(),
            "loss_scale": self.loss_scale,
            "is_summed": self.reducer.has_fixed_order,
        }

    def load_state_dict(self, state: UpdaterState, *, keep_config: bool) -> list[str]:
        """Restore the state, after torch has loaded its own.

        Unless `keep_config`, the saved settings replace this run's, and those that differed are returned.
        """
        records = {record["name"]: record for record in state["optimizers"]}
        changes = [change for one in self.optimizers for change in one.load_state_dict(records[one.name], keep_config)]
        self.schedules.load_state_dict(state["schedules"], records, keep_config=keep_config)
        self.guard.load_state_dict(state["guard"])
        self.log.load_state_dict(state["log"])
        self.loss_scale = state["loss_scale"]
        if self.history:
            self.history.grad_norm = state.get("grad_norm")
        return changes


def _loss_of(update: Update, managed: ManagedOptimizer) -> float:
    loss = update.loss
    assert loss is not None
    return loss[managed.name] if isinstance(loss, dict) else loss
