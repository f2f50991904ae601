"""`on_change`: which folder a call trains in, when its `run_dir` has a run with another recipe."""

import functools
import itertools
import re
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fulmen._support import files, messages
from fulmen.checkpoint import folder, names
from fulmen.optim.settings import differences
from fulmen.run import branching, recipe, status_file
from fulmen.run.downloads import read_mirror
from fulmen.run.options import Options, sibling_of
from fulmen.run_folder import status as statuses
from fulmen.run_folder.storage import Storage

_NUMBER = r"-([1-9]\d{0,3})"


def choose_folder(
    options: Options, now: dict[str, Any], paths: Mapping[str, str], limits: Mapping[str, float]
) -> Options:
    """`now` is this call's recipe. Every rank calls it, and all come to the same folder."""
    changes_in = functools.partial(_changes_in, now=now, limits=limits)
    if options.on_change == "error":
        if changes := changes_in(options):
            raise ValueError(
                f"{options.run_dir} has a run with another recipe: {'; '.join(changes)}. Choose another run_dir, or "
                "pass on_change='new' for a folder beside it, or on_change='warn' to go on with that run."
            )
        _warn_of_other_paths(options, paths)
        return options
    parent, name = options.run_dir.parent, options.run_dir.name
    with files.exclusive(parent / f".{name}.siblings"):
        chosen = _first_that_fits(options, changes_in)
        if changes_in(chosen) is None:  # A job that starts at the same time must find it taken.
            if options.branch_from:  # A bad one must leave no folder.
                branching.find_parent(options.branch_from, 0, limits)
            chosen.run_dir.mkdir(exist_ok=True)
            claim = statuses.Status(id=uuid.uuid4().hex, state="running", recipe=now, settings={"seed": options.seed})
            status_file.write(chosen.run_dir, claim)
    if chosen.run_dir != options.run_dir:
        reason = "; ".join(changes_in(options) or ["it is gone"])
        messages.info(f"This call's run is in {chosen.run_dir}, because {name} has another recipe: {reason}.")
    _warn_of_other_paths(chosen, paths)
    return chosen


def _first_that_fits(options: Options, changes_in: Callable[[Options], list[str] | None]) -> Options:
    pattern = re.compile(re.escape(options.run_dir.name) + _NUMBER)
    numbers = [int(match[1]) for path in options.run_dir.parent.iterdir() if (match := pattern.fullmatch(path.name))]
    numbers += _numbers_beside(Storage(options.mirror)) if options.mirror else []
    free = None
    for number in itertools.count(1):
        candidate = sibling_of(options, number)
        if free and number not in numbers:
            if number > max(numbers, default=0):
                break
        elif (changes := changes_in(candidate)) == []:
            return candidate
        elif changes is None and (number == 1 or _is_ours(candidate.run_dir)):
            free = free or candidate
    assert free is not None
    return free


def _numbers_beside(mirror: Storage) -> list[int]:
    """If the store will not list them, they are still found up to the first gap."""
    above, _, name = mirror.root.rpartition("/")
    try:
        found = [path.rstrip("/").rpartition("/")[2] for path in mirror.fs.ls(above, detail=False)] if above else []
    except Exception:  # noqa: BLE001  # Each driver has errors of its own.
        return []
    return [int(match[1]) for other in found if (match := re.fullmatch(re.escape(name) + _NUMBER, other))]


def _warn_of_other_paths(options: Options, paths: Mapping[str, str]) -> None:
    status = statuses.written_status(Storage(options.run_dir))
    if status and (changes := list(differences(status.settings.get("paths", paths), paths, "paths"))):
        messages.warn(
            f"This call is taken for the run in {options.run_dir}, because paths are no part of a recipe: "
            f"{'; '.join(changes)}. If they hold other data, put a name for it in config."
        )


def _is_ours(run_dir: Path) -> bool:
    """A sibling's name may be that of some other folder or file."""
    return (
        not run_dir.exists()
        or (run_dir / statuses.STATUS).exists()
        or (run_dir.is_dir() and not any(run_dir.iterdir()))
    )


def _changes_in(options: Options, now: dict[str, Any], limits: Mapping[str, float]) -> list[str] | None:
    """None if the folder and its mirror have no run, or one that has ended before its first checkpoint."""
    storage, with_optim = Storage(options.run_dir), options.resume_hparams != "config"
    status, has_saved = statuses.written_status(storage), bool(names.oldest_first(options.checkpoints))
    has_saved |= (options.run_dir / names.WEIGHTS).exists()
    if not has_saved and options.mirror and (mirrored := read_mirror(Storage(options.mirror))):
        has_saved = bool(mirrored.mirror and mirrored.mirror["checkpoints"])
        status = mirrored if has_saved else status
    if status is None or "forward" not in status.recipe:  # Format 1.
        found = folder.newest_whole(options.checkpoints)
        if found is None and has_saved:
            return ["it has only its final weights left"]
        return found and recipe.changes_of_call(found.checkpoint, now, options, limits, with_optim=with_optim)
    if not has_saved and (status.state != "running" or options.on_change == "error"):
        return None
    changes = recipe.changes_between(status.recipe, status_file.as_stored(now), with_optim=with_optim)
    done = {"max_steps": status.step, "max_epochs": status.epochs}
    return changes + recipe.changes_of_options(status.settings, done, options, limits)
