"""This file fetches a run back from its mirror, without losing any local file."""

import dataclasses
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from fulmen._support import files, messages
from fulmen._support.locks import is_locked
from fulmen.checkpoint import folder, names
from fulmen.run.reports import set_aside_as_users
from fulmen.run_folder import status as statuses
from fulmen.run_folder.record import Record
from fulmen.run_folder.status import STATUS, Status
from fulmen.run_folder.storage import Storage

_LOG = "metrics.csv"


def require_mirror(storage: Storage) -> Status | None:
    """Read a mirror for a folder that has no run, and so cannot do without it."""
    try:
        return _read_mirror(storage)
    except OSError as error:
        raise OSError(f"{error} It may hold this run, so the run does not start afresh.") from None


def _read_mirror(storage: Storage) -> Status | None:
    """Return the status of the run in a mirror, or None if the mirror is empty."""
    with storage.explained("Could not read the mirror"):
        entries = [name for name in storage.in_time(storage.entries) if not name.startswith(".")]
        if not (entries or (storage.is_local and Path(storage.root).is_file())):
            storage.require_bucket()
            return None
        storage.in_time(lambda: storage.read(STATUS))
    if (status := statuses.written_status(storage)) is None or status.mirror is None:
        raise ValueError(f"mirror: {storage} has files, and is no mirror of a run. Choose an empty folder.")
    return status


def fetch_if_newer(storage: Storage, run_dir: Path) -> None:
    """Bring `run_dir` up to the mirror's state, if the mirror is ahead.

    Every rank calls this, perhaps before there is a process group. The first one fetches, and the others wait.
    """
    has_run = bool(names.oldest_first(run_dir / "checkpoints"))
    try:
        theirs = _read_mirror(storage) if has_run else require_mirror(storage)
    except OSError as error:
        if not has_run:
            raise
        messages.warn(f"{error} The run goes on from {run_dir}, and tries again.")
        return
    if theirs is None:
        return
    with files.exclusive(run_dir.with_name(f".{run_dir.name}.fetch")):
        own, saved = statuses.written_status(Storage(run_dir)), names.oldest_first(run_dir / "checkpoints")
        _refuse_other_run(storage, theirs, run_dir)
        if is_locked(run_dir):
            return
        stored = statuses.checkpoints_of(storage, theirs)
        if saved and stored:
            _refuse_parted(storage, theirs, run_dir, saved)
        if saved and not (stored and names.order_of(list(stored)[-1]) > names.order_of(saved[-1].name)):
            _replace_damaged(storage, theirs, run_dir, is_level=saved[-1].name in stored)
        elif stored or own is None or own.id != theirs.id:
            _fetch(storage, theirs, run_dir, has_own_files=own is not None)


def require_same_run(storage: Storage, run_dir: Path) -> None:
    """Raise unless the mirror is empty or this folder's own, so that it may be deleted with the folder's run."""
    if theirs := require_mirror(storage):
        _refuse_other_run(storage, theirs, run_dir)


def _refuse_other_run(storage: Storage, theirs: Status, run_dir: Path) -> None:
    own, saved = statuses.written_status(Storage(run_dir)), names.oldest_first(run_dir / "checkpoints")
    if (saved or (run_dir / names.WEIGHTS).exists()) and _id_of(own, saved) != theirs.id:
        raise ValueError(f"mirror: {storage} and {run_dir} hold two different runs. Choose another for one of them.")


def _id_of(status: Status | None, saved: list[Path]) -> str | None:
    if status:
        return status.id
    return Record.of(folder.read_outline(saved[-1])).id if saved else None


def _refuse_parted(storage: Storage, theirs: Status, run_dir: Path, saved: list[Path]) -> None:
    """Raise if the folder and its mirror have trained the same steps with different recipes."""
    with messages.captured():
        found = next(filter(None, map(folder.read_if_whole, reversed(saved))), None)
    if found is None or not (stretches := (theirs.mirror or {}).get("stretches")):
        return
    record = Record.of(found)
    shared = min(record.steps_completed, theirs.step)
    here, there = ([one for one in history if one[0] < shared] for history in (record.stretches(), stretches))
    if here != there:
        raise ValueError(
            f"mirror: {run_dir} and {storage} began as one run, and have gone on with different recipes: to step "
            f"{record.steps_completed} here, and to {theirs.step} there. Move away the one that you do not want, or "
            "give this one another mirror."
        )


def _present(storage: Storage, status: Status) -> dict[str, str]:
    """Return the checkpoints that the mirror lists and has not lost."""
    entries = storage.entries("checkpoints")
    return {name: one for name, one in statuses.checkpoints_of(storage, status).items() if one in entries}


def _replace_damaged(storage: Storage, status: Status, run_dir: Path, *, is_level: bool) -> None:
    """Fetch the newest and the best checkpoint if they are damaged here, before that is copied over the good ones.

    `is_level` says that the folder and the mirror have the same newest checkpoint.
    """
    stored, best = _present(storage, status), (status.mirror or {})["best"]
    first_step = statuses.first_step_in(storage, _LOG)
    if first_step and statuses.first_step_in(Storage(run_dir), _LOG) != first_step:
        with files.replacing(run_dir / _LOG) as partial, storage.explained("Could not fetch the log from"):
            storage.download(_LOG, partial)
    for name in {best, *list(stored)[-1:]} & stored.keys():
        path = run_dir / "checkpoints" / name
        with messages.captured():
            if folder.read_if_whole(path) or not (path.exists() or is_level or _is_still_best(run_dir, name)):
                continue
        with files.replacing(path) as partial, storage.explained("Could not fetch a checkpoint from"):
            storage.download(f"checkpoints/{stored[name]}", partial)
        messages.info(f"{path} was damaged or gone, and has been fetched from the mirror.")


def _is_still_best(run_dir: Path, name: str) -> bool:
    found = folder.read_if_whole(names.oldest_first(run_dir / "checkpoints")[-1])
    return found is not None and Record.of(found).best_name == name


def _fetch(storage: Storage, status: Status, run_dir: Path, *, has_own_files: bool) -> None:
    """Copy the mirror's run into `run_dir`. The newest checkpoint arrives last, so a killed fetch is made again."""
    stored = _present(storage, status) or statuses.checkpoints_of(storage, status)  # With none left, it must fail.
    staging = files.partial_path(run_dir / "fetch")
    files.remove(staging)
    try:
        _download(storage, status, stored, staging)
        others = [path for path in staging.rglob("*") if path.is_file() and staging / "checkpoints" not in path.parents]
        targets = {path: run_dir / path.relative_to(staging) for path in others}
        if not has_own_files:
            set_aside_as_users(run_dir, [path for path in targets.values() if path.exists()])
        targets |= {staging / "checkpoints" / name: run_dir / "checkpoints" / name for name in stored}
        for path, target in targets.items():
            target.parent.mkdir(parents=True, exist_ok=True)
            files.commit(path, target)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    if stored:
        messages.info(f"Fetched the run from {storage}, at step {names.order_of(list(stored)[-1])[0]}.")


def _download(storage: Storage, status: Status, stored: Mapping[str, str], staging: Path) -> None:
    with storage.explained("Could not fetch the run from"):
        if stored:  # Without a checkpoint the run starts again, and needs none of its other files.
            for name in storage.entries():
                if name not in ("checkpoints", STATUS) and not name.startswith("."):
                    storage.download(name, staging / name, may_be_empty=True)
        for name, source in stored.items():
            storage.download(f"checkpoints/{source}", staging / "checkpoints" / name)
    staging.mkdir(parents=True, exist_ok=True)
    (staging / STATUS).write_text(dataclasses.replace(status, mirror=None).to_json())
    for name, (_, written) in (status.mirror or {})["sent"].items():  # With these times they are not sent back.
        if (staging / name).is_file():
            os.utime(staging / name, ns=(written, written))
