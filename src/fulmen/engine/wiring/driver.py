"""Lightning's events, passed on to the engine.

The driver is a callback, and the first one, so that a subclass may override any hook without calling `super()`
and other callbacks find its values ready. It is in the Trainer's list only during a run.
"""

from functools import partial

from lightning.pytorch import Callback, LightningModule, Trainer

from fulmen._support import lightning, messages
from fulmen._support.ranks import Ranks
from fulmen.checkpoint import writer
from fulmen.data import datamodule
from fulmen.data.datamodule import DataModule
from fulmen.engine.glue import ResumableLoader
from fulmen.engine.batch_size import search_batch_size
from fulmen.engine.engine import Engine, training_of
from fulmen.engine.parallel import ddp, fsdp_checkpoints
from fulmen.engine.wiring import loggers, order, stock
from fulmen.engine.wiring.savers import BeforeSavers


class Driver(Callback):
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.before_savers = BeforeSavers(engine)
        self._arranged: list[Callback] | None = None

    def join(self, trainer: Trainer) -> None:
        """Called before Lightning checks the module, and before any `setup`."""
        undo, original = self.engine.until_run_ends, list(lightning.callbacks_of(trainer))
        undo.callback(order.put_back, trainer, original, self, self.before_savers)
        self._arrange(trainer)
        stock.pass_lightnings_checks(trainer, self.engine.module, undo)

    def _arrange(self, trainer: Trainer) -> None:
        if self._arranged != lightning.callbacks_of(trainer):
            order.arrange(trainer, self, self.before_savers)
            self._arranged = list(lightning.callbacks_of(trainer))

    def setup(self, trainer: Trainer, _: LightningModule, stage: str) -> None:
        module, undo, data = self.engine.module, self.engine.until_run_ends, lightning.datamodule_of(trainer)
        module.automatic_optimization = False
        module.moves_batches_plainly = not lightning.has_transfer_hooks(module, data)
        copies = trainer.world_size // (trainer.distributed_sampler_kwargs or {}).get(
            "num_replicas", trainer.world_size
        )
        ranks = Ranks(trainer.world_size, lightning.timeout_of(trainer.strategy), copies)
        self.engine.begin_run(ranks, is_fit=stage == "fit")
        self._arrange(trainer)  # The module's `configure_callbacks` may have added some.
        stock.offer_lr_attribute(trainer, module)
        if fsdp_checkpoints.is_sharding(trainer):
            undo.enter_context(fsdp_checkpoints.own_methods(trainer))
            # FSDP2 keeps what it gathers, and an inference tensor cannot be trained afterwards.
            for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
                undo.enter_context(lightning.overriding(loop, inference_mode=False))
        loggers.allow_changed_parameters(trainer, undo)
        if stage == "fit":
            messages.begin_run()
            ddp.add_anchor(trainer, module)
        writer.begin_run(trainer.strategy.checkpoint_io)
        if isinstance(data, DataModule):
            finder = partial(search_batch_size, module, trainer=trainer, device=trainer.strategy.root_device)
            datamodule.begin_run(data, finder, is_fresh=lightning.is_fresh_fit(trainer, stage))
            undo.callback(datamodule.end_run, data)

    def teardown(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self.on_exception(trainer, module)
        stock.adopt_found_lr(trainer, self.engine.module)
        writer.end_run(trainer.strategy.checkpoint_io)

    def on_exception(self, trainer: Trainer, module: LightningModule, *_: object) -> None:
        self.engine.until_evaluation_ends.close()
        self.engine.module._take_delivery()
        if self.engine.training:
            self.engine.training.evaluation_weights.eval()
        self.engine.until_run_ends.close()
        for loader in (*lightning.fit_loaders(trainer), *lightning.loaders_of(trainer)):
            if isinstance(loader, ResumableLoader):
                loader.close()  # Workers that are left to the garbage collector take seconds each to end.
        if fsdp_checkpoints.is_sharding(trainer):  # Other strategies do it themselves.
            writer.end_run(trainer.strategy.checkpoint_io)

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._arrange(trainer)
        self.engine.restore_scheduler_monitors()
        ddp.remove_anchor(self.engine.module)

    def on_sanity_check_start(self, trainer: Trainer, module: LightningModule) -> None:
        lightning.set_up_validation_data(trainer)
        training_of(module).random_state.set_aside()

    def on_sanity_check_end(self, trainer: Trainer, module: LightningModule) -> None:
        training_of(module).random_state.take_back()

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.engine.start_training()

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        training_of(module).begin_epoch()

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, *_: object) -> None:
        self._arrange(trainer)  # Any hook may have added one.
        training_of(module).begin_batch()

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, _: object, batch: object, index: int
    ) -> None:
        training_of(module).end_batch(batch, index)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        training_of(module).end_epoch()

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        training_of(module).evaluation_weights.eval()
        training_of(module).random_state.refresh()
        training_of(module).random_state.set_aside()  # For a checkpoint saved after `fit`.

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.engine.begin_evaluation("validate")
        if lightning.is_validating_in_fit(trainer):
            training_of(module).begin_validation(self.engine.until_evaluation_ends)
            self.engine.until_evaluation_ends.enter_context(training_of(module).evaluation_weights.applied())
        self.engine.isolate_evaluation()

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.engine.finish_evaluation()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.engine.until_evaluation_ends.close()
        self.engine.passes = None
        if lightning.is_validating_in_fit(trainer):
            training_of(pl_module).end_validation()

    def on_test_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.engine.begin_evaluation("test")
        self.engine.isolate_evaluation()

    def on_predict_start(self, trainer: Trainer, module: LightningModule) -> None:
        if metrics := self.engine.module.metrics.of("predict"):
            metrics.reset()

    on_test_epoch_end = on_validation_epoch_end
    on_test_end = on_predict_end = on_validation_end
