"""Files that a kill cannot leave half-written, and folders that one process writes at a time."""

import contextlib
import errno
import fcntl
import filecmp
import itertools
import os
import shutil
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import IO, ClassVar

from fulmen._support import messages
from fulmen._support.locks import LOCK

_PARTIAL = ".partial"
_TRIES = 5


def partial_path(target: Path) -> Path:
    """Beside the target, because a rename is atomic only within one file system."""
    return target.with_name(f".{target.name}{_PARTIAL}")


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yields a path to write to. It becomes `target` only if the block succeeds."""
    partial = partial_path(target)
    try:
        yield partial
        commit(partial, target)
    except BaseException:
        remove(partial)
        raise


def commit(partial: Path, target: Path) -> None:
    usual_mode = _usual_mode(partial)
    for path in [*partial.rglob("*"), partial]:
        if path.is_file() and path.stat().st_mode != usual_mode:  # safetensors writes for the owner alone.
            with contextlib.suppress(OSError):
                path.chmod(usual_mode)
        sync(path)
    if target.is_dir():
        remove(target)  # A rename cannot replace a folder.
    partial.replace(target)
    sync(target.parent)


def _usual_mode(beside: Path) -> int:
    """That of a new file. Reading the umask would mean setting it, under other threads."""
    probe = partial_path(beside)
    probe.touch()
    mode = probe.stat().st_mode
    probe.unlink()
    return mode


def set_aside(path: Path, label: str) -> Path:
    """Rename `name.ext` to `name.label.ext`, or a numbered one. An equal file that is there already will do."""
    for number in itertools.count(1):
        kept = path.with_name(f"{path.stem}.{label}{f'-{number}' * (number > 1)}{path.suffix}")
        if not kept.exists() or filecmp.cmp(path, kept, shallow=False):
            break
    return path.replace(kept)


def write_text(target: Path, text: str) -> None:
    with replacing(target) as partial:
        partial.write_text(text, encoding="utf-8", newline="")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno in (errno.EIO, errno.ENOSPC, errno.EDQUOT) or not path.is_dir():
            raise  # Anything else is a mount that does not sync folders.
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _locked(path: Path, operation: int) -> IO[str]:
    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a")
        try:
            fcntl.flock(file, operation)
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                file.close()
                raise
            messages.warn(f"The file system of {path.parent} has no locks, so a second run would go unnoticed.")
        if os.fstat(file.fileno()).st_nlink:  # The last holder may have removed it between our opening and locking.
            return file
        file.close()


@contextlib.contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Processes take turns inside. The file is there only meanwhile."""
    with _locked(path, fcntl.LOCK_EX):
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


class FolderLock:
    """Held until `release`, or until the process ends in any way. Taking it clears half-written files."""

    _held: ClassVar[weakref.WeakSet] = weakref.WeakSet()

    def __init__(self, folder: Path) -> None:
        self._path, self._is_new = folder / LOCK, not folder.exists()
        try:
            for tries_left in reversed(range(_TRIES)):  # Someone who asks whether a run is live holds it for a moment.
                try:
                    self._file = _locked(self._path, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    if not tries_left:
                        raise
                    time.sleep(0.02)
        except BlockingIOError:
            raise RuntimeError(f"{folder} is in use by another run. Wait for it, or choose another folder.") from None
        except OSError as error:
            raise type(error)(
                error.errno, f"Cannot write to {folder}: {error.strerror}. Choose another folder"
            ) from error
        self._held.add(self)
        for stale in folder.glob(f".*{_PARTIAL}"):
            remove(stale)

    def release(self) -> None:
        if not self._file.closed:
            self._path.unlink(missing_ok=True)
            self._file.close()
            if self._is_new:
                with contextlib.suppress(OSError):  # It fails unless the folder is empty.
                    self._path.parent.rmdir()

    def __enter__(self) -> "FolderLock":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


def _let_go_in_child() -> None:
    """A loader's worker outlives a killed run by some seconds, and would keep its lock."""
    for lock in FolderLock._held:
        lock._file.close()


os.register_at_fork(after_in_child=_let_go_in_child)
