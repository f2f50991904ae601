"""This file steers a Trainer that writes nothing to one update of a run, and examines that update on the way."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from lightning.pytorch import LightningModule, Trainer, seed_everything
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, ModelCheckpoint, ProgressBar, Timer
from lightning.pytorch.loggers.logger import DummyLogger

from fulmen import callbacks
from fulmen._support import lightning
from fulmen._support.batch import duplicate
from fulmen.checkpoint.writer import CheckpointWriter
from fulmen.data.all_ranks import for_all_ranks
from fulmen.engine.batch import Batch
from fulmen.engine.callback import Callback, Context, Update
from fulmen.engine.diagnosis.examination import Findings, examine
from fulmen.engine.diagnosis.incidents import Incidents
from fulmen.engine.diagnosis.probe import probing
from fulmen.engine.engine import engine_of, loop_of
from fulmen.engine.forward.snapshot import Snapshot
from fulmen.engine.journal import Journal
from fulmen.engine.training import Training
from fulmen.engine.window import Window
from fulmen.explaining.start import InitialWeights
from fulmen.run import engine_link
from fulmen.run.folder import RunFolder
from fulmen.run.own_optimizers import NewSettings
from fulmen.run.recipe import recipe_of
from fulmen.run_folder.updates import UpdateRow

# These callbacks save, stop or report to someone, and change no update.
LEFT_OUT = (Checkpoint, EarlyStopping, ProgressBar, Timer, callbacks.RestoreBest, callbacks.Listeners)
LEFT_OUT += (callbacks.ReportMetrics, callbacks.OptunaReporter, callbacks.SyneTuneReporter)  # type: ignore[assignment]


class Reached(Exception):
    """`Reached` ends the Trainer's run after the update."""


class ReadOnly(CheckpointWriter):
    """`ReadOnly` loads checkpoints, and passes over any hook's wish to save or remove one."""

    def save_checkpoint(self, *_: Any, **__: Any) -> None:
        """Do nothing."""

    def remove_checkpoint(self, *_: Any, **__: Any) -> None:
        """Do nothing."""


class NoSaver(ModelCheckpoint):
    """`NoSaver` is there for hooks that ask the Trainer for its `checkpoint_callback`."""

    def __init__(self, folder: str) -> None:
        super().__init__(folder, save_top_k=0)


class NoLogger(DummyLogger):
    """`NoLogger` takes any call, and gives hooks a temporary `log_dir` to write to."""

    def __init__(self, folder: str) -> None:
        super().__init__()
        self._folder = folder

    @property
    def save_dir(self) -> str:
        return self._folder

    log_dir = save_dir


class _Rows(Journal):
    """`_Rows` keeps the replayed updates' values in memory."""

    keeps_updates = True

    def __init__(self) -> None:
        self.all: list[UpdateRow] = []

    def add_updates(self, rows: Sequence[UpdateRow]) -> None:
        self.all += rows


class _OneWindow(Incidents):
    """`_OneWindow` keeps all batches of one window, and examines them before the update has changed any weight."""

    def __init__(self, training: Training, step: int) -> None:
        super().__init__(training)
        self._step, self._kept = step, list[Batch]()
        self._start: Snapshot | None = None
        self.findings: Findings | None = None

    def hold(self, window: Window, batch: Batch) -> None:
        super().hold(window, batch)
        if window.step != self._step:
            return
        self._start = self._start or self._snapshot()
        passes = [dataclasses.replace(one, data=duplicate(one.data)) for one in batch.passes]
        self._kept.append(dataclasses.replace(batch, passes=passes))
        if batch.ends_window or self._raises_on(batch):  # After either there may be no later moment.
            self.before_update()

    def _raises_on(self, batch: Batch) -> bool:
        with probing(self._training) as probe:
            return any(probe.run(one, batch.index).error for one in batch.passes)

    def before_update(self) -> None:
        if self._start and not self.findings:
            now = self._snapshot()
            self._start.restore()
            self.findings = examine(self._training, self._kept, math.inf)
            now.restore()

    def _snapshot(self) -> Snapshot:
        snapshot = Snapshot(self._training.module, with_numbers=True)
        snapshot.take()
        return snapshot


class Replay(Callback):
    """`Replay` sets the engine up as the run's own callbacks did, and raises `Reached` after the update at `step`."""

    priority = -1000

    def __init__(self, folder: RunFolder, step: int, ranks: int, first: tuple[float, float] | None) -> None:
        """`ranks` is the number that the run had, and `first` its first loss and gradient norm."""
        self._folder, self._step, self._ranks, self._first = folder, step, ranks, first
        self._rows = _Rows()
        self._window: _OneWindow | None = None
        self._new_settings: NewSettings | None = None
        self.initial_weights: InitialWeights | None = None  # There is one if the replay starts from the beginning.

    @property
    def findings(self) -> Findings | None:
        return self._window.findings if self._window else None

    @property
    def rows(self) -> list[UpdateRow]:
        """The values of all updates that have been made again."""
        return self._rows.all

    @property
    def row(self) -> UpdateRow | None:
        """The update's values, if it has been made."""
        return self.rows[-1] if self.rows and self.rows[-1].step == self._step else None

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        engine, folder = engine_of(module), self._folder
        kept = [
            one for one in lightning.callbacks_of(trainer) if isinstance(one, NoSaver) or not isinstance(one, LEFT_OUT)
        ]
        lightning.set_callbacks(trainer, kept)  # The module's `configure_callbacks` may have added such ones.
        seed_everything(folder.record.seed, verbose=False)
        engine_link.pass_on_step_options(engine, folder.options)
        recipe = recipe_of(module, trainer, *lightning.given_data(trainer), folder.options)
        engine_link.configure(trainer, module, folder, recipe, lambda _: None)
        engine.run.settings.is_diagnosis = True
        engine.run.journal, engine.run.examiner = self._rows, self.initial_weights or engine.run.examiner
        if self._ranks > 1:
            if engine.adapter.is_manual:
                raise ValueError(
                    f"explain: the run had {self._ranks} ranks and the module optimizes manually, so its step cannot "
                    "be given the gradients of all of them in one process."
                )
            engine.run.settings.has_all_ranks_batches = True
            process = functools.partial(self._process_loader, trainer, trainer.strategy.process_dataloader)
            engine.until_run_ends.enter_context(lightning.overriding(trainer.strategy, process_dataloader=process))

    def _process_loader(self, trainer: Trainer, process: Callable[[Any], Any], loader: Any) -> Any:
        is_for_training = trainer.training
        return for_all_ranks(loader, self._ranks, self._folder.record.seed) if is_for_training else process(loader)

    def on_load_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._folder.is_branching:
            self._new_settings = NewSettings(checkpoint, is_branch=True)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        loop = loop_of(module)
        if self._new_settings:
            self._new_settings.apply(loop.training)
        loop.incidents = self._window = _OneWindow(loop.training, self._step)
        guard = loop.training.updater.guard
        guard.examine, guard.policy = None, "skip" if guard.policy == "raise" else guard.policy

    def on_after_update(self, context: Context, update: Update) -> None:
        loop_of(context.module).training.updater.latest_norm()  # The update's row may still be on the device.
        if len(self.rows) == 1 and self.initial_weights and self._first:
            self.initial_weights.see_first_update(self._first, (self.rows[0].loss, self.rows[0].grad_norm))
        if update.step >= self._step:
            raise Reached
