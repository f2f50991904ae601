"""When a run saves, what it keeps, and when it stops."""

import dataclasses
import time
from datetime import timedelta
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from fulmen._support import files, lightning, messages
from fulmen._support.monitor import BestScore, require_mode, scalar_metrics
from fulmen.checkpoint import folder, writer
from fulmen.checkpoint import format as checkpoint_format
from fulmen.engine.engine import engine_of, training_of
from fulmen.engine.training import Training
from fulmen.run import signals
from fulmen.run.metrics_file import MetricsFile
from fulmen.run.options import Options
from fulmen.run.record import Record, timer_of


class RunCheckpointer(Checkpoint):
    """A `Checkpoint`, so that Lightning calls it after every other callback and adds no saver of its own."""

    def __init__(self, options: Options, record: Record, limits: dict[str, float]) -> None:
        self.options = options
        self.record = record
        self.limits = limits
        self.dirpath = str(options.checkpoints)
        self._stop = signals.StopRequest()
        self._is_owed = False  # A save that waits for the validation or epoch's end that follows at once.
        self._is_best = False
        self._mode: str | None = None
        self._saves = 0
        self._is_out_of_patience = False
        self._started = self._last_save = 0.0

    @property
    def best_model_path(self) -> str:
        """For `trainer.test(ckpt_path="best")`."""
        name = self.record.best_name or next(reversed(self.record.kept), None)
        return str(self.options.checkpoints / name) if name else ""

    @best_model_path.setter
    def best_model_path(self, _path: str) -> None:
        """Lightning sets it when spawned ranks return. `fit` reads the whole record from their last checkpoint."""

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        record, monitor = self.record, self.options.monitor
        if stage != "fit":
            return
        self._mode = monitor and require_mode(module, monitor, self.options.mode)
        if monitor and monitor.startswith("val_") and not trainer.enable_validation:
            raise ValueError(f"monitor: {monitor!r} is never logged, because the run has no validation data.")
        if not (monitor and record.best_name):  # Otherwise at its first reading, so that a typo costs nothing.
            self._adopt_monitor()
        trainer.should_stop |= bool(trainer.ckpt_path and record.reason_to_stay_finished(self.limits))
        record.limits, record.stop_reason = self.limits, None

    def _adopt_monitor(self) -> None:
        record = self.record
        if (record.monitor, record.mode) != (self.options.monitor, self._mode):
            if record.best_name:
                messages.warn(f"The run watched {record.monitor!r} so far. Its best score and patience start afresh.")
            record.best_score, record.best_name, record.best_metrics, record.checks_without_gain = None, None, {}, 0
        record.monitor, record.mode = self.options.monitor, self._mode

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._is_owed = self._is_best = self._is_out_of_patience = False
        self._last_save = time.monotonic()
        self._started = self._last_save - self.record.seconds
        engine_of(module).settings.sync_payload = self._sync_payload
        self._stop.listen(trainer)
        for logger in trainer.loggers:
            if isinstance(logger, MetricsFile):
                logger.rewind(self.record.last_row)

    def _sync_payload(self) -> tuple[int, bool]:
        """The signal that this rank has received, and whether its clock says that it is time to save."""
        every = self.options.save_every
        is_time = isinstance(every, timedelta) and time.monotonic() - self._last_save >= every.total_seconds()
        return self._stop.number, is_time

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: object) -> None:
        training = training_of(module)
        if training.result is None:
            return
        numbers, is_time = zip(*(payload for _, payload in training.result.sync_payloads), strict=True)
        if max(numbers) and not self._run_ends_here(trainer):
            lightning.write_pending_row(trainer)
            self._save_and_leave(training, max(numbers))
        every = self.options.save_every
        self._is_owed |= is_time[0] or (isinstance(every, int) and trainer.global_step % every == 0)
        self._is_owed |= training.take_checkpoint_request(ask_ranks=False)
        if self._is_owed and not (self._epoch_end_follows(training) or lightning.validation_is_scheduled(trainer)):
            self._save(training)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        if not lightning.is_validating_in_fit(trainer):
            return
        training = training_of(module)
        self._judge(training)
        self._is_owed |= training.take_checkpoint_request(ask_ranks=True)
        if (self._is_owed or self._is_best) and not self._epoch_end_follows(training):
            self._save(training)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        training = training_of(module)
        if training.position is None:
            raise ValueError("train: the data gave no batch.")
        self._judge(training)
        self._note_progress(training)
        self.record.stop_reason = self._stop_reason(trainer)
        training.take_checkpoint_request(ask_ranks=True)  # This save serves it.
        if number := max(training.ranks.exchange(self._stop.number)):
            self._save_and_leave(training, number)
        self._save(training)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._flush(trainer)
        if self.record.monitor and self.record.best_name is None and not lightning.is_fast_dev_run(trainer):
            messages.warn(f"The run ended without a finite {self.record.monitor!r}, so the last weights are final.")

    def on_save_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint_format.part_to_fill(checkpoint)["run"] = dataclasses.asdict(self.record)

    def _judge(self, training: Training) -> None:
        record, monitor = self.record, self.options.monitor
        if not monitor or (score := training.monitors.read(monitor, "the run")) is None:
            return
        self._adopt_monitor()
        best = BestScore(record.best_score, record.checks_without_gain)
        if best.update(score, record.mode):
            record.best_metrics, self._is_best = scalar_metrics(training.trainer), True
        elif best.is_out_of_patience(self.limits["patience"]):
            training.trainer.should_stop = self._is_out_of_patience = True
        record.best_score, record.checks_without_gain = best.score, best.checks_without_gain

    def _run_ends_here(self, trainer: Trainer) -> bool:
        """Lightning would not resume at `max_steps` to do the validation that is still owed there."""
        return trainer.global_step >= self.limits["max_steps"] or lightning.is_stopping(trainer)

    def _epoch_end_follows(self, training: Training) -> bool:
        return bool(training.position and training.position.is_last_batch) or self._run_ends_here(training.trainer)

    def _stop_reason(self, trainer: Trainer) -> str | None:
        if reached := self.record.limit_reached(self.limits):
            return reached
        if not lightning.is_stopping(trainer):
            return None
        timer = timer_of(trainer)
        is_out_of_time = timer is not None and (timer.time_remaining() or 0) <= 0
        return "early_stopping" if self._is_out_of_patience else "max_time" if is_out_of_time else "callback"

    def _note_progress(self, training: Training) -> None:
        record, position, trainer = self.record, training.position, training.trainer
        assert position is not None
        record.epochs_completed, record.steps_completed = position.epoch + position.epoch_is_closed, trainer.global_step
        record.skipped_updates, record.optimizer_rows = training.loop.guard.skipped, training.optimizer_rows
        record.seconds, record.last_metrics = time.monotonic() - self._started, scalar_metrics(trainer)
        record.last_row = position.logger_step - position.ends_window(trainer)

    def _save(self, training: Training) -> None:
        record, keep_last, trainer = self.record, self.options.keep_last, training.trainer
        self._note_progress(training)
        if lightning.is_fast_dev_run(trainer):
            return
        self._saves += 1
        if self._saves == 2:  # Early, and at no cost: this save would wait for the first one anyway.
            self._flush(trainer)
            folder.read_outline(self.options.checkpoints / record.kept[-1])
        name = folder.name_for(trainer.current_epoch, trainer.global_step, taken=record.damaged)
        record.kept = [*(kept for kept in record.kept if kept != name), name][-(keep_last or 0) :]
        record.best_name = name if self._is_best else record.best_name
        self._is_owed = self._is_best = False
        self._write(trainer, name)
        self._last_save = time.monotonic()
        # By what is there, so that a kill between a write and a removal leaves nothing for good.
        for path in folder.oldest_first(self.options.checkpoints) if keep_last and trainer.is_global_zero else ():
            if path.name not in (*record.kept, *record.damaged, record.best_name):
                trainer.strategy.remove_checkpoint(path)

    def _write(self, trainer: Trainer, name: str) -> None:
        target = self.options.checkpoints / name
        if not lightning.saves_shards(trainer.strategy):
            trainer.save_checkpoint(target, weights_only=False)
            return
        trainer.save_checkpoint(files.partial_path(target), weights_only=False)  # Shards bypass the writer.
        if trainer.is_global_zero:
            files.commit(files.partial_path(target), target)

    def _flush(self, trainer: Trainer) -> None:
        writer.flush(trainer.strategy.checkpoint_io)
        trainer.strategy.barrier()

    def _save_and_leave(self, training: Training, number: int) -> None:
        self._save(training)
        self._flush(training.trainer)
        signals.leave(training.trainer, number)
