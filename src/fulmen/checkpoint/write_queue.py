"""This file writes and removes checkpoints in a thread, and skips those that are outdated before their turn."""

import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from fulmen._support import files

_MOST_BYTES = 64 * 2**20  # Snapshots that are not yet on the disk take at most this much, or there is only one.
_MOST_WRITES = 16
_SECONDS_OF_REST = 1  # A thread that wrote all the time would take the GIL from training.


class Write(NamedTuple):
    """`Write` holds a snapshot that waits to be written."""

    snapshot: dict[str, Any]
    size: int  # In bytes.
    needs: Path | None  # This file must be on the disk before the snapshot is: it is the run's best.


class WriteQueue:
    """`WriteQueue` works in rounds: a thread takes all that waits, writes the snapshots in order, then removes files.

    So a file is removed only when the newest snapshot of its round is safe. A snapshot whose file is to be removed
    is dropped unwritten, unless another waiting snapshot needs it. After a failure nothing more is written or
    removed until `add` or `flush` has raised it.
    """

    def __init__(self, write: Callable[[dict[str, Any], Path], None]) -> None:
        self._write = write
        self._changed = threading.Condition()  # It guards all the fields below.
        self._waiting: dict[Path, Write] = {}  # The oldest is first.
        self._removals: set[Path] = set()
        self._bytes_in_flight = self._last_size = 0
        self._rests_until = 0.0
        self._is_flushing = self._is_working = False
        self._error: BaseException | None = None

    def has_room(self) -> bool:
        """Return whether another snapshot as large as the last one may be taken without a `flush`."""
        with self._changed:
            held = self._bytes_in_flight + sum(write.size for write in self._waiting.values())
            return held + self._last_size <= _MOST_BYTES and len(self._waiting) < _MOST_WRITES

    def add(self, path: Path, write: Write) -> None:
        """Queue a snapshot, in place of any that is waiting for the same path."""
        with self._changed:
            self._raise_failure()
            self._removals.discard(path)
            self._waiting.pop(path, None)
            self._waiting[path], self._last_size = write, write.size
            self._start()

    def remove(self, path: Path) -> None:
        """Remove a file once all that has been added so far is safe."""
        with self._changed:
            if self._error:
                return
            if self._is_working:
                self._removals.add(path)
                self._drop_outdated()
                return
        files.remove(path)

    def flush(self) -> None:
        """Wait until the queue is empty, and raise what went wrong. The next snapshot is then written at once."""
        with self._changed:
            self._is_flushing = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._is_working)
            self._is_flushing, self._rests_until = False, 0.0
            self._raise_failure()

    def _raise_failure(self) -> None:
        error, self._error = self._error, None
        if error:
            raise error

    def _drop_outdated(self) -> None:
        needed: set[Path | None] = set()
        for path, write in reversed(list(self._waiting.items())):
            if path in self._removals and path not in needed:
                del self._waiting[path]
            else:
                needed.add(write.needs)

    def _start(self) -> None:
        if not self._is_working:
            threading.Thread(target=self._work, name="fulmen-checkpoint", daemon=False).start()
            self._is_working = True

    def _work(self) -> None:
        try:
            while self._do_round():
                pass
        except BaseException as error:  # noqa: BLE001  # The training thread raises it.
            with self._changed:
                self._error, self._waiting, self._removals = error, {}, set()
                self._bytes_in_flight, self._is_working = 0, False
                self._changed.notify_all()

    def _do_round(self) -> bool:
        """Write and remove what is waiting. Return False if nothing was, which ends the thread."""
        with self._changed:
            if not (self._waiting or self._removals):
                self._is_working = False
                self._changed.notify_all()
                return False
            if self._waiting:
                self._changed.wait_for(lambda: self._is_flushing, self._rests_until - time.monotonic())
            writes, self._waiting = self._waiting, {}
            removals, self._removals = self._removals, set()
            self._bytes_in_flight = sum(write.size for write in writes.values())
        for path in list(writes):
            self._write(writes.pop(path).snapshot, path)
        for path in removals:
            files.remove(path)
        with self._changed:
            self._bytes_in_flight, self._rests_until = 0, time.monotonic() + _SECONDS_OF_REST
        return True
