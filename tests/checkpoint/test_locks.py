import errno
import fcntl
import os
import signal
import time
from pathlib import Path

import pytest

from fulmen._support.files import FolderLock
from fulmen._support.locks import LOCK, is_locked
from tests import processes


def lock_fork_and_die():
    with FolderLock(Path("run")):
        if (worker := os.fork()) == 0:
            Path("forked").touch()
            time.sleep(60)
            os._exit(0)
        Path("worker").write_text(str(worker))
        while not Path("forked").exists():
            time.sleep(0.01)
        assert is_locked(Path("run"))
        os.kill(os.getpid(), signal.SIGKILL)


def test_a_kill_frees_the_lock_though_a_forked_worker_lives_on():
    assert processes.wait(processes.start(lock_fork_and_die, ranks=1, folder=Path.cwd()), ".") == [-9]
    try:
        assert not is_locked(Path("run"))
        FolderLock(Path("run")).release()
    finally:
        os.kill(int(Path("worker").read_text()), signal.SIGKILL)


def test_a_released_versions_lock_is_seen_and_it_sees_ours():
    with Path(LOCK).open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert is_locked(Path())
        with pytest.raises(RuntimeError, match="in use by another run"):
            FolderLock(Path())
    with FolderLock(Path()), Path(LOCK).open("a") as file, pytest.raises(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_asking_writes_nothing_and_opens_the_file_only_to_read(monkeypatch):
    assert not is_locked(Path()) and not is_locked(Path("absent")) and list(Path().iterdir()) == []
    modes, flock = [], fcntl.flock
    with FolderLock(Path()):
        monkeypatch.setattr(fcntl, "flock", lambda f, how: modes.append(fcntl.fcntl(f, fcntl.F_GETFL)) or flock(f, how))
        assert is_locked(Path())
        assert [mode & os.O_ACCMODE for mode in modes] == [os.O_RDONLY]


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, 524])
def test_a_mount_without_locks_gets_a_warning_and_keeps_nothing_locked(code, monkeypatch, said):
    def flock(*_):
        raise OSError(code, "no locks")

    monkeypatch.setattr(fcntl, "flock", flock)
    with FolderLock(Path("run")):
        assert Path("run", LOCK).exists()  # The other ranks look for it.
        FolderLock(Path("run")).release()
    assert len(said["WARNING"]) == 2 and "has no locks" in said["WARNING"][0]
