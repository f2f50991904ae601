"""A plain Trainer, wired to a run's folder."""

import functools
import os
import sys
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelSummary, ProgressBar
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger
from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy

from fulmen._support import lightning, rng
from fulmen.checkpoint.writer import CheckpointWriter
from fulmen.engine.engine import engine_of
from fulmen.run import noise
from fulmen.run.checkpointer import RunCheckpointer
from fulmen.run.entering import RunParts, entered, resume_from_newest
from fulmen.run.metrics_file import MetricsFile
from fulmen.run.options import KEEP_LAST, Options, parse_options, parse_trainer_flags
from fulmen.run.progress import ProgressLines
from fulmen.run.setup import RunSetup
from fulmen.run_folder.record import Record, limits_of


def create_trainer(
    run_dir: str | Path,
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
    on_change: str = "warn",
    branch_from: str | Path | None = None,
    save_frozen: bool = True,
    mirror: str | Path | None = None,
    **trainer_flags: Any,
) -> Trainer:
    """The Trainer that `fit` uses, with the same options. Its next `fit` resumes from `run_dir`.

    Loading and exporting the final weights, and the summary, are left to `fulmen.fit`.

    Args:
        run_dir, seed, monitor, mode, patience, save_every, keep_last: As for `fulmen.fit`.
        resume_hparams, sharded_checkpoints, config, validate_every, on_change, branch_from: The same.
        save_frozen, mirror, **trainer_flags: The same.
    """
    parts = build_run(parse_options(**locals()), parse_trainer_flags(trainer_flags))
    options = parts.checkpointer.options
    if options.on_change != "new":
        resume_from_newest(parts)
    if options.mirror or options.on_change != "warn":  # These need the module, or must outlast the Trainer's hooks.
        vars(parts.trainer)["fit"] = functools.partial(_fit_in_folder, parts)
    return parts.trainer


def _fit_in_folder(
    parts: RunParts,
    model: Any,
    train_dataloaders: Any = None,
    val_dataloaders: Any = None,
    datamodule: Any = None,
    **more: Any,
) -> None:
    engine_of(model)
    with entered(parts, model, train_dataloaders if datamodule is None else datamodule, val_dataloaders):
        Trainer.fit(parts.trainer, model, train_dataloaders, val_dataloaders, datamodule, **more)


def build_run(options: Options, flags: dict[str, Any]) -> RunParts:
    """Writes nothing."""
    described = {name: value for name, value in flags.items() if isinstance(value, int | float | str | timedelta)}
    flags = {"default_root_dir": options.run_dir, "inference_mode": False, **flags}  # Its tensors cannot train later.
    flags |= _from_launcher(flags)
    if options.validate_every:  # The engine decides when Lightning's timed validation is due.
        flags |= {"val_check_interval": timedelta(days=36500), "check_val_every_n_epoch": 1}
    callbacks, plugins = as_list(flags.pop("callbacks", None)), as_list(flags.pop("plugins", None))
    wants_bar = sys.stdout.isatty() or "ipykernel" in sys.modules or any(isinstance(c, ProgressBar) for c in callbacks)
    if flags.get("enable_progress_bar") is None and not wants_bar:
        flags["enable_progress_bar"] = False
        callbacks.append(ProgressLines())
    strategy = flags.get("strategy")
    if not (any(isinstance(plugin, CheckpointIO) for plugin in plugins) or lightning.has_checkpoint_io(strategy)):
        plugins.append(CheckpointWriter())
    if options.sharded_checkpoints and not isinstance(strategy, ModelParallelStrategy):
        raise ValueError("sharded_checkpoints: only a ModelParallelStrategy has shards.")

    record = Record(seed=rng.run_seed() if options.seed is None else options.seed)
    checkpointer = RunCheckpointer(options, record, {})
    setup = RunSetup(options, record, described, checkpointer)
    loggers = _loggers(flags.pop("logger", None), options.run_dir)
    flags.setdefault("enable_model_summary", any(isinstance(callback, ModelSummary) for callback in callbacks))
    with noise.held_back():
        trainer = Trainer(
            callbacks=[setup, checkpointer, *callbacks], plugins=plugins, logger=loggers or False, **flags
        )
    if isinstance(strategy, ModelParallelStrategy):
        vars(trainer)["save_checkpoint"] = functools.partial(_save, trainer, options.sharded_checkpoints)
    checkpointer.limits = limits_of(trainer, options.patience)
    return RunParts(trainer, setup, checkpointer)


def _from_launcher(flags: dict[str, Any]) -> dict[str, Any]:
    """torchrun's devices and nodes, which change from one start of an elastic job to the next."""
    wants_all = flags.get("devices", "auto") in ("auto", -1, "-1")
    if not (TorchElasticEnvironment.detect() and "LOCAL_WORLD_SIZE" in os.environ):
        return {"devices": "auto"} if wants_all else {}  # Lightning refuses -1 on the CPU.
    here = int(os.environ["LOCAL_WORLD_SIZE"])
    return {"num_nodes": flags.get("num_nodes", int(os.environ["WORLD_SIZE"]) // here)} | (
        {"devices": here} if wants_all else {}
    )


def _save(trainer: Trainer, sharded: bool, *args: Any, **kwargs: Any) -> None:
    """The Trainer is ours, also after the run. The strategy is the user's, and keeps its own setting."""
    with lightning.saving_shards(trainer.strategy, sharded):
        Trainer.save_checkpoint(trainer, *args, **kwargs)


def as_list(given: Any) -> list[Any]:
    """A new list: Lightning appends to the one it is given."""
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


def _loggers(given: Any, run_dir: Path) -> list[Logger]:
    if given is False:
        return []
    loggers = as_list(None if given is True else given)
    # Now, because it deletes that file before any hook could refuse it.
    if any(isinstance(logger, CSVLogger) and Path(logger.log_dir).resolve() == run_dir for logger in loggers):
        raise ValueError("CSVLogger: the run writes metrics.csv there itself. Leave it out, or give it a name.")
    if find_spec("tensorboard") and not any(isinstance(logger, TensorBoardLogger) for logger in loggers):
        loggers.append(TensorBoardLogger(run_dir / "tensorboard", name="", version="", default_hp_metric=False))
    return [*loggers, MetricsFile(run_dir)]  # Last, as `self.logger` is the first.
