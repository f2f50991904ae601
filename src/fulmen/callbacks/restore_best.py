"""`RestoreBest` keeps the best weights in memory, and puts them back when training ends."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import OnExceptionCheckpoint

from fulmen._support import lightning
from fulmen._support.monitor import BestScore, parse_mode, require_mode, scalar_metrics
from fulmen.checkpoint import format as checkpoint_format
from fulmen.checkpoint.export import final_weights
from fulmen.checkpoint.snapshot import on_cpu
from fulmen.checkpoint.weights import copied_weights, load_weights
from fulmen.engine.callback import Callback, Context


class RestoreBest(Callback):
    """However training ends, the module gets the weights and buffers of its best `monitor`. Needs no folder.

    The copy is in host memory, and under FSDP2 each rank has only its shards. Of several, the last in the list decides.

    Args:
        monitor: A logged value.
        mode: "min" or "max". None infers it for a loss or a declared metric.

    Example:
        lightning.Trainer(max_epochs=10, callbacks=[fulmen.callbacks.RestoreBest("val_loss")]).fit(module, data)
    """

    def __init__(self, monitor: str, mode: str | None = None) -> None:
        self.monitor = monitor
        self.mode = parse_mode(mode, "RestoreBest.mode")
        self._mode_in_use = self.mode
        self._best: dict[str, Any] = {}
        self._displaced: dict[str, Any] = {}

    @property
    def best_score(self) -> float | None:
        return self._best.get("score")

    @property
    def state_key(self) -> str:
        return f"RestoreBest({self.monitor!r}, {self.mode!r})"

    def state_dict(self) -> dict[str, Any]:
        return dict(self._best)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best = on_cpu(state)

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        super().setup(trainer, module, stage)
        if lightning.is_fresh_fit(trainer, stage):
            self._best = {}

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._mode_in_use = require_mode(module, self.monitor, self.mode)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.on_validation_end(trainer, module)
        if self._best.get("step") == trainer.global_step:  # The same weights, now with the epoch's values too.
            self._best["metrics"] = scalar_metrics(trainer)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        score = Context(module).read_monitor(self.monitor)
        if score is not None and BestScore(self.best_score).update(score, self._mode_in_use):
            with Context(module).evaluation_weights():
                self._best = {"score": score, "metrics": scalar_metrics(trainer), "weights": copied_weights(module)}
            self._best |= {"step": trainer.global_step, "monitor": self.monitor, "mode": self._mode_in_use}

    def on_save_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._displaced:  # That checkpoint is saved after the best came back, and is there to be resumed from.
            checkpoint["state_dict"], self._displaced = self._displaced, {}
        if self._best and "callbacks" in checkpoint:  # For `fit`, which takes its final weights from the file.
            checkpoint_format.part_to_fill(checkpoint)["restore_best"] = dict(self._best)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self._best and trainer.state.fn == "fit" and not lightning.is_fast_dev_run(trainer):
            load_weights(module, final_weights(self._best["weights"]), strict=True)

    def on_exception(self, trainer: Trainer, module: LightningModule, *_: object) -> None:
        if self._best and any(isinstance(saver, OnExceptionCheckpoint) for saver in trainer.checkpoint_callbacks):
            self._displaced = copied_weights(module)
        self.on_train_end(trainer, module)
