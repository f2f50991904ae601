"""`mirror`: a copy of the run's folder somewhere else, and fetching the run back from it."""

import contextlib
import dataclasses
import os
import shutil
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from fulmen._support import files, messages
from fulmen._support.locks import is_locked
from fulmen.checkpoint import folder, names
from fulmen.run.uploads import Uploader, Usurped
from fulmen.run_folder import status as statuses
from fulmen.run_folder.record import Record
from fulmen.run_folder.status import STATUS, Status
from fulmen.run_folder.storage import Storage

_POLL = 1.0  # Seconds, as are the next three.
_LONGEST_PAUSE = 60
_LEAST_WAIT, _LONGEST_WAIT = 30, 1800
_SLOWEST = 5e6  # Bytes a second. The last copy may take as long as it would at this speed.
_TRIES_AT_THE_END = 3


def read_mirror(storage: Storage) -> Status | None:
    """None if it is empty."""
    with storage.explained("Could not read the mirror"):
        entries = [name for name in storage.entries() if not name.startswith(".")]
        if not entries:
            storage.require_bucket()
            return None
        storage.read(STATUS)
    if (status := statuses.written_status(storage)) is None or status.mirror is None:
        raise ValueError(f"mirror: {storage} has files, and is no mirror of a run. Choose an empty folder.")
    return status


def fetch_if_newer(storage: Storage, run_dir: Path) -> None:
    """Every rank calls it, perhaps before there is a process group. The first one fetches, and the others wait."""
    has_run = bool(names.oldest_first(run_dir / "checkpoints"))
    try:
        theirs = read_mirror(storage)
    except OSError as error:
        if not has_run:
            raise OSError(f"{error} It may hold this run, so the run does not start afresh.") from None
        messages.warn(f"{error} The run goes on from {run_dir}, and tries again.")
        return
    if theirs is None:
        return
    with files.exclusive(run_dir.with_name(f".{run_dir.name}.fetch")):
        own, saved = statuses.written_status(Storage(run_dir)), names.oldest_first(run_dir / "checkpoints")
        if saved and _id_of(own, saved[-1]) != theirs.id:
            raise ValueError(
                f"mirror: {storage} and {run_dir} hold two different runs. Choose another for one of them."
            )
        newest = next(reversed(statuses.checkpoints_of(storage, theirs)), None)
        if saved and (newest is None or names.order_of(newest) <= names.order_of(saved[-1].name)):
            return
        if (newest or own is None or own.id != theirs.id) and not is_locked(run_dir):
            _fetch(storage, theirs, run_dir)


def _id_of(status: Status | None, newest: Path) -> str | None:
    return status.id if status else Record.of(folder.read_outline(newest)).id


def _fetch(storage: Storage, status: Status, run_dir: Path) -> None:
    """The newest checkpoint is moved in last, so a fetch that is killed is made again."""
    stored, staging = statuses.checkpoints_of(storage, status), files.partial_path(run_dir / "fetch")
    files.remove(staging)
    try:
        with storage.explained("Could not fetch the run from"):
            for name in storage.entries() if stored else ():
                if name not in ("checkpoints", STATUS) and not name.startswith("."):
                    storage.download(name, staging / name)
            for name, source in stored.items():
                storage.download(f"checkpoints/{source}", staging / "checkpoints" / name)
        staging.mkdir(parents=True, exist_ok=True)
        (staging / STATUS).write_text(dataclasses.replace(status, mirror=None).to_json())
        for name, (_, written) in (status.mirror or {}).get("sent", {}).items():  # So that they are not sent back.
            if (staging / name).is_file():
                os.utime(staging / name, ns=(written, written))
        others = [path for path in staging.rglob("*") if path.is_file() and staging / "checkpoints" not in path.parents]
        for path in [*others, *(staging / "checkpoints" / name for name in stored)]:
            (target := run_dir / path.relative_to(staging)).parent.mkdir(parents=True, exist_ok=True)
            files.commit(path, target)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    if stored:
        messages.info(f"Fetched the run from {storage}, at step {status.step}.")


@contextlib.contextmanager
def mirroring(storage: Storage, run_dir: Path) -> Iterator[None]:
    """A thread copies the folder meanwhile. It only looks at the disk, so training never waits for it."""
    uploader, is_over, is_done = Uploader(storage, run_dir, uuid.uuid4().hex), threading.Event(), threading.Event()
    problems: list[str] = []  # Since the last copy that worked.

    def work() -> None:
        tries_left = _TRIES_AT_THE_END
        while tries_left:
            is_last = is_over.is_set()
            try:
                uploader.sync()
                problems.clear()
            except Usurped as error:
                problems.append(str(error))
                messages.warn(f"{error} This run no longer copies to it.")
                return
            except Exception as error:  # noqa: BLE001  # Each driver has errors of its own.
                problems.append(storage.describe(error))
                if len(problems) == 1 and not is_last:
                    messages.warn(
                        f"Could not copy the run to {storage} ({problems[0]}). Training goes on; so do tries."
                    )
            if is_last and not problems:
                is_done.set()
                return
            tries_left -= is_last
            time.sleep(_POLL) if is_last else is_over.wait(min(_LONGEST_PAUSE, _POLL * 2 ** min(9, len(problems))))

    thread = threading.Thread(target=work, name="fulmen-mirror", daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join(min(_LONGEST_WAIT, _LEAST_WAIT + uploader.bytes_to_send() / _SLOWEST))
        uploader.is_abandoned = True
        if not is_done.is_set():
            cause = problems[-1] if problems else "the copy takes too long"
            messages.warn(f"The mirror {storage} is behind {run_dir} ({cause}). The same call again goes on copying.")
