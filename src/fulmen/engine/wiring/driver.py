"""The engine's place among Lightning's events.

It is a callback, and the first one, so that a subclass may override any hook without calling `super()`
and other callbacks find its values ready. The few things that must come last are in `hooks.py`.
"""

from functools import partial
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from fulmen._support import lightning
from fulmen.checkpoint import writer
from fulmen.data import datamodule
from fulmen.data.datamodule import DataModule
from fulmen.data.resumable import ResumableLoader
from fulmen.engine.batch_size import search_batch_size
from fulmen.engine.engine import Engine, engine_of, require_engine
from fulmen.engine.parallel import ddp, fsdp_checkpoints
from fulmen.engine.recording.means import Means
from fulmen.engine.resume.position import Position
from fulmen.engine.wiring.stock import adopt_found_rate, offer_rate_attribute, show_validation_step, stop_posing


class Driver(Callback):
    _fulmen_turn = -2

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        if engine := engine_of(module):
            stop_posing(module)
            engine.begin_run(is_fit=stage == "fit")
            engine.module.moves_batches_plainly = not lightning.has_transfer_hooks(module, _data_of(trainer))
            offer_rate_attribute(trainer, module)
            fsdp_checkpoints.take_over(trainer, module)
            if stage == "fit":
                ddp.add_anchor(trainer, engine.module)
            writer.begin_run(trainer.strategy.checkpoint_io)
            if isinstance(data := _data_of(trainer), DataModule):
                finder = partial(search_batch_size, module, trainer=trainer, device=trainer.strategy.root_device)
                datamodule.begin_run(data, finder, is_fresh=is_fresh_fit(trainer, stage))

    def teardown(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        if engine := engine_of(module):
            self._let_go(trainer, engine)
            adopt_found_rate(trainer, module)
            writer.end_run(trainer.strategy.checkpoint_io)  # `ModelParallelStrategy` does not.

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        if engine := engine_of(module):
            stop_posing(module)
            self._let_go(trainer, engine)

    def _let_go(self, trainer: Trainer, engine: Engine) -> None:
        engine.until_evaluation_ends.close()
        fsdp_checkpoints.hand_back(trainer)
        show_validation_step(engine.module)
        if isinstance(data := _data_of(trainer), DataModule):
            datamodule.end_run(data)
        for loader in (*lightning.fit_loaders(trainer), *lightning.loaders_of(trainer)):
            if isinstance(loader, ResumableLoader):
                loader.close()  # Workers that are left to the garbage collector take seconds each to end.
        if engine.training:
            engine.training.parallel.close()

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        if engine := engine_of(module):
            engine.keep_monitors()
            ddp.remove_anchor(engine.module)

    def on_sanity_check_start(self, trainer: Trainer, module: LightningModule) -> None:
        if engine := engine_of(module):
            lightning.set_up_validation_data(trainer)
            engine.set_random_state_aside()

    def on_sanity_check_end(self, trainer: Trainer, module: LightningModule) -> None:
        if engine := engine_of(module):
            engine.take_random_state_back()

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        if engine := engine_of(module):
            engine.begin_training()

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        if (engine := engine_of(module)) and (training := engine.training):
            # Not at the epoch's end: hooks there may read them, and a checkpoint may be for mid-epoch.
            training.log.epoch = Means()
            if training.metrics:
                training.metrics.reset()

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, batch: Any, batch_idx: int) -> None:
        if engine := engine_of(module):
            engine.random_state, engine.generator_states = None, {}  # If it was set aside, no validation came.

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if (engine := engine_of(module)) and (training := engine.training):
            if not training.has_stepped and batch is not None:
                raise ValueError(
                    f"{type(module).__name__}.training_step trains nothing unless it calls super().training_step. "
                    "Put its code in forward(self, batch, stage)."
                )
            training.has_stepped = False
            engine.position = Position.at_batch_end(trainer, batch_idx)
            if not training.batches_pending:
                training.parallel.after_update()

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        if not ((engine := engine_of(module)) and (training := engine.training) and (position := engine.position)):
            return
        was_stopped = trainer.should_stop or trainer.global_step == trainer.max_steps
        if not (position.is_last_batch or was_stopped):
            training.end_epoch_early()
        position.epoch_is_closed = position.is_last_batch or not was_stopped
        training.log.end_epoch(training.metrics)
        if position.epoch_is_closed and trainer.current_epoch == training.first_epoch:
            training.warn_of_idle_optimizers()

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        if engine := engine_of(module):
            engine.set_random_state_aside()  # For a checkpoint saved after `fit`.

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        if not (engine := engine_of(module)):
            return
        engine.begin_evaluation("validate")
        if engine.training and is_real_validation(trainer):
            engine.training.parallel.share_buffers()
            engine.training.log.show_epoch_so_far(engine.training.metrics)
            engine.moments.begin_validation(trainer)

    def on_validation_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        if (engine := engine_of(module)) and engine.evaluation and not trainer.sanity_checking:
            engine.evaluation.finish(trainer, engine.ranks, engine.user_log.names)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.on_test_end(trainer, module)
        if (engine := engine_of(module)) and engine.training and engine.position and is_real_validation(trainer):
            engine.moments.end_validation(trainer)
            engine.position.awaits_validation = False
            if not engine.moments.is_extra:
                engine.training.schedules.report_to_plateaus(engine.moments.is_read_after_validation)

    def on_test_start(self, trainer: Trainer, module: LightningModule) -> None:
        if engine := engine_of(module):
            engine.begin_evaluation("test")

    def on_test_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.on_validation_epoch_end(trainer, module)

    def on_test_end(self, trainer: Trainer, module: LightningModule) -> None:
        if engine := engine_of(module):
            engine.until_evaluation_ends.close()

    def on_predict_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.on_test_end(trainer, module)

    def on_predict_start(self, trainer: Trainer, module: LightningModule) -> None:
        if (engine := engine_of(module)) and (metrics := engine.module.metrics.of("predict")):
            metrics.reset()


def _data_of(trainer: Any) -> Any:
    return trainer.datamodule


def is_real_validation(trainer: Trainer) -> bool:
    """One within `fit`, and not the sanity check."""
    return trainer.state.fn == "fit" and not trainer.sanity_checking


def validation_counts(trainer: Trainer, module: LightningModule) -> bool:
    """Not the sanity check, nor the one that Lightning adds when asked to stop, which a resumed run would repeat."""
    return is_real_validation(trainer) and not require_engine(module).moments.is_extra


def is_fresh_fit(trainer: Trainer, stage: str) -> bool:
    """Asked in `setup`, which comes before a checkpoint is loaded. A Trainer's second `fit` is not fresh."""
    return stage == "fit" and trainer.global_step == 0
