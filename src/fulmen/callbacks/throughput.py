"""How fast training goes, and whether it waits for data."""

import time
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from fulmen._support.memory import peak_bytes
from fulmen.callbacks._shared.timing import is_logging_step, log_now
from fulmen.engine.engine import running_engine


class Throughput(Callback):
    """Logs `items_per_second` over all ranks, and the worst rank's `data_wait_share` and `peak_memory_mb`.

    The first two cover the batches since the previous row. Validation and checkpoints are not counted.
    """

    _fulmen_turn = 1  # After the other callbacks, whose time is no waiting for data.

    def __init__(self) -> None:
        self._items = self._working = self._waiting = 0.0
        self._began = 0.0
        self._ended: float | None = None  # None: more than loading lies between that batch and the next.

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._items = self._working = self._waiting = 0.0
        self._ended = time.perf_counter()

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.on_train_epoch_start(trainer, module)

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        self._began = time.perf_counter()
        self._waiting += 0 if self._ended is None else self._began - self._ended

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        engine, training = running_engine(module)
        self._items += training.latest_items
        self._working += time.perf_counter() - self._began
        if is_logging_step(training) or training.ends_epoch:
            seconds = self._working + self._waiting
            mine = (self._items, seconds, self._waiting / seconds, peak_bytes(module.device) / 2**20)
            items, times, shares, peaks = zip(*engine.ranks.exchange(mine), strict=True)
            rate = sum(items) / max(times)
            log_now(trainer, {"items_per_second": rate, "data_wait_share": max(shares), "peak_memory_mb": max(peaks)})
            self._items = self._working = self._waiting = 0.0
        self._ended = time.perf_counter()

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._ended = time.perf_counter()

    def on_save_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._ended = None
