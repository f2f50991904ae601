"""This file lets only the latest start of a run write to its mirror, however long an earlier one has stalled.

A file is uploaded under a name of its writer's own. It is moved into place only if the mirror's status still names that
writer. A start that takes the mirror over deletes the others' uploads, so a move that was about to happen fails.
"""

import contextlib
import copy
import posixpath
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from fulmen._support import files
from fulmen.run_folder import status as statuses
from fulmen.run_folder.status import STATUS, Status
from fulmen.run_folder.storage import Storage

_UPLOAD = ".upload-"


class Usurped(Exception):
    """`Usurped` is raised when someone else writes to the mirror."""


class Claim:
    """`Claim` makes every change to a mirror for one start of a run."""

    def __init__(self, storage: Storage) -> None:
        self._storage, self._writer = storage, uuid.uuid4().hex
        self._run_id: str | None = None
        self._expected: object = ...  # The writer that the mirror's status must name. It is unknown until it is read.
        self.is_abandoned = False
        self.listed: list[str] = []  # The checkpoints in the status that was last written.
        self._written: Status | None = None  # That status.

    @property
    def is_made(self) -> bool:
        return self._expected == self._writer

    def check(self, run_id: str | None) -> Status | None:
        """Return the mirror's status, or raise if the mirror is no longer this start's to write."""
        storage, self._run_id = self._storage, run_id
        if self.is_abandoned:
            raise Usurped("The run has ended.")
        theirs = statuses.written_status(storage)
        if theirs is None:
            if not self.is_made and any(not name.startswith(".") for name in storage.entries()):
                raise Usurped(f"{storage} has files, and is no mirror of a run.")
            return None
        if theirs.id != run_id or not theirs.mirror:
            raise Usurped(f"{storage} holds another run.")
        if self._expected is ...:
            self._expected = theirs.mirror["writer"]
        if theirs.mirror["writer"] not in (self._expected, self._writer):
            raise Usurped(f"A later start of this run has taken {storage} over.")
        return theirs

    def put(self, file: Path, name: str) -> None:
        """Upload a file so that it appears whole or not at all."""
        storage, fs = self._storage, self._storage.fs
        upload = storage.path(f"{_UPLOAD}{self._writer}{'-status' if name == STATUS else ''}")
        target = storage.path(name)
        if not fs.async_impl:  # An object store has no folders.
            fs.makedirs(posixpath.dirname(target), exist_ok=True)
        fs.put_file(str(file), upload)
        try:
            self.check(self._run_id)
        except Usurped:
            storage.remove(posixpath.basename(upload))
            raise
        if storage.is_local:
            files.commit(Path(upload), Path(target))
        elif fs.async_impl:  # Its `mv` would read the names as patterns.
            fs.cp_file(upload, target)
            fs.rm_file(upload)
        else:
            fs.mv(upload, target)

    def remove(self, name: str) -> None:
        self.check(self._run_id)
        self._storage.remove(name)

    @contextlib.contextmanager
    def showing_life(self, scratch: Path) -> Iterator[None]:
        """Write the latest status again at each heartbeat, or a long upload would make the run look stopped."""
        is_over = threading.Event()

        def beat() -> None:
            while not is_over.wait(statuses.HEARTBEAT) and self._written and self._written.mirror:
                self._written.mirror["time"] = time.time()
                with contextlib.suppress(Exception):  # The upload itself will meet the same problem, and report it.
                    self.write_status(self._written, scratch)

        thread = threading.Thread(target=beat, name="fulmen-heartbeat", daemon=True)
        thread.start()
        try:
            yield
        finally:
            is_over.set()
            thread.join()

    def write_status(self, status: Status, scratch: Path) -> None:
        """Write the mirror's fulmen.json. The first write makes the claim, and stops any earlier start."""
        assert status.mirror is not None
        status.mirror["writer"] = self._writer
        if self._expected is ...:
            self._expected = None
        scratch.write_text(status.to_json())
        try:
            self.put(scratch, STATUS)
        finally:
            scratch.unlink()
        was_made, self._expected = self.is_made, self._writer
        self._written = copy.deepcopy(status)
        self.listed = list(status.mirror["checkpoints"].values())
        if not was_made:
            for name in self._storage.entries():
                if name.startswith(_UPLOAD):
                    self._storage.remove(name)
