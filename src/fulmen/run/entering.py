"""What a call does before its Trainer starts: choose the folder, fetch it, lock it, and find where to go on from."""

import contextlib
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from fulmen._support import files, lightning, messages
from fulmen.checkpoint import folder
from fulmen.checkpoint import format as checkpoint_format
from fulmen.checkpoint.names import WEIGHTS
from fulmen.module import Module
from fulmen.run import branching, downloads, mirror, recipe, siblings
from fulmen.run.checkpointer import RunCheckpointer
from fulmen.run.metrics_file import MetricsFile
from fulmen.run.options import Options
from fulmen.run.setup import RunSetup
from fulmen.run_folder import status
from fulmen.run_folder.record import Record
from fulmen.run_folder.storage import Storage


class RunParts(NamedTuple):
    trainer: Trainer
    setup: RunSetup
    checkpointer: RunCheckpointer


@contextlib.contextmanager
def entered(parts: RunParts, module: Module, train: object, val: object) -> Iterator[folder.Found | None]:
    """It gives the folder's newest checkpoint. The lock and the mirror last as long as the context."""
    trainer, setup, checkpointer = parts
    options, is_real = checkpointer.options, not lightning.is_fast_dev_run(trainer)
    if options.on_change != "warn" and is_real:
        now = recipe.recipe_of(module, trainer, train, val, options)
        _move(parts, siblings.choose_folder(options, now, recipe.paths_of(module, options), checkpointer.limits))
    storage = Storage(options.mirror) if options.mirror and is_real else None
    if storage:
        module._record_hparams({}, {} if storage.shown == options.mirror else {str(options.mirror): storage.shown})
        downloads.fetch_if_newer(storage, options.run_dir)
    with contextlib.ExitStack() as stack:
        stack.enter_context(lightning.overriding(setup, takes_lock=False))
        if trainer.is_global_zero:
            is_new = {path.name for path in options.run_dir.glob("*")} <= {status.STATUS}
            stack.enter_context(files.FolderLock(options.run_dir))
            if is_new:
                stack.callback(_clear_if_unused, options.run_dir)
        found = [resume_from_newest(parts)]
        if storage and trainer.is_global_zero:
            stack.enter_context(mirror.mirroring(storage, options.run_dir))
        yield found.pop()  # Kept here, its file would stay mapped, and take up the disk after it is deleted.


def _clear_if_unused(run_dir: Path) -> None:
    """A call that is refused before its first step leaves no folder. Lightning has opened the logger by then."""
    if {path.name for path in run_dir.iterdir()} <= {files.LOCK, "tensorboard", status.STATUS}:
        files.remove(run_dir / "tensorboard")
        files.remove(run_dir / status.STATUS)


def _move(parts: RunParts, chosen: Options) -> None:
    trainer, options = parts.trainer, parts.checkpointer.options
    for logger in trainer.loggers:
        if isinstance(logger, MetricsFile):
            logger.path = chosen.run_dir / logger.path.name
        elif isinstance(logger, TensorBoardLogger) and Path(logger.save_dir) == options.run_dir / "tensorboard":
            lightning.move_logger(logger, chosen.run_dir / "tensorboard")
    if Path(trainer.default_root_dir) == options.run_dir:
        lightning.move_trainer(trainer, chosen.run_dir)
    options.run_dir, options.mirror = chosen.run_dir, chosen.mirror
    parts.checkpointer.dirpath = str(options.checkpoints)


def resume_from_newest(parts: RunParts) -> folder.Found | None:
    """Or, if there is none, from the checkpoint that the run branches from."""
    trainer, setup, checkpointer = parts
    options = checkpointer.options
    if lightning.is_fast_dev_run(trainer):
        return None
    status.check_format(storage := Storage(options.run_dir))
    written, found = status.written_status(storage), folder.newest_whole(options.checkpoints)
    if found is None and (options.run_dir / WEIGHTS).exists():
        raise ValueError(f"{options.run_dir} has a finished run's {WEIGHTS} but no checkpoint. Choose another run_dir.")
    if found is not None:
        path, record = found.path, _record_of(found)
    elif options.branch_from:
        path, record = branching.find_parent(options.branch_from, setup.record.seed, checkpointer.limits)
    else:
        path, record = None, Record(setup.record.seed if options.seed is None else options.seed)
    record.id = record.id or (written and written.id) or uuid.uuid4().hex
    setup.record = checkpointer.record = record
    trainer.ckpt_path = setup.found = path
    setup.is_branching = found is None and path is not None
    return found


def _record_of(found: folder.Found) -> Record:
    if "run" not in checkpoint_format.own_part(found.checkpoint):
        raise ValueError(
            f"{found.path} is not from fulmen.fit. Choose another run_dir, and load its weights with "
            "Module.load_from_checkpoint."
        )
    record = Record.of(found.checkpoint)
    record.damaged = sorted({*record.damaged, *found.damaged})
    if record.best_name and (record.best_name in record.damaged or not found.path.with_name(record.best_name).exists()):
        messages.warn(f"The best checkpoint, {record.best_name}, is gone or damaged. Its score is forgotten.")
        record.best_name = record.best_score = record.last_score = None
    return record
