"""This file copies a run to its mirror, in an order that leaves a whole run there wherever it is killed.

Checkpoints go first, then the other files, then fulmen.json, which lists the checkpoints that are whole. Only after
that are older ones deleted.
"""

import contextlib
import dataclasses
import os
import posixpath
import shutil
import time
from collections.abc import Collection, Iterator
from pathlib import Path

from fulmen._support import files, messages
from fulmen._support.locks import LOCK
from fulmen.checkpoint import names, reading
from fulmen.run import status_file
from fulmen.run.mirror_claim import Claim
from fulmen.run_folder import status as statuses
from fulmen.run_folder.record import Record
from fulmen.run_folder.status import HEARTBEAT, STATUS, Status
from fulmen.run_folder.storage import Storage

_LOG = "metrics.csv"
_SECONDS_FOR_OLDER = 10  # For checkpoints that `keep_last` keeps too, before a newer one gets its turn.


class Uploader:
    """`Uploader` copies what is new in a run's folder, in one round for each call of `sync`."""

    def __init__(self, storage: Storage, run_dir: Path, damaged: Collection[str] = ()) -> None:
        """`damaged` names checkpoints that do not load. They count as absent until they are written again."""
        self.storage, self.run_dir, self.claim = storage, run_dir, Claim(storage)
        self._damaged = {name: _written(run_dir / "checkpoints" / name) for name in damaged}
        self._staging = files.partial_path(run_dir / "upload")
        self._scratch = files.partial_path(run_dir / "mirrored-status")
        self._stored: dict[str, str] = {}  # The mirror's whole checkpoints, and the names that they are stored under.
        self._sent: dict[str, list[int]] = {}  # The size and time of each file that the mirror has.
        self._first_step: str | None = None  # That of the first row in the mirror's log.
        self._copied: object = None  # The state of the run that the last round has copied.
        self._last_survey: float | None = None
        self._newest: tuple[object, Record] | None = None  # The name and mark of the checkpoint, and its record.

    def bytes_to_send(self) -> int:
        with contextlib.suppress(OSError):
            return sum(path.stat().st_size for path in _files_in(self.run_dir) if self._is_new(path))
        return 0

    def sync(self, *, is_last: bool = False) -> None:
        """Copy one round. This does nothing unless a checkpoint or the run's state is new, or a heartbeat is due."""
        own = statuses.written_status(Storage(self.run_dir))
        saved = names.oldest_first(self.run_dir / "checkpoints")
        saved = [one for one in saved if one.name not in self._damaged or self._damaged[one.name] != _written(one)]
        if own is None:
            return
        state = (
            own.state,
            own.final,
            own.test,
            [(path.name, _mark(path)) for path in [*saved[-1:], *self.run_dir.glob(names.WITNESSES)]],
        )
        is_survey_due = is_last or self._last_survey is None or time.monotonic() - self._last_survey >= HEARTBEAT
        if state == self._copied and not is_survey_due:
            return
        if is_survey_due:
            self._survey(own, saved)
        try:
            record = self._send_newest(saved) if saved else None
        except FileNotFoundError:
            if is_last or all(path.exists() for path in saved):
                raise
            return  # The run has replaced that checkpoint meanwhile, and the next round sends the newer one.
        for path in _files_in(self.run_dir, without="checkpoints"):
            if path.name != STATUS and self._is_new(path):
                self._send_file(path)
        if record and own.final is None:  # The folder's status may be ahead of its checkpoints.
            status_file.note_progress(own, record)
        self._commit(own, saved, record)
        if older := [path for path in reversed(saved) if path.name not in self._stored]:
            deadline = time.monotonic() + _SECONDS_FOR_OLDER
            while older and (is_last or time.monotonic() < deadline):
                with contextlib.suppress(FileNotFoundError), self._held(older.pop(0)) as held:
                    self._send_checkpoint(held)
            self._commit(own, saved, record)
        self._copied = None if older else state

    def _survey(self, own: Status, saved: list[Path]) -> None:
        """See what the mirror really has, and claim it if this start has not yet."""
        theirs = self.claim.check(own.id)
        if not self.claim.is_made and theirs and theirs.mirror:
            self._stored, self._sent = statuses.checkpoints_of(self.storage, theirs), dict(theirs.mirror["sent"])
            self._stored = {name: one for name, one in self._stored.items() if name not in self._damaged}
            if self._stored and (not saved or names.order_of(list(self._stored)[-1]) > names.order_of(saved[-1].name)):
                raise RuntimeError(f"it is ahead, at {list(self._stored)[-1]}")
            self._first_step = statuses.first_step_in(self.storage, _LOG)
            self._write_status(theirs, theirs.mirror)
        elif theirs is None:
            self._stored, self._sent = {}, {}
            self._write_status(dataclasses.replace(own, state="running", final=None), {"best": None})
        present = {posixpath.relpath(path, self.storage.root) for path in self.storage.fs.find(self.storage.root)}
        for name, stored_as in list(self._stored.items()):
            path = self.run_dir / "checkpoints" / name
            if not all(posixpath.normpath(f"checkpoints/{stored_as}/{part}") in present for part in _parts_of(path)):
                del self._stored[name]
        self._sent = {
            name: mark for name, mark in self._sent.items() if name in present or name.startswith("checkpoints/")
        }
        for name in self.storage.entries("checkpoints"):  # A killed start has left these behind.
            if names.in_order([name.removesuffix(".next")]) and name not in self._stored.values():
                self.claim.remove(f"checkpoints/{name}")
        self._last_survey = time.monotonic()

    def _send_newest(self, saved: list[Path]) -> Record:
        """Send the newest checkpoint and the best one, and return the run's record as of the newest."""
        known = (saved[-1].name, _mark(saved[-1]))
        if self._newest and self._newest[0] == known:  # Without hard links, holding a checkpoint means copying it.
            record = self._newest[1]
            if all(self._has(path) for path in saved if path.name in (saved[-1].name, record.best_name)):
                return record
        with self._held(saved[-1]) as newest, contextlib.ExitStack() as stack:
            record = Record.of(reading.read_without_tensors(newest))
            best = [path for path in saved[:-1] if path.name == record.best_name and not self._has(path)]
            for path in [newest, *(stack.enter_context(self._held(path)) for path in best)]:
                self._send_checkpoint(path)
        self._newest = (known, record)
        return record

    def _has(self, checkpoint: Path) -> bool:
        return checkpoint.name in self._stored and self._sent.get(f"checkpoints/{checkpoint.name}") == _mark(checkpoint)

    @contextlib.contextmanager
    def _held(self, path: Path) -> Iterator[Path]:
        """Link a file or a folder, so that it outlasts a slow upload if the run deletes or replaces it."""
        held = self._staging / path.name
        self._staging.mkdir(exist_ok=True)
        try:
            if path.is_dir():
                shutil.copytree(path, held, copy_function=_link)
            elif path.suffix in (".safetensors", ".ckpt"):
                _link(path, held)
            else:
                shutil.copy2(path, held)  # A log grows meanwhile.
            yield held
        finally:
            files.remove(held)
            with contextlib.suppress(OSError):
                self._staging.rmdir()

    def _send_checkpoint(self, path: Path) -> None:
        if self._has(path):
            return
        key, mark, old = f"checkpoints/{path.name}", _mark(path), self._stored.get(path.name)
        # A folder of shards cannot be replaced at one stroke.
        name = f"{path.name}.next" if path.is_dir() and old == path.name else path.name
        with self.claim.showing_life(self._scratch):
            for part in _parts_of(path):
                self.claim.put(path / part, posixpath.normpath(f"checkpoints/{name}/{part}"))
        self._stored[path.name], self._sent[key] = name, mark

    def _send_file(self, path: Path) -> None:
        name = path.relative_to(self.run_dir).as_posix()
        try:
            mark = _mark(path)
            with self._held(path) as held:
                if name != _LOG or self._has_whole_history(held):
                    self.claim.put(held, name)
                    self._sent[name] = mark
        except FileNotFoundError:
            if path.exists():
                raise

    def _has_whole_history(self, log: Path) -> bool:
        """Say whether a log begins where the mirror's does. One that was emptied must not replace it."""
        first_step = statuses.first_step_in(Storage(log.parent), log.name)
        if self._first_step in (None, first_step):
            self._first_step = first_step
            return True
        if first_step is not None:
            messages.warn_once(f"{self.run_dir / _LOG} has lost its first rows, so the mirror keeps its own.")
        return False

    def _commit(self, own: Status, saved: list[Path], record: Record | None) -> None:
        """List the whole checkpoints in the mirror's status, and only then delete the others."""
        kept = {path.name for path in saved}
        self._stored = {name: stored_as for name, stored_as in self._stored.items() if name in kept}
        self._sent = {
            n: mark
            for n, mark in self._sent.items()
            if n.removeprefix("checkpoints/") in kept or "checkpoints/" not in n
        }
        outdated = set(self.claim.listed) - set(self._stored.values())
        self._write_status(own, {"best": record and record.best_name, "stretches": record and record.stretches()})
        for name in outdated:
            self.claim.remove(f"checkpoints/{name}")

    def _write_status(self, status: Status, of_the_run: dict[str, object]) -> None:
        status.mirror = {**of_the_run, "time": time.time(), "checkpoints": self._stored, "sent": self._sent}
        self.claim.write_status(status, self._scratch)

    def _is_new(self, path: Path) -> bool:
        name = path.relative_to(self.run_dir).as_posix()
        return self._sent.get(name) != _mark(path)


def _files_in(folder: Path, without: str = "") -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if not (path.name.endswith(".partial") or path.name in (LOCK, without) or path.is_symlink()):
            yield from _files_in(path) if path.is_dir() else [path]


def _parts_of(checkpoint: Path) -> list[str]:
    """Name the files in a folder of shards. A checkpoint that is one file has only "."."""
    return [path.name for path in checkpoint.iterdir()] if checkpoint.is_dir() else ["."]


def _written(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.exists() else None


def _mark(path: Path) -> list[int]:
    """Return a file's size and time, by which a change is noticed. A hard link has the same."""
    found = (path / "meta.pt" if path.is_dir() else path).stat()
    return [found.st_size, found.st_mtime_ns]


def _link(file: str | Path, place: str | Path) -> None:
    try:
        os.link(file, place)
    except OSError:  # Some mounts have no hard links.
        shutil.copy2(file, place)
