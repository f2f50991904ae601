"""This file joins a Trainer for one run, and leaves it as it was.

fulmen replaces the Trainer's `fit_loop.run` by its own loop, and wraps four steps of the evaluation loops. It also
puts one callback at the head of the Trainer's list, which hears when the run begins and ends.
"""

import functools
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Callback as LightningCallback
from lightning.pytorch import LightningModule, Trainer

from fulmen._support import lightning, messages, secrets
from fulmen._support.ranks import Ranks
from fulmen.checkpoint import writer
from fulmen.data import datamodule
from fulmen.data.datamodule import DataModule
from fulmen.data.loader import Loader
from fulmen.engine import lr_finder, meta_weights
from fulmen.engine.base import ModuleBase
from fulmen.engine.batch_size import search_batch_size
from fulmen.engine.callback import Callback, Context
from fulmen.engine.checkpointer import StockCheckpointer
from fulmen.engine.engine import Engine
from fulmen.engine.hooks import Hooks
from fulmen.engine.logging import mlflow
from fulmen.engine.parallel import agreement, ddp, fsdp_checkpoints
from fulmen.engine.trainer_run import TrainerRun

_EVALUATION_STEPS = {"validate": "validation_step", "test": "test_step", "predict": "predict_step"}


def attach(engine: Engine, trainer: Trainer) -> None:
    """Join the Trainer. This must come before Lightning checks the module, and before any `setup`."""
    module, undo, original = engine.module, engine.until_run_ends, list(lightning.callbacks_of(trainer))
    hooks = engine.hooks = Hooks(trainer, Callback, Context(module))
    hooks.first = attachment = _Attachment(engine, hooks)
    lightning.set_callbacks(trainer, [attachment, *original])
    hooks.refresh()
    undo.callback(_put_callbacks_back, trainer, original, attachment)
    undo.enter_context(lightning.moving_batches_with(module, engine.transfer.prepare, engine.transfer.move))
    if trainer.state.fn == "fit":
        undo.enter_context(lightning.replacing_fit_loop(trainer, attachment.run_fit_loop))


def _put_callbacks_back(trainer: Trainer, original: list[LightningCallback], attachment: LightningCallback) -> None:
    """Restore the user's order. Callbacks that have joined during the run follow."""
    places = {id(callback): index for index, callback in enumerate(original)}
    theirs = [callback for callback in lightning.callbacks_of(trainer) if callback is not attachment]
    lightning.set_callbacks(trainer, sorted(theirs, key=lambda callback: places.get(id(callback), len(places))))


def _log_without_secrets(log_hyperparams: Callable[..., None], params: Any, *args: Any, **kwargs: Any) -> None:
    log_hyperparams(secrets.left_out(params), *args, **kwargs)


class _Attachment(LightningCallback):
    """As a callback it needs no hook of the module, so a subclass may override those without calling `super()`."""

    def __init__(self, engine: Engine, hooks: Hooks) -> None:
        self.engine, self.hooks = engine, hooks

    def run_fit_loop(self) -> None:
        """Run fulmen's loop. A tuner does that too, with callbacks of its own in place of the Trainer's."""
        self.engine.run_fit_loop(is_trial=self not in lightning.callbacks_of(self.hooks.trainer))

    def setup(self, trainer: Trainer, _: LightningModule, stage: str) -> None:
        engine, module, undo = self.engine, self.engine.module, self.engine.until_run_ends
        data = lightning.datamodule_of(trainer)
        engine.transfer.has_hooks = lightning.has_transfer_hooks(module, data)
        share = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": trainer.world_size}
        copies = trainer.world_size // share["num_replicas"]
        ranks = Ranks(trainer.world_size, lightning.timeout_of(trainer.strategy), copies)
        run = TrainerRun(engine.adapter, engine.transfer, ranks, share["rank"])
        engine.begin_run(run, is_fit=stage == "fit")
        self.hooks.refresh()  # The module's `configure_callbacks` may have added some.
        undo.enter_context(lightning.wrapping_evaluation(trainer, engine.evaluator))
        if engine.adapter.is_plain:  # A `fulmen.Module`'s own steps lead to the evaluator.
            for step_stage, name in _EVALUATION_STEPS.items():
                step = functools.partial(engine.evaluator.run_plain_step, step_stage, getattr(trainer.strategy, name))
                undo.enter_context(lightning.overriding(trainer.strategy, **{name: step}))
        convert = functools.partial(run.wide_buffers.convert, trainer.precision_plugin.convert_module)
        undo.enter_context(lightning.overriding(trainer.precision_plugin, convert_module=convert))
        mlflow.allow_changed_parameters(trainer, undo)
        for logger in trainer.loggers:
            log = functools.partial(_log_without_secrets, logger.log_hyperparams)
            undo.enter_context(lightning.overriding(logger, log_hyperparams=log))
        writer.begin_run(trainer.strategy.checkpoint_io)
        if fsdp_checkpoints.is_sharding(trainer):
            undo.enter_context(fsdp_checkpoints.own_methods(trainer))
            # FSDP2 keeps what it gathers, and an inference tensor cannot be trained afterwards.
            for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
                undo.enter_context(lightning.overriding(loop, inference_mode=False))
        if stage == "fit":
            messages.begin_run()
            ddp.add_anchor(trainer, engine.adapter)
            if trainer.world_size > 1 and isinstance(run.checkpointer, StockCheckpointer):
                undo.enter_context(lightning.noting_sigterm(trainer, run.checkpointer.note_sigterm))
        if isinstance(data, DataModule):
            finder = functools.partial(search_batch_size, engine, trainer=trainer, device=trainer.strategy.root_device)
            datamodule.begin_run(data, finder, is_fresh=lightning.is_fresh_fit(trainer, stage))
            undo.callback(datamodule.end_run, data)

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.hooks.refresh()
        self.engine.adapter.end_optimizer_setup()
        ddp.remove_anchor(self.engine.adapter)
        self.engine.keep_loaded_weights()
        agreement.announce_collectives(trainer.strategy, self.engine.run.ranks, self.engine.until_run_ends)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            agreement.announce_collectives(trainer.strategy, self.engine.run.ranks, self.engine.until_run_ends)

    on_validation_start = on_test_start

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self.engine.evaluator.place = (batch_idx, dataloader_idx)

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start

    def on_predict_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.engine.evaluator.begin_prediction()

    def on_predict_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.engine.run.end_evaluation()

    def on_predict_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.engine.evaluator.keep_others_company("predict")

    def on_exception(self, trainer: Trainer, module: LightningModule, *_: object) -> None:
        engine = self.engine
        meta_weights.spare_from_teardown(engine.module)
        engine.run.end_evaluation()
        engine.transfer.take_delivery()
        if engine.setup:
            engine.setup.evaluation_weights.eval()
        engine.until_run_ends.close()
        for loader in (*lightning.fit_loaders(trainer), *lightning.loaders_of(trainer)):
            if isinstance(loader, Loader):
                loader.close()  # Workers that are left to the garbage collector take seconds each to end.
        if fsdp_checkpoints.is_sharding(trainer):  # Other strategies do it themselves.
            writer.end_run(trainer.strategy.checkpoint_io)

    def teardown(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self.on_exception(trainer, module)
        if isinstance(module, ModuleBase):
            lr_finder.adopt_found_lr(trainer, module)
        writer.end_run(trainer.strategy.checkpoint_io)
