"""This file writes checkpoints so that no file is ever broken and, by default, while training goes on."""

import pickle
import types
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO

from fulmen._support import files
from fulmen.checkpoint import reading
from fulmen.checkpoint.snapshot import on_cpu, snapshot_of
from fulmen.checkpoint.write_queue import Write, WriteQueue


class CheckpointWriter(TorchCheckpointIO):
    """`CheckpointWriter` writes beside the target, syncs and renames, so that a kill leaves no broken checkpoint.

    An old file is removed only once the newer one is safe. A write that fails is raised by the next call, or when
    the run ends.

    Args:
        blocking: Write before returning, and so save the memory of a snapshot.

    Example:
        trainer = lightning.Trainer(plugins=[fulmen.CheckpointWriter()])
    """

    def __init__(self, *, blocking: bool = False) -> None:
        self.blocking = blocking
        self._is_between_runs = False
        self._queue: WriteQueue | None = None  # It exists only during a run, because it cannot be pickled.
        self._run_dir: Path | None = None  # The run itself holds this folder's lock.
        self._locks: dict[Path, files.FolderLock] = {}
        self._announced: dict[Path, Path | None] = {}  # See `announce`.

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if storage_options is not None or "://" in str(path):  # Lightning writes to a URL, in the foreground.
            super().save_checkpoint(on_cpu(checkpoint), path, storage_options)
            return
        target = Path(path).expanduser().absolute()
        may_linger = target in self._announced
        needs = self._announced.pop(target, None)
        if not (may_linger and self._queue and self._queue.has_room()):
            self.wait()
        if self._is_between_runs:  # Nobody would wait for a thread, or hear of its failure.
            target.parent.mkdir(parents=True, exist_ok=True)
            _write_from_device(checkpoint, target)
            return
        if (folder := target.parent.resolve()) not in (*self._locks, self._run_dir):
            self._locks[folder] = files.FolderLock(target.parent)
        if self.blocking:
            _write_from_device(checkpoint, target)
            return
        self._queue = self._queue or WriteQueue(_write)
        snapshot, size = snapshot_of(checkpoint)
        self._queue.add(target, Write(snapshot, size, needs))

    def remove_checkpoint(self, path: Any) -> None:
        if "://" in str(path):
            super().remove_checkpoint(path)
        elif self._queue:
            self._queue.remove(Path(path).expanduser().absolute())
        else:
            files.remove(Path(path))

    def load_checkpoint(self, path: Any, map_location: Any = "cpu", weights_only: bool | None = None) -> dict[str, Any]:
        """Load onto the CPU. Lightning's default `map_location` is a function, which torchao's tensors refuse."""
        self.wait()
        return reading.load(path, map_location, weights_only)

    def wait(self) -> None:
        """Return when everything saved so far is on the disk, or raise what went wrong.

        Example:
            trainer.save_checkpoint("now.ckpt")
            trainer.strategy.checkpoint_io.wait()
        """
        if self._queue:
            self._queue.flush()

    def teardown(self) -> None:
        self._is_between_runs = True
        try:
            self.wait()
        finally:
            for lock in self._locks.values():
                lock.release()
            self._queue, self._locks = None, {}


def begin_run(io: object) -> None:
    """Let the writer use its thread again. Like the next functions, this passes over any other `CheckpointIO`."""
    if isinstance(io, CheckpointWriter):
        io._is_between_runs = False


def end_run(io: object) -> None:
    """Finish all writes and free the locks. Later saves are written before they return."""
    if isinstance(io, CheckpointWriter):
        io.teardown()


def belong_to(io: object, run_dir: Path) -> None:
    """Tell the writer that its run has locked `run_dir` already."""
    if isinstance(io, CheckpointWriter):
        io._run_dir = run_dir.resolve()


def announce(io: object, path: Path, needs: Path | None) -> None:
    """Let the next save, to `path`, queue up behind earlier ones, and be skipped if it is removed before its turn.

    `needs` is a checkpoint that must be on the disk whenever this one is the newest there.
    """
    if isinstance(io, CheckpointWriter):
        io._announced = {path: needs}


def flush(io: object) -> None:
    """Wait until all checkpoints so far are on the disk."""
    if isinstance(io, CheckpointWriter):
        io.wait()
    elif isinstance(io, AsyncCheckpointIO):
        io.teardown()  # This is its only way to wait. The next save starts it again.


class _CpuPickler(pickle._Pickler):
    """`_CpuPickler` labels every storage as the CPU's.

    `torch.save` copies them there one at a time, which takes no snapshot.
    """

    def save_pers(self, identity: tuple[Any, ...]) -> None:
        kind, storage_type, key, _device, size = identity
        super().save_pers((kind, storage_type, key, "cpu", size))  # type: ignore[misc]


def _write_from_device(checkpoint: dict[str, Any], target: Path) -> None:
    """Write live tensors. Only Python's slow pickler can relabel them, so a snapshot is written without it."""
    _write(checkpoint, target, types.SimpleNamespace(__name__="pickle", Pickler=_CpuPickler))


def _write(checkpoint: dict[str, Any], target: Path, pickle_module: Any = pickle) -> None:
    try:
        with files.replacing(target) as partial, partial.open("wb") as file:
            torch.save(checkpoint, file, pickle_module=pickle_module)
    except (OSError, RuntimeError) as error:
        # torch follows the operating system's error with one of its own, which says less.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise type(cause)(
            cause.errno, f"Could not write {target}: {cause.strerror}. Earlier files are whole"
        ) from error
