"""This file asks whether a folder is in use, without importing torch. `files.FolderLock` takes the lock."""

import fcntl
from pathlib import Path

LOCK = ".fulmen.lock"


def is_locked(folder: Path) -> bool:
    """Return whether a live process holds the folder's lock.

    filelock can only ask by taking the lock, which creates its file and needs write access. This needs neither.
    """
    try:
        with (folder / LOCK).open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
