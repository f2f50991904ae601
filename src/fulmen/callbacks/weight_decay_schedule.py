"""This file changes the weight decay over the run."""

from lightning.pytorch import LightningModule, Trainer
from torch.optim import Optimizer

from fulmen._support import config, lightning
from fulmen._support.names import unknown
from fulmen.callbacks._shared.ramp import Ramp
from fulmen.engine.callback import Callback, Context, Update


class WeightDecaySchedule(Callback):
    """This callback moves the weight decay along a cosine, and logs it as `weight_decay`. Groups with none keep none.

    Args:
        start, end: The decay at the first update, and at the run's end.
        optimizer: The name of the one that it is for, which the logged name then ends with. Default: all.

    Example:
        schedule = fulmen.callbacks.WeightDecaySchedule(0.04, 0.4)
    """

    def __init__(self, start: float, end: float, *, optimizer: str | None = None) -> None:
        start = config.number(start, "WeightDecaySchedule.start", minimum=0)
        self._ramp = Ramp("WeightDecaySchedule", start, config.number(end, "WeightDecaySchedule.end", minimum=0))
        self.optimizer = optimizer
        self._groups: list[tuple[Optimizer, int]] = []

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        """Note the decays before a checkpoint is loaded, in which a ramp from 0 may have left none."""
        optimizers = Context(module).optimizers
        if self.optimizer not in (None, *optimizers):
            raise unknown("WeightDecaySchedule.optimizer", f"optimizer {self.optimizer!r}", self.optimizer, optimizers)
        for other in [c for c in lightning.callbacks_of(trainer) if isinstance(c, WeightDecaySchedule)]:
            if other is not self and other.optimizer in (None, self.optimizer):
                raise ValueError("Two WeightDecaySchedules are for the same optimizer. Give each its optimizer=.")
        self._groups = [
            (optimizer, index)
            for name, optimizer in optimizers.items()
            for index, group in enumerate(optimizer.param_groups)
            if self.optimizer in (None, name) and group.get("weight_decay")
        ]
        if not self._groups:
            raise ValueError(
                "WeightDecaySchedule: no parameter group has weight decay. Give the optimizer any above 0."
            )

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._ramp.measure(Context(module).total_steps)

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, *_: object) -> None:
        decay = self._ramp.at(trainer.global_step)
        for optimizer, index in self._groups:
            optimizer.param_groups[index]["weight_decay"] = decay

    def on_after_update(self, context: Context, update: Update) -> None:
        if context.is_logging_step or update.ends_epoch:
            name = "weight_decay" if self.optimizer is None else f"weight_decay_{self.optimizer}"
            context.log(name, self._ramp.at(update.step))
