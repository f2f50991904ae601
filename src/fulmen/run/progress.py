"""This file reports progress in a log file, where a bar would write thousands of lines."""

import math
import time

from lightning.pytorch import Callback, LightningModule, Trainer

from fulmen._support import messages

_SECONDS_BETWEEN_LINES = 30


class ProgressLines(Callback):
    """`ProgressLines` logs the step and the progress bar's values every half minute."""

    def __init__(self, *, ends_with_best: bool = False) -> None:
        """`ends_with_best` says that the last values may belong to weights that are not the final ones."""
        self._ends_with_best = ends_with_best
        self._last_line = -math.inf

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: object) -> None:
        if time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._say(trainer, f"epoch {trainer.current_epoch}, step {trainer.global_step}")

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        place = f"finished at step {trainer.global_step}"
        if self._ends_with_best:
            messages.info(place)
        else:
            self._say(trainer, place)

    def _say(self, trainer: Trainer, place: str) -> None:
        self._last_line = time.monotonic()
        values = [f"{name} {value:.4g}" for name, value in trainer.progress_bar_metrics.items()]
        messages.info(", ".join([place, *values]))
