"""The start of a run: its folder, its seed, its loader, its recipe and its logs."""

import functools
import os
import time
from pathlib import Path
from typing import Any

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Callback, LightningModule, Trainer, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader

from fulmen._support import config, files, lightning, messages, rng
from fulmen._support.text import without_credentials
from fulmen.checkpoint import folder, writer
from fulmen.checkpoint.frozen import FrozenParameters, fingerprints_in
from fulmen.engine.glue import ReplayedLoader
from fulmen.engine.glue import ResumableLoader
from fulmen.data.worker_signals import outlast_signals
from fulmen.engine.engine import Engine, engine_of, training_of
from fulmen.module import Module
from fulmen.optim.settings import settings_of
from fulmen.run import branching, recipe, reports, retention, status_file
from fulmen.run.checkpointer import RunCheckpointer
from fulmen.run.description import note_end_of_run
from fulmen.run.metrics_file import rewind_loggers
from fulmen.run.options import Options
from fulmen.run.provenance import provenance_of
from fulmen.run_folder.record import Record

_SECONDS_TO_SEE_A_FILE = 5  # A network mount may take that long to show another node's.


class RunSetup(Callback):
    def __init__(
        self, options: Options, record: Record, described_flags: dict[str, Any], checkpointer: RunCheckpointer
    ) -> None:
        self.checkpointer = checkpointer
        self.options = options
        self.record = record
        self.described_flags = described_flags
        self.takes_lock = True  # Unless `fit` holds it.
        self.found: Path | None = None  # The checkpoint that was newest when the Trainer was made.
        self.is_branching = False  # Whether that is another run's.
        self._lock: files.FolderLock | None = None
        self._recipe: dict[str, Any] = {}
        self._changes: list[str] = []  # Of the recipe.
        self._notes: list[str] = []  # What the engine made of them.

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self._check_others(trainer)
        if stage != "fit" and not isinstance(module, Module):
            return
        engine, options, record = engine_of(module), self.options, self.record
        assert isinstance(module, Module)
        if stage == "fit":
            self._enter_folder(trainer, engine)
        engine.settings.run_dir = options.run_dir
        if trainer.is_global_zero and not lightning.is_fast_dev_run(trainer):
            reports.set_users_files_aside(options.run_dir, is_begun=bool(record.kept))
        if stage != "fit":
            self._choose_weights(trainer, module, engine)
            return
        record.keep_last = retention.keep_last_of(options, record)
        record.seed = seed_everything(engine.ranks.exchange(record.seed)[0], verbose=False)
        self._recipe = recipe.recipe_of(module, trainer, *lightning.given_data(trainer), options)
        self._changes, self._notes = [], []
        settings = engine.settings
        settings.keep_config = options.resume_hparams == "config" or self.is_branching
        settings.report_change, settings.before_load = self._notes.append, functools.partial(self._before_load, module)
        settings.validate_every = options.validate_every
        settings.frozen = None if options.save_frozen else FrozenParameters(module)
        wrap = functools.partial(self._resumable, trainer)
        engine.until_run_ends.enter_context(lightning.wrapping_train_loader(trainer, wrap))

    def _before_load(self, module: Module, checkpoint: dict[str, Any]) -> None:
        if self.is_branching:
            branching.adapt(checkpoint, module.trainer, self._recipe["data"])
        if watcher := engine_of(module).settings.frozen:
            name = self.record.best_name
            of_the_best = fingerprints_in(folder.read_outline(self.options.checkpoints / name)) if name else {}
            watcher.note_resume(checkpoint, of_the_best, is_fresh=module._is_fresh())

    def _enter_folder(self, trainer: Trainer, engine: Engine) -> None:
        # A name with the time in it, or a temporary folder, differs from rank to rank.
        given = engine.ranks.exchange(self.options.run_dir)
        run_dir = self.options.run_dir = given[0]
        if other := next((path for path in given if path != run_dir), None):
            messages.warn(
                f"run_dir differs between the ranks ({run_dir}, {other}), and all use the first. To resume this run or "
                "to get its result again, give every rank that path."
            )
        if self.takes_lock and trainer.is_global_zero:
            self._lock = files.FolderLock(run_dir)
        writer.belong_to(trainer.strategy.checkpoint_io, run_dir)
        if engine.ranks.size == 1:
            return
        starts = engine.ranks.exchange(trainer.ckpt_path and Path(trainer.ckpt_path).name)
        deadline = time.monotonic() + _SECONDS_TO_SEE_A_FILE
        while not (is_visible := (run_dir / files.LOCK).exists()) and time.monotonic() < deadline:
            time.sleep(0.1)
        if not all(engine.ranks.exchange(is_visible)) or len(set(starts)) > 1:
            raise ValueError(
                f"run_dir: not every rank sees {run_dir} and its checkpoints. Put it on a file system that all nodes "
                "share, and give every rank the same path."
            )

    def _choose_weights(self, trainer: Trainer, module: Module, engine: Engine) -> None:
        """For `validate`, `test` or `predict` on a Trainer that is set to resume."""
        if self.found and trainer.ckpt_path == self.found:
            engine.keeps_weights = not module._is_fresh()
            if not engine.keeps_weights:
                messages.info(
                    f"The module has neither trained nor been loaded, so it gets the weights of {self.found}."
                )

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

    def _resumable(self, trainer: Trainer, loader: Any) -> ResumableLoader:
        if isinstance(loader, ResumableLoader):
            return loader
        self._guard_workers(trainer, loader.flattened if isinstance(loader, CombinedLoader) else [loader])
        if not isinstance(loader, CombinedLoader) and sized_len(loader) == 0:
            raise ValueError("train: the loader has no batch. Check the data, and batch_size if drop_last is set.")
        share = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        return ReplayedLoader(
            loader, self.record.seed, share["rank"], share["num_replicas"], lambda: trainer.current_epoch
        )

    def _guard_workers(self, trainer: Trainer, loaders: list[Any]) -> None:
        for loader in loaders:
            if not (isinstance(loader, DataLoader) and loader.num_workers):
                continue
            if getattr(loader.worker_init_fn, "func", None) is not outlast_signals:
                guarded = functools.partial(outlast_signals, then=loader.worker_init_fn)
                undo = engine_of(trainer.lightning_module).until_run_ends
                undo.enter_context(lightning.overriding(loader, worker_init_fn=guarded))

    def on_load_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit" and Record.of(checkpoint).kept:
            # A new optim is either asked for, or overruled and named by the engine.
            self._changes = recipe.changes_since(checkpoint, self._recipe, with_optim=False)

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        share = trainer.distributed_sampler_kwargs
        if share and share["rank"]:  # Or all ranks would drop out the same units.
            rng.seed_all(rng.derive_seed(self.record.seed, share["rank"]))

    def on_sanity_check_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._guard_workers(trainer, lightning.fit_loaders(trainer))

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.on_sanity_check_start(trainer, module)
        options, record, optimizers = self.options, self.record, training_of(module).optimizers
        if engine_of(module).settings.keep_config and any(managed.entry is None for managed in optimizers):
            setting = "branch_from's new settings do" if self.is_branching else "resume_hparams='config' does"
            messages.warn(f"{setting} not reach optimizers that configure_optimizers built itself.")
        if options.seed not in (None, record.seed):
            self._notes.append(f"The run began with seed {record.seed}, and keeps it. A new one needs a new run_dir.")
        if self._changes:
            self._notes.insert(
                0, f"The run goes on from its checkpoint with another recipe: {'; '.join(self._changes)}."
            )
        if self._notes:
            messages.warn(" ".join(self._notes))
        optim = {managed.name: settings_of(managed.entry) for managed in optimizers if managed.entry}
        for managed in optimizers:  # A finished run builds none, and cannot know that one needs no default schedule.
            if managed.entry and not managed.entry.names_scheduler and managed.name in self._recipe["optim"]:
                optim[managed.name]["scheduler"] = self._recipe["optim"][managed.name]["scheduler"]
        earlier = {key: value for one in record.recipes[-1:] for key, value in one.items() if key == "branch_from"}
        in_use = earlier | self._recipe | ({"optim": optim} if optim else {})
        record.begin_stretch(in_use, trainer.global_step, trainer.world_size)
        rewind_loggers(trainer.loggers, record)
        for logger in trainer.loggers if options.config else ():
            logger.log_hyperparams(config.plain(options.config))
        if trainer.is_global_zero:
            run = {name: value for name, value in vars(options).items() if name != "config"}
            run |= {"seed": record.seed, "keep_last": record.keep_last, "trainer": self.described_flags, "optim": optim}
            record.note_provenance(provenance_of(trainer), trainer.global_step)
            run |= {
                "hparams": reports.hparams_of(module),
                "mirror": options.mirror and without_credentials(options.mirror),
            }
            run |= {
                "id": record.id,
                "parent": record.parent,
                "stretches": record.recipes,
                "provenance": record.provenance,
            }
            reports.write_config(options.run_dir, options.config, run)
            settings = {"seed": record.seed, "mode": record.mode, "trainer": config.plain(self.described_flags)}
            settings["paths"] = recipe.paths_of(module, options)  # type: ignore[arg-type]
            self.checkpointer.status = status_file.StatusFile(options.run_dir, record, in_use, settings)

    def teardown(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        if stage == "fit":
            if self._recipe and isinstance(module, Module):
                note_end_of_run(module, self._recipe)
            trainer.ckpt_path = None  # Or a later `test` would load the checkpoint that this run began from.
            self.is_branching, status, self.checkpointer.status = False, self.checkpointer.status, None
            if status:
                status.update(state="finished" if self.record.stop_reason else "stopped")
            elif trainer.is_global_zero and not (self.takes_lock and self._lock is None):
                status_file.write_stopped(self.options.run_dir)
            if self._lock:
                self._lock.release()
            self._lock = None

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        """Before the user's callbacks hear of it: `RestoreBest` then changes the weights."""
        try:
            if isinstance(exception, Exception):
                self.checkpointer.save_after_failure(trainer, module)
        finally:
            self.teardown(trainer, module, str(trainer.state.fn and trainer.state.fn.value))
