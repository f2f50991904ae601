"""When a run saves, what it keeps, and when it stops."""

import dataclasses
import time
from datetime import timedelta
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from fulmen._support import files, lightning, messages
from fulmen.checkpoint import folder, writer
from fulmen.checkpoint import format as checkpoint_format
from fulmen.engine.engine import Engine, running_engine
from fulmen.engine.recording.monitor import is_gain, read_monitor, require_mode, scalar_metrics
from fulmen.engine.wiring.driver import is_real_validation
from fulmen.run import signals
from fulmen.run.metrics_file import MetricsFile
from fulmen.run.options import Options
from fulmen.run.record import Record, timer_of


class Keeper(Checkpoint):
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
        _, training = running_engine(module)
        self._is_owed = self._is_best = self._is_out_of_patience = False
        self._last_save = time.monotonic()
        self._started = self._last_save - self.record.seconds
        training.news = self._news
        self._stop.listen(trainer)
        for logger in trainer.loggers:
            if isinstance(logger, MetricsFile):
                logger.rewind(self.record.last_row)

    def _news(self) -> tuple[int, bool]:
        every = self.options.save_every
        is_time = isinstance(every, timedelta) and time.monotonic() - self._last_save >= every.total_seconds()
        return self._stop.number, is_time

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        engine, training = running_engine(module)
        if not training.latest_news:
            return
        number = max(number for number, _ in training.latest_news)
        if number and not self._run_ends_here(trainer):
            lightning.write_pending_row(trainer)
            self._save_and_leave(trainer, engine, number)
        every = self.options.save_every
        self._is_owed |= training.latest_news[0][1] or (isinstance(every, int) and trainer.global_step % every == 0)
        if self._is_owed and not (
            self._epoch_end_follows(trainer, engine) or lightning.validation_is_scheduled(trainer)
        ):
            self._save(trainer, engine)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        if not is_real_validation(trainer):
            return
        engine, _ = running_engine(module)
        monitor = self.options.monitor
        if monitor and not engine.moments.is_extra and engine.moments.is_read_after_validation(monitor):
            self._judge(trainer, engine, monitor)
        is_wanted = self._is_owed or self._is_best or engine.wants_checkpoint
        if is_wanted and not self._epoch_end_follows(trainer, engine):
            self._save(trainer, engine)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        engine, _ = running_engine(module)
        if engine.position is None:
            raise ValueError("train: the data gave no batch.")
        monitor, is_whole = self.options.monitor, engine.position.epoch_is_closed
        if monitor and is_whole and engine.moments.is_read_after_epoch(monitor, trainer):
            self._judge(trainer, engine, monitor)
        self._note_progress(trainer, engine)
        self.record.stop_reason = self._stop_reason(trainer)
        if number := max(engine.ranks.exchange(self._stop.number)):
            self._save_and_leave(trainer, engine, number)
        self._save(trainer, engine)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._flush(trainer)
        if self.record.monitor and self.record.best_name is None and not lightning.is_fast_dev_run(trainer):
            messages.warn(f"The run ended without a finite {self.record.monitor!r}, so the last weights are final.")

    def on_save_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint_format.part_to_fill(checkpoint)["run"] = dataclasses.asdict(self.record)

    def _judge(self, trainer: Trainer, engine: Engine, monitor: str) -> None:
        record, score = self.record, read_monitor(trainer, engine.ranks, monitor, "the run")
        self._adopt_monitor()
        if is_gain(score, record.best_score, record.mode):
            record.best_score, record.best_metrics, record.checks_without_gain = score, scalar_metrics(trainer), 0
            self._is_best = True
        else:
            record.checks_without_gain += 1
            if record.checks_without_gain >= self.limits["patience"]:
                trainer.should_stop = self._is_out_of_patience = True

    def _run_ends_here(self, trainer: Trainer) -> bool:
        """Lightning would not resume at `max_steps` to do the validation that is still owed there."""
        return trainer.global_step >= self.limits["max_steps"] or lightning.is_stopping(trainer)

    def _epoch_end_follows(self, trainer: Trainer, engine: Engine) -> bool:
        return bool(engine.position and engine.position.is_last_batch) or self._run_ends_here(trainer)

    def _stop_reason(self, trainer: Trainer) -> str | None:
        if reached := self.record.limit_reached(self.limits):
            return reached
        if not lightning.is_stopping(trainer):
            return None
        timer = timer_of(trainer)
        is_out_of_time = timer is not None and (timer.time_remaining() or 0) <= 0
        return "early_stopping" if self._is_out_of_patience else "max_time" if is_out_of_time else "callback"

    def _note_progress(self, trainer: Trainer, engine: Engine) -> None:
        record, position = self.record, engine.position
        assert position is not None
        record.epochs_completed, record.steps_completed = position.epoch + position.epoch_is_closed, trainer.global_step
        record.skipped_updates, record.optimizer_rows = engine.module.skipped_updates, engine.optimizer_rows
        record.seconds, record.last_metrics = time.monotonic() - self._started, scalar_metrics(trainer)
        record.last_row = position.logger_step - position.ends_window(trainer)

    def _save(self, trainer: Trainer, engine: Engine) -> None:
        record, keep_last = self.record, self.options.keep_last
        self._note_progress(trainer, engine)
        if lightning.is_fast_dev_run(trainer):
            return
        self._saves += 1
        if self._saves == 2:  # Early, and at no cost: this save would wait for the first one anyway.
            self._flush(trainer)
            folder.read_outline(self.options.checkpoints / record.kept[-1])
        name = folder.name_for(trainer.current_epoch, trainer.global_step, taken=record.damaged)
        record.kept = [*(kept for kept in record.kept if kept != name), name][-(keep_last or 0) :]
        record.best_name = name if self._is_best else record.best_name
        self._is_owed = self._is_best = engine.wants_checkpoint = False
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

    def _save_and_leave(self, trainer: Trainer, engine: Engine, number: int) -> None:
        self._save(trainer, engine)
        self._flush(trainer)
        signals.leave(trainer, number)
