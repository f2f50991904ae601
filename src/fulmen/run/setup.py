"""This file begins and ends a run's fit: its seed, its recipe, its logs and the files that describe it."""

import functools
import os
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint

from fulmen._support import config, lightning, messages
from fulmen._support.compare import digest
from fulmen.checkpoint import writer
from fulmen.checkpoint.folder import is_whole
from fulmen.checkpoint.snapshot import loadable_settings
from fulmen.engine.engine import engine_of, loop_of
from fulmen.run import changes, engine_link, first_rank, reports, trackers
from fulmen.run.checkpointer import RunCheckpointer
from fulmen.run.description import note_end_of_run, pretrained_models
from fulmen.run.evidence.examiner import RunExaminer
from fulmen.run.folder import RunFolder
from fulmen.run.journal import RunJournal
from fulmen.run.loggers import discard_events, rewind_loggers
from fulmen.run.own_optimizers import NewSettings
from fulmen.run.provenance import provenance_of
from fulmen.run.recipe import Recipe, recipe_of
from fulmen.run.stalls import reporting_stalls
from fulmen.run_folder.record import Record


def _require_whole(trainer: Trainer, path: Path) -> None:
    """Verify a checkpoint for an evaluation on several ranks. On one, `create_trainer` has."""
    if trainer.world_size > 1 and not first_rank.does(trainer, lambda: is_whole(path)):
        raise ValueError(f"{path} is damaged. Pass an older checkpoint as ckpt_path.")


class RunSetup(Callback):
    """`RunSetup` does all that a run does once per fit, in Lightning's hooks."""

    def __init__(self, folder: RunFolder, described_flags: dict[str, Any], checkpointer: RunCheckpointer) -> None:
        self.folder = folder
        self.described_flags = described_flags  # The Trainer flags that config.yaml lists.
        self.checkpointer = checkpointer
        self._recipe = Recipe({}, {})
        self._changes: list[str] = []  # How the recipe differs from the checkpoint's.
        self._has_warned = False
        self._placed_savers: list[ModelCheckpoint] = []  # They follow if the run moves on to a sibling.
        self._notes: list[str] = []  # What the engine has to say about those differences.
        self._new_settings: NewSettings | None = None  # From the load of a checkpoint until training starts.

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
        if trainer.is_global_zero and not (folder.is_trial or folder.is_taken):
            reports.set_users_files_aside(folder.path, is_begun=bool(folder.record.kept))
        if stage == "fit":
            seed_everything(folder.record.seed, verbose=False)
            self._changes, self._notes, self._has_warned = [], [], False
            self._new_settings = None
            if folder.is_open and folder.recipe:
                self._recipe = folder.recipe
                if not folder.is_trial:
                    engine.run.examiner = RunExaminer(folder, module, self._note_difference)
                    engine.run.journal = RunJournal(folder, module)
                    engine.until_run_ends.callback(engine.run.journal.flush)
                    engine.until_run_ends.enter_context(reporting_stalls(engine, folder.options.stall_timeout))
            else:  # A tuner's.
                self._recipe = recipe_of(module, trainer, *lightning.given_data(trainer), folder.options)
            engine_link.configure(trainer, module, folder, self._recipe, self._note)
        elif folder.start and trainer.ckpt_path == folder.start:  # An evaluation on a Trainer that is set to resume.
            engine.keeps_weights = not engine.adapter.is_fresh()
            if not engine.keeps_weights:
                _require_whole(trainer, folder.start)
                messages.info(
                    f"The module has neither trained nor been loaded, so it gets the weights of {folder.start}."
                )

    def _check_other_callbacks(self, trainer: Trainer) -> None:
        """Keep other savers out of the run's checkpoints, where each would delete what the other wrote."""
        for saver in trainer.checkpoint_callbacks:
            if isinstance(saver, ModelCheckpoint):
                if not saver.dirpath:
                    saver.dirpath = os.path.realpath(self.folder.path / "more_checkpoints")
                    self._placed_savers.append(saver)
                if Path(saver.dirpath).resolve() == self.folder.options.checkpoints.resolve():
                    raise ValueError(f"ModelCheckpoint: {saver.dirpath} is the run's own. Choose another dirpath.")

    def on_load_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        saved = Record.of(checkpoint)
        if trainer.state.fn == "fit" and saved.kept:
            # A new optim is either asked for, or overruled and named by the engine.
            self._changes += changes.of_settings(saved.recipe, self._recipe.settings, with_optim=False)
        if trainer.state.fn == "fit" and engine_of(module).run.settings.keep_config:
            self._new_settings = NewSettings(checkpoint, is_branch=self.folder.is_branching)

    def _note(self, text: str) -> None:
        """Keep a sentence for the one warning at the start of training, or give it now if that is past."""
        if self._has_warned:
            messages.warn(text)
        else:
            self._notes.append(text)

    def _note_difference(self, text: str) -> None:
        """Take a difference in the evidence, under `on_change="warn"`. Some show only after the run has begun."""
        if self._has_warned:
            self._note(f"The run goes on from its checkpoint with another recipe: {text}.")
        self._changes.append(text)
        self.folder.differences.append(text)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        if self._new_settings:
            self._new_settings.apply(loop_of(module).training)
            self._new_settings = None
        self._warn_of_changes()
        self._has_warned = True
        if self.folder.options.config:
            for logger in trainer.loggers:
                logger.log_hyperparams(config.plain(self.folder.options.config))
        if self.folder.is_trial:
            self.folder.confirm()
        progress = loop_of(module).progress
        begin = functools.partial(self._begin_writing, trainer, module, progress.step, progress.logger_step)
        self.folder.when_confirmed(begin, first=True)

    def _begin_writing(self, trainer: Trainer, module: LightningModule, step: int, updates: int) -> None:
        folder, record = self.folder, self.folder.record
        folder.require_best()
        optim = engine_link.optim_in_use(module, self._recipe)
        in_use = self._settings_in_use(optim)
        record.begin_stretch(in_use, step, trainer.world_size)
        rewind_loggers(trainer.loggers, record)
        if isinstance(journal := engine_of(module).run.journal, RunJournal):
            journal.rewind(step, updates)
        if trainer.is_global_zero:
            trackers.note_runs(trainer.loggers, record)
            record.note_provenance(provenance_of(trainer), step)
            reports.write_config(folder.options, record, module, self.described_flags, optim)
            flags, paths = config.plain(self.described_flags), self._recipe.paths
            settings = {"seed": record.seed, "mode": record.mode, "trainer": flags, "paths": paths}
            folder.begin_status(in_use, settings | {"models": config.plain(pretrained_models(module))})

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
        if self.folder.differences:  # The settings are the same, and the stretch is another all the same.
            settings["edits"] = digest([earlier.get("edits"), self.folder.differences])[:8]
        elif "edits" in earlier:
            settings["edits"] = earlier["edits"]
        return settings

    def teardown(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        if self._recipe.settings:
            note_end_of_run(module, self._recipe.settings)
        trainer.ckpt_path = None  # Otherwise a later `test` would load the checkpoint that this run began from.
        if self.folder.is_unconfirmed:
            discard_events(trainer.loggers)
            for saver in self._placed_savers:
                saver.dirpath = None
        self._placed_savers = []
        self.folder.end_fit(is_writer=trainer.is_global_zero)

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        """Save if that is possible, before the user's callbacks hear of it: `RestoreBest` then changes the weights."""
        try:
            if isinstance(exception, Exception):
                self.checkpointer.save_after_failure(trainer, module)
        finally:
            self.teardown(trainer, module, str(trainer.state.fn and trainer.state.fn.value))
