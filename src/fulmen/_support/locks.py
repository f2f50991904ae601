"""Whether a folder is in use. `files.FolderLock` takes the lock; this part imports no torch."""

import fcntl
from pathlib import Path

LOCK = ".fulmen.lock"


def is_locked(folder: Path) -> bool:
    try:
        with (folder / LOCK).open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
