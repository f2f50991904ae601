"""This file decides when a run saves, which weights are its best, and when it stops. `saving.py` does the saving."""

import math
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar

from fulmen._support import lightning, messages
from fulmen._support.monitor import has_trained_minimum, require_mode
from fulmen.data.datamodule import DataModule
from fulmen.data.rounds import RoundLoader
from fulmen.engine.checkpointer import RankStatus
from fulmen.engine.engine import engine_of, loop_of
from fulmen.engine.examiner import Examiner
from fulmen.engine.fit_loop import FitLoop
from fulmen.engine.logging import mlflow
from fulmen.run import final_validation, signals
from fulmen.run.folder import RunFolder
from fulmen.run.limits import timer_of
from fulmen.run.saving import Saver

_SECONDS_BETWEEN_STATUSES = 10
_SECONDS_WORTH_SAVING = 60  # With more training than this unsaved, a run saves before it validates.


class RunCheckpointer(Checkpoint):
    """`RunCheckpointer` serves as the loop's `Checkpointer` in a run with a folder.

    It is also a `Checkpoint` callback, so that it hears of validation batches and Lightning adds no saver of its own.
    """

    _loop: FitLoop  # Each fit sets these two when training starts.
    _saver: Saver

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self._stop = signals.StopRequest()
        self._is_best = self._is_out_of_patience = self._is_validating = False
        self._mode: str | None = None
        self._shared_batches: float = 0  # How many batches of this validation every rank still has.
        self._started = self._last_save = 0.0

    @property
    def dirpath(self) -> str:
        return str(self.folder.options.checkpoints)

    @property
    def best_model_path(self) -> str:
        """The checkpoint that `trainer.test(ckpt_path="best")` loads."""
        name = self.folder.record.final_name() or next(reversed(self.folder.record.kept), None)
        return str(self.folder.options.checkpoints / name) if name else ""

    @best_model_path.setter
    def best_model_path(self, _path: str) -> None:
        """Ignore what Lightning sets when spawned ranks return. `fit` reads the record from their last checkpoint."""

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        engine, options, monitor = engine_of(module), self.folder.options, self.folder.options.monitor
        engine.until_run_ends.enter_context(self._stop.listening(trainer))
        engine.run.checkpointer = self
        self._mode = require_mode(module, monitor, options.mode) if monitor else None
        if monitor and monitor.startswith("val_") and not trainer.enable_validation:
            raise ValueError(f"monitor: {monitor!r} is never logged, because the run has no validation data.")
        if options.validate_every and not trainer.enable_validation:
            raise ValueError("validate_every: the run has no validation data. Give it some, or leave this out.")
        if not (monitor and self.folder.record.best_name):  # Otherwise at its first reading, so a typo costs nothing.
            self._adopt_monitor()

    def _adopt_monitor(self) -> None:
        self.folder.record.watch(self.folder.options.monitor, self._mode)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._loop = loop_of(module)
        self._is_best = self._is_out_of_patience = self._is_validating = self._stop.leaves_at_once = False
        self._last_save = time.monotonic()
        self._started = self._last_save - self.folder.record.seconds
        self._saver = Saver(self.folder, trainer, self._loop.training.ranks)
        self._leave_if_signalled(module, saves=False)

    @property
    def _examiner(self) -> Examiner:
        return self._loop.examiner

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._saver.flush()
        record = self.folder.record
        if record.monitor and record.final_name() is None and not self.folder.is_trial:
            messages.warn(f"The run ended without a finite {record.monitor!r}, so the last weights are final.")

    def on_save_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self.folder.record.save_into(checkpoint)

    def __getstate__(self) -> dict[str, object]:
        """Leave out what belongs to one fit. A process group cannot be pickled."""
        return {name: value for name, value in vars(self).items() if name not in ("_saver", "_loop")}

    # What the loop calls, on all ranks

    @property
    def stop_signal(self) -> int:
        return self._stop.number

    @property
    def seconds_since_save(self) -> float:
        return time.monotonic() - self._last_save

    def after_update(self, statuses: Sequence[RankStatus]) -> None:
        """Leave if a rank has had a signal, and save if that is due. Rank 0's clock decides for all."""
        loop, seconds = self._loop, statuses[0].seconds_since_save
        self._update_status()
        if loop.progress.step == 1:
            self._refuse_unread_monitor()
        is_wanted = loop.training.run.requests.take(statuses) or self._is_save_due(seconds)
        if self._has_just_done_min_steps():
            self._stop_if_out_of_patience()
        if loop.is_stopping():
            return  # The epoch's end follows, and saves.
        if number := max(status.stop_signal for status in statuses):
            self._leave(loop.module, number, saves=True)
        epoch_end_follows = loop.progress.epoch_stage == "trained" and not loop.validation.is_pending(loop.progress)
        has_much_to_lose = seconds >= _SECONDS_WORTH_SAVING and self._validation_is_near()
        if (is_wanted and not epoch_end_follows) or has_much_to_lose:
            self._save()

    def after_validation(self) -> None:
        loop, self._is_validating = self._loop, False
        self._judge()
        if loop.progress.epoch_stage != "trained" or self._watches_validation():  # Else a new reading follows.
            self._stop_if_out_of_patience()
        is_wanted = loop.training.run.requests.take()
        epoch_end_follows = loop.progress.epoch_stage == "trained" or loop.is_stopping()
        if (is_wanted or self._is_best) and not epoch_end_follows:
            self._save()

    def after_epoch(self) -> None:
        training, record = self._loop.training, self.folder.record
        self._judge()
        self._stop_if_out_of_patience()
        if self._is_best:  # These are the same weights, now with the epoch's values too.
            record.note_best_metrics(training.shown.of_this_epoch())
        self._examiner.confirm()
        self._note_progress()
        reason = self._stop_reason()
        number = max(training.ranks.exchange(self._stop.number))
        if reason:
            metrics = final_validation.last_metrics(self._loop, self.folder.options)
            record.note_end(reason, metrics, self._score_of_last_weights(metrics))
        training.run.requests.take()  # This save serves it.
        if number:
            self._leave(training.module, number, saves=True)
        self._save()
        if reason:
            self._examiner.note_end()

    def before_failure(self) -> None:
        if self._loop.progress.step > self.folder.record.steps_completed and not self.folder.is_unconfirmed:
            self._save()
            self._saver.flush()

    def _refuse_unread_monitor(self) -> None:
        """Refuse a value from training as the monitor of `Rollouts` whose epoch never ends. Only that end reads it."""
        loop, monitor = self._loop, self.folder.options.monitor
        is_endless = isinstance(loop.data.loader, RoundLoader) and math.isinf(loop.trainer.num_training_batches)
        if is_endless and monitor in loop.trainer.callback_metrics and not self._watches_validation():
            raise ValueError(
                f"monitor: {monitor!r} is read at the end of each epoch, and these Rollouts have no epochs. Pass "
                "steps_per_epoch to the DataModule, or monitor a value that validation logs."
            )

    def _update_status(self) -> None:
        record, status, loop = self.folder.record, self.folder.status, self._loop
        if record.first_loss is None:
            record.note_first_loss(loop.outputs.get("loss") if loop.outputs else None)
        if status and status.is_older_than(_SECONDS_BETWEEN_STATUSES):
            last = record.last_metrics | loop.training.shown.of_this_epoch()
            status.update(step=loop.progress.step, seconds=time.monotonic() - self._started, last=last)

    def _is_save_due(self, seconds_since_save: float) -> bool:
        every = self.folder.options.save_every
        if isinstance(every, timedelta):
            return seconds_since_save >= every.total_seconds()
        return self._loop.progress.has_passed_multiple_of(every)

    def _validation_is_near(self) -> bool:
        """Say whether a validation comes before the next chance to save. The run's last weights always get one."""
        loop, progress, limits = self._loop, self._loop.progress, self.folder.limits
        ends_run = progress.epoch_stage == "trained" and progress.epoch + 1 >= limits["max_epochs"]
        is_last_chance = ends_run or progress.step + 1 == limits["max_steps"]
        return loop.trainer.enable_validation and (is_last_chance or loop.validation.is_pending(progress))

    # During a validation

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        """Count the batches that all ranks have, because only at those can they agree on a signal."""
        if trainer.state.fn != "fit":
            return
        if not trainer.sanity_checking and self._may_swap_weights():
            self._shared_batches = 0
            return
        self._is_validating = not trainer.sanity_checking
        counts = trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches
        totals = engine_of(module).run.ranks.exchange(sum(counts))
        is_even = len(totals) == 1 or isinstance(lightning.datamodule_of(trainer), DataModule)
        self._shared_batches = min(totals) if is_even or math.isfinite(max(totals)) else 0

    def _may_swap_weights(self) -> bool:
        """Say whether a hook may put other weights in for a validation. Nothing can then be saved until it ends."""
        training = self._loop.training
        owners = [one.owner for one in training.hooks.listeners("on_validation_start", "on_validation_epoch_start")]
        if training.adapter.is_plain:
            return not all(type(one).__module__.startswith("fulmen.") or isinstance(one, ProgressBar) for one in owners)
        return any(type(one).__name__.endswith("WeightAveraging") for one in owners)

    def on_validation_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        """Leave at a signal, unless this validation ends the run. A resumed run would not start just to repeat it."""
        if trainer.state.fn != "fit" or self._shared_batches <= 0:
            return
        if trainer.sanity_checking or not self._loop.is_stopping():
            self._shared_batches -= 1
            self._leave_if_signalled(pl_module, saves=not trainer.sanity_checking)

    def save_after_failure(self, trainer: Trainer, module: LightningModule) -> None:
        """Save if a validation has raised, since training's state is whole then.

        With several ranks nothing is saved, because a save would wait for the others.
        """
        was_validating, self._is_validating = self._is_validating, False
        if (
            was_validating
            and trainer.world_size == 1
            and not (self._loop.is_stopping() or self._loop.progress.is_validated)
        ):
            self._save()

    # Judging, saving and leaving

    def _judge(self) -> None:
        """Read the monitored value if it is new, and note a new best."""
        training, record, monitor = self._loop.training, self.folder.record, self.folder.options.monitor
        if not monitor or (score := training.monitors.read(monitor, "the run")) is None:
            return
        self._adopt_monitor()
        if record.judge(score):
            self._is_best = True
            record.note_best_metrics(training.shown.of_this_epoch())

    def _watches_validation(self) -> bool:
        monitor = self.folder.options.monitor
        return monitor is not None and self._loop.training.monitors.is_from_validation(monitor)

    def _has_just_done_min_steps(self) -> bool:
        """Say whether this update has reached `min_steps`, with no validation or end of an epoch to judge it."""
        loop, progress, least = self._loop, self._loop.progress, self._loop.trainer.min_steps
        if not (least and progress.has_passed_multiple_of(least)):
            return False
        return progress.epoch_stage != "trained" and not loop.validation.is_pending(progress)

    def _stop_if_out_of_patience(self) -> None:
        """Ask for a stop only when it can be had at once, since the score may recover before the run's minimum."""
        trainer, record = self._loop.trainer, self.folder.record
        is_judged = (record.monitor, record.mode) == (self.folder.options.monitor, self._mode)
        if is_judged and record.is_out_of_patience() and has_trained_minimum(trainer, self._loop.progress.epoch):
            trainer.should_stop = self._is_out_of_patience = True

    def _score_of_last_weights(self, metrics: dict[str, float]) -> float | None:
        training, monitor = self._loop.training, self.folder.options.monitor
        if not (monitor and training.monitors.is_from_validation(monitor) and monitor in metrics):
            return None
        self._adopt_monitor()
        return training.ranks.mean(metrics[monitor])

    def _stop_reason(self) -> str | None:
        if reached := self.folder.record.limit_reached(self.folder.limits):
            return reached
        if not self._loop.is_told_to_stop():
            return None
        if self._is_out_of_patience:
            return "early_stopping"
        timer = timer_of(self._loop.trainer)
        return "max_time" if timer is not None and (timer.time_remaining() or 0) <= 0 else "callback"

    def _note_progress(self) -> None:
        training, progress = self._loop.training, self._loop.progress
        self.folder.record.note_progress(
            epochs=progress.epoch,
            steps=progress.step,
            skipped_updates=training.updater.guard.skipped,
            seconds=time.monotonic() - self._started,
            metrics=training.shown.of_this_epoch(),
            optimizer_rows=training.optimizer_rows,
            last_row=progress.logger_step - 1,
            own_rows=max((getattr(logger, "rows_with_own_step", 0) for logger in training.trainer.loggers), default=0),
        )

    def _save(self) -> None:
        self._examiner.confirm()
        self._note_progress()
        self._loop.training.updater.latest_norm()  # The journal must have every update that the checkpoint has.
        self._loop.training.journal.flush()
        self._saver.save(is_best=self._is_best)
        if self.folder.record.kept:
            self._examiner.note_save(self.folder.record.kept[-1])
        self._is_best, self._last_save = False, time.monotonic()

    def _leave_if_signalled(self, module: LightningModule, *, saves: bool) -> None:
        if number := max(engine_of(module).run.ranks.exchange(self._stop.number)):
            self._leave(module, number, saves=saves)

    def _leave(self, module: LightningModule, number: int, *, saves: bool) -> None:
        run = engine_of(module).run
        if saves:
            run.end_evaluation()  # That brings the live weights back.
            self._save()
            self._saver.flush()
            self._examiner.note_end()
        mlflow.end_as_killed(module.trainer)
        signals.leave(module.trainer, number, run.ranks, has_saved=saves)
