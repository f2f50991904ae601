"""This file holds the values in `trainer.callback_metrics`, and which of them are from this epoch."""

import re

from torch import Tensor

from fulmen.checkpoint.schema import ShownState
from fulmen.engine.adapters.base import Adapter
from fulmen.engine.logging.callback_log import CallbackLog
from fulmen.engine.logging.monitor import MonitorTracker


class ShownValues:
    """`ShownValues` tells this epoch's values from older ones, and carries all of them through a checkpoint."""

    def __init__(self, adapter: Adapter, monitors: MonitorTracker, callback_log: CallbackLog) -> None:
        self._adapter, self._trainer = adapter, adapter.module.trainer
        self._monitors, self._callback_log = monitors, callback_log
        self._earlier: dict[str, object] = {}  # Those that were there when this epoch began.

    def begin_epoch(self) -> None:
        self._earlier = dict(self._trainer.callback_metrics)

    def of_this_epoch(self) -> dict[str, float]:
        shown = self._trainer.callback_metrics.items()
        return {name: float(one) for name, one in shown if one.numel() == 1 and one is not self._earlier.get(name)}

    def state_dict(self) -> ShownState:
        shown = self._trainer.callback_metrics
        return {
            "values": {name: value for name, value in shown.items() if isinstance(value, Tensor)},
            "earlier_names": [name for name, value in self._earlier.items() if shown.get(name) is value],
            "callback_names": self._callback_names(),
            "validation_names": sorted(self._monitors.validation_names),
            "unwritten": dict(self._callback_log.unwritten),
        }

    def load_state_dict(self, state: ShownState) -> None:
        """Show the saved values again, but not those of a callback that has left the run."""
        gone = "|".join(map(re.escape, set(state["callback_names"]) - set(self._callback_names())))
        for name, value in state["values"].items():
            if not (gone and re.match(rf"(train|val|lr)_({gone})(_|/|$)", name)):
                self._trainer.callback_metrics[name] = value
        self._earlier = {name: state["values"].get(name) for name in state["earlier_names"]}
        self._monitors.validation_names = set(state["validation_names"])
        self._callback_log.unwritten = dict(state["unwritten"])

    def _callback_names(self) -> list[str]:
        return sorted({*self._adapter.callbacks_modules, *self._adapter.callbacks_metrics})
