"""This file holds the moments at which a run can show whether it is the one that saved its checkpoint."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fulmen.engine.batch import Batch
from fulmen.engine.optimization.optimizer import ManagedOptimizer
from fulmen.engine.optimization.update import Update


class Examiner:
    """The engine calls these on all ranks, in this order. Any may raise. The stock Trainer's does nothing."""

    is_watching = False  # Whether it wants to see the next update.
    has_evidence = False  # Whether it compares with the checkpoint's run, even if nothing is left to train.

    def see_weights(self, *, is_last_look: bool) -> None:
        """Called before and after `configure_model`, so before anything is loaded."""

    def see_first_values(self, name: str, values: Tensor, seed: int | None) -> None:
        """Called for each tensor that leaves the meta device. `seed` is None if its values come from a file."""

    def see_placed_model(self) -> None:
        """Called when the model is sharded, if it is to be, and has all its weights."""

    def see_optimizers(self, optimizers: Sequence[ManagedOptimizer], returned: Any) -> None:
        """Called with new optimizers, and with what Lightning gets from `configure_optimizers`."""

    def see_numbers(self) -> None:
        """Called after `on_fit_start`, before the checkpoint replaces any of the module's attributes."""

    def see_data(self) -> None:
        """Called when the loaders are set up, and nothing has changed them yet."""

    def see_restored(self) -> None:
        """Called when all is as the checkpoint had it, before `on_train_start`."""

    def see_batch(self, batch: Batch) -> None:
        """Called for each batch of an update that it is watching, before that is moved to the device."""

    def see_update(self, update: Update, manual_losses: Sequence[Tensor]) -> None:
        """Called after that update, before any hook hears of it."""

    # A checkpointer calls the next three.

    def confirm(self) -> None:
        """Called before anything is saved. From then on the run counts as the checkpoint's."""

    def note_save(self, checkpoint: str) -> None:
        """Called after a checkpoint of this name was saved."""

    def note_end(self) -> None:
        """Called after the last save, when the run ends or leaves."""
