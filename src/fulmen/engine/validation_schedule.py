"""When a run validates. The rules are Lightning's, except that a validation inside a window waits for its update."""

import math
import time

from lightning.pytorch import Trainer

from fulmen._support import lightning
from fulmen.engine.progress import Progress
from fulmen.engine.window import Window


class ValidationSchedule:
    """Reads `val_check_interval` and `check_val_every_n_epoch`, or the run's `validate_every`, which replaces them."""

    def __init__(self, trainer: Trainer, validate_every: int | None) -> None:
        self._trainer = trainer
        self._validate_every = validate_every
        self.last_time = time.monotonic()

    def restart_clock(self) -> None:
        self.last_time = time.monotonic()

    def allows(self, epoch: int) -> bool:
        """Say whether this epoch has validations at all."""
        every = self._trainer.check_val_every_n_epoch
        return self._trainer.enable_validation and (every is None or (epoch + 1) % every == 0)

    def is_due(self, progress: Progress, window: Window, seconds_since_validation: float) -> bool:
        """Say whether a validation follows this window, which `progress` has just passed."""
        trainer, every = self._trainer, self._trainer.val_check_batch
        if self._validate_every:
            return progress.step % self._validate_every == 0 and self.allows(progress.epoch)
        if every is None:
            is_due = seconds_since_validation >= lightning.seconds_between_validations(trainer)
        elif math.isinf(every):
            is_due = window.ends_epoch
        else:
            done = progress.total_batches if trainer.check_val_every_n_epoch is None else progress.batches_done
            is_due = done // every > (done - window.length) // every
        return is_due and self.allows(progress.epoch)
