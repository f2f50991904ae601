"""`SkipSpikes` skips updates whose loss or gradient is far above the recent ones."""

import math
import statistics
from collections import Counter, deque
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from fulmen._support import config, lightning, messages
from fulmen.engine.callback import Callback, Context, Update

_MOST_SKIPS_IN_A_ROW = 5
_ITEMS = "items"


class SkipSpikes(Callback):
    """This callback skips an update whose loss, or some optimizer's gradient norm, is far above its recent mean.

    A lasting rise must not stop training. So a value that is still that high after five skips in a row is taken as the
    new level, with a warning, and its history starts again. An update with less than half the usual number of items is
    noisier, and gets that much more room.

    Args:
        window: How many applied updates the mean is over. It judges once it has half of them.
        sigma: How many standard deviations above the mean a spike is.

    Example:
        fulmen.fit(module, data, max_steps=10_000, callbacks=[fulmen.callbacks.SkipSpikes()])
    """

    def __init__(self, window: int = 128, sigma: float = 6) -> None:
        self.window = config.whole_number(window, "SkipSpikes.window", minimum=4)
        self.sigma = config.number(sigma, "SkipSpikes.sigma", minimum=0)
        self._histories: dict[str, deque[float]] = {}
        self._skips: Counter[str] = Counter()  # In a row. Per value, because optimizers may take turns.

    @property
    def state_key(self) -> str:
        return f"SkipSpikes({self.window}, {self.sigma:g})"

    def state_dict(self) -> dict[str, Any]:
        return {"histories": {name: list(found) for name, found in self._histories.items()}, "skips": dict(self._skips)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._histories = {name: deque(values, self.window) for name, values in state["histories"].items()}
        self._skips = Counter(state["skips"])

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        super().setup(trainer, module, stage)
        if lightning.is_fresh_fit(trainer, stage):
            self._histories, self._skips = {}, Counter()

    def on_before_update(self, context: Context, update: Update) -> None:
        noise = self._noise(update)
        for name, value in _values_of(update).items():
            if value <= (limit := self._limit(name, noise)):
                self._skips[name] = 0
            elif self._skips[name] < _MOST_SKIPS_IN_A_ROW or not math.isfinite(value):
                self._skips[name] += 1
                update.skip(f"SkipSpikes: the {name} is {value:.4g}, and its limit {limit:.4g}")
            else:
                del self._histories[name], self._skips[name]
                messages.warn(
                    f"SkipSpikes: the {name} is still {value:.4g} at step {update.step}, after "
                    f"{_MOST_SKIPS_IN_A_ROW} skips in a row. It takes that as the new level, and training goes on."
                )

    def on_after_update(self, context: Context, update: Update) -> None:
        if update.status == "applied" and update.optimizers:
            values = _values_of(update) if self._noise(update) == 1 else {}
            for name, value in (values | {_ITEMS: update.num_items}).items():
                self._histories.setdefault(name, deque(maxlen=self.window)).append(value)

    def _noise(self, update: Update) -> float:
        """Say how much more a mean of fewer items scatters, such as an epoch's last batch."""
        ratio = statistics.median(self._histories.get(_ITEMS) or [0]) / (update.num_items or 1)
        return math.sqrt(ratio) if ratio > 2 else 1

    def _limit(self, name: str, noise: float) -> float:
        history = self._histories.get(name, ())
        if 2 * len(history) < self.window:
            return math.inf
        mean = math.fsum(history) / len(history)
        deviation = math.dist(history, [mean] * len(history)) / math.sqrt(len(history) - 1)
        return mean + abs(mean) * (noise - 1) + self.sigma * deviation * noise


def _values_of(update: Update) -> dict[str, float]:
    loss = update.loss
    losses = {f"loss of {name}": value for name, value in loss.items()} if isinstance(loss, dict) else {"loss": loss}
    norms = {f"gradient norm of {name}": norm for name, norm in update.grad_norms.items()}
    return {name: value for name, value in (losses | norms).items() if value is not None}
