"""Weight decay that changes over the run."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from fulmen._support import config, lightning
from fulmen._support.names import unknown
from fulmen.callbacks._shared.timing import Ramp, is_logging_step, log_now
from fulmen.engine.engine import running_engine


class WeightDecaySchedule(Callback):
    """A cosine from `start` to `end`, logged as `weight_decay`. Groups configured with no decay keep none.

    Args:
        optimizer: The name of the one that it is for, which the logged name then ends with. Default: all.
    """

    def __init__(self, start: float, end: float, *, optimizer: str | None = None) -> None:
        start = config.number(start, "WeightDecaySchedule.start", minimum=0)
        self._ramp = Ramp("WeightDecaySchedule", start, config.number(end, "WeightDecaySchedule.end", minimum=0))
        self.optimizer = optimizer
        self._groups: list[dict[str, Any]] = []

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        _, training = running_engine(module)
        names = [slot.name for slot in training.slots]
        if self.optimizer not in (None, *names):
            raise unknown("WeightDecaySchedule.optimizer", f"optimizer {self.optimizer!r}", self.optimizer, names)
        for other in [c for c in lightning.callbacks_of(trainer) if isinstance(c, WeightDecaySchedule)]:
            if other is not self and other.optimizer in (None, self.optimizer):
                raise ValueError("Two WeightDecaySchedules are for the same optimizer. Give each its optimizer=.")
        self._groups = [
            group
            for slot in training.slots
            for group, configured in zip(slot.optimizer.param_groups, slot.configured, strict=False)
            if self.optimizer in (None, slot.name) and configured.get("weight_decay")
        ]
        if not self._groups:
            raise ValueError(
                "WeightDecaySchedule: no parameter group has weight decay. Give the optimizer any above 0."
            )
        self._ramp.measure(training)

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        decay = self._ramp.at(trainer.global_step)
        for group in self._groups:
            group["weight_decay"] = decay

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        training = running_engine(module)[1]
        if is_logging_step(training) or training.ends_epoch:
            name = "weight_decay" if self.optimizer is None else f"weight_decay_{self.optimizer}"
            log_now(trainer, {name: self._groups[0]["weight_decay"]})
