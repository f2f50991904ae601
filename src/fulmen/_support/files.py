"""This file handles files that a kill cannot leave half-written, and folders that one process writes at a time."""

import contextlib
import errno
import filecmp
import itertools
import os
import re
import shutil
import socket
import time
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from fulmen._support import messages
from fulmen._support.locks import LOCK

_PARTIAL = ".partial"
_SECONDS_TO_WAIT = 0.2  # A process that asks whether a run is live holds its lock for a moment.
SECONDS_TO_APPEAR = 75  # An NFS client remembers for up to a minute that a file is not there.
SECONDS_OF_LEASE = 120  # An NFS server keeps a dead node's locks for 90 seconds.
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, 524)  # The last is the kernel's own, from Cray's DVS.


def partial_path(target: Path) -> Path:
    """Return the temporary name of `target`. It is in the same folder, since only there is a rename atomic."""
    return target.with_name(f".{target.name}{_PARTIAL}")


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, which becomes `target` only if the block succeeds."""
    partial = partial_path(target)
    try:
        yield partial
        commit(partial, target)
    except BaseException:
        remove(partial)
        raise


def commit(partial: Path, target: Path) -> None:
    """Sync a finished file or folder to the disk, and rename it to `target`."""
    usual_mode = _usual_mode(partial)
    for path in [*partial.rglob("*"), partial]:
        if path.is_file() and path.stat().st_mode != usual_mode:  # safetensors writes for the owner alone.
            with contextlib.suppress(OSError):
                path.chmod(usual_mode)
        sync(path)
    # A rename cannot replace a folder. Meanwhile the old one has a name that is still a checkpoint's.
    old = target.with_stem(f"{re.sub(r'-v[0-9]+$', '', target.stem)}-v0") if target.is_dir() else None
    if old:
        remove(old)
        target.rename(old)
    partial.replace(target)
    sync(target.parent)
    if old:
        remove(old)


def _usual_mode(beside: Path) -> int:
    """Return the mode that a new file gets. Reading the umask would mean setting it, under other threads."""
    probe = partial_path(beside)
    probe.touch()
    mode = probe.stat().st_mode
    probe.unlink()
    return mode


def set_aside(path: Path, label: str) -> Path:
    """Rename `name.ext` to `name.label.ext`, or a numbered one. An equal file that is there already will do."""
    for number in itertools.count(1):
        numbered = label if number == 1 else f"{label}-{number}"
        kept = path.with_name(f"{path.stem}.{numbered}{path.suffix}")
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


def appears(path: Path) -> bool:
    """Wait for a file that another node has made, and say whether it has come."""
    deadline = time.monotonic() + SECONDS_TO_APPEAR
    while not path.exists():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True


def _acquire(path: Path, timeout: float) -> FileLock:
    """Lock `path` with `flock`, which a kill frees and which filelock closes in forked workers.

    filelock's fallback to a marker file is off, because a killed run would leave that marker behind.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path, thread_local=False, fallback_to_soft=False)
    for tries_left in reversed(range(100)):
        try:
            lock.acquire(timeout, poll_interval=0.02)
        except OSError as error:
            if error.errno == errno.ESTALE and tries_left:  # On NFS, its last holder has just deleted the file.
                time.sleep(0.02)
                continue
            if error.errno not in _NO_LOCKS:
                raise
            messages.warn(f"The file system of {path.parent} has no locks, so a second run would go unnoticed.")
        break
    return lock


def _acquire_folder(folder: Path) -> FileLock:
    """Lock a folder, and sign the lock with this host's name.

    Another host's lock may be a dead node's. That is waited for, unless the folder shows signs of life.
    """
    path, host, first_seen = folder / LOCK, socket.gethostname(), None
    deadline = time.monotonic() + SECONDS_OF_LEASE
    while True:
        try:
            lock = _acquire(path, _SECONDS_TO_WAIT)
        except Timeout:
            with contextlib.suppress(FileNotFoundError):  # Then it has just been freed.
                holder, changed = path.read_text(), folder.stat().st_mtime_ns
                if holder in ("", host) or first_seen not in (None, changed) or time.monotonic() > deadline:
                    raise
                if first_seen is None:
                    messages.info(f"{folder} is locked by {holder}. If that node has died, its lock will soon expire.")
                first_seen = changed
        else:
            path.write_text(host)
            return lock


def _release(lock: FileLock) -> None:
    """Delete the lock's file while it is still held. A process that was waiting for it then makes a new one."""
    Path(lock.lock_file).unlink(missing_ok=True)
    lock.release()


@contextlib.contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Let one process at a time into the block. The lock file at `path` exists only meanwhile."""
    lock = _acquire(path, timeout=-1)
    try:
        yield
    finally:
        _release(lock)


class InUseError(RuntimeError):
    """This error says that another process holds a folder's lock."""


class FolderLock:
    """`FolderLock` keeps other writers out of a folder, until `release` is called or the process ends in any way.

    Taking the lock creates the folder, and clears the half-written files of a killed run.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._is_new, self._owner = folder, not folder.exists(), os.getpid()
        try:
            self._lock: FileLock | None = _acquire_folder(folder)
        except Timeout:
            raise InUseError(f"{folder} is in use by another run. Wait for it, or choose another folder.") from None
        except OSError as error:
            raise type(error)(
                error.errno, f"Cannot write to {folder}: {error.strerror}. Choose another folder"
            ) from error
        for stale in folder.glob(f".*{_PARTIAL}"):
            remove(stale)

    def release(self) -> None:
        """Free the folder, and remove it if the lock created it and it is still empty. A forked child does nothing."""
        if self._lock is None or os.getpid() != self._owner:
            return
        _release(self._lock)
        self._lock = None
        if self._is_new:
            with contextlib.suppress(OSError):  # It fails unless the folder is empty.
                self._folder.rmdir()

    def __enter__(self) -> "FolderLock":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
