"""This file has ready `report` functions for `ReportMetrics`."""

import importlib
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from fulmen._support import config
from fulmen._support.monitor import require_logged


class OptunaReporter:
    """This reporter gives `monitor` to an Optuna trial, and raises `optuna.TrialPruned` when its pruner says so.

    Args:
        trial: On several ranks, each runs the objective and only rank 0 needs a trial. `ddp_spawn` cannot carry one.
        monitor: The logged value to report.
        resource: What trials are compared at: "epoch", or "step" if an epoch has several validations.

    Example:
        reporting = fulmen.callbacks.ReportMetrics(fulmen.callbacks.OptunaReporter(trial, "val_loss"))
    """

    def __init__(self, trial: Any, monitor: str, *, resource: str = "epoch") -> None:
        _extra("optuna", "optuna")
        self.trial = trial
        self.monitor = monitor
        self.resource = config.choice(resource, "OptunaReporter.resource", ("epoch", "step"))

    def __call__(self, values: Mapping[str, float]) -> None:
        require_logged(values, self.monitor, "OptunaReporter")
        self.trial.report(values[self.monitor], int(values[self.resource]))
        if self.trial.should_prune():
            raise _extra("optuna", "optuna").TrialPruned(f"At {self.resource} {values[self.resource]}.")


class SyneTuneReporter:
    """This reporter gives every value to Syne Tune, which reads it from the script's output. It needs `syne-tune`.

    Example:
        reporting = fulmen.callbacks.ReportMetrics(fulmen.callbacks.SyneTuneReporter())
    """

    def __init__(self) -> None:
        self._report = _extra("syne_tune.report", "syne-tune").Reporter()

    def __call__(self, values: Mapping[str, float]) -> None:
        self._report(**values)


def _extra(module: str, package: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"This reporter needs {package}: pip install {package}", name=module) from error
