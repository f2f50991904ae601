"""Begins and ends a run's fit: its seed, its recipe, its logs and the files that describe it."""

import os
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint

from fulmen._support import config, lightning, messages
from fulmen.checkpoint import writer
from fulmen.checkpoint.snapshot import loadable_settings
from fulmen.engine.engine import engine_of
from fulmen.run import changes, engine_link, reports
from fulmen.run.checkpointer import RunCheckpointer
from fulmen.run.description import note_end_of_run
from fulmen.run.folder import RunFolder
from fulmen.run.loggers import rewind_loggers
from fulmen.run.provenance import provenance_of
from fulmen.run.recipe import Recipe, recipe_of
from fulmen.run_folder.record import Record


class RunSetup(Callback):
    """Does all that a run does once per fit, in Lightning's hooks."""

    def __init__(self, folder: RunFolder, described_flags: dict[str, Any], checkpointer: RunCheckpointer) -> None:
        self.folder = folder
        self.described_flags = described_flags  # The Trainer flags that config.yaml lists.
        self.checkpointer = checkpointer
        self._recipe = Recipe({}, {})
        self._changes: list[str] = []  # How the recipe differs from the checkpoint's.
        self._notes: list[str] = []  # What the engine has to say about those differences.

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self._check_other_callbacks(trainer)
        engine, folder = engine_of(module), self.folder
        engine_link.pass_on_step_options(engine, folder.options)
        if stage == "fit":
            is_finished = trainer.ckpt_path and folder.reason_to_stay_finished()
            if is_finished and not folder.record.limit_reached(folder.limits):
                trainer.should_stop = True
            folder.begin_fit(engine.run.ranks, trainer.ckpt_path, is_writer=trainer.is_global_zero)
            writer.belong_to(trainer.strategy.checkpoint_io, folder.path)
        engine.run.settings.run_dir = folder.path
        if trainer.is_global_zero and not folder.is_trial:
            reports.set_users_files_aside(folder.path, is_begun=bool(folder.record.kept))
        if stage == "fit":
            seed_everything(folder.record.seed, verbose=False)
            self._recipe = recipe_of(module, trainer, *lightning.given_data(trainer), folder.options)
            self._changes, self._notes = [], []
            engine_link.configure(trainer, module, folder, self._recipe, self._notes.append)
        elif folder.start and trainer.ckpt_path == folder.start:  # An evaluation on a Trainer that is set to resume.
            engine.keeps_weights = not engine.adapter.is_fresh()
            if not engine.keeps_weights:
                messages.info(
                    f"The module has neither trained nor been loaded, so it gets the weights of {folder.start}."
                )

    def _check_other_callbacks(self, trainer: Trainer) -> None:
        """Keep other savers out of the run's checkpoints, where each would delete what the other wrote."""
        for saver in trainer.checkpoint_callbacks:
            if isinstance(saver, ModelCheckpoint):
                saver.dirpath = saver.dirpath or os.path.realpath(self.folder.path / "more_checkpoints")
                if Path(saver.dirpath).resolve() == self.folder.options.checkpoints.resolve():
                    raise ValueError(f"ModelCheckpoint: {saver.dirpath} is the run's own. Choose another dirpath.")

    def on_load_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        saved = Record.of(checkpoint)
        if trainer.state.fn == "fit" and saved.kept:
            # A new optim is either asked for, or overruled and named by the engine.
            self._changes = changes.of_settings(saved.recipe, self._recipe.settings, with_optim=False)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        folder, record = self.folder, self.folder.record
        engine_link.warn_of_own_optimizers(module, folder)
        self._warn_of_changes()
        optim = engine_link.optim_in_use(module, self._recipe)
        in_use = self._settings_in_use(optim)
        record.begin_stretch(in_use, trainer.global_step, trainer.world_size)
        rewind_loggers(trainer.loggers, record)
        if folder.options.config:
            for logger in trainer.loggers:
                logger.log_hyperparams(config.plain(folder.options.config))
        if trainer.is_global_zero:
            record.note_provenance(provenance_of(trainer), trainer.global_step)
            reports.write_config(folder.options, record, module, self.described_flags, optim)
            flags, paths = config.plain(self.described_flags), self._recipe.paths
            folder.begin_status(in_use, {"seed": record.seed, "mode": record.mode, "trainer": flags, "paths": paths})

    def _warn_of_changes(self) -> None:
        """Give one warning for all that differs from the run that is resumed."""
        notes, seed = list(self._notes), self.folder.record.seed
        if self._changes:
            notes.insert(0, f"The run goes on from its checkpoint with another recipe: {'; '.join(self._changes)}.")
        if self.folder.options.seed not in (None, seed):
            notes.append(f"The run began with seed {seed}, and keeps it. A new one needs a new run_dir.")
        if notes:
            messages.warn(" ".join(notes))

    def _settings_in_use(self, optim: dict[str, Any]) -> dict[str, Any]:
        """Return the call's recipe with the optimizers as they are. A branch stays one if the call leaves that out."""
        settings, earlier = dict(self._recipe.settings), self.folder.record.recipe
        if optim:
            settings["optim"] = loadable_settings(optim)
        if "branch_from" in earlier:
            settings.setdefault("branch_from", earlier["branch_from"])
        return settings

    def teardown(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        if self._recipe.settings:
            note_end_of_run(module, self._recipe.settings)
        trainer.ckpt_path = None  # Otherwise a later `test` would load the checkpoint that this run began from.
        self.folder.end_fit(is_writer=trainer.is_global_zero)

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        """Save if that is possible, before the user's callbacks hear of it: `RestoreBest` then changes the weights."""
        try:
            if isinstance(exception, Exception):
                self.checkpointer.save_after_failure(trainer, module)
        finally:
            self.teardown(trainer, module, str(trainer.state.fn and trainer.state.fn.value))
