"""A `CheckpointIO` that never leaves a broken file and, by default, writes while training goes on."""

import pickle
import types
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO

from fulmen._support import files
from fulmen.checkpoint.snapshot import on_cpu


class CheckpointWriter(TorchCheckpointIO):
    """Writes beside the target, syncs, and renames. Pass it in a Trainer's `plugins`.

    One write is in flight at a time, and an old file is removed only once the newer one is safe. A write
    that fails is raised by the next call, or when the run ends.

    Args:
        blocking: Write before returning, and so save the memory of a snapshot.
    """

    def __init__(self, *, blocking: bool = False) -> None:
        self.blocking = blocking
        self._is_between_runs = False
        self._thread: ThreadPoolExecutor | None = None
        self._pending: Future[None] | None = None
        self._run_dir: Path | None = None  # The run itself holds its lock.
        self._locks: dict[Path, files.FolderLock] = {}

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if storage_options is not None or "://" in str(path):
            raise ValueError(f"CheckpointWriter writes local files only, and takes no storage_options: {path}")
        self.wait()
        target = Path(path).expanduser().absolute()
        if self._is_between_runs:  # Nobody would wait for it, or hear of a failure.
            target.parent.mkdir(parents=True, exist_ok=True)
            _write(checkpoint, target)
            return
        if target.parent.resolve() not in (*self._locks, self._run_dir):
            self._locks[target.parent.resolve()] = files.FolderLock(target.parent)
        if self.blocking:
            _write(checkpoint, target)
        else:
            self._thread = self._thread or ThreadPoolExecutor(1, "fulmen-checkpoint")
            self._pending = self._thread.submit(_write, on_cpu(checkpoint, frozen=True), target)

    def remove_checkpoint(self, path: Any) -> None:
        if self._thread and self._pending:
            self._pending = self._thread.submit(_remove_after, self._pending, Path(path).absolute())
        else:
            files.remove(Path(path))

    def load_checkpoint(self, path: Any, map_location: Any = "cpu", weights_only: bool | None = None) -> dict[str, Any]:
        """Lightning's default `map_location` is a function, which tensor subclasses such as torchao's refuse."""
        self.wait()
        return super().load_checkpoint(path, map_location, weights_only)

    def wait(self) -> None:
        """Return when everything saved so far is on the disk, or raise what went wrong."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def teardown(self) -> None:
        self._is_between_runs = True
        try:
            self.wait()
        finally:
            if self._thread:
                self._thread.shutdown()
            for lock in self._locks.values():
                lock.release()
            self._thread, self._locks = None, {}


def begin_run(io: object) -> None:
    if isinstance(io, CheckpointWriter):
        io._is_between_runs = False


def end_run(io: object) -> None:
    if isinstance(io, CheckpointWriter):
        io.teardown()


def belong_to(io: object, run_dir: Path) -> None:
    if isinstance(io, CheckpointWriter):
        io._run_dir = run_dir.resolve()


def flush(io: object) -> None:
    if isinstance(io, CheckpointWriter):
        io.wait()
    elif isinstance(io, AsyncCheckpointIO):
        io.teardown()  # Its only way to wait. The next save starts it again.


class _CpuPickler(pickle._Pickler):
    """Labels every storage as the CPU's. `torch.save` copies them there one at a time, which takes no snapshot."""

    def save_pers(self, identity: tuple[Any, ...]) -> None:
        kind, storage_type, key, _device, size = identity
        super().save_pers((kind, storage_type, key, "cpu", size))  # type: ignore[misc]


def _write(checkpoint: dict[str, Any], target: Path) -> None:
    module: Any = types.SimpleNamespace(__name__="pickle", Pickler=_CpuPickler)
    try:
        with files.replacing(target) as partial, partial.open("wb") as file:
            torch.save(checkpoint, file, pickle_module=module)
    except (OSError, RuntimeError) as error:
        # torch follows the operating system's error with one of its own, which says less.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise type(cause)(
            cause.errno, f"Could not write {target}: {cause.strerror}. Earlier files are whole"
        ) from error


def _remove_after(write: Future[None], path: Path) -> None:
    write.result()
    files.remove(path)
