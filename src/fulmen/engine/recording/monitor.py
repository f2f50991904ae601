"""Following a logged value: when it is new, what it is, and which way is better."""

import math
import re
from collections.abc import Collection
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from fulmen._support import config, lightning
from fulmen._support.names import did_you_mean, listing
from fulmen._support.ranks import Ranks
from fulmen.engine.recording.metrics import Metrics
from fulmen.engine.state import PREFIXES


class Moments:
    """A monitor is read once per real validation if validation logs it, and otherwise once per epoch."""

    def __init__(self) -> None:
        self.from_validation: set[str] = set()
        self.has_validated = False
        self.is_extra = False  # Lightning validates when asked to stop, which an unbroken run would not have.
        self._before: dict[str, object] = {}

    def begin_validation(self, trainer: Trainer) -> None:
        self._before = dict(trainer.callback_metrics)
        self.is_extra = trainer.should_stop and not lightning.validation_is_scheduled(trainer)

    def end_validation(self, trainer: Trainer) -> None:
        logged = trainer.callback_metrics
        self.from_validation.update(name for name, value in logged.items() if value is not self._before.get(name))
        self.has_validated, self._before = True, {}

    def is_read_after_validation(self, monitor: str) -> bool:
        return monitor in self.from_validation or monitor.startswith("val_")

    def is_read_after_epoch(self, monitor: str, trainer: Trainer) -> bool:
        may_come_later = trainer.enable_validation and not self.has_validated
        return monitor not in self.from_validation and (monitor in trainer.callback_metrics or not may_come_later)


def require_logged(logged: Collection[str], monitor: str, who: str) -> None:
    if monitor not in logged:
        raise ValueError(
            f"monitor: {who} watches {monitor!r}, which nobody logs."
            f"{did_you_mean(monitor, logged)} Logged: {listing(logged)}."
        )


def read_monitor(trainer: Trainer, ranks: Ranks, monitor: str, who: str) -> float:
    logged = trainer.callback_metrics
    require_logged(logged, monitor, who)
    # A value from `self.log` may differ between ranks, and what they decide must not.
    values = ranks.exchange(float(logged[monitor]))
    return sum(values) / len(values)


def parse_mode(given: Any, path: str) -> str | None:
    return None if config.is_none(given) else config.choice(given, path, ("min", "max"))


def is_gain(score: float, best: float | None, mode: str | None) -> bool:
    return math.isfinite(score) and (best is None or (score > best if mode == "max" else score < best))


def infer_mode(module: LightningModule, monitor: str) -> str | None:
    """ "max" or "min" for a declared metric that says which is better, "min" for a loss, else None."""
    name = monitor.partition("/dataloader_idx_")[0]
    for prefix, group in _declared(module):
        for key, metric in group.items():
            if metric.higher_is_better is not None and re.fullmatch(rf"{prefix}_{re.escape(key)}(_\d+)?", name):
                return "max" if metric.higher_is_better else "min"
    return "min" if "loss" in re.split(r"[\W_]+", name.lower()) else None


def require_mode(module: LightningModule, monitor: str, mode: str | None) -> str:
    mode = mode or infer_mode(module, monitor)
    if mode is None:
        declared = [f"{prefix}_{key}" for prefix, group in _declared(module) for key in group]
        raise ValueError(
            f"monitor: is {monitor!r} better low or high? It is neither a loss nor a declared metric that says so."
            f"{did_you_mean(monitor, ['train_loss', 'val_loss', *declared])} Otherwise pass mode='min' or 'max'."
        )
    return mode


def _declared(module: LightningModule) -> list[tuple[str | None, Any]]:
    by_stage = [module.get_submodule("metrics"), *module.get_submodule("callbacks_metrics").children()]
    stages = [pair for metrics in by_stage if isinstance(metrics, Metrics) for pair in metrics.named_children()]
    return [(PREFIXES.get(stage), group) for stage, group in stages]


def scalar_metrics(trainer: Trainer) -> dict[str, float]:
    return {name: float(value) for name, value in trainer.callback_metrics.items() if value.numel() == 1}
