"""This file follows a logged value: which way is better, and its best so far."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass

from lightning.pytorch import Trainer
from torch import nn

from fulmen._support import config
from fulmen._support.metrics import PREFIXES, Metrics, StageMetrics
from fulmen._support.names import did_you_mean, listing


@dataclass
class BestScore:
    """`BestScore` keeps the best reading of a monitored value, and counts the readings since."""

    score: float | None = None
    checks_without_gain: int = 0

    def update(self, score: float, mode: str | None) -> bool:
        """Take a new reading, and say whether it is the best."""
        best = self.score
        is_gain = math.isfinite(score) and (best is None or (score > best if mode == "max" else score < best))
        self.score, self.checks_without_gain = (score, 0) if is_gain else (best, self.checks_without_gain + 1)
        return is_gain

    def is_out_of_patience(self, patience: float) -> bool:
        return self.checks_without_gain >= max(1, patience)


def has_trained_minimum(trainer: Trainer, epochs_completed: int) -> bool:
    """Say whether the run has done its `min_epochs` and `min_steps`."""
    return epochs_completed >= (trainer.min_epochs or 0) and trainer.global_step >= (trainer.min_steps or 0)


def scalar_metrics(trainer: Trainer) -> dict[str, float]:
    return {name: float(value) for name, value in trainer.callback_metrics.items() if value.numel() == 1}


def require_logged(logged: Collection[str], monitor: str, who: str) -> None:
    if monitor not in logged:
        raise ValueError(
            f"monitor: {who} watches {monitor!r}, which nobody logs."
            f"{did_you_mean(monitor, logged)} Logged: {listing(logged)}."
        )


def parse_mode(given: object, path: str) -> str | None:
    return None if config.is_none(given) else config.choice(given, path, ("min", "max"))


def infer_mode(module: nn.Module, monitor: str) -> str | None:
    """Return "min" or "max" for a declared metric that says which is better, "min" for a loss, and else None."""
    for prefix, group in _declared(module):
        for key, metric in group.items():
            is_named = re.fullmatch(rf"{prefix}_{re.escape(key)}(_\d+)?(/.*)?", monitor)
            if metric.higher_is_better is not None and is_named:
                return "max" if metric.higher_is_better else "min"
    return "min" if "loss" in re.split(r"[\W_]+", monitor.lower()) else None


def require_mode(module: nn.Module, monitor: str, mode: str | None) -> str:
    mode = mode or infer_mode(module, monitor)
    if mode is None:
        declared = [f"{prefix}_{key}" for prefix, group in _declared(module) for key in group]
        raise ValueError(
            f"monitor: is {monitor!r} better low or high? It is neither a loss nor a declared metric that says so."
            f"{did_you_mean(monitor, ['train_loss', 'val_loss', *declared])} Otherwise pass mode='min' or 'max'."
        )
    return mode


def _declared(module: nn.Module) -> list[tuple[str | None, StageMetrics]]:
    """Return each stage's metrics, the module's and its callbacks', with the prefix that they are logged under."""
    owners = [getattr(module, "metrics", None), *getattr(module, "callbacks_metrics", {}).values()]
    return [(PREFIXES.get(stage), found[stage]) for found in owners if isinstance(found, Metrics) for stage in found]
