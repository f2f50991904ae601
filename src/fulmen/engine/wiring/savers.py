"""What must happen after the user's callbacks, and before those that save checkpoints."""

import time
import warnings
from pathlib import Path

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from fulmen._support import lightning, messages
from fulmen.engine.engine import Engine, training_of
from fulmen.engine.optimization.updater import UpdateResult
from fulmen.engine.training import Training


class BeforeSavers(Callback):
    """Writes what callbacks have logged, and mends `ModelCheckpoint`s that save by steps or by time.

    Under manual optimization those never save by time, and warn that the file has the weights after the
    step, as it should. They also need the training loss between logging steps.
    """

    on_train_batch_start = None  # type: ignore[assignment]  # Lightning passes over a hook that is no function.

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._last_saves: dict[ModelCheckpoint, float] = {}

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        savers = [saver for saver in trainer.checkpoint_callbacks if isinstance(saver, ModelCheckpoint)]
        self._last_saves = {s: time.monotonic() for s in savers if lightning.checkpoint_triggers(s) != (0, None)}
        if self._last_saves:
            warnings.filterwarnings("ignore", message="Using ModelCheckpoint with manual optimization")
            self.engine.until_run_ends.callback(_remove_filter, warnings.filters[0])

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: object) -> None:
        training = self.engine.training
        if not (training and training.result and training.batch):
            return
        if training.batch.is_logging_step:
            self.engine.callback_log.flush(trainer)
        save_if_requested(training, heard_at=training.result)
        for saver, last_save in self._last_saves.items():
            steps, seconds = lightning.checkpoint_triggers(saver)
            is_time = seconds is not None and training.ranks.exchange(time.monotonic() - last_save >= seconds)[0]
            if is_time or (steps and trainer.global_step % steps == 0):
                training.show_epoch_so_far(with_metrics=False)
            if is_time:
                lightning.save_with(saver, trainer)
                self._last_saves[saver] = time.monotonic()

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.engine.callback_log.add_to_results(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.engine.callback_log.flush(trainer)
        if lightning.is_validating_in_fit(trainer):
            training_of(pl_module).after_validation_callbacks()
            save_if_requested(training_of(pl_module))

    on_test_epoch_end = on_validation_epoch_end
    on_test_end = on_train_end = on_validation_end


def save_if_requested(training: Training, heard_at: UpdateResult | None = None) -> None:
    """Under the stock Trainer. `fit` has its own checkpointer."""
    if training.settings.run_dir is None and training.requests.take_checkpoint_request(heard_at):
        trainer = training.trainer
        path = Path(getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.default_root_dir, "requested.ckpt")
        trainer.save_checkpoint(path, weights_only=False)
        messages.info(f"A callback asked for a checkpoint at step {trainer.global_step}: {path}")


def _remove_filter(entry: object) -> None:
    if entry in warnings.filters:
        warnings.filters.remove(entry)  # type: ignore[attr-defined]
