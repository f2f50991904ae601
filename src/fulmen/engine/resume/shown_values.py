"""The values that callbacks can see, and the training metrics behind some of them."""

import re
from typing import Any

from torch import Tensor

from fulmen._support.metric_states import joined_states, metric_state, set_metric_state
from fulmen.engine.base import ModuleBase
from fulmen.engine.forward.rollback import metrics_in_use


class ShownValues:
    def __init__(self, module: ModuleBase) -> None:
        self.module = module
        self.trainer = module.trainer
        self._earlier: dict[str, object] = {}  # Those that were there when this epoch began.

    def begin_epoch(self) -> None:
        self._earlier = dict(self.trainer.callback_metrics)

    def of_this_epoch(self) -> dict[str, float]:
        shown = self.trainer.callback_metrics
        return {
            n: float(value) for n, value in shown.items() if value.numel() == 1 and value is not self._earlier.get(n)
        }

    def state_dict(self) -> dict[str, Any]:
        metrics, shown = metrics_in_use(self.module, "fit"), self.trainer.callback_metrics
        return {
            "metrics": {name: metric_state(metric) for name, metric in metrics.items() if metric.update_count},
            "callback_metrics": {name: value for name, value in shown.items() if isinstance(value, Tensor)},
            "earlier_names": [name for name, value in self._earlier.items() if shown.get(name) is value],
            "callback_names": self._callback_names(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A callback that has left the run takes its values along."""
        gone = "|".join(map(re.escape, set(state["callback_names"]) - set(self._callback_names())))
        for name, value in state["callback_metrics"].items():
            if not (gone and re.match(rf"(train|val|lr)_({gone})(_|/|$)", name)):
                self.trainer.callback_metrics[name] = value
        self._earlier = {name: state["callback_metrics"].get(name) for name in state.get("earlier_names", ())}
        for name, metric in metrics_in_use(self.module, "fit").items():
            if saved := state["metrics"].get(name):  # A list, if it is of another number of ranks.
                set_metric_state(metric, joined_states(metric, saved) if isinstance(saved, list) else saved)

    def _callback_names(self) -> list[str]:
        return sorted({*self.module.callbacks_modules, *self.module.callbacks_metrics})
