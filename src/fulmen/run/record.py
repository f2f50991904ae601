"""What a run knows about itself. It is saved in every checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Timer

from fulmen._support import config, lightning
from fulmen._support.config import limit
from fulmen.checkpoint import format as checkpoint_format


@dataclass
class Record:
    seed: int = 0
    monitor: str | None = None
    mode: str | None = None
    best_score: float | None = None
    best_name: str | None = None
    best_metrics: dict[str, float] = field(default_factory=dict)
    checks_without_gain: int = 0
    last_metrics: dict[str, float] = field(default_factory=dict)
    kept: list[str] = field(default_factory=list)  # Oldest first, without the best.
    damaged: list[str] = field(default_factory=list)
    epochs_completed: int = 0
    steps_completed: int = 0
    skipped_updates: int = 0
    seconds: float = 0.0
    optimizer_rows: list[list[str]] = field(default_factory=list)
    last_row: int = -1  # The x of the last row of metrics.csv that belongs to this moment.
    limits: dict[str, float] = field(default_factory=dict)
    stop_reason: str | None = None
    config: dict[str, Any] = field(default_factory=dict)
    flags: dict[str, Any] = field(default_factory=dict)  # Those of the Trainer that shape an update.

    @classmethod
    def of(cls, checkpoint: Mapping[str, Any]) -> "Record":
        return cls(**checkpoint_format.own_part(checkpoint).get("run", {}))

    def reason_to_stay_finished(self, limits: Mapping[str, float]) -> str | None:
        """None if a run with these limits has more to do."""
        reached = self.limit_reached(limits)
        is_extended = any(limits[name] > before for name, before in self.limits.items())
        if self.stop_reason is not None and not is_extended:
            return self.stop_reason
        return reached

    def limit_reached(self, limits: Mapping[str, float]) -> str | None:
        if self.steps_completed >= limits["max_steps"]:
            return "max_steps"
        return "max_epochs" if self.epochs_completed >= limits["max_epochs"] else None


def flags_of(trainer: Trainer) -> dict[str, Any]:
    names = ("accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm", "precision")
    return {name: config.plain(getattr(trainer, name)) for name in names}


def timer_of(trainer: Trainer) -> Timer | None:
    timers = [c for c in lightning.callbacks_of(trainer) if isinstance(c, Timer) and c.time_remaining() is not None]
    return timers[0] if timers else None


def limits_of(trainer: Trainer, patience: int | None) -> dict[str, float]:
    """Asked before the run, while a timer is at zero."""
    timer = timer_of(trainer)
    is_unlimited = trainer.max_epochs is None and trainer.max_steps == -1 and timer is None
    given = {
        "max_epochs": 1000 if is_unlimited else trainer.max_epochs,  # Lightning's default.
        "max_steps": trainer.max_steps,
        "max_time": timer.time_remaining() if timer else None,
        "patience": patience,
    }
    return {name: limit(value) for name, value in given.items()}
