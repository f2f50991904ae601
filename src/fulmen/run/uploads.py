"""Copies a run to its mirror, in an order that leaves a whole run there wherever it is killed.

Checkpoints go first, then the other files, then fulmen.json, which lists the checkpoints that are whole. Only after
that are older ones deleted.
"""

import contextlib
import dataclasses
import os
import posixpath
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from fulmen._support import files
from fulmen._support.locks import LOCK
from fulmen.checkpoint import names, reading
from fulmen.run import status_file
from fulmen.run_folder import status as statuses
from fulmen.run_folder.record import Record
from fulmen.run_folder.status import HEARTBEAT, STATUS, Status
from fulmen.run_folder.storage import Storage


class Usurped(Exception):
    """Raised when someone else writes to the mirror."""


class Uploader:
    """Copies what is new in a run's folder, in one round for each call of `sync`."""

    def __init__(self, storage: Storage, run_dir: Path, writer: str) -> None:
        """`writer` tells this start of the run from others."""
        self.storage, self.run_dir, self.writer = storage, run_dir, writer
        self.is_abandoned = False
        self._has_claimed = False
        self._sent: dict[str, list[int]] = {}  # The size and time of each file that the mirror has.
        self._written: tuple[float, object] | None = None  # When the last round ended, and the state it copied.

    def bytes_to_send(self) -> int:
        with contextlib.suppress(OSError):
            return sum(path.stat().st_size for path in self._files(self.run_dir) if self._is_new(path))
        return 0

    def sync(self) -> None:
        """Copy one round. This does nothing unless a checkpoint or the run's state is new, or a heartbeat is due."""
        own, saved = self._own_status(), names.oldest_first(self.run_dir / "checkpoints")
        if own is None:
            return
        state = (own.state, own.final is None, [(path.name, _mark(path)) for path in saved[-1:]])
        if self._written and self._written[1] == state and time.monotonic() - self._written[0] < HEARTBEAT:
            return
        theirs = self._their_status(own)
        listed = statuses.checkpoints_of(self.storage, theirs) if theirs else {}
        if listed and (not saved or names.order_of(list(listed)[-1]) > names.order_of(saved[-1].name)):
            raise RuntimeError(f"it is ahead, at {list(listed)[-1]}")
        if theirs and theirs.mirror and not self._has_claimed:
            self._sent = dict(theirs.mirror["sent"])
            self._write_status(theirs, listed, theirs.mirror["best"])
        elif theirs is None:
            self._sent = {}
            self._write_status(dataclasses.replace(own, state="running", final=None), {}, None)
        with self._held(saved) as (record, needed):
            stored = {path.name: self._send_checkpoint(path, listed) for path in needed}
        stored = {path.name: listed[path.name] for path in saved if path.name in listed} | stored
        for path in self._files(self.run_dir):
            if self.run_dir / "checkpoints" not in path.parents and path.name != STATUS and self._is_new(path):
                self._send_file(path)
        if record and own.final is None:  # The folder's status may be ahead of its checkpoints.
            status_file.note_progress(own, record)
        self._commit(own, stored, record)
        for path in (path for path in reversed(saved) if path.name not in stored):  # keep_last keeps these too.
            if names.oldest_first(path.parent)[-1:] != saved[-1:] or (self._own_status() or own).state != own.state:
                return  # Something newer goes first.
            with self._held([path]) as (_, (held, *_)):
                stored[path.name] = self._send_checkpoint(held, {})
            self._commit(own, stored, record)
        self._written = (time.monotonic(), state)

    def _own_status(self) -> Status | None:
        return statuses.written_status(Storage(self.run_dir))

    def _their_status(self, own: Status) -> Status | None:
        theirs = statuses.written_status(self.storage)
        if theirs is None and any(not name.startswith(".") for name in self.storage.entries()):
            raise Usurped(f"{self.storage} has files, and is no mirror of a run.")
        if theirs and (theirs.id != own.id or not theirs.mirror):
            raise Usurped(f"{self.storage} holds another run.")
        if theirs and theirs.mirror and self._has_claimed and theirs.mirror["writer"] != self.writer:
            raise Usurped(f"A later start of this run has taken {self.storage} over.")
        return theirs

    @contextlib.contextmanager
    def _held(self, saved: list[Path]) -> Iterator[tuple[Record | None, list[Path]]]:
        """Link the last of these checkpoints and its best, so that they outlast a slow upload if the run deletes
        them.
        """
        staging = files.partial_path(self.run_dir / "upload")
        files.remove(staging)
        try:
            needed = [_link(path, staging / path.name) for path in saved[-1:]]
            record = Record.of(reading.read_without_tensors(needed[0])) if needed else None
            best = [path for path in saved[:-1] if record and path.name == record.best_name]
            yield record, needed + [_link(path, staging / path.name) for path in best]
        finally:
            files.remove(staging)

    def _send_checkpoint(self, path: Path, listed: dict[str, str]) -> str:
        """Upload a checkpoint unless the mirror has it, and return the name that it is stored under."""
        key, mark, old = f"checkpoints/{path.name}", _mark(path), listed.get(path.name)
        if old and self._sent.get(key) == mark:
            return old
        # A folder of shards cannot be replaced at one stroke.
        name = f"{path.name}.next" if path.is_dir() and old == path.name else path.name
        parts = [one for one in path.rglob("*") if one.is_file()] if path.is_dir() else [path]
        for file in parts:
            self._put(file, posixpath.normpath(f"checkpoints/{name}/{file.relative_to(path)}"))
        self._sent[key] = mark
        return name

    def _send_file(self, path: Path) -> None:
        """Upload a copy of a file, because a log grows meanwhile."""
        name, copy = path.relative_to(self.run_dir).as_posix(), files.partial_path(self.run_dir / "upload")
        try:
            mark = _mark(path)
            duplicate = _link if path.suffix in (".safetensors", ".ckpt") else shutil.copyfile
            duplicate(path, copy)
            self._put(copy, name)
            self._sent[name] = mark
        except FileNotFoundError:
            if path.exists():
                raise
        finally:
            files.remove(copy)

    def _commit(self, own: Status, stored: dict[str, str], record: Record | None) -> None:
        """List the whole checkpoints in the mirror's status, and only then delete the others."""
        self._their_status(own)
        self._write_status(own, stored, record.best_name if record else None)
        for name, is_folder in self.storage.entries("checkpoints").items():
            is_ours = names.in_order([name.removeprefix(".").removesuffix(".partial").removesuffix(".next")])
            if is_ours and name not in stored.values():
                self._delete(self.storage.path(f"checkpoints/{name}"), is_folder=is_folder)

    def _delete(self, path: str, *, is_folder: bool) -> None:
        if not is_folder:
            self.storage.fs.rm_file(path)
            return
        for file in self.storage.fs.find(path):
            self.storage.fs.rm_file(file)
        with contextlib.suppress(OSError):  # An object store has no folders.
            self.storage.fs.rmdir(path)

    def _write_status(self, own: Status, stored: dict[str, str], best: str | None) -> None:
        """Write the mirror's fulmen.json. The first write also tells an earlier start of this run to stop copying."""
        self._sent = {name: mark for name, mark in self._sent.items() if (self.run_dir / name).exists()}
        own.mirror = {
            "writer": self.writer,
            "time": time.time(),
            "checkpoints": stored,
            "best": best,
            "sent": self._sent,
        }
        (copy := files.partial_path(self.run_dir / "upload")).write_text(own.to_json())
        try:
            self._put(copy, STATUS)
            self._has_claimed = True
        finally:
            files.remove(copy)

    def _put(self, file: Path, name: str) -> None:
        """Upload a file so that it appears whole or not at all. Object stores see to that themselves."""
        if self.is_abandoned:
            raise Usurped("The run has ended.")
        fs, target = self.storage.fs, self.storage.path(name)
        if fs.async_impl:
            fs.put_file(str(file), target)
            return
        fs.makedirs(posixpath.dirname(target), exist_ok=True)
        fs.put_file(str(file), partial := str(files.partial_path(Path(target))))
        if self.storage.is_local:
            files.commit(Path(partial), Path(target))
        else:
            fs.mv(partial, target)

    def _files(self, folder: Path) -> Iterator[Path]:
        for path in sorted(folder.iterdir()):
            if not (path.name.endswith(".partial") or path.name == LOCK or path.is_symlink()):
                yield from self._files(path) if path.is_dir() else [path]

    def _is_new(self, path: Path) -> bool:
        return self._sent.get(path.relative_to(self.run_dir).as_posix()) != _mark(path)


def _mark(path: Path) -> list[int]:
    """Return a file's size and time, by which a change is noticed. A hard link has the same."""
    found = (path / "meta.pt" if path.is_dir() else path).stat()
    return [found.st_size, found.st_mtime_ns]


def _link(source: Path, target: Path) -> Path:
    def link(file: str | Path, place: str | Path) -> None:
        try:
            os.link(file, place)
        except OSError:  # Some mounts have no hard links.
            shutil.copy2(file, place)

    target.parent.mkdir(exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, target, copy_function=link)
    else:
        link(source, target)
    return target
