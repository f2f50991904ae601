"""The start of a run: its seed, its loader, its lock and its config."""

import functools
import os
from pathlib import Path
from typing import Any

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Callback, LightningModule, Trainer, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.strategies import ModelParallelStrategy

from fulmen._support import files, lightning, messages, rng
from fulmen.checkpoint import writer
from fulmen.data.replayed import ReplayedLoader
from fulmen.data.resumable import ResumableLoader
from fulmen.engine.engine import engine_of, training_of
from fulmen.optim.settings import differences, settings_of
from fulmen.run import reports
from fulmen.run.options import Options
from fulmen.run.record import Record, flags_of


class RunSetup(Callback):
    def __init__(self, options: Options, record: Record, described_flags: dict[str, Any]) -> None:
        self.options = options
        self.record = record
        self.described_flags = described_flags
        self.takes_lock = True  # Unless `fit` holds it.
        self._lock: files.FolderLock | None = None

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self._check_others(trainer)
        if isinstance(trainer.strategy, ModelParallelStrategy):
            engine_of(module).until_run_ends.enter_context(
                lightning.saving_shards(trainer.strategy, self.options.sharded_checkpoints)
            )
        if stage != "fit":
            return
        engine = engine_of(module)
        # A name with the time in it, or a temporary folder, differs from rank to rank.
        self.options.run_dir = engine.ranks.exchange(self.options.run_dir)[0]
        if self.takes_lock and trainer.is_global_zero:
            self._lock = files.FolderLock(self.options.run_dir)
        writer.belong_to(trainer.strategy.checkpoint_io, self.options.run_dir)
        self.record.seed = seed_everything(engine.ranks.exchange(self.record.seed)[0], verbose=False)
        engine.settings.run_dir, engine.settings.keep_config = (
            self.options.run_dir,
            self.options.resume_hparams == "config",
        )
        wrap = functools.partial(self._resumable, trainer)
        engine.until_run_ends.enter_context(lightning.wrapping_train_loader(trainer, wrap))

    def _check_others(self, trainer: Trainer) -> None:
        """Savers would take the run's own file names, and each delete what the other wrote."""
        for saver in trainer.checkpoint_callbacks:
            if isinstance(saver, ModelCheckpoint):
                saver.dirpath = saver.dirpath or os.path.realpath(self.options.run_dir / "more_checkpoints")
                if Path(saver.dirpath).resolve() == self.options.checkpoints.resolve():
                    raise ValueError(f"ModelCheckpoint: {saver.dirpath} is the run's own. Choose another dirpath.")
        if any(isinstance(callback, StochasticWeightAveraging) for callback in lightning.callbacks_of(trainer)):
            raise ValueError(
                "StochasticWeightAveraging sets its weights after the last checkpoint, so a run would end without "
                "them. Use fulmen.callbacks.EMA, or the stock Trainer."
            )

    def _resumable(self, trainer: Trainer, loader: Any) -> Any:
        if isinstance(loader, ResumableLoader):
            return loader
        if sized_len(loader) == 0:
            raise ValueError("train: the loader has no batch. Check the data, and batch_size if drop_last is set.")
        share = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        return ReplayedLoader(
            loader, self.record.seed, share["rank"], share["num_replicas"], lambda: trainer.current_epoch
        )

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        share = trainer.distributed_sampler_kwargs
        if share and share["rank"]:  # Or all ranks would drop out the same units.
            rng.seed_all(rng.derive_seed(self.record.seed, share["rank"]))

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        optimizers = training_of(module).optimizers
        if self.options.resume_hparams == "config" and any(managed.entry is None for managed in optimizers):
            messages.warn("resume_hparams='config' does not reach optimizers that configure_optimizers built itself.")
        record = self.record
        if record.kept and (changes := "; ".join(differences(record.config, self.options.config, "config"))):
            messages.warn(f"The run goes on from its checkpoint under another config: {changes}.")
        record.config, record.flags = self.options.config, flags_of(trainer)
        for logger in trainer.loggers if self.options.config else ():
            logger.log_hyperparams(self.options.config)
        if trainer.is_global_zero:
            options = {name: value for name, value in vars(self.options).items() if name != "config"}
            optim = {managed.name: settings_of(managed.entry) for managed in optimizers if managed.entry}
            run = {**options, "seed": self.record.seed, "trainer": self.described_flags, "optim": optim}
            reports.write_config(self.options.run_dir, self.options.config, {**run, "hparams": module.hparams})

    def teardown(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        if stage == "fit":
            trainer.ckpt_path = None  # Or a later `test` would load the checkpoint that this run began from.
            if self._lock:
                self._lock.release()
            self._lock = None

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, module, str(trainer.state.fn and trainer.state.fn.value))
