"""This file holds the training loop: epochs, windows, hooks and validation, in the order in which they happen.

A window is the batches of one update. The run validates, saves and stops only between two windows.
"""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from fulmen._support import lightning, rng
from fulmen._support.config import limit
from fulmen.engine.batch import Batch
from fulmen.engine.checkpointer import RankStatus
from fulmen.engine.collecting import Collecting
from fulmen.engine.diagnosis.incidents import Incidents
from fulmen.engine.epoch_hooks import EpochHooks
from fulmen.engine.forward.delivery import passes_of
from fulmen.engine.logging import epoch_values
from fulmen.engine.manual_step import ManualStep
from fulmen.engine.optimization.timing import UpdateSchedule
from fulmen.engine.optimization.update import Moment, Update
from fulmen.engine.state import State
from fulmen.engine.step import Step
from fulmen.engine.time_limit import TimeLimit
from fulmen.engine.training import Training
from fulmen.engine.validation_schedule import ValidationSchedule
from fulmen.engine.window import Window


class FitLoop:
    """`FitLoop` runs in place of Lightning's fit loop.

    Lightning keeps the devices, the loggers and the evaluation loops.
    """

    def __init__(self, training: Training, checkpoint: dict[str, Any] | None, undo: contextlib.ExitStack) -> None:
        """`undo` is closed when the loop has ended."""
        self.training = training
        self.module, self.trainer, self.hooks = training.module, training.trainer, training.hooks
        self.progress, self.data, self.checkpointer = training.progress, training.data, training.checkpointer
        self.examiner = training.examiner
        self.step = ManualStep(training) if training.adapter.is_manual else Step(training)
        self.incidents = Incidents(training)
        training.updater.guard.examine = self.incidents.examine
        self.epoch_hooks = EpochHooks(training)
        self.state = State(training, self.epoch_hooks, checkpoint)
        self.collecting = Collecting(training, self.mark_window_start_in_full)
        self.validation = ValidationSchedule(self.trainer, training.run.settings.validate_every)
        self.time_limit = TimeLimit(self.trainer, undo)
        self.outputs: dict[str, Any] | None = None  # What forward has returned for the latest batch.
        self.has_updated = self.has_validated = False  # In this process.
        self._in_training_step = lightning.InTrainingStep(self.trainer, as_manual=not training.adapter.is_plain)
        self._statuses: list[RankStatus] = []  # What the ranks have told each other at the latest update.

    def run(self) -> None:
        if not self.restore():
            return
        self.begin_training()
        while not self.is_done():
            self.begin_epoch()
            self.validate_if_pending()
            for window in self.windows():
                if self.train_on(window):
                    self.checkpointer.after_update(self._statuses)  # It may save, and leave if a signal has come.
                    self.validate_if_pending()
                elif self.progress.has_other_length:  # The data has ended right after the latest update.
                    self.validate_if_pending()
            self.end_epoch()
        self.end_training()

    def restore(self) -> bool:
        """Take up where a checkpoint has left the run, if there is one, and say whether anything is left to do."""
        self.examiner.see_numbers()
        self.state.restore_position()
        has_work = self.has_work()
        if not (has_work or (self.examiner.has_evidence and self.data.has_batches())):
            return False
        if self.validation.allows(self.progress.epoch) or not has_work:
            with self.data.within_the_run():
                lightning.set_up_validation_data(self.trainer)
        self.examiner.see_data()
        self.state.restore()
        if not self.is_done():
            self.state.refuse_lost_attributes()
        if has_work and self.data.has_batches():
            self.data.refuse_inexact_resume()
            self.collecting.serve(self.data.loader)
        self.examiner.see_restored()
        return has_work

    def has_work(self) -> bool:
        return not self.is_done() or self.training.run.settings.owes_end_hooks

    def is_done(self) -> bool:
        has_epochs_left = self.progress.epoch < limit(self.trainer.max_epochs)
        return self.is_stopping() or not (has_epochs_left and self.data.has_batches())

    def is_stopping(self) -> bool:
        """Say whether the run ends before its next window."""
        return self.progress.step >= limit(self.trainer.max_steps) or self.is_told_to_stop()

    def is_told_to_stop(self) -> bool:
        """Say whether `should_stop` is set. It waits for `min_epochs` and `min_steps`."""
        trainer, progress = self.trainer, self.progress
        if not trainer.should_stop:
            return False
        return progress.epoch >= (trainer.min_epochs or 0) and progress.step >= (trainer.min_steps or 0)

    def begin_training(self) -> None:
        self.training.announce()
        with self.state.around_start_hooks():
            self.hooks.call_with_newcomers("on_train_start", (self.training.seed,))
        self.trainer.strategy.on_train_start()
        self.training.adapter.callbacks_modules.unclaimed.clear()  # They belong to weights that will now change.
        self.validation.restart_clock()

    def end_training(self) -> None:
        self.training.evaluation_weights.eval()
        lightning.write_logger_step(self.trainer, self.progress.logger_step - 1)  # Values logged now join the last row.
        self.hooks.call("on_train_end", (self.training.seed,))
        self.training.run.callback_log.flush(self.trainer)
        self.trainer.strategy.on_train_end()
        lightning.write_logger_step(self.trainer, self.progress.logger_step)

    # An epoch

    def begin_epoch(self) -> None:
        training, progress = self.training, self.progress
        lightning.write_logger_step(self.trainer, progress.logger_step)
        self.data.begin_epoch()
        training.inspector.begin_epoch()
        if progress.epoch_stage == "new":
            training.shown.begin_epoch()
            for updater in training.updaters:
                updater.log.begin_epoch()
            self.epoch_hooks.call_start()
            progress.epoch_stage = "training"
        else:  # The run resumes within this epoch.
            self.epoch_hooks.repeat_start()
        training.follow_data()
        self.state.begin_epoch()
        progress.write_to(self.trainer)
        lightning.write_logger_step(self.trainer, progress.logger_step - 1)  # A pending validation joins the last row.

    def windows(self) -> Iterator[Window]:
        """Yield the epoch's windows from the current position on, until the data ends or the run stops."""
        training, progress = self.training, self.progress
        self.collecting.serve(self.data.loader)
        with contextlib.closing(self.data.batches()) as batches:
            while progress.epoch_stage == "training" and not self.is_stopping():
                for updater in training.updaters:
                    updater.schedules.follow_accumulation()
                schedule = UpdateSchedule.of(self.trainer, training.optimizers)
                self.state.mark_window_start(schedule)
                seed = rng.derive_seed(training.seed, "step", progress.step)
                yield Window(progress.step, seed, batches, schedule, progress.logger_step)

    def mark_window_start_in_full(self) -> None:
        self.state.mark_window_start(UpdateSchedule.of(self.trainer, self.training.optimizers), in_full=True)

    def end_epoch(self) -> None:
        """End the epoch. If the run stops within it, the hooks are called all the same, and `progress` stays there."""
        training, trainer, epoch = self.training, self.trainer, self.progress.epoch
        is_whole = training.monitors.epoch_is_whole = self.progress.epoch_stage == "trained"
        lightning.end_train_batches(trainer)
        training.carried_sums.finish_epoch()
        epoch_values.join_over_ranks(trainer, training.ranks)
        for updater in training.updaters:
            updater.log.end_epoch(updater.gauges())
        if is_whole:
            self.data.note_real_length()
            self.progress.begin_next_epoch()

        calls: dict[str, tuple[object, ...]] = {"on_train_epoch_end": ()}
        if is_whole and not trainer.enable_validation:
            calls = {"on_metrics": (), **calls}
        self.epoch_hooks.call_end(calls, epoch, "all but monitors")
        training.follow_data()
        training.run.callback_log.flush(trainer)
        training.report_to_plateaus()
        self.epoch_hooks.call_end(calls, epoch, "monitors")

        lightning.log_train_epoch(trainer)
        if self.is_done():
            training.updater.guard.require_most_applied(self.progress.step)
        self.checkpointer.after_epoch()
        lightning.forget_train_epoch(trainer)
        lightning.write_epochs(trainer, finished=epoch + 1, is_open=False)

    # A window

    def train_on(self, window: Window) -> bool:
        """Train on a window's batches, and say whether that has made an update."""
        for batch in window:
            if not self.begin_batch(window, batch):
                break
            with self._in_training_step:
                self.step.run_batch(window, batch)
                update = self.update(window) if batch.ends_window else None
            self.end_batch(batch, update)
            if update:
                return True
        return self.end_data_early(window)

    def begin_batch(self, window: Window, batch: Batch) -> bool:
        """Move the batch to the device and call its start hooks. It returns False if they skip the epoch's rest."""
        training, trainer = self.training, self.trainer
        lightning.write_logger_step(trainer, self.progress.logger_step)
        lightning.write_is_last_batch(trainer, batch.ends_epoch)
        if self.examiner.is_watching:
            self.examiner.see_batch(batch)
        delivery = self.data.transfer(batch)
        lightning.write_batches(trainer, batch.index + 1, self.progress.total_batches + window.length)
        lightning.begin_train_batch(trainer, batch.data)
        training.run.batch, training.last_batch = batch, (self.progress.epoch, window.step, batch.index)
        training.moment = self._moment(window, is_update=batch.ends_window)
        if batch.data is not None:
            place = (batch.seed, 0 if batch.is_in_passes else training.run.data_rank)
            response = self.hooks.call("on_train_batch_start", place, batch.data, batch.index)
            trainer.strategy.on_train_batch_start(batch.data, batch.index)
            if response == -1:
                return False
        batch.passes = passes_of(batch, delivery, training.run.data_rank)
        training.before_batch(batch)
        self.incidents.hold(window, batch)
        return True

    def update(self, window: Window) -> Update:
        """Step the optimizers that are due, and move `progress` past the window."""
        training, progress = self.training, self.progress
        mine = RankStatus(
            training.run.requests.wants_checkpoint,
            self.checkpointer.stop_signal,
            self.checkpointer.seconds_since_save,
            time.monotonic() - self.validation.last_time,
            self.time_limit.is_up(),
        )
        self.incidents.before_update()
        result = self.step.finish(window, training.moment, mine)
        if self.examiner.is_watching:
            self.examiner.see_update(result.update, self.step.losses if isinstance(self.step, ManualStep) else ())
        self._statuses = list(result.payloads)
        self.time_limit.is_up_on_first_rank = self._statuses[0].is_time_up
        if result.update.status == "skipped":
            self.state.forget_metrics_of_window()
        self.state.end_window()
        progress.advance(window.length, window.position, result.steps)
        lightning.write_global_step(self.trainer, progress.step)
        seconds = self._statuses[0].seconds_since_validation  # Rank 0's clock decides for all.
        progress.is_time_to_validate = self.validation.is_time(seconds)
        training.updater.schedules.after_update(progress.batches_done)
        if window.ends_epoch:
            progress.epoch_stage = "trained"
            training.updater.schedules.after_epoch(progress.epoch + 1)
        return result.update

    def end_batch(self, batch: Batch, update: Update | None) -> None:
        """Call the batch's end hooks: those of the callbacks, then those of the savers, and last the module's."""
        training, place = self.training, (batch.seed,)
        self.outputs = self.step.take_outputs(batch)
        arguments = (self.outputs, batch.data, batch.index)
        calls: dict[str, tuple[object, ...]] = {"on_train_batch_end": arguments}
        if update:
            calls = {"on_after_update": (update,), **calls}
        self.hooks.call_together(calls, place, "all but savers")
        if update:
            training.show_values_to_savers()
        self.hooks.call_together(calls, place, "savers")
        self.hooks.call("on_train_batch_end", place, *arguments, audience="module")
        lightning.end_train_batch(self.trainer, writes_row=update is not None)
        training.run.batch = None
        if update:
            self.end_update()

    def end_update(self) -> None:
        self.step.end_update()
        self.incidents.release()
        self.has_updated = True
        if not self.validation.is_pending(self.progress):
            self.training.report_after_window()

    def end_data_early(self, window: Window) -> bool:
        """End an epoch whose last batch was not known to be the last, and say whether that has made an update.

        That happens when a loader overstates its length, or `on_train_batch_start` returns -1.
        """
        training, progress = self.training, self.progress
        if not (window.length or progress.batches_done):
            raise ValueError(
                f"train: the data gave no batch in epoch {progress.epoch}. A generator can be read only once: "
                "pass something whose __iter__ starts again. With drop_last, check the batch size."
            )
        window.cut_short()
        lightning.write_is_last_batch(self.trainer, True)
        training.run.batch, update = None, None
        has_update = training.updater.has_open_window()
        training.moment = self._moment(window, is_update=has_update)
        if has_update:
            lightning.write_logger_step(self.trainer, progress.logger_step)
            with self._in_training_step:
                update = self.update(window)
            self.step.take_outputs(None)
        else:
            self.state.end_window()
            self.incidents.release()
            progress.pass_over(window.length, window.position)
            progress.epoch_stage = "trained"
            lightning.write_logger_step(self.trainer, progress.logger_step - 1)
            training.updater.schedules.after_epoch(progress.epoch + 1)
        training.end_callbacks_epoch_early()
        if update:
            self.hooks.call_together({"on_after_update": (update,)}, (window.seed,), "callbacks")
            self.end_update()
        return has_update

    def _moment(self, window: Window, *, is_update: bool) -> Moment:
        is_logging_step = is_update and lightning.logs_at(self.trainer, self.progress.logger_step + 1)
        return Moment(window.step, window.seed, window.ends_epoch, is_logging_step, self.progress.logger_step)

    # Validation

    def validate_if_pending(self) -> None:
        """Validate if the schedule says so, or, as Lightning does, if the run has just been told to stop."""
        progress = self.progress
        if self.validation.is_pending(progress):
            self.validate(counts=True)
        elif self.is_told_to_stop() and not progress.is_validated and self.validation.allows(progress.epoch):
            self.validate(counts=False)

    def validate(self, *, counts: bool, is_final: bool = False) -> None:
        """Run Lightning's validation loop. Only one that `counts` steers plateaus, patience and listeners.

        The checkpointer is not told of one that `is_final`, which it has asked for itself.
        """
        training = self.training
        training.flags.note()  # During the validation, all layers are in eval mode.
        with lightning.validating(self.trainer) as run_validation:
            training.show_epoch_so_far(with_metrics=True)
            self.state.mark_validation_start()
            training.monitors.begin_validation(counts=counts)
            training.run.until_evaluation_ends.enter_context(training.evaluation_weights.applied())
            run_validation(self._end_validation)
            training.flags.note()
            if counts:
                training.report_after_window()
            if not is_final:
                self.checkpointer.after_validation()
        self.validation.restart_clock()

    def _end_validation(self) -> None:
        """Call `on_validation_end`, in place of Lightning's validation loop."""
        training, place = self.training, (self.training.seed, self.progress.step)
        training.run.end_evaluation()
        self.state.end_window()
        self.progress.is_validated = self.has_validated = True
        logged_so_far = training.monitors.note_validation_values()
        training.report_to_plateaus(lambda monitor: monitor in logged_so_far)

        calls: dict[str, tuple[object, ...]] = {"on_validation_end": ()}
        if training.monitors.validation_counts:
            calls = {"on_metrics": (), **calls}
        self.hooks.call_together(calls, place, "all but savers")
        training.run.callback_log.flush(self.trainer)
        training.monitors.note_validation_values()
        training.report_to_plateaus(lambda monitor: monitor not in logged_so_far)
        self.hooks.call_together(calls, place, "savers")
        self.hooks.call("on_validation_end", place, audience="module")
