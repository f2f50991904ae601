"""Decides when a run saves, which weights are its best, and when it stops. `saving.py` does the saving."""

import math
import time
from datetime import timedelta
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from fulmen._support import lightning, messages
from fulmen._support.monitor import require_mode
from fulmen.data.datamodule import DataModule
from fulmen.engine.engine import engine_of, training_of
from fulmen.engine.training import Training
from fulmen.run import final_validation, signals
from fulmen.run.folder import RunFolder
from fulmen.run.limits import timer_of
from fulmen.run.saving import Saver

_SECONDS_BETWEEN_STATUSES = 10
_SECONDS_WORTH_SAVING = 60  # With more training than this unsaved, a run saves before it validates.


class RunCheckpointer(Checkpoint):
    """Decides when a run saves and stops.

    It is a `Checkpoint`, so that Lightning calls it after every other callback and adds no saver of its own.
    """

    _saver: Saver  # Each fit makes one when training starts.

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
        engine.settings.sync_payload = self._sync_payload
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
        training = training_of(module)
        self._is_best = self._is_out_of_patience = self._is_validating = self._stop.leaves_at_once = False
        self._last_save = time.monotonic()
        self._started = self._last_save - self.folder.record.seconds
        self._saver = Saver(self.folder, trainer, training.ranks)
        self._leave_if_signalled(training, saves=False)

    def _sync_payload(self) -> tuple[int, float]:
        """Return the signal that this rank has received, and its seconds since the last save."""
        return self._stop.number, time.monotonic() - self._last_save

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, outputs: Any, *_: object) -> None:
        training = training_of(module)
        if training.result is None:
            return
        if self.folder.record.first_loss is None:
            self.folder.record.note_first_loss(outputs.get("loss") if outputs else None)
        if self.folder.status and self.folder.status.is_older_than(_SECONDS_BETWEEN_STATUSES):
            last = self.folder.record.last_metrics | training.shown.of_this_epoch()
            self.folder.status.update(step=trainer.global_step, seconds=time.monotonic() - self._started, last=last)
        numbers, seconds = zip(*(payload.of_the_run for payload in training.result.sync_payloads), strict=True)
        is_wanted, every = training.requests.take_checkpoint_request(training.result), self.folder.options.save_every
        if self._run_ends_here(trainer):
            return  # The epoch's end follows, and saves.
        if max(numbers):
            lightning.write_pending_row(trainer)
            self._leave(training, max(numbers), saves=True)
        if isinstance(every, timedelta):
            is_wanted |= seconds[0] >= every.total_seconds()
        else:
            is_wanted |= every is not None and trainer.global_step % every == 0
        is_last_chance = trainer.global_step + 1 == self.folder.limits["max_steps"]
        if is_wanted and not (self._epoch_end_follows(training) and not lightning.validation_is_scheduled(trainer)):
            self._save(training)
        elif seconds[0] >= _SECONDS_WORTH_SAVING and trainer.enable_validation:
            is_last_epoch = (
                self._epoch_end_follows(training) and trainer.current_epoch + 1 >= self.folder.limits["max_epochs"]
            )
            if is_last_chance or is_last_epoch or lightning.validation_is_scheduled(trainer):
                self._save(training)

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        """Count the batches that all ranks have, because only at those can they agree on a signal."""
        if trainer.state.fn != "fit":
            return
        self._is_validating = not trainer.sanity_checking
        counts = trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches
        totals = training_of(module).ranks.exchange(sum(counts))
        is_even = len(totals) == 1 or isinstance(lightning.datamodule_of(trainer), DataModule)
        self._shared_batches = min(totals) if is_even or math.isfinite(max(totals)) else 0

    def on_validation_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        if trainer.state.fn == "fit" and self._shared_batches > 0 and not self._run_ends_here(trainer):
            self._shared_batches -= 1
            self._leave_if_signalled(training_of(pl_module), saves=not trainer.sanity_checking)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._is_validating = False
        if not lightning.is_validating_in_fit(trainer):
            return
        training = training_of(module)
        self._judge(training)
        is_wanted = training.requests.take_checkpoint_request()
        if (is_wanted or self._is_best) and not self._epoch_end_follows(training):
            self._save(training)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        training, record = training_of(module), self.folder.record
        if training.position is None:
            raise ValueError("train: the data gave no batch.")
        self._judge(training)
        if self._is_best:  # These are the same weights, now with the epoch's values too.
            record.note_best_metrics(training.shown.of_this_epoch())
        self._note_progress(training)
        reason = self._stop_reason(trainer)
        number = max(training.ranks.exchange(self._stop.number))
        if reason:
            metrics = final_validation.last_metrics(training)
            record.note_end(reason, metrics, self._score_of_last_weights(training, metrics))
        training.requests.take_checkpoint_request()  # This save serves it.
        if number:
            self._leave(training, number, saves=True)
        self._save(training)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._saver.flush()
        if self.folder.record.monitor and self.folder.record.final_name() is None and not self.folder.is_trial:
            messages.warn(
                f"The run ended without a finite {self.folder.record.monitor!r}, so the last weights are final."
            )

    def __getstate__(self) -> dict[str, object]:
        """Leave out the saver, whose process group cannot be pickled. The next fit makes another."""
        return {name: value for name, value in vars(self).items() if name != "_saver"}

    def save_after_failure(self, trainer: Trainer, module: LightningModule) -> None:
        """Save if a validation has raised, since training's state is whole then.

        With several ranks nothing is saved, because a save would wait for the others.
        """
        was_validating, self._is_validating = self._is_validating, False
        if was_validating and trainer.world_size == 1 and not self._run_ends_here(trainer):
            training = training_of(module)
            if training.position and training.position.awaits_validation:
                self._save(training)

    def on_save_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self.folder.record.save_into(checkpoint)

    def _judge(self, training: Training) -> None:
        """Read the monitored value if it is new, and note a new best or the end of patience."""
        record, monitor = self.folder.record, self.folder.options.monitor
        if not monitor or (score := training.monitors.read(monitor, "the run")) is None:
            return
        self._adopt_monitor()
        if record.judge(score):
            self._is_best = True
            record.note_best_metrics(training.shown.of_this_epoch())
        elif record.is_out_of_patience():
            training.trainer.should_stop = self._is_out_of_patience = True

    def _score_of_last_weights(self, training: Training, metrics: dict[str, float]) -> float | None:
        monitor = self.folder.options.monitor
        if not (monitor and training.monitors.is_from_validation(monitor) and monitor in metrics):
            return None
        self._adopt_monitor()
        return training.ranks.mean(metrics[monitor])

    def _run_ends_here(self, trainer: Trainer) -> bool:
        """Return whether this update is the last. Lightning would not resume there for a validation that is owed."""
        return trainer.global_step >= self.folder.limits["max_steps"] or lightning.is_stopping(trainer)

    def _epoch_end_follows(self, training: Training) -> bool:
        return bool(training.position and training.position.is_last_batch) or self._run_ends_here(training.trainer)

    def _stop_reason(self, trainer: Trainer) -> str | None:
        if reached := self.folder.record.limit_reached(self.folder.limits):
            return reached
        if not lightning.is_stopping(trainer):
            return None
        timer = timer_of(trainer)
        is_out_of_time = timer is not None and (timer.time_remaining() or 0) <= 0
        return "early_stopping" if self._is_out_of_patience else "max_time" if is_out_of_time else "callback"

    def _note_progress(self, training: Training) -> None:
        position, trainer = training.position, training.trainer
        assert position is not None
        self.folder.record.note_progress(
            epochs=position.epoch + position.epoch_is_closed,
            steps=trainer.global_step,
            skipped_updates=training.loop.guard.skipped,
            seconds=time.monotonic() - self._started,
            metrics=training.shown.of_this_epoch(),
            optimizer_rows=training.optimizer_rows,
            last_row=position.logger_step - position.ends_window(trainer),
            own_rows=max((getattr(logger, "rows_with_own_step", 0) for logger in trainer.loggers), default=0),
        )

    def _save(self, training: Training) -> None:
        self._note_progress(training)
        self._saver.save(is_best=self._is_best)
        self._is_best, self._last_save = False, time.monotonic()

    def _leave_if_signalled(self, training: Training, *, saves: bool) -> None:
        if number := max(training.ranks.exchange(self._stop.number)):
            self._leave(training, number, saves=saves)

    def _leave(self, training: Training, number: int, *, saves: bool) -> None:
        if saves:
            engine_of(training.module).until_evaluation_ends.close()  # The live weights, and training's random state.
            self._save(training)
            self._saver.flush()
        signals.leave(training.trainer, number, training.ranks, has_saved=saves)
