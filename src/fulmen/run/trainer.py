"""This file builds the Trainer of a run."""

import functools
import os
import sys
from datetime import timedelta
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelSummary, ProgressBar
from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.plugins.environments import SLURMEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy

from fulmen._support import files, lightning
from fulmen.checkpoint.writer import CheckpointWriter
from fulmen.engine.plain_module import as_lightning_module, take_any_module
from fulmen.run import attempts, noise, scores
from fulmen.run.checkpointer import RunCheckpointer
from fulmen.run.folder import RunFolder
from fulmen.run.limits import limits_of
from fulmen.run.loggers import with_own_loggers
from fulmen.run.options import KEEP_LAST, Options, parse_options, parse_trainer_flags
from fulmen.run.parts import RunParts
from fulmen.run.progress import ProgressLines
from fulmen.run.setup import RunSetup


def create_trainer(
    run_dir: str | Path | None = None,
    *,
    seed: int | None = None,
    monitor: str | None = None,
    mode: str | None = None,
    patience: int | None = None,
    save_every: int | timedelta | None = None,
    keep_last: int | None = KEEP_LAST,
    resume_hparams: str = "checkpoint",
    sharded_checkpoints: bool = False,
    config: Any = None,
    validate_every: int | None = None,
    on_change: str | None = None,
    branch_from: str | Path | None = None,
    save_frozen: bool = True,
    mirror: str | Path | None = None,
    micro_batch_size: int | str | None = None,
    on_nonfinite: str | None = None,
    stall_timeout: float | timedelta | None = None,
    **trainer_flags: Any,
) -> Trainer:
    """Build the Trainer that `fit` uses, with the same options. Its next `fit` resumes from `run_dir`.

    Loading and exporting the final weights, and the summary, are left to `fulmen.fit`.

    Args:
        run_dir, seed, monitor, mode, patience, save_every, keep_last: As for `fulmen.fit`.
        resume_hparams, sharded_checkpoints, config, validate_every, on_change, branch_from: The same.
        save_frozen, mirror, micro_batch_size, on_nonfinite, stall_timeout, **trainer_flags: The same.

    Example:
        trainer = fulmen.create_trainer("runs/a", max_epochs=10)
        trainer.fit(module, data)
    """
    parts = build_run(parse_options(**locals()), parse_trainer_flags(trainer_flags))
    trainer, folder = parts
    if folder.options.on_change != "new":  # Otherwise the folder is not known until `fit` sees the module.
        folder.find_start(known_damaged=() if trainer.world_size > 1 else None)  # Rank 0 verifies when it is used.
        trainer.ckpt_path = folder.start
    vars(trainer)["fit"] = functools.partial(_fit_in_own_folder, parts)
    return trainer


def _fit_in_own_folder(
    parts: RunParts,
    model: Any,
    train_dataloaders: Any = None,
    val_dataloaders: Any = None,
    datamodule: Any = None,
    *others: Any,
    **more: Any,
) -> None:
    """Stand in for `Trainer.fit`, since `on_change` needs the module, and a mirror must outlast the Trainer's hooks."""
    trainer, model = parts.trainer, as_lightning_module(model)
    fit = functools.partial(
        Trainer.fit, trainer, model, train_dataloaders, val_dataloaders, datamodule, *others, **more
    )
    if lightning.is_tuning(trainer):  # It starts from the initial weights again, and so finds what it found before.
        start, trainer.ckpt_path = trainer.ckpt_path, None
        fit()
        trainer.ckpt_path = start
        return
    attempts.in_own_folder(parts, model, train_dataloaders if datamodule is None else datamodule, val_dataloaders, fit)


def _save_checkpoint(trainer: Trainer, sharded: bool, filepath: str | Path, *args: Any, **kwargs: Any) -> None:
    """Save as `sharded_checkpoints` says, also after the run. The user's strategy keeps its own setting."""
    with lightning.saving_shards(trainer.strategy, sharded):
        if not sharded or "://" in str(filepath):
            Trainer.save_checkpoint(trainer, filepath, *args, **kwargs)
            return
        partial = files.partial_path(Path(filepath))  # Shards bypass the writer, so their folder is renamed here.
        Trainer.save_checkpoint(trainer, partial, *args, **kwargs)
        if trainer.is_global_zero:
            files.commit(partial, Path(filepath))
        trainer.strategy.barrier()


def build_run(options: Options, flags: dict[str, Any]) -> RunParts:
    """Build the Trainer of a run, with its callbacks, loggers and writer. Nothing is written yet."""
    described = {name: value for name, value in flags.items() if isinstance(value, int | float | str | timedelta)}
    flags = {"inference_mode": False, **flags}  # A tensor made in inference mode cannot be trained later.
    flags.setdefault("default_root_dir", options.run_dir)
    flags |= _from_launcher(flags) | validation_flags(options)
    callbacks, plugins = as_list(flags.pop("callbacks", None)), as_list(flags.pop("plugins", None))
    wants_bar = sys.stdout.isatty() or "ipykernel" in sys.modules or any(isinstance(c, ProgressBar) for c in callbacks)
    if flags.get("enable_progress_bar") is None and not wants_bar:
        flags["enable_progress_bar"] = False
        callbacks.append(ProgressLines(ends_with_best=options.monitor is not None))
    flags.setdefault("enable_model_summary", any(isinstance(callback, ModelSummary) for callback in callbacks))
    strategy = flags.get("strategy")
    if not (any(isinstance(plugin, CheckpointIO) for plugin in plugins) or lightning.has_checkpoint_io(strategy)):
        plugins.append(CheckpointWriter())
    if options.sharded_checkpoints and not isinstance(strategy, ModelParallelStrategy):
        raise ValueError("sharded_checkpoints: only a ModelParallelStrategy has shards.")

    folder = RunFolder(options)
    checkpointer = RunCheckpointer(folder)
    callbacks = [RunSetup(folder, described, checkpointer), checkpointer, *callbacks]
    if (logger := flags.get("logger")) is not False:
        flags["logger"] = with_own_loggers([] if logger is True else as_list(logger), folder)
    with noise.held_back():
        trainer = Trainer(callbacks=callbacks, plugins=plugins, **flags)
    take_any_module(trainer)
    if isinstance(strategy, ModelParallelStrategy):
        vars(trainer)["save_checkpoint"] = functools.partial(_save_checkpoint, trainer, options.sharded_checkpoints)
    folder.limits, folder.is_trial = limits_of(trainer, options.patience), lightning.is_fast_dev_run(trainer)
    parts = RunParts(trainer, folder)
    vars(trainer)["test"] = functools.partial(scores.test_and_store, parts)
    return parts


def validation_flags(options: Options) -> dict[str, Any]:
    """Return the flags for `validate_every`. With a timed interval, `ModelCheckpoint` saves after each validation."""
    return {"val_check_interval": timedelta(days=36500), "check_val_every_n_epoch": 1} if options.validate_every else {}


def _from_launcher(flags: dict[str, Any]) -> dict[str, Any]:
    """Return the devices and nodes that torchrun or Slurm has given the job. They may change at each start."""
    wants_all = flags.get("devices", "auto") in ("auto", -1, "-1")
    tasks = os.environ.get("SLURM_NTASKS_PER_NODE", "")
    if TorchElasticEnvironment.detect() and "LOCAL_WORLD_SIZE" in os.environ:
        here, size = int(os.environ["LOCAL_WORLD_SIZE"]), int(os.environ["WORLD_SIZE"])
    elif SLURMEnvironment.detect() and tasks.isdigit() and int(tasks) > 1:
        here, size = int(tasks), int(os.environ["SLURM_NTASKS"])
    else:
        return {"devices": "auto"} if wants_all else {}  # Lightning refuses -1 on the CPU.
    found = {"num_nodes": flags.get("num_nodes", size // here)}
    if wants_all:
        found["devices"] = here
    return found


def as_list(given: Any) -> list[Any]:
    """Return a new list of one thing or several, because Lightning appends to the list that it is given."""
    if given is None:
        return []
    return list(given) if isinstance(given, list | tuple) else [given]
