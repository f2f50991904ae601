"""When a callback is due, and how far the run has come."""

import math

from lightning.pytorch import LightningModule, Trainer

from fulmen._support import lightning
from fulmen.engine.engine import require_engine
from fulmen.engine.recording.publish import publish
from fulmen.engine.training import Training


def is_logging_step(training: Training) -> bool:
    """Asked at a batch's end."""
    every = training.trainer.log_every_n_steps
    return not training.batches_pending and every > 0 and training.trainer.global_step % every == 0


def log_now(trainer: Trainer, values: dict[str, float]) -> None:
    """At a batch's end, into that step's row."""
    lightning.send_to_loggers(trainer, publish(trainer, values, ()))


def epoch_is_whole(module: LightningModule) -> bool:
    position = require_engine(module).position
    return position is not None and position.epoch_is_closed


class Ramp:
    """From `start` at the first update towards `end` at the run's end, along half a cosine."""

    def __init__(self, who: str, start: float, end: float) -> None:
        self.who = who
        self.start = start
        self.end = end
        self._length = math.inf

    def measure(self, training: Training) -> None:
        self._length = training.run_length()
        if self.start != self.end and math.isinf(self._length):
            raise ValueError(f"{self.who}: a ramp needs the length of the run, which is unknown. Set max_steps.")

    def at(self, step: int) -> float:
        return self.end + (self.start - self.end) * (1 + math.cos(math.pi * min(1, step / self._length))) / 2
