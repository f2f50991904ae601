"""The values that callbacks can see, and the training metrics behind some of them."""

import re
from typing import Any

from torch import Tensor

from fulmen.engine.base import ModuleBase
from fulmen.engine.forward.rollback import metric_state, metrics_in_use, set_metric_state


class ShownValues:
    def __init__(self, module: ModuleBase) -> None:
        self.module = module
        self.trainer = module.trainer

    def state_dict(self) -> dict[str, Any]:
        metrics, shown = metrics_in_use(self.module, "fit"), self.trainer.callback_metrics
        return {
            "metrics": {name: metric_state(metric) for name, metric in metrics.items() if metric.update_count},
            "callback_metrics": {name: value for name, value in shown.items() if isinstance(value, Tensor)},
            "callback_names": self._callback_names(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A callback that has left the run takes its values along."""
        gone = "|".join(map(re.escape, set(state["callback_names"]) - set(self._callback_names())))
        for name, value in state["callback_metrics"].items():
            if not (gone and re.match(rf"(train|val|lr)_({gone})(_|/|$)", name)):
                self.trainer.callback_metrics[name] = value
        for name, metric in metrics_in_use(self.module, "fit").items():
            if name in state["metrics"]:
                set_metric_state(metric, state["metrics"][name])

    def _callback_names(self) -> list[str]:
        return sorted({*self.module.callbacks_modules, *self.module.callbacks_metrics})
