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
from fulmen.run import recipe, status_file
from fulmen.run.mirror import read_mirror
from fulmen.run.options import Options, sibling_of
from fulmen.run_folder import status as statuses
from fulmen.run_folder.storage import Storage


def choose_folder(options: Options, now: dict[str, Any], limits: Mapping[str, float]) -> Options:
    """`now` is this call's recipe. Every rank calls it, and all come to the same folder."""
    changes_in = functools.partial(_changes_in, now=now, limits=limits)
    if options.on_change == "error":
        if changes := changes_in(options):
            raise ValueError(
                f"{options.run_dir} has a run with another recipe: {'; '.join(changes)}. Choose another run_dir, or "
                "pass on_change='new' for a folder beside it, or on_change='warn' to go on with that run."
            )
        return options
    parent, name = options.run_dir.parent, options.run_dir.name
    with files.exclusive(parent / f".{name}.siblings"):
        chosen = _first_that_fits(options, changes_in)
        if changes_in(chosen) is None:  # A job that starts at the same time must find it taken.
            chosen.run_dir.mkdir(exist_ok=True)
            claim = statuses.Status(id=uuid.uuid4().hex, state="running", recipe=now, settings={"seed": options.seed})
            status_file.write(chosen.run_dir, claim)
    if chosen.run_dir != options.run_dir:
        reason = "; ".join(changes_in(options) or ["it is gone"])
        messages.info(f"This call's run is in {chosen.run_dir}, because {name} has another recipe: {reason}.")
    return chosen


def _first_that_fits(options: Options, changes_in: Callable[[Options], list[str] | None]) -> Options:
    pattern = re.compile(rf"{re.escape(options.run_dir.name)}-([1-9]\d{{0,3}})")
    numbers = [int(match[1]) for path in options.run_dir.parent.iterdir() if (match := pattern.fullmatch(path.name))]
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
    if not has_saved and options.mirror and (mirrored := read_mirror(Storage(options.mirror))):
        has_saved = bool(mirrored.mirror and mirrored.mirror["checkpoints"])
        status = mirrored if has_saved else status
    if status is None or "forward" not in status.recipe:  # Format 1.
        found = folder.newest_whole(options.checkpoints)
        return found and recipe.changes_of_call(found.checkpoint, now, options, limits, with_optim=with_optim)
    if not has_saved and (status.state != "running" or options.on_change == "error"):
        return None
    changes = recipe.changes_between(status.recipe, status_file.as_stored(now), with_optim=with_optim)
    done = {"max_steps": status.step, "max_epochs": status.epochs}
    return changes + recipe.changes_of_options(status.settings, done, options, limits)
