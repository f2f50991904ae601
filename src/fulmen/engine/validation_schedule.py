"""This file decides when a run validates.

The rules are Lightning's, except that a validation inside a window waits for its update.
"""

import math
import time

from lightning.pytorch import Trainer

from fulmen._support import lightning
from fulmen.engine.progress import Progress


class ValidationSchedule:
    """`ValidationSchedule` reads `val_check_interval` and `check_val_every_n_epoch`, or the run's `validate_every`."""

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

    def is_time(self, seconds_since_validation: float) -> bool:
        interval = lightning.seconds_between_validations(self._trainer)
        return interval is not None and seconds_since_validation >= interval

    def _follows_epoch(self) -> bool:
        """Say whether the interval is a share of an epoch, and not a number of batches."""
        return isinstance(self._trainer.val_check_interval, float) and self._trainer.check_val_every_n_epoch is not None

    def is_pending(self, progress: Progress) -> bool:
        """Say whether the latest update calls for a validation that has not come yet."""
        trainer, every = self._trainer, self._trainer.val_check_batch
        if progress.is_validated or not progress.window_length:
            return False
        if self._validate_every:
            is_due = progress.has_passed_multiple_of(self._validate_every)
        elif every is None:
            is_due = progress.is_time_to_validate
        elif math.isinf(every):
            is_due = progress.epoch_stage == "trained"
        elif progress.has_other_length and self._follows_epoch() and progress.epoch_stage == "trained":
            is_due = True
        elif progress.has_other_length and self._follows_epoch() and trainer.val_check_interval == 1:
            is_due = False  # The epoch has gone past its expected end.
        else:
            done = progress.total_batches if trainer.check_val_every_n_epoch is None else progress.batches_done
            is_due = done // every > (done - progress.window_length) // every
        return is_due and self.allows(progress.epoch)
