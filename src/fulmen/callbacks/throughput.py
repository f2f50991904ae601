"""This file measures how fast training goes, and whether it waits for data."""

import math
import time
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from fulmen._support.batch import size_of
from fulmen._support.memory import peak_bytes
from fulmen.engine.callback import Callback, Context


class Throughput(Callback):
    """This callback logs `items_per_second` over all ranks, and the worst `data_wait_share` and `peak_memory_mb`.

    The first two cover the batches since the previous row, by the host's clock. Validation and checkpoints are not
    counted. The memory is the CUDA allocator's peak on a GPU, and otherwise the process's.

    Example:
        fulmen.fit(module, data, max_epochs=10, callbacks=[fulmen.callbacks.Throughput()])
    """

    priority = 1  # After the other callbacks, whose time is no waiting for data.

    def __init__(self) -> None:
        self._items = self._working = self._waiting = 0.0
        self._began = 0.0
        self._ended: float | None = None  # None: more than loading lies between that batch and the next.

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._items = self._working = self._waiting = 0.0
        self._ended = time.perf_counter()

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.on_train_epoch_start(trainer, module)

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, *_: object) -> None:
        self._began = time.perf_counter()
        self._waiting += 0 if self._ended is None else self._began - self._ended

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, state: Any, batch: object, index: int
    ) -> None:
        context = Context(module)
        if batch is not None:
            self._items += (size_of(batch) or 1) if state.get("num_items") is None else state["num_items"]
            self._working += time.perf_counter() - self._began
        if context.is_logging_step or trainer.is_last_batch or index + 1 == trainer.num_training_batches:
            seconds = (self._working + self._waiting) or math.inf  # All batches may have been None.
            mine = (float(self._items), seconds, self._waiting / seconds, peak_bytes(module.device) / 2**20)
            items, times, shares, peaks = zip(*context.all_gather(mine), strict=True)
            context.log("items_per_second", sum(items) / max(times))
            context.log("data_wait_share", max(shares))
            context.log("peak_memory_mb", max(peaks))
            context.flush_log()  # Now, or the loggers' time would count as waiting for data.
            self._items = self._working = self._waiting = 0.0
        self._ended = time.perf_counter()

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._ended = time.perf_counter()

    def on_save_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._ended = None
