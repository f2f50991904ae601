"""This file decides when a monitored value is new. Plateaus, the best checkpoint and callbacks all ask here."""

from lightning.pytorch import Trainer

from fulmen._support import lightning
from fulmen._support.monitor import require_logged
from fulmen._support.ranks import Ranks


class MonitorTracker:
    """`MonitorTracker` says when a monitored value is new: after a validation that logs it, or after an epoch."""

    def __init__(self, trainer: Trainer, ranks: Ranks) -> None:
        self.trainer = trainer
        self.ranks = ranks
        self.validation_counts = False  # Whether the latest validation counts.
        self.epoch_is_whole = False  # Whether the latest epoch ran to its end.
        self.validation_names: set[str] = set()
        self._has_validated = False
        self._before: dict[str, object] = {}

    def begin_validation(self, *, counts: bool) -> None:
        """Remember the values from before a validation.

        It `counts` unless a longer run would not have had it, as when the run is told to stop.
        """
        self._before, self.validation_counts = dict(self.trainer.callback_metrics), counts

    def note_validation_values(self) -> set[str]:
        """Note and return the names that this validation has logged so far. Callbacks may add some as it ends."""
        names = {name for name, value in self.trainer.callback_metrics.items() if value is not self._before.get(name)}
        self.validation_names |= names
        self._has_validated = True
        return names

    def is_from_validation(self, monitor: str) -> bool:
        return monitor in self.validation_names or monitor.startswith("val_")

    def is_new(self, monitor: str) -> bool:
        """Say whether the value is new, at the end of a validation or of an epoch."""
        trainer = self.trainer
        if lightning.is_validating_in_fit(trainer):
            self.note_validation_values()
        if not trainer.training:
            return (
                lightning.is_validating_in_fit(trainer) and self.validation_counts and self.is_from_validation(monitor)
            )
        may_come_later = trainer.enable_validation and not self._has_validated
        is_known = monitor in trainer.callback_metrics or not may_come_later
        return self.epoch_is_whole and monitor not in self.validation_names and is_known

    def read(self, monitor: str, who: str) -> float | None:
        """Return the value if it is new, and otherwise None. All ranks must call this.

        It is the ranks' mean, since `self.log` may give each another. `who` names the reader in an error.
        """
        if not self.is_new(monitor):
            return None
        require_logged(self.trainer.callback_metrics, monitor, who)
        return self.ranks.mean(float(self.trainer.callback_metrics[monitor]))
