"""This file chooses the folder that a call trains in when its `run_dir` has a run with another recipe."""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fulmen._support import files, messages
from fulmen.checkpoint import folder, names
from fulmen.run import branching, changes, status_file
from fulmen.run.downloads import require_mirror
from fulmen.run.evidence.sketch import Difference, are_close
from fulmen.run.options import Options, sibling_of
from fulmen.run.recipe import Recipe
from fulmen.run_folder import migrate
from fulmen.run_folder import status as statuses
from fulmen.run_folder.record import Record
from fulmen.run_folder.storage import Storage

_NUMBER = r"-([1-9]\d{0,3})"


class PassedOver(NamedTuple):
    """`PassedOver` holds a run that a call has begun to resume, and has then found not to be its own."""

    run_id: str | None
    differences: list[Difference]


def choose_folder(
    options: Options, recipe: Recipe, limits: Mapping[str, float], passed: Mapping[Path, PassedOver]
) -> tuple[Options, bool]:
    """Return the options with this call's folder, and whether to empty that first. All ranks come to the same one."""
    changes_in = functools.partial(_changes_in, recipe=recipe, limits=limits, passed=passed)
    if options.on_change == "warn":
        return options, False
    if options.on_change != "new":
        found = changes_in(options)
        if found and options.on_change == "error":
            raise ValueError(refusal(f"{options.run_dir} has another run", found))
        if found:
            messages.info(f"The run in {options.run_dir} is overwritten, because {'; '.join(found)}.")
        return options, bool(found)
    parent, name = options.run_dir.parent, options.run_dir.name
    with files.exclusive(parent / f".{name}.siblings"):
        chosen = _first_that_fits(options, changes_in)
        if changes_in(chosen) is None:  # A job that starts at the same time must find it taken.
            if options.branch_from:  # A parent that is refused must leave no folder behind.
                branching.find_parent(options.branch_from, 0, limits, known_damaged=())
            chosen.run_dir.mkdir(exist_ok=True)
            status_file.write_claim(chosen.run_dir, recipe.settings, options.seed)
    if chosen.run_dir != options.run_dir:
        reason = "; ".join(changes_in(options) or ["it is gone"])
        messages.info(f"This call goes on to {chosen.run_dir}, because {name} has another recipe: {reason}.")
    return chosen, False


def refusal(subject: str, differences: list[str]) -> str:
    shown = differences if len(differences) <= 6 else [*differences[:5], f"and {len(differences) - 5} more"]
    return (
        f"{subject}, with another recipe: {'; '.join(shown)}.\n"
        "Choose another run_dir, or pass on_change='new' for a folder beside it, 'overwrite' to replace that run, or "
        "'warn' to go on with it. To go on with a new optim, pass resume_hparams='config'. To start a new run from its "
        "weights, give it as branch_from."
    )


def notes_on(passed: Mapping[Path, PassedOver]) -> dict[str, Any]:
    """Describe how a new run differs from those passed over. A later call that differs otherwise need not try it."""
    return {str(one.run_id): {found.test: found.values for found in one.differences} for one in passed.values()}


def _differs_otherwise(status: statuses.Status, passed: Mapping[Path, PassedOver]) -> bool:
    """Say whether a sibling and this call have both been measured against one run, with different results."""
    for run_id, differences in passed.values():
        theirs = status.passed_over.get(str(run_id), {})
        if any(not are_close(theirs.get(one.test, one.values), one.values, one.tolerance) for one in differences):
            return True
    return False


def _first_that_fits(options: Options, changes_in: Callable[[Options], list[str] | None]) -> Options:
    """Return the sibling that has this call's recipe, or else the first free one."""
    pattern = re.compile(re.escape(options.run_dir.name) + _NUMBER)
    numbers = [int(match[1]) for path in options.run_dir.parent.iterdir() if (match := pattern.fullmatch(path.name))]
    if options.mirror:
        numbers += _numbers_beside(Storage(options.mirror))
    free = None
    for number in itertools.count(1):
        candidate = sibling_of(options, number)
        if free and number not in numbers:
            if number > max(numbers, default=0):
                break
        elif (found := changes_in(candidate)) == []:
            return candidate
        elif found is None and (number == 1 or _is_ours(candidate.run_dir)):
            free = free or candidate
    assert free is not None
    return free


def _numbers_beside(mirror: Storage) -> list[int]:
    """Return the numbers of a mirror's siblings. If the store lists none, they are still found up to the first gap."""
    above, _, name = mirror.root.rpartition("/")
    if not above:
        return []
    try:
        paths = mirror.in_time(lambda: mirror.fs.ls(above, detail=False))
    except Exception:  # noqa: BLE001  # Each driver has errors of its own.
        return []
    found = [path.rstrip("/").rpartition("/")[2] for path in paths]
    return [int(match[1]) for other in found if (match := re.fullmatch(re.escape(name) + _NUMBER, other))]


def _is_ours(run_dir: Path) -> bool:
    """Return whether a sibling's name is free or a run's. Some other folder or file may have it."""
    return (
        not run_dir.exists()
        or (run_dir / statuses.STATUS).exists()
        or (run_dir.is_dir() and not any(run_dir.iterdir()))
    )


def _newest_record(options: Options) -> Record | None:
    """Read it without verifying the whole file. Opening the folder does that, and says what is wrong."""
    with contextlib.suppress(Exception):
        record = Record.of(folder.read_outline(names.oldest_first(options.checkpoints)[-1]))
        return record if record.kept else None
    return None


def _changes_in(
    options: Options, recipe: Recipe, limits: Mapping[str, float], passed: Mapping[Path, PassedOver]
) -> list[str] | None:
    """List how the call differs from the run in a folder or its mirror.

    The result is None if there is no run, or only one that ended before its first checkpoint.
    """
    if options.run_dir in passed:
        return [difference.text for difference in passed[options.run_dir].differences]
    with_optim = options.resume_hparams != "config"
    status = statuses.written_status(Storage(options.run_dir))
    has_saved = bool(names.oldest_first(options.checkpoints)) or (options.run_dir / names.WEIGHTS).exists()
    # The checkpoint's record comes first, as the status may be that of a start which never saved.
    if options.on_change != "new" and (record := _newest_record(options)):
        return changes.from_record(record, recipe, options, limits, with_optim=with_optim)
    if not has_saved and options.mirror:
        mirrored = require_mirror(Storage(options.mirror))
        if mirrored and mirrored.mirror and mirrored.mirror["checkpoints"]:
            status, has_saved = mirrored, True
    if status and migrate.is_whole_recipe(status.recipe):
        if not has_saved and (status.state != "running" or options.on_change != "new"):
            return None
        if _differs_otherwise(status, passed):
            return ["its code or its data give other values"]
        return changes.from_status(status, recipe, options, limits, with_optim=with_optim)
    if (found := folder.newest_whole(options.checkpoints, known_damaged=())) and not Record.of(found.checkpoint).kept:
        return [] if options.on_change == "error" else ["its checkpoints are no run's"]  # Opening it will say so.
    if found:
        return changes.from_record(Record.of(found.checkpoint), recipe, options, limits, with_optim=with_optim)
    return ["it has only its final weights left"] if has_saved else None
