"""When a run saves, which weights are its best, and when it stops."""

import math
import time
from datetime import timedelta
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from fulmen._support import files, lightning, messages
from fulmen._support.monitor import BestScore, require_mode
from fulmen.checkpoint import folder, writer
from fulmen.checkpoint import format as checkpoint_format
from fulmen.checkpoint.names import name_for
from fulmen.checkpoint.snapshot import loadable_settings
from fulmen.data.datamodule import DataModule
from fulmen.engine.engine import engine_of, training_of
from fulmen.engine.training import Training
from fulmen.run import final_validation, retention, signals
from fulmen.run.options import Options
from fulmen.run.status_file import StatusFile
from fulmen.run_folder.record import Record, timer_of

_SECONDS_BETWEEN_STATUSES = 10
_SECONDS_WORTH_SAVING = 60  # With more training than this unsaved, a run saves before it validates.


class RunCheckpointer(Checkpoint):
    """A `Checkpoint`, so that Lightning calls it after every other callback and adds no saver of its own."""

    def __init__(self, options: Options, record: Record, limits: dict[str, float]) -> None:
        self.options = options
        self.record = record
        self.limits = limits
        self.dirpath = str(options.checkpoints)
        self.status: StatusFile | None = None  # On rank 0, while it trains.
        self._stop = signals.StopRequest()
        self._is_best = self._is_out_of_patience = self._is_validating = False
        self._mode: str | None = None
        self._saves = 0
        self._on_disk: list[str] | None = None  # The names of checkpoints, from this fit's first save on.
        self._shared_batches: float = 0  # Of this validation, that every rank has.
        self._nan_at_start: set[str] = set()
        self._started = self._last_save = 0.0

    @property
    def best_model_path(self) -> str:
        """For `trainer.test(ckpt_path="best")`."""
        name = self.record.final_name() or next(reversed(self.record.kept), None)
        return str(self.options.checkpoints / name) if name else ""

    @best_model_path.setter
    def best_model_path(self, _path: str) -> None:
        """Lightning sets it when spawned ranks return. `fit` reads the whole record from their last checkpoint."""

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        record, monitor, engine = self.record, self.options.monitor, engine_of(module) if stage == "fit" else None
        if engine is None:
            return
        engine.until_run_ends.enter_context(self._stop.listening(trainer))
        engine.settings.sync_payload = self._sync_payload
        self._mode = monitor and require_mode(module, monitor, self.options.mode)
        if monitor and monitor.startswith("val_") and not trainer.enable_validation:
            raise ValueError(f"monitor: {monitor!r} is never logged, because the run has no validation data.")
        if self.options.validate_every and not trainer.enable_validation:
            raise ValueError("validate_every: the run has no validation data. Give it some, or leave this out.")
        if not (monitor and record.best_name):  # Otherwise at its first reading, so that a typo costs nothing.
            self._adopt_monitor()
        trainer.should_stop |= bool(trainer.ckpt_path and record.reason_to_stay_finished(self.limits))
        record.limits, record.stop_reason, record.last_score = self.limits, None, None

    def _adopt_monitor(self) -> None:
        record = self.record
        if (record.monitor, record.mode) != (self.options.monitor, self._mode):
            if record.best_name:
                messages.info(f"The best by {record.monitor!r} is kept. Best score and patience start afresh.")
                record.protected = sorted({*record.protected, record.best_name})
            record.best_score, record.best_name, record.best_metrics, record.checks_without_gain = None, None, {}, 0
        record.monitor, record.mode = self.options.monitor, self._mode

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        training = training_of(module)
        self._is_best = self._is_out_of_patience = self._is_validating = self._stop.leaves_at_once = False
        self._last_save, self._on_disk = time.monotonic(), None
        self._started = self._last_save - self.record.seconds
        self._nan_at_start = retention.names_with_nan(module, training.ranks)
        self._leave_if_signalled(training, saves=False)

    def _sync_payload(self) -> tuple[int, float]:
        """The signal that this rank has received, and its seconds since the last save."""
        return self._stop.number, time.monotonic() - self._last_save

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, outputs: Any, *_: object) -> None:
        training = training_of(module)
        if training.result is None:
            return
        if self.record.first_loss is None:
            self.record.note_first_loss(outputs.get("loss") if outputs else None)
        if self.status and self.status.is_older_than(_SECONDS_BETWEEN_STATUSES):
            last = self.record.last_metrics | training.shown.of_this_epoch()
            self.status.update(step=trainer.global_step, seconds=time.monotonic() - self._started, last=last)
        numbers, seconds = zip(*(payload.of_the_run for payload in training.result.sync_payloads), strict=True)
        is_wanted, every = training.requests.take_checkpoint_request(training.result), self.options.save_every
        if self._run_ends_here(trainer):
            return  # The epoch's end follows, and saves.
        if max(numbers):
            lightning.write_pending_row(trainer)
            self._leave(training, max(numbers), saves=True)
        if isinstance(every, timedelta):
            is_wanted |= seconds[0] >= every.total_seconds()
        else:
            is_wanted |= every is not None and trainer.global_step % every == 0
        is_last_chance = trainer.global_step + 1 == self.limits["max_steps"]
        if is_wanted and not (self._epoch_end_follows(training) and not lightning.validation_is_scheduled(trainer)):
            self._save(training)
        elif seconds[0] >= _SECONDS_WORTH_SAVING and trainer.enable_validation:
            is_last_epoch = self._epoch_end_follows(training) and trainer.current_epoch + 1 >= self.limits["max_epochs"]
            if is_last_chance or is_last_epoch or lightning.validation_is_scheduled(trainer):
                self._save(training)

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        """Ranks can agree on a signal only at batches that they all have."""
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
        training, record = training_of(module), self.record
        if training.position is None:
            raise ValueError("train: the data gave no batch.")
        self._judge(training)
        if self._is_best:  # The same weights, now with the epoch's values too.
            record.best_metrics = training.shown.of_this_epoch()
        self._note_progress(training)
        record.stop_reason = self._stop_reason(trainer)
        number = max(training.ranks.exchange(self._stop.number))
        if record.stop_reason:
            record.last_metrics = final_validation.last_metrics(training)
            self._score_last_weights(training)
        training.requests.take_checkpoint_request()  # This save serves it.
        if number:
            self._leave(training, number, saves=True)
        self._save(training)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._flush(trainer)
        if self.record.monitor and self.record.final_name() is None and not lightning.is_fast_dev_run(trainer):
            messages.warn(f"The run ended without a finite {self.record.monitor!r}, so the last weights are final.")

    def save_after_failure(self, trainer: Trainer, module: LightningModule) -> None:
        """Training's state is whole during a validation. With several ranks, a save would wait for the others."""
        was_validating, self._is_validating = self._is_validating, False
        if was_validating and trainer.world_size == 1 and not self._run_ends_here(trainer):
            training = training_of(module)
            if training.position and training.position.awaits_validation:
                self._save(training)

    def on_save_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint_format.part_to_fill(checkpoint)["run"] = loadable_settings(vars(self.record))

    def _judge(self, training: Training) -> None:
        record, monitor = self.record, self.options.monitor
        if not monitor or (score := training.monitors.read(monitor, "the run")) is None:
            return
        self._adopt_monitor()
        best = BestScore(record.best_score, record.checks_without_gain)
        if best.update(score, record.mode):
            record.best_metrics, self._is_best = training.shown.of_this_epoch(), True
        elif best.is_out_of_patience(self.limits["patience"]):
            training.trainer.should_stop = self._is_out_of_patience = True
        record.best_score, record.checks_without_gain = best.score, best.checks_without_gain

    def _score_last_weights(self, training: Training) -> None:
        record, monitor = self.record, self.options.monitor
        if monitor and training.monitors.is_from_validation(monitor) and monitor in record.last_metrics:
            self._adopt_monitor()
            record.last_score = training.ranks.mean(record.last_metrics[monitor])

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
        record.seconds = time.monotonic() - self._started
        record.last_row = position.logger_step - position.ends_window(trainer)
        record.own_rows = max((getattr(logger, "rows_with_own_step", 0) for logger in trainer.loggers), default=0)
        if record.stop_reason is None:
            record.last_metrics = training.shown.of_this_epoch()

    def _save(self, training: Training) -> None:
        record, trainer = self.record, training.trainer
        self._note_progress(training)
        if lightning.is_fast_dev_run(trainer):
            return
        self._saves += 1
        if self._saves == 2:  # Early, and at no cost: this save would wait for the first one anyway.
            self._flush(trainer)
            folder.read_outline(self.options.checkpoints / record.kept[-1])
        if spoilt := retention.names_with_nan(training.module, training.ranks) - self._nan_at_start:
            retention.protect_last_good(record, spoilt)
        name = name_for(trainer.current_epoch, trainer.global_step, taken=[*record.damaged, *record.protected])
        record.kept = [*(kept for kept in record.kept if kept != name), name][-(record.keep_last or 0) :]
        record.best_name = name if self._is_best else record.best_name
        self._is_best = False
        self._write(trainer, name)
        self._last_save = time.monotonic()
        if self.status and self.status.is_older_than(1):
            self.status.update()
        self._on_disk = retention.remove_old(trainer, self.options, record, self._on_disk)

    def _write(self, trainer: Trainer, name: str) -> None:
        target = self.options.checkpoints / name
        if not self.options.sharded_checkpoints:
            trainer.save_checkpoint(target, weights_only=False)
            return
        trainer.save_checkpoint(files.partial_path(target), weights_only=False)  # Shards bypass the writer.
        if trainer.is_global_zero:
            files.commit(files.partial_path(target), target)

    def _flush(self, trainer: Trainer) -> None:
        writer.flush(trainer.strategy.checkpoint_io)
        trainer.strategy.barrier()

    def _leave_if_signalled(self, training: Training, *, saves: bool) -> None:
        if number := max(training.ranks.exchange(self._stop.number)):
            self._leave(training, number, saves=saves)

    def _leave(self, training: Training, number: int, *, saves: bool) -> None:
        if saves:
            engine_of(training.module).until_evaluation_ends.close()  # The live weights, and training's random state.
            self._save(training)
            self._flush(training.trainer)
        signals.leave(training.trainer, number, training.ranks, has_saved=saves)
