"""What a run knows about itself. It is saved in every checkpoint."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Timer
from torch import Tensor

from fulmen._support import lightning
from fulmen._support.config import limit
from fulmen._support.monitor import BestScore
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
    config: dict[str, Any] = field(default_factory=dict)  # These two are format 1's part of the recipe.
    flags: dict[str, Any] = field(default_factory=dict)
    recipes: list[dict[str, Any]] = field(default_factory=list)  # One for each stretch of the run.
    last_score: float | None = None  # `monitor` for the last weights, once the run has ended.
    first_loss: float | None = None
    keep_last: int | None = 2
    protected: list[str] = field(default_factory=list)  # Never deleted: an earlier monitor's best, the last good one.
    has_nan: bool = False
    own_rows: int = 0  # Of metrics.csv, if `self.log("step", ...)` has made its x useless.
    threads: list[int] = field(default_factory=list)  # Per process: each count that the run has had.
    id: str | None = None  # Tells this run from all others, wherever it is copied.
    parent: dict[str, Any] | None = None  # What it has branched from.
    provenance: list[dict[str, Any]] = field(default_factory=list)  # One for each stretch that differs in it.

    @classmethod
    def of(cls, checkpoint: Mapping[str, Any]) -> "Record":
        return cls(**checkpoint_format.own_part(checkpoint).get("run", {}))

    def final_name(self) -> str | None:
        """The best checkpoint, or the last one if its weights have scored better still."""
        is_last = self.last_score is not None and BestScore(self.best_score).update(self.last_score, self.mode)
        return self.kept[-1] if is_last and self.kept else self.best_name

    def begin_stretch(self, recipe: dict[str, Any], step: int, devices: int) -> None:
        self.threads = list(dict.fromkeys([*self.threads, torch.get_num_threads()]))
        stretch = {"from_step": step, "devices": devices, **recipe}
        if not self.recipes and self.kept:
            self.recipes = [{"from_step": 0, "config": self.config, "Trainer": self.flags}]
        if not self.recipes or self.recipes[-1] | {"from_step": step} != stretch:
            self.recipes = [*self.recipes, stretch]

    def note_provenance(self, found: dict[str, Any], step: int) -> None:
        if not self.provenance or self.provenance[-1] | found != self.provenance[-1]:
            self.provenance = [*self.provenance, {"from_step": step, **found}]

    def note_first_loss(self, loss: Tensor | Mapping[str, Tensor | None] | None) -> None:
        losses = loss.values() if isinstance(loss, Mapping) else [loss]
        sizes = [abs(float(value)) for value in losses if value is not None]
        self.first_loss = max(filter(math.isfinite, sizes), default=None)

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
