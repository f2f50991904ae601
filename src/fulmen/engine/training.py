"""This file holds the parts of one training run, and the few things that concern several of them."""

import contextlib
import copy
from collections.abc import Callable
from typing import NamedTuple

from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from fulmen._support import lightning, messages
from fulmen.checkpoint.weights import is_callback_owned
from fulmen.engine import cuda_graphs
from fulmen.engine.batch import Batch
from fulmen.engine.checkpointer import StockCheckpointer
from fulmen.engine.examiner import Examiner
from fulmen.engine.flags import Flags
from fulmen.engine.forward.pass_buffers import PassBuffers
from fulmen.engine.inspection import Inspector
from fulmen.engine.journal import Journal
from fulmen.engine.logging.carried_sums import CarriedSums
from fulmen.engine.logging.monitor import MonitorTracker
from fulmen.engine.logging.shown_values import ShownValues
from fulmen.engine.logging.train_log import TrainLog
from fulmen.engine.logging.update_log import UpdateLog
from fulmen.engine.model_setup import ModelSetup
from fulmen.engine.optimization import table
from fulmen.engine.optimization.accumulator import Accumulator
from fulmen.engine.optimization.guard import NonFiniteGuard
from fulmen.engine.optimization.lr_schedules import LRSchedules
from fulmen.engine.optimization.plain_hooks import OptimizerHooks
from fulmen.engine.optimization.plain_schedules import PlainSchedules
from fulmen.engine.optimization.timing import RunLength
from fulmen.engine.optimization.update import Moment
from fulmen.engine.optimization.updater import Updater
from fulmen.engine.parallel import passes
from fulmen.engine.progress import Progress
from fulmen.engine.trainer_run import TrainerRun
from fulmen.engine.trainer_settings import TrainerSettings
from fulmen.engine.training_data import TrainingData


class CallbackNetwork(NamedTuple):
    """`CallbackNetwork` holds a network that a callback trains beside the model."""

    network: nn.Module
    updater: Updater


class Training:
    """`Training` holds the parts of one fit.

    `fit_loop.py` says in which order they are called, and `state.py` saves them.
    """

    def __init__(self, run: TrainerRun, setup: ModelSetup, *, is_trial: bool) -> None:
        """A trial is a tuner's. It has schedulers of its own, and what it counts is forgotten."""
        module, trainer = run.module, setup.trainer
        self.adapter = adapter = run.adapter
        self.run, self.setup, self.is_trial = run, setup, is_trial
        self.module, self.trainer, self.ranks, self.hooks = module, trainer, run.ranks, setup.hooks
        self.optimizers = [copy.copy(managed) for managed in setup.optimizers] if is_trial else setup.optimizers
        self.checkpointer = StockCheckpointer(module, run.requests) if is_trial else run.checkpointer
        self.examiner = Examiner() if is_trial else run.examiner
        self.journal = Journal() if is_trial else run.journal
        self.evaluation_weights = setup.evaluation_weights
        self.seed = 0  # All draws follow from it and from `progress`.
        self.progress = Progress()
        self.moment = Moment(0, 0, False, False)  # That of the current batch's update.
        self.last_batch: tuple[int, int, int] | None = None  # The epoch, step and index of the latest one.
        self.data = TrainingData(run, self.progress)
        self.run_length = RunLength(trainer, self.optimizers, self.progress)
        self.runner = run.runner("fit")
        self.global_phases: set[str | None] = set()  # Those that have returned a GlobalLoss. None is the only phase.
        self.split_tests: dict[str, int] = {}  # By `micro_batch_size`, on how many batches the split has been tested.
        self.pass_buffers = setup.plan and PassBuffers(module, run.ranks, setup.plan.passes)
        self.flags = Flags(module)
        self.trainer_settings = TrainerSettings(self.trainer)
        self.inspector = Inspector(run, self.optimizers, setup.unowned)
        self.monitors = MonitorTracker(trainer, run.ranks)
        self.shown = ShownValues(adapter, self.monitors, run.callback_log)
        self.carried_sums = CarriedSums(trainer)
        names = [managed.name for managed in self.optimizers]
        schedules = PlainSchedules if adapter.is_plain else LRSchedules
        log = TrainLog(trainer, run.ranks, adapter.metrics_of("fit"), names, taken=run.user_log.names)
        log.is_silent = adapter.is_plain
        self.updater = Updater(
            trainer,
            Accumulator(self.optimizers, setup.reducer),
            NonFiniteGuard(run.on_nonfinite, module),
            schedules(module, self.optimizers, self.run_length, lambda: trainer.lr_scheduler_configs),
            log,
            setup.hooks,
            trainer.scaler if trainer.scaler is not None and trainer.scaler.is_enabled() else None,
            plain_hooks=OptimizerHooks(module) if adapter.is_plain else None,
            history=UpdateLog(run.ranks, self.journal),
        )
        self.callback_networks: dict[str, CallbackNetwork] = {}
        self.optimizer_rows: list[list[str]] = []
        self._has_seen_batch = False
        parts = setup.plan.passes if setup.plan else run.ranks.size // run.ranks.copies
        self._has_parts = bool(run.micro_batch_size) or max([parts, *(one.frequency for one in self.optimizers)]) > 1

    @property
    def updaters(self) -> list[Updater]:
        return [self.updater, *(one.updater for one in self.callback_networks.values())]

    def is_split(self) -> bool:
        """Say whether an update may be made of several calls of forward, on this rank or on others."""
        return self._has_parts or self.trainer.accumulate_grad_batches > 1

    def _has_several_forwards(self) -> bool:
        """Say whether one rank may call forward several times before an optimizer steps."""
        plan, slowest = self.setup.plan, max((one.frequency for one in self.optimizers), default=1)
        has_passes = plan is not None and plan.passes > self.ranks.size
        return has_passes or bool(self.run.micro_batch_size) or self.trainer.accumulate_grad_batches * slowest > 1

    def watching_attributes(self, batch: Batch) -> contextlib.AbstractContextManager[None]:
        """Return a context that notes what forward changes, at an epoch's batches 0, 1, 2, 4 and so on."""
        if batch.index.bit_count() > 1 or not self.trainer.enable_validation:
            return contextlib.nullcontext()
        return self.setup.validation_traces.watching_training()

    def announce(self) -> None:
        """Refuse or warn of what would go wrong, and show the optimizers. It comes before `on_train_start`."""
        self.inspector.at_start()
        if self.module.device.type == "cuda" and self._has_several_forwards():
            cuda_graphs.refuse_split(self.module)
        if self.setup.plan:
            passes.check_conditions(self.setup.plan, self.module, self.ranks)
        elif not self.run.settings.has_all_ranks_batches:
            passes.refuse_loose_passes(self.data.loader)
        if self.is_trial:
            return
        if not lightning.is_fast_dev_run(self.trainer):
            self.updater.schedules.warn_of_endless_warmups()
        self.optimizer_rows = table.describe(self.optimizers, self.trainer)
        sizes = [
            (one.numel(), one.requires_grad)
            for name, one in self.module.named_parameters()
            if not (is_callback_owned(name) or nn.parameter.is_lazy(one))
        ]
        counts = f"{sum(size for size, is_trained in sizes if is_trained):,} of {sum(size for size, _ in sizes):,}"
        optimizers = f" Optimizers\n{table.render(self.optimizer_rows)}" if self.optimizers else ""
        messages.info(f"{counts} parameters are trainable.{optimizers}")

    def follow_data(self) -> None:
        """Take up what hooks have changed in the data. A schedule that ends with the run follows the new length."""
        self.data.follow_changes()
        for updater in self.updaters:
            updater.schedules.follow_epoch_length()

    def before_batch(self, batch: Batch) -> None:
        """Look at the run once more, after every hook that could still change it."""
        self._follow_optimizers()
        self.inspector.before_batch()
        if self.run.settings.frozen:
            self.run.settings.frozen.keep_originals()
        if self.setup.plan:
            passes.refuse_accumulation(self.trainer)  # A callback may have set it since the start.
        if batch.passes and not self._has_seen_batch:
            self._has_seen_batch, loaders = True, self.data.parts
            self.runner.splitter.has_several_loaders = len(loaders) > 1
            self.runner.splitter.begin_loader(batch.passes[0].data, loaders[0] if len(loaders) == 1 else None)

    def _follow_optimizers(self) -> None:
        """Take the optimizers that a hook has put in the Trainer in place of the earlier ones."""
        given = self.trainer.optimizers
        if not self.optimizers or given == [managed.optimizer for managed in self.optimizers]:
            return
        if len(given) != len(self.optimizers) or any(managed.entry for managed in self.optimizers):
            raise ValueError(
                "trainer.optimizers has changed during the run. A hook may replace each optimizer of your own "
                "configure_optimizers by one other. For a new optim, start a branch with branch_from."
            )
        for managed, optimizer in zip(self.optimizers, given, strict=True):
            managed.replace(getattr(optimizer, "_optimizer", optimizer))

    def end_callbacks_epoch_early(self) -> None:
        """Step the callbacks' networks on what they have left, where no batch has told them that the epoch ends."""
        for _, updater in self.callback_networks.values():
            if updater.has_open_window():
                updater.end_update([updater.step(updater.optimizers, self.moment)], self.moment)
            updater.schedules.after_epoch(self.progress.epoch + 1)

    # Logged values

    def show_values_to_savers(self) -> None:
        """After the other callbacks' turn at an update, write what they have logged and serve `ModelCheckpoint`.

        One that saves by steps or by time may monitor a training value, which is otherwise shown only with a row.
        """
        if self.moment.is_logging_step:
            self.run.callback_log.flush(self.trainer)
        for saver in self.hooks.listeners("on_train_batch_end", audience="savers"):
            if isinstance(saver.owner, ModelCheckpoint) and lightning.may_save_at(saver.owner, self.progress.step):
                self.show_epoch_so_far(with_metrics=False)
                return

    def show_epoch_so_far(self, *, with_metrics: bool) -> None:
        for updater in self.updaters:
            updater.log.show_epoch_so_far(updater.gauges(), with_metrics=with_metrics)

    def report_to_plateaus(self, is_ready: Callable[[str], bool] = bool) -> None:
        for updater in self.updaters:
            updater.schedules.report_to_plateaus(self.monitors, is_ready)

    def report_after_window(self) -> None:
        self.updater.schedules.report_after_window(self.monitors, self.progress.batches_done)

    def networks_of_model(self) -> list[nn.Module]:
        return [child for name, child in self.module.named_children() if not is_callback_owned(name)]
