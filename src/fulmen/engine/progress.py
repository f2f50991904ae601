"""This file says where a run stands.

Lightning's counters are written from this, and never the other way while the loop runs.
"""

from dataclasses import dataclass
from typing import Any, Literal

from lightning.pytorch import Trainer

from fulmen._support import lightning


@dataclass
class Progress:
    """`Progress` holds the position after the latest update.

    It does not move inside a window, so a checkpoint can use it.
    """

    epoch: int = 0  # The current one, which is also the number of finished ones.
    epoch_stage: Literal["new", "training", "trained"] = "new"  # Before its start hooks, and after its last batch.
    step: int = 0  # `global_step`.
    batches_done: int = 0  # In this epoch.
    total_batches: int = 0
    logger_step: int = 0  # The x of the next update's row. It counts updates, and so equals `step` as a rule.
    window_length: int = 0  # The batches of this epoch's latest update.
    window_steps: int = 1  # By how much that update raised `step`. Only manual optimization has another number.
    is_time_to_validate: bool = False  # What the clock said at that update, if `val_check_interval` is a time.
    is_validated: bool = True  # No update has followed the latest validation.
    has_other_length: bool = False  # This epoch's data has ended before the expected batch, or has gone past it.
    data_end: Literal["unknown", "exists", "never"] = "unknown"  # What reading past the loader's `len` has shown.
    real_length: list[int] | None = None  # A `len` that was wrong, and the batches of the latest epoch with it.
    data_reads_model: bool = False  # Whether reading the data has called the model, in a stream that is no `Rollouts`.
    data: dict[str, Any] | None = None  # This rank's place in its data, as the loader gave it.

    @classmethod
    def of(cls, trainer: Trainer, *, may_be_mid_epoch: bool) -> "Progress":
        """Take over from Lightning's counters: at a second `fit`, or from a checkpoint that Lightning's loop wrote."""
        counters = lightning.read_counters(trainer)
        progress = cls(counters.epochs, "new", trainer.global_step, 0, counters.total_batches, counters.logger_step)
        if may_be_mid_epoch and counters.batches_of_open_epoch:
            progress.batches_done = counters.batches_of_open_epoch
            progress.epoch_stage = "trained" if trainer.is_last_batch else "training"
        return progress

    def advance(self, batches: int, data: dict[str, Any] | None, steps: int) -> None:
        """Count an update that was made on this many batches, which end at that place in the data."""
        self.step, self.window_steps = self.step + steps, steps
        self.logger_step += 1
        self.window_length, self.is_validated = batches, False
        self.pass_over(batches, data)

    def pass_over(self, batches: int, data: dict[str, Any] | None) -> None:
        self.batches_done += batches
        self.total_batches += batches
        self.data = data or self.data

    def has_passed_multiple_of(self, steps: int) -> bool:
        """Say whether the latest update has brought `step` to a multiple of this number, or past one."""
        return self.step // steps > (self.step - self.window_steps) // steps

    def begin_next_epoch(self) -> None:
        self.epoch, self.epoch_stage, self.batches_done, self.window_length = self.epoch + 1, "new", 0, 0
        self.has_other_length = False

    def start_data_afresh(self) -> None:
        """Go to the start of an epoch, for other data. An epoch that was only begun starts again."""
        if self.epoch_stage == "trained":
            self.begin_next_epoch()
        self.epoch_stage, self.batches_done, self.window_length, self.data = "new", 0, 0, None
        self.has_other_length, self.data_end, self.real_length = False, "unknown", None

    def state_dict(self) -> dict[str, Any]:
        """Return the part that all ranks share."""
        return {name: value for name, value in vars(self).items() if name != "data"}

    def write_to(self, trainer: Trainer) -> None:
        """Set all of Lightning's counters, as they stand before the next window."""
        lightning.write_epochs(trainer, finished=self.epoch, is_open=self.epoch_stage != "new")
        lightning.write_batches(trainer, self.batches_done, self.total_batches)
        lightning.write_is_last_batch(trainer, self.epoch_stage == "trained")
        lightning.write_global_step(trainer, self.step)
        lightning.write_logger_step(trainer, self.logger_step)
