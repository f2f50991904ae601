"""This file defines the record: what a run knows about itself. Every checkpoint of the run holds it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fulmen._support import messages, secrets
from fulmen._support.compare import digest
from fulmen._support.monitor import BestScore
from fulmen._support.names import listing
from fulmen.checkpoint import format as checkpoint_format
from fulmen.checkpoint.names import name_for


@dataclass
class Record:
    """`Record` holds a run's identity, progress, best score and kept files.

    Only its own methods change it. They replace its lists and dicts and never change one in place, so a checkpoint
    can share them.
    """

    # Which run this is.
    seed: int = 0
    id: str | None = None  # It tells this run from all others, wherever the folder is copied.
    parent: dict[str, Any] | None = None  # The checkpoint that the run has branched from.
    recipes: list[dict[str, Any]] = field(default_factory=list)  # There is one for each stretch of the run.
    provenance: list[dict[str, Any]] = field(default_factory=list)  # There is one for each change of it.
    threads: list[int] = field(default_factory=list)  # Each number of threads per process that the run has had.

    tracker_runs: dict[str, str] = field(default_factory=dict)  # Its ids in W&B and MLflow.
    evidence: str = ""  # As JSON: its samples, initial weights and rates. `run/evidence` compares a call with it.
    passed_over: dict[str, Any] = field(default_factory=dict)  # By the id of a sibling: how this run differed from it.

    # How far it has come.
    limits: dict[str, float] = field(default_factory=dict)
    stop_reason: str | None = None
    epochs_completed: int = 0
    steps_completed: int = 0
    skipped_updates: int = 0
    seconds: float = 0.0
    first_loss: float | None = None
    last_metrics: dict[str, float] = field(default_factory=dict)
    optimizer_rows: list[list[str]] = field(default_factory=list)  # The table in summary.md.
    last_row: int = -1  # The step of the last row of metrics.csv that belongs to this moment.
    own_rows: int = 0  # How many rows belong to it, if `self.log("step", ...)` has made their steps useless.

    # Which weights are its best.
    monitor: str | None = None
    mode: str | None = None
    best_score: float | None = None
    best_name: str | None = None
    best_metrics: dict[str, float] = field(default_factory=dict)
    checks_without_gain: int = 0
    last_score: float | None = None  # The monitored value of the last weights, once the run has ended.

    # Which checkpoints it keeps besides the best.
    keep_last: int | None = 2
    kept: list[str] = field(default_factory=list)  # The newest `keep_last`, oldest first.
    protected: list[str] = field(default_factory=list)  # An earlier monitor's best, and the last one without NaN.
    damaged: list[str] = field(default_factory=list)
    has_nan: bool = False

    @classmethod
    def of(cls, checkpoint: Mapping[str, Any]) -> "Record":
        """Return a checkpoint's record, or an empty one if it is not from a run."""
        return cls(**checkpoint_format.own_part(checkpoint).get("run", {}))

    def save_into(self, checkpoint: dict[str, Any]) -> None:
        checkpoint_format.part_to_fill(checkpoint)["run"] = dict(vars(self))

    @property
    def recipe(self) -> dict[str, Any]:
        """The recipe of the newest stretch. One that `is_partial` has only some of the settings."""
        return self.recipes[-1] if self.recipes else {}

    @property
    def epochs_within_limit(self) -> float:
        """The epochs that count towards `max_epochs`. `StochasticWeightAveraging` adds one beyond it."""
        return min(self.epochs_completed, self.limits.get("max_epochs", math.inf))

    def begin_fit(self, seed: int, keep_last: int | None, limits: Mapping[str, float]) -> None:
        """Take the settings of a new call, and forget how the last one ended."""
        self.seed, self.keep_last, self.limits = seed, keep_last, dict(limits)
        self.stop_reason = self.last_score = None

    def begin_stretch(self, recipe: dict[str, Any], step: int, devices: int) -> None:
        """Note the recipe that training goes on with, unless it is the same as before."""
        self.threads = list(dict.fromkeys([*self.threads, torch.get_num_threads()]))
        if self.recipe.get("is_partial"):  # Its hparams may hold values from the environment, which are secret.
            self.recipes = [{name: value for name, value in self.recipe.items() if name != "hparams"}]
        self.recipes = secrets.left_out(self.recipes)
        stretch = {"from_step": step, "devices": devices, **recipe}
        if self.recipe | {"from_step": step} != stretch:
            self.recipes = [*self.recipes, stretch]

    def stretches(self) -> list[list[Any]]:
        """Return the step at which each recipe began, and a hash of the recipe."""
        found: list[list[Any]] = []
        for recipe in self.recipes:
            name = digest(
                repr({key: value for key, value in recipe.items() if key not in ("from_step", "devices", "scale")})
            )
            if not found or found[-1][1] != name:
                found.append([recipe["from_step"], name])
        return found

    def note_tracker_runs(self, runs: dict[str, str]) -> None:
        self.tracker_runs = self.tracker_runs | runs

    def note_evidence(self, evidence: str) -> None:
        self.evidence = evidence

    def note_provenance(self, found: dict[str, Any], step: int) -> None:
        if not self.provenance or self.provenance[-1] | found != self.provenance[-1]:
            self.provenance = [*self.provenance, {"from_step": step, **found}]

    def note_first_loss(self, loss: Tensor | Mapping[str, Tensor | None] | None) -> None:
        """Remember the size of the first finite loss, by which `ModelUpdater` tells that a run has diverged."""
        losses = loss.values() if isinstance(loss, Mapping) else [loss]
        sizes = [abs(float(value)) for value in losses if value is not None]
        self.first_loss = max(filter(math.isfinite, sizes), default=None)

    def note_progress(
        self,
        *,
        epochs: int,
        steps: int,
        skipped_updates: int,
        seconds: float,
        metrics: dict[str, float],
        optimizer_rows: list[list[str]],
        last_row: int,
        own_rows: int,
    ) -> None:
        """Note where training stands. The metrics of a run that has ended stay those given to `note_end`."""
        self.epochs_completed, self.steps_completed = epochs, steps
        self.skipped_updates, self.seconds, self.optimizer_rows = skipped_updates, seconds, optimizer_rows
        self.last_row, self.own_rows = last_row, own_rows
        if self.stop_reason is None:
            self.last_metrics = metrics

    def note_end(self, reason: str, metrics: dict[str, float], score: float | None) -> None:
        """Note why the run ends, and what its last weights have scored."""
        self.stop_reason, self.last_metrics, self.last_score = reason, metrics, score

    def reason_to_stay_finished(self, limits: Mapping[str, float]) -> str | None:
        """Return why a call with these limits has nothing to train, or None if it has."""
        is_extended = any(limits[name] > before for name, before in self.limits.items())
        if self.stop_reason is not None and not is_extended:
            return self.stop_reason
        return self.limit_reached(limits)

    def limit_reached(self, limits: Mapping[str, float]) -> str | None:
        if self.steps_completed >= limits["max_steps"]:
            return "max_steps"
        return "max_epochs" if self.epochs_completed >= limits["max_epochs"] else None

    def watch(self, monitor: str | None, mode: str | None) -> None:
        """Judge the weights by this value from now on. The best checkpoint by an earlier one is kept for good."""
        if (self.monitor, self.mode) == (monitor, mode):
            return
        if self.best_name:
            messages.info(f"The best by {self.monitor!r} is kept. Best score and patience start afresh.")
            self.protected = sorted({*self.protected, self.best_name})
        self.monitor, self.mode = monitor, mode
        self.best_score, self.best_name, self.best_metrics, self.checks_without_gain = None, None, {}, 0

    def judge(self, score: float) -> bool:
        """Take a reading of the monitored value, and return whether it is the best so far."""
        best = BestScore(self.best_score, self.checks_without_gain)
        is_best = best.update(score, self.mode)
        self.best_score, self.checks_without_gain = best.score, best.checks_without_gain
        return is_best

    def is_out_of_patience(self) -> bool:
        return BestScore(self.best_score, self.checks_without_gain).is_out_of_patience(self.limits["patience"])

    def note_best_metrics(self, metrics: dict[str, float]) -> None:
        self.best_metrics = metrics

    def final_name(self) -> str | None:
        """Return the name of the best checkpoint, or of the last one if its weights have scored better still."""
        is_last = self.last_score is not None and BestScore(self.best_score).update(self.last_score, self.mode)
        return self.kept[-1] if is_last and self.kept else self.best_name

    def take_last_as_best(self) -> None:
        self.best_name, self.best_metrics = self.kept[-1], self.last_metrics

    def forget_best(self) -> None:
        self.best_name = self.best_score = self.last_score = None

    def add_checkpoint(self, epoch: int, step: int, *, is_best: bool) -> str:
        """Name the next checkpoint, and keep it in place of the oldest one."""
        name = name_for(epoch, step, taken=[*self.damaged, *self.protected])
        kept = [*(earlier for earlier in self.kept if earlier != name), name]
        self.kept = kept[-self.keep_last :] if self.keep_last else kept
        if is_best:
            self.best_name = name
        return name

    def names_kept(self) -> list[str]:
        return list(dict.fromkeys([*self.protected, *filter(None, [self.best_name]), *self.kept]))

    def keeps(self, name: str) -> bool:
        return name in (*self.kept, *self.damaged, *self.protected, self.best_name)

    def note_damaged(self, names: list[str]) -> None:
        self.damaged = sorted({*self.damaged, *names})

    def note_nan(self, tensor_names: set[str]) -> None:
        """Keep the newest checkpoint for good, the first time that training has put NaN in the module."""
        if self.has_nan:
            return
        self.has_nan, self.protected = True, sorted({*self.protected, *self.kept[-1:]})
        last_good = f"The last checkpoint without it, {self.kept[-1]}, is kept." if self.kept else ""
        messages.warn(f"Training has put NaN in {listing(sorted(tensor_names))}. {last_good}")
