"""This file reads the limits at which a run ends from its Trainer."""

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Timer

from fulmen._support import lightning
from fulmen._support.config import limit


def timer_of(trainer: Trainer) -> Timer | None:
    """Return the callback that enforces `max_time`, if there is one."""
    timers = [c for c in lightning.callbacks_of(trainer) if isinstance(c, Timer) and c.time_remaining() is not None]
    return timers[0] if timers else None


def limits_of(trainer: Trainer, patience: int | None) -> dict[str, float]:
    """Return each limit, or infinity for none. Call this before the run, while the timer is at zero."""
    timer = timer_of(trainer)
    is_unlimited = trainer.max_epochs is None and trainer.max_steps == -1 and timer is None
    given = {
        "max_epochs": 1000 if is_unlimited else trainer.max_epochs,  # Lightning's default.
        "max_steps": trainer.max_steps,
        "max_time": timer.time_remaining() if timer else None,
        "patience": patience,
    }
    return {name: limit(value) for name, value in given.items()}
