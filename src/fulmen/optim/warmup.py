"""This file holds the two schedules that torch lacks: a warmup before any other, and warmup-stable-decay."""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau


class Warmup(LRScheduler):
    """`Warmup` runs step k of the first `steps` at (k + 1) / steps of `rates`, then hands over to `after`.

    torch's `SequentialLR` cannot do this: it refuses a plateau scheduler.
    """

    def __init__(self, after: LRScheduler, steps: int, rates: list[float]) -> None:
        # No super().__init__(): it would step, and `after` has already set the optimizer up.
        self.optimizer = after.optimizer
        self.after = after
        self.steps = steps
        self.rates = rates
        self.rates_at_handover = current_lrs(self.optimizer)
        self.last_epoch = 0
        self._set_rates([rate / steps for rate in rates])

    def step(self, metrics: Any = None) -> None:
        """Advance by one step; or, given a value, report it to the plateau scheduler if that has begun."""
        if metrics is not None:
            if self.last_epoch >= self.steps:
                self.after.step(metrics)
            return
        self.last_epoch += 1
        if self.last_epoch < self.steps:
            self._set_rates([rate * (self.last_epoch + 1) / self.steps for rate in self.rates])
        elif self.last_epoch == self.steps:
            self._set_rates(self.rates_at_handover)
        elif not isinstance(self.after, ReduceLROnPlateau):
            self.after.step()

    def get_last_lr(self) -> list[float | Tensor]:
        return list(current_lrs(self.optimizer))

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "after": self.after.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.after.load_state_dict(state_dict["after"])
        super().load_state_dict({**state_dict, "after": self.after})

    def _set_rates(self, rates: list[float]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=False):
            set_lr(group, rate)


class WarmupStableDecay(LRScheduler):
    """This schedule keeps the learning rates, and then takes them linearly to 0 at the end of the run.

    Args:
        optimizer: The schedule sets its learning rates.
        total_steps: The step at which they reach 0. In `optim` it is inferred.
        decay: How long they fall: a share of `total_steps` up to 1, or a count of steps above it.

    Example:
        optim = {"scheduler": {"type": "WarmupStableDecay", "warmup": 100, "decay": 0.1}}
    """

    def __init__(self, optimizer: Optimizer, total_steps: int, decay: float = 0.2) -> None:
        if not (0 < decay <= 1 or (decay > 1 and float(decay).is_integer())):
            raise ValueError(f"decay is a share of the run, above 0 and at most 1, or a count of steps; got {decay}.")
        if decay > total_steps:
            raise ValueError(f"decay is {decay} steps, and the run has only {total_steps} after any warmup.")
        self.total_steps = total_steps
        self.decay_steps = int(decay) if decay > 1 else max(1, round(decay * total_steps))
        super().__init__(optimizer)

    def get_lr(self) -> list[float | Tensor]:
        share = min(1.0, max(0, self.total_steps - self.last_epoch) / self.decay_steps)
        return [rate * share for rate in self.base_lrs]


def current_lrs(optimizer: Optimizer) -> list[float]:
    return [float(group["lr"]) for group in optimizer.param_groups]


def set_lr(group: dict[str, Any], rate: float) -> None:
    if isinstance(group["lr"], Tensor):  # A captured or compiled step reads this very tensor.
        group["lr"].fill_(rate)
    else:
        group["lr"] = rate
