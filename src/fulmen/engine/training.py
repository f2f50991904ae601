"""One `fit`: the model's loop, the callbacks' loops, and where the run stands."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from lightning.pytorch.utilities.types import LRSchedulerConfig

from fulmen._support import lightning, messages, rng
from fulmen.checkpoint import format as checkpoint_format
from fulmen.checkpoint.weights import is_callback_owned
from fulmen.data.batch_loader import BatchLoader
from fulmen.engine.algorithms.evaluation import evaluate, evaluate_passes
from fulmen.engine.algorithms.runner import WindowRunner
from fulmen.engine.algorithms.support import check_support
from fulmen.engine.base import ModuleBase
from fulmen.engine.forward.micro_batches import MicroBatchers
from fulmen.engine.forward.output import StepOutput
from fulmen.engine.forward.rollback import Rollback
from fulmen.engine.inspection import Inspector
from fulmen.engine.optimization import table
from fulmen.engine.optimization.accumulator import Accumulator
from fulmen.engine.optimization.assembly import unowned_parameters
from fulmen.engine.optimization.evaluation_weights import EvaluationWeights
from fulmen.engine.optimization.guard import NonFiniteGuard
from fulmen.engine.optimization.hooks import LoopHooks
from fulmen.engine.optimization.loop import Forward, OptimizationLoop
from fulmen.engine.optimization.lr_schedules import LRSchedules
from fulmen.engine.optimization.optimizer import ManagedOptimizer
from fulmen.engine.optimization.timing import BatchInfo, RunLength
from fulmen.engine.optimization.updater import Updater, UpdateResult
from fulmen.engine.parallel.strategies import in_order, reducer_for
from fulmen.engine.passes import conditions
from fulmen.engine.passes.buffers import PassBuffers
from fulmen.engine.passes.conditions import PassPlan
from fulmen.engine.passes.runner import PassRunner
from fulmen.engine.recording.callback_log import CallbackLog
from fulmen.engine.recording.monitor import MonitorTracker
from fulmen.engine.recording.train_log import TrainLog
from fulmen.engine.requests import Requests
from fulmen.engine.resume import per_rank
from fulmen.engine.resume.extra_state import ExtraState
from fulmen.engine.resume.held_window import HeldWindow
from fulmen.engine.resume.position import (
    Position,
    go_to,
    is_last_batch,
    prepare_loader,
    resumable_loader,
    set_epoch,
    training_loaders,
)
from fulmen.engine.resume.random_state import RandomState
from fulmen.engine.resume.shown_values import ShownValues
from fulmen.engine.settings import RunSettings


class Training:
    def __init__(
        self,
        module: ModuleBase,
        optimizers: Sequence[ManagedOptimizer],
        batchers: MicroBatchers,
        callback_log: CallbackLog,
        settings: RunSettings,
    ) -> None:
        self.module, self.trainer, self.ranks = module, module.trainer, batchers.ranks
        self.optimizers = optimizers
        self.settings = settings
        self.monitors = MonitorTracker(self.trainer, self.ranks)
        self.random_state = RandomState(self.trainer)
        self.position: Position | None = None
        self.batch: BatchInfo | None = None  # The current one, once it has been trained on.
        self.result: UpdateResult | None = None  # Of the update that the current batch ended with.
        self.has_started = False
        self._batchers, self._batcher = batchers, batchers["fit"]
        self.shown = ShownValues(module)
        extra = ExtraState(module, self._is_between_updates)
        self._parts = (self.monitors, self.random_state, batchers, callback_log, self.shown, extra)
        self._hooks = LoopHooks(self.trainer)
        self.plan = plan = PassPlan.of(self.trainer)
        self._reducer = in_order(reducer_for(module, self.ranks, self._hooks), optimizers, plan)
        self._buffers = plan and PassBuffers(module, self.ranks, plan.passes)
        self.requests = Requests(self.ranks)
        self._unowned = unowned_parameters(module, optimizers)
        self._validates = self._has_split = self.is_mid_batch = self._epoch_has_batch = False
        self._logged_early: set[str] = set()  # By the latest validation, before its callbacks.
        self._clock: lightning.ValidationClock | None = None
        self._inspector = Inspector(module, optimizers, self._unowned, self.ranks)
        check_support(module, optimizers)
        self.evaluation_weights = EvaluationWeights(module, optimizers)
        self._build_loop()  # A tuner may train before `start`.

    def _build_loop(self) -> None:
        module, trainer, optimizers = self.module, self.trainer, self.optimizers
        for managed in optimizers:
            managed.reset()
        self.run_length = RunLength(trainer, optimizers)
        schedules = LRSchedules(module, optimizers, self.run_length, self._scheduler_configs)
        accumulator, guard = Accumulator(optimizers, self._reducer), NonFiniteGuard(module.on_nonfinite, module)
        names, taken = [managed.name for managed in optimizers], self._batchers.user_log.names
        log = TrainLog(trainer, self.ranks, module.metrics.of("fit"), names, taken=taken, in_passes=bool(self.plan))
        self.loop = OptimizationLoop(Updater(trainer, accumulator, guard, schedules, self._hooks, trainer.scaler), log)
        self._loops = [self.loop]
        self.runner = WindowRunner(self.loop, self._batcher, self._inspector.after_backward, self._buffers)
        self._held_window = HeldWindow(self.runner)
        self._note_transfers(True)
        self.batch = self.result = None

    def _note_transfers(self, is_needed: bool) -> None:
        vars(self.module).update(_notes_transfer_random=is_needed, _transfer_random=None)

    def _scheduler_configs(self) -> list[LRSchedulerConfig]:
        return self.trainer.lr_scheduler_configs

    def _is_between_updates(self) -> bool:
        return self.loop.updater.accumulator.batches_pending > 0

    def add_loop(self, loop: OptimizationLoop) -> None:
        self._loops.append(loop)

    def start(self, checkpoint: dict[str, Any] | None) -> None:
        """Called when Lightning has loaded the weights, optimizers and loop counters, and the run's length is known."""
        self._build_loop()
        self._hooks.refresh()
        self._validates = lightning.has_validation_data(self.trainer)
        self._inspector.at_start()
        if self.plan:
            conditions.check_conditions(self.plan, self.module, self.ranks)
            if isinstance(loader := resumable_loader(self.trainer), BatchLoader):  # For the first hooks.
                rng.seed_on(self.module.device, rng.derive_seed(loader.batching.seed, "start"))
        self._batcher.has_several_loaders = len(training_loaders(self.trainer)) > 1
        self._clock = lightning.ValidationClock(self.trainer) if self.trainer.val_check_batch is None else None
        if saved := checkpoint_format.own_part(checkpoint or {}).get("training"):
            self.load_state_dict(saved)
        elif checkpoint and checkpoint_format.KEY not in checkpoint:
            self._go_on_from_plain_module()
        else:
            self.loop.schedules.start(None)
        for managed in self.optimizers if checkpoint else ():
            managed.keep_state_with_parameters()
        self.evaluation_weights.start(checkpoint_format.own_part(checkpoint or {}))
        self.has_started = True
        if self.settings.run_dir and isinstance(loader := resumable_loader(self.trainer), BatchLoader):
            # A plain loader's batches are seeded one by one.
            self.random_state.keep_from_hooks(loader.batching.seed, 0 if self.plan else self.trainer.global_rank)
            self.random_state.before_hooks("start")
        if not lightning.is_fast_dev_run(self.trainer):
            self.loop.schedules.warn_of_endless_warmups()
        self.optimizer_rows = table.describe(self.optimizers, self.trainer)
        if self.optimizers:
            messages.info("Optimizers\n" + table.render(self.optimizer_rows))

    # A batch

    def begin_batch(self) -> None:
        self.batch = self.result = None
        self._epoch_has_batch = True
        self.random_state.refresh()
        if self.random_state.guards_batches:
            self.random_state.before_hooks("batch start")

    def train_on(self, data: Any, batch_idx: int, is_filler: bool, passes: PassRunner | None) -> StepOutput:
        trainer, loop = self.trainer, self.loop
        if self.is_mid_batch:
            raise ValueError(
                "training_step calls super().training_step twice for one batch, which would count as two batches. "
                "Join both losses in forward."
            )
        self.is_mid_batch = True
        if not self.has_started:  # A tuner.
            self.evaluation_weights.train()
        self._inspector.before_batch()
        if self.settings.frozen:
            self.settings.frozen.keep_originals()
        self.random_state.before_step()
        step, ends_epoch = trainer.global_step, is_last_batch(trainer, batch_idx)
        due = loop.due(batch_idx + 1, ends_epoch)
        self.batch = BatchInfo(
            step, batch_idx + 1, ends_epoch, due is not None and lightning.logs_at(trainer, step + 1)
        )
        output = None
        if passes:
            output = self._run_passes(passes)
        elif self._learns():
            self.runner.run_batch(data, batch_idx, is_filler, ends_window=due is not None)
        else:
            output = loop.run_batch(
                lambda _: evaluate(self._batcher, self.ranks, data, batch_idx, is_filler), update_follows=False
            )
        if due is not None:
            self._update(due, self.batch)
        if self._buffers:
            self._buffers.share()
        if ends_epoch:
            loop.schedules.after_epoch(trainer.current_epoch + 1)
        return output or self.runner.last_output()

    def _run_passes(self, passes: PassRunner) -> StepOutput | None:
        conditions.refuse_accumulation(self.trainer)  # A callback may have set it since the start.
        if not self._learns():

            def record(forward: Callable[[], StepOutput]) -> Any:
                return self.loop.run_batch(lambda _: forward(), update_follows=False)

            return evaluate_passes(self._batcher, passes, record, self.loop.add_term, self._buffers)
        self.runner.run_passes(passes)
        if self._reducer.has_fixed_order and self._batcher.recovers and self._batcher.size and not self._has_split:
            self._has_split, size = True, self._batcher.size
            cause = f"micro_batch_size='auto' has split the passes on one rank. Set it to {size} for all."
            messages.warn_from_this_rank(conditions.broken(cause))
        return None

    def _learns(self) -> bool:
        return bool(self.optimizers) and not lightning.skips_backward(self.trainer)

    def _update(self, due: Sequence[ManagedOptimizer], batch: BatchInfo) -> None:
        finish = self.runner.finish if self._learns() else self.loop.finish_window
        self.result = finish(due, batch, self.requests.payload(self.settings.sync_payload()))
        if any(payload.has_sigterm for payload in self.result.sync_payloads):
            lightning.pass_on_sigterm(self.trainer)
        for parameter in self._unowned:
            parameter.grad = None
        lightning.count_global_step(self.trainer)

    def train_beside(self, loop: OptimizationLoop, forwards: Iterable[Forward]) -> None:
        """The current batch or its passes, for a callback's loop. Its rows are logged on the model's logging steps."""
        if (batch := self.batch) is None:
            return
        due = loop.due(batch.batches_done, batch.ends_epoch)
        for forward in forwards:
            loop.run_batch(forward, update_follows=due is not None)
        if due is not None:
            loop.finish_window(due, batch)
        elif batch.is_logging_step:
            loop.log.write_row(self.ranks.exchange(loop.log.row_totals()), loop.gauges())
        if batch.ends_epoch:
            loop.schedules.after_epoch(self.trainer.current_epoch + 1)

    def end_batch(self, data: object, batch_idx: int) -> None:
        self.position = Position.after(self.trainer, batch_idx, self.position)
        if self._clock:
            if every := self.settings.validate_every:
                self.position.is_timed_validation = self.result is not None and self.trainer.global_step % every == 0
            else:
                self.position.is_timed_validation = self.ranks.exchange(self._clock.is_due())[0]
            self._clock.decide(self.position.is_timed_validation)
        if self.random_state.guards_batches:
            self.random_state.before_hooks("batch end")
        if data is None:  # Lightning passes over such a batch, without `begin_batch`.
            self.batch = self.result = None
            if self.position.is_last_batch:
                self._close_windows(self.position)
        elif self.batch is None:
            raise ValueError(
                f"{type(self.module).__name__}.training_step trains nothing unless it calls super().training_step. "
                "Put its code in forward(self, batch, stage)."
            )
        elif self.result:
            if not self.plan:  # Passes have shared their buffers.
                self._inspector.after_update()
                self._reducer.after_update()
            if self.runner.holds_batches:
                self._held_window.after_update(self.position)
            if not self.module.moves_batches_plainly:
                self._note_transfers(self.runner.holds_batches)

    def _close_windows(self, position: Position) -> None:
        """For an epoch that ends unannounced, as when a loader overstates its length."""
        step, batch = self.trainer.global_step, BatchInfo(self.trainer.global_step, position.batches_done, True, False)
        if self.loop.has_open_window():
            self.batch = batch = batch._replace(is_logging_step=lightning.logs_at(self.trainer, step + 1))
            self._update(self.optimizers, batch)
            self._held_window.after_update(position)
            position.awaits_validation = True  # Any that has come saw earlier weights.
        for loop in self._loops:
            if loop is not self.loop and loop.has_open_window():
                loop.finish_window(loop.optimizers, batch)
            loop.schedules.after_epoch(self.trainer.current_epoch + 1)

    def protect_random_state(self) -> None:
        """Lightning opens the validation loader, which draws a seed, before any validation hook."""
        if self._validates and self.position and lightning.validation_may_follow(self.trainer):
            self.random_state.set_aside()

    # An epoch, and validation

    def begin_epoch(self) -> None:
        self._epoch_has_batch = self._batchers.user_log.is_epoch_partial = False
        self.random_state.before_hooks("epoch start")
        self._inspector.begin_epoch()
        self.shown.begin_epoch()
        set_epoch(self.trainer)
        for loop in self._loops:
            loop.log.begin_epoch()

    def end_epoch(self) -> None:
        trainer, position = self.trainer, self.position
        was_stopped = trainer.should_stop or trainer.global_step == trainer.max_steps
        if not (self._epoch_has_batch or was_stopped or (position and position.epoch == trainer.current_epoch)):
            raise ValueError(
                f"train: the data gave no batch in epoch {trainer.current_epoch}. A generator can be read only once: "
                "pass something whose __iter__ starts again. With drop_last, check the batch size."
            )
        if position is None:
            return
        self.random_state.before_hooks("epoch end")
        if not (position.is_last_batch or was_stopped):
            self._close_windows(position)
        position.epoch_is_closed = self.monitors.epoch_is_whole = position.is_last_batch or not was_stopped
        for loop in self._loops:
            loop.log.end_epoch(loop.gauges())
        if position.epoch_is_closed and trainer.current_epoch == self.run_length.first_epoch:
            self._warn_of_idle_optimizers()

    def _warn_of_idle_optimizers(self) -> None:
        may_sit_out = self.loop.guard.skipped or self.loop.updater.scaler or self.module._phases
        if may_sit_out or lightning.is_fast_dev_run(self.trainer):
            return
        for managed in self.optimizers:
            if not managed.steps_completed and any(parameter.requires_grad for parameter in managed.parameters):
                messages.warn(f"Optimizer {managed.name} got no gradient in the whole first epoch.")

    def show_epoch_so_far(self, *, with_metrics: bool) -> None:
        for loop in self._loops:
            loop.log.show_epoch_so_far(loop.gauges(), with_metrics=with_metrics)

    def begin_validation(self, until_it_ends: contextlib.ExitStack) -> None:
        if self.ranks.size > 1 and self._is_between_updates():  # The window goes on with each rank's own buffers.
            own = Rollback(self.module, layers=lambda name: not is_callback_owned(name), spares_constants=True)
            own.remember()
            until_it_ends.callback(self._reducer.keep_buffers)
            until_it_ends.callback(own.restore)
        self._reducer.share_buffers()
        self.show_epoch_so_far(with_metrics=True)
        self.monitors.begin_validation()

    def end_validation(self) -> None:
        if self.position:
            self.position.awaits_validation = False
            self._logged_early = self.monitors.note_validation_values()
            self.report_to_plateaus(self._logged_early.__contains__)

    def after_validation_callbacks(self) -> None:
        if self.position:
            self.monitors.note_validation_values()
            self.report_to_plateaus(lambda monitor: monitor not in self._logged_early)

    def report_to_plateaus(self, is_ready: Callable[[str], bool] = bool) -> None:
        for loop in self._loops:
            loop.schedules.report_to_plateaus(self.monitors, is_ready)

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        """A collective."""
        loader, position = resumable_loader(self.trainer), self.position
        state: dict[str, Any] = {
            "position": position and dataclasses.asdict(position),
            "data": loader.position_after(position.batches_done) if loader is not None and position else None,
        }
        if self.plan:
            state["passes"] = {"batch_size": self.plan.batch_size, **conditions.arithmetic_of(self.module.device)}
        for part in (self.loop, self.run_length, self._held_window, *self._parts):
            state |= part.state_dict()
        return per_rank.gather(state, self.ranks)

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        state = per_rank.scatter(saved, self.loop.accumulator)
        for part in (self.run_length, *self._parts):
            part.load_state_dict(state)
        before, now = len(saved["ranks"]), self.ranks.size
        changes = [] if before == now else [f"{before} rank(s) and now has {now}"]
        if self.plan and "passes" in state:
            changes = conditions.changes_since(state, self.plan, self.module.device, self.settings.report_change)
        if state["position"]:
            self.position = Position(**{"all_have_epoch": False, **state["position"]})
            self._batchers.user_log.is_epoch_partial = not self.position.epoch_is_closed
            changes += prepare_loader(self.trainer, self.position, state["data"], self.run_length.first_epoch)
        if not self._held_window.load_state_dict(state, self.position, is_same_split=not changes):
            self.settings.report_change(
                "The checkpoint is from between two updates, and the batches since the last one cannot be read "
                "again as they were. Later phases, closures and a GlobalLoss leave them out of this one update. "
                "Save at updates, or resume on the same ranks with fulmen.fit or fulmen.DataModule."
            )
        if self.position:
            if self._clock:
                self._clock.decide(self.position.is_timed_validation and self.position.awaits_validation)
            go_to(self.trainer, self.position, state["data"])
        if changes:
            is_exact = getattr(resumable_loader(self.trainer), "seeks_by_sample", False)
            place = "the same sample" if is_exact else "about the same place, so this epoch may repeat or skip samples"
            self.settings.report_change(
                f"The run had {'; it had '.join(changes)}. It goes on from {place}, and will not match an unbroken "
                "run bit for bit."
            )
        self.load_loop(self.loop, state)
        if self._is_between_updates():
            self._reducer.keep_buffers()
        else:  # A sanity check may have used up the wrapper's first broadcast.
            self._reducer.share_buffers()

    def _go_on_from_plain_module(self) -> None:
        """Its checkpoint has only Lightning's count of steps."""
        self.run_length.first_epoch = 0
        for managed in self.optimizers:
            managed.times_due = managed.steps_completed = self.trainer.global_step // managed.frequency
            if managed.entry:
                self.loop.schedules.resume(managed, {})

    def load_loop(self, loop: OptimizationLoop, state: dict[str, Any]) -> None:
        if changes := loop.load_state_dict(state, self.position, self.settings.keep_config):
            self.settings.report_change(
                f"optim differs from the checkpoint's, and the run goes on with the checkpoint's: {'; '.join(changes)}."
                " To take the new settings, use fulmen.fit(..., resume_hparams='config')."
            )

    def close(self) -> None:
        self._reducer.close()
        self._note_transfers(False)
