"""This file holds the surface that callbacks are written against, the built-in ones too.

`fulmen.callbacks` exports it.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import ClassVar, TypeVar

import torch
from lightning.pytorch import Callback as LightningCallback
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn
from torch.optim import Optimizer

from fulmen._support.batch import detached
from fulmen.checkpoint.owned import CallbackModules
from fulmen.engine.engine import engine_of, loop_of, setup_of
from fulmen.engine.optimization.gradients import local_gradients
from fulmen.engine.optimization.update import Update

T = TypeVar("T")


class Context:
    """`Context` tells a callback about the run, and takes its requests.

    fulmen's hooks are given one. In a hook of Lightning's, make one with `Context(module)`.

    Args:
        module: A `fulmen.Module` that any Trainer is running, or another module under one of fulmen's Trainers.

    Example:
        ```python
        class Announce(fulmen.callbacks.Callback):
            def on_train_start(self, trainer, module):
                print("Updates to go:", fulmen.callbacks.Context(module).total_steps)
        ```
    """

    def __init__(self, module: LightningModule) -> None:
        self._engine = engine_of(module)

    @property
    def module(self) -> LightningModule:
        """The module that is running."""
        return self._engine.module

    @property
    def callbacks_modules(self) -> CallbackModules:
        """The place for callbacks' networks, by name. They move and are saved with the module."""
        self._engine.adapter.hold_callback_state()
        return self._engine.adapter.callbacks_modules

    @property
    def callbacks_metrics(self) -> nn.ModuleDict:
        """The place for callbacks' metrics, by name."""
        self._engine.adapter.hold_callback_state()
        return self._engine.adapter.callbacks_metrics

    @property
    def trainer(self) -> Trainer:
        """Lightning's Trainer."""
        return self.module.trainer

    @property
    def run_dir(self) -> Path | None:
        """The folder of `fulmen.fit` or `create_trainer`. None under the stock Trainer."""
        return self._engine.run.settings.run_dir

    @property
    def optimizers(self) -> dict[str, Optimizer]:
        """The module's optimizers by name, from `on_fit_start` on."""
        return {managed.name: managed.optimizer for managed in setup_of(self.module).optimizers}

    @property
    def total_steps(self) -> int | None:
        """The `global_step` at which the run will end, from `on_train_start` on. None if that is unknown."""
        return loop_of(self.module).training.run_length.total_steps()

    @property
    def total_batches(self) -> int:
        """The number of batches in all updates so far. A checkpoint resumes after these."""
        loop = self._engine.loop
        return loop.progress.total_batches if loop else self.trainer.fit_loop.total_batch_idx + 1

    @property
    def is_logging_step(self) -> bool:
        """Whether the current batch's update is one of every `log_every_n_steps`."""
        loop = self._engine.loop
        return loop is not None and loop.training.moment.is_logging_step

    @property
    def is_filler(self) -> bool:
        """Whether this rank ran the current batch only to keep in step with the others. Ignore its rows."""
        batch = self._engine.run.batch
        return batch is not None and batch.is_filler

    def log(self, name: str, value: float | Tensor, *, dataloader_idx: int | None = None) -> None:
        """Record a value, without waiting for the device. Rank 0's latest one goes into the loggers' next row.

        Args:
            name: Logged as it is, and at once in `trainer.callback_metrics`.
            value: A number, or a tensor with one element.
            dataloader_idx: In evaluation over several loaders, the one that the value belongs to.

        Example:
            ```python
            if context.is_logging_step:
                context.log("weight_norm", context.module.net.weight.norm())
            ```
        """
        self._engine.run.callback_log.add(self.trainer, name, value, dataloader_idx)

    def flush_log(self) -> None:
        """Send what `log` has recorded to the loggers now, also between logging steps."""
        self._engine.run.callback_log.flush(self.trainer)

    def all_gather(self, value: T) -> list[T]:
        """Return every rank's value, in rank order. All ranks must call it.

        Args:
            value: Anything that pickles. Tensors may differ in shape, and arrive detached on the module's device.

        Example:
            ```python
            all_rows = torch.cat(context.all_gather(rows))
            ```
        """
        ranks, value = self._engine.run.ranks, detached(value)
        values = ranks.all_gather(move_data_to_device(value, "cpu") if ranks.size > 1 else value)
        return move_data_to_device(values, self.module.device)

    def grad_norm(self, parameters: Iterable[Tensor]) -> Tensor:
        """Return the norm of some parameters' present gradients, whole under FSDP2 too. All ranks must call it.

        Args:
            parameters: Those with no gradient count as 0.

        Example:
            ```python
            def on_before_update(self, context, update):
                context.log("net_grad_norm", context.grad_norm(context.module.net.parameters()))
            ```
        """
        given = list(parameters)
        values = local_gradients(given)
        return setup_of(self.module).reducer.norm(given, values) if values else torch.zeros(())

    def recompute_loss(self) -> float | None:
        """Return the loss of the update's last batch with the weights as they are now. It leaves no trace.

        All ranks must call it, in `on_after_update`. Several losses are added up. It is None if there is no loss, or
        if the module holds an iterator, which the step might move.

        Example:
            ```python
            def on_after_update(self, context, update):
                print("This update has gained", update.loss - context.recompute_loss())
            ```
        """
        return loop_of(self.module).incidents.recompute_loss()

    def read_monitor(self, name: str) -> float | None:
        """Return a logged value if it is new, else None. Call it in `on_validation_end` and `on_train_epoch_end`.

        It is new after each validation that counts if validation logs it, and otherwise after each whole epoch.
        All ranks must call it, and get their mean.

        Args:
            name: The logged name. One that nobody logs is an error.

        Example:
            ```python
            def on_validation_end(self, trainer, module):
                loss = fulmen.callbacks.Context(module).read_monitor("val_loss")
                if loss is not None and loss < 0.1:
                    trainer.should_stop = True
            ```
        """
        loop = self._engine.loop if self.trainer.state.fn == "fit" else None
        return loop.training.monitors.read(name, "a callback") if loop else None

    def request_checkpoint(self) -> None:
        """Ask for a checkpoint at the end of this update, validation or epoch. One rank's request holds for all.

        It is written after every callback has had its turn, where `trainer.save_checkpoint` would miss the later ones.
        Under `fit` it is a point to resume from, and `keep_last` applies to it. Lightning's own Trainer writes
        `requested.ckpt` beside its other checkpoints. On several ranks, a request in training is served one update
        later.
        """
        setup_of(self.module)  # Only a fit saves.
        self._engine.run.requests.wants_checkpoint = True

    def evaluation_weights(self) -> AbstractContextManager[None]:
        """Return a context in which a schedule-free optimizer's parameters have the weights that validation uses.

        Example:
            ```python
            with context.evaluation_weights():
                torch.save(context.module.net.state_dict(), "net.pt")
            ```
        """
        setup = self._engine.setup
        return setup.evaluation_weights.applied() if setup else nullcontext()

    def during_evaluation(self, manager: AbstractContextManager[object]) -> None:
        """Enter a context manager now, and leave it before any callback hears that this evaluation has ended.

        Args:
            manager: One that swaps weights in, say. Checkpoints of that moment then have the live ones.
        """
        self._engine.run.until_evaluation_ends.enter_context(manager)


class Callback(LightningCallback):
    """A Callback is a Lightning callback with three more hooks. Each is called on every rank.

    Callbacks are called in the order of their list, and those that save checkpoints last. The class attribute
    `priority` moves one: lower is earlier, the default is 0, and probes have -1.

    What a callback remembers goes in `state_dict`, so that it resumes. To start afresh with each new run, reset it in
    `setup`, because a checkpoint is loaded after that.

    Example:
        ```python
        class StopEarly(fulmen.callbacks.Callback):
            def on_metrics(self, context, metrics):
                if metrics["val_loss"] < 0.1:
                    context.trainer.should_stop = True
        ```
    """

    priority: ClassVar[int] = 0
    """Callbacks with a lower one are called earlier. Equal ones keep their order, and checkpoints come last."""

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        """Refuse a module that is no `fulmen.Module`, as its training would never call the three hooks."""
        engine_of(module)

    def on_before_update(self, context: Context, update: Update) -> None:
        """Called before the optimizers step, after `on_before_optimizer_step`. It is left out if none has a gradient.

        The gradients are the true means, not yet clipped, and finite unless `on_nonfinite` is "ignore". One rank's skip
        holds for all, so a run in which any callback defines this hook has one more small exchange per update.

        A skipped update still raises `global_step`, and its loss is logged. A skip is never an error, whatever
        `on_nonfinite` says. An optimizer with a `frequency` above 1 drops a pending gradient that has the same batches.

        Args:
            context: The run.
            update: Call its `skip` to drop it.
        """

    def on_after_update(self, context: Context, update: Update) -> None:
        """Called after each update, applied or not, when `global_step` has risen. `on_train_batch_end` comes next.

        Args:
            context: The run.
            update: Its `status` says whether it was applied.
        """

    def on_metrics(self, context: Context, metrics: dict[str, float]) -> None:
        """Called after each validation within `fit`, or after each whole epoch in a run without validation.

        The sanity check does not count, nor does the extra validation of a run that ends between two.

        Args:
            context: The run.
            metrics: The latest of every logged value. All ranks get rank 0's.
        """
