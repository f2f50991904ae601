"""Compares a call with the run in a folder. Every comparison of recipes goes through this file."""

import json
import re
from collections.abc import Mapping
from typing import Any

from fulmen.optim.settings import differences
from fulmen.run.options import Options
from fulmen.run.recipe import Recipe
from fulmen.run_folder.record import Record
from fulmen.run_folder.status import Status

_CODE = ("forward", "configure_optimizers")  # These sections are hashes, or None where there is no source to read.
# A recipe leaves out an `epochs` that equals `max_epochs`. So a higher limit makes that key appear or vanish.
_EPOCHS_ON_ONE_SIDE = re.compile(r"[._]epochs was (None |.* now None$)")


def from_record(
    record: Record, recipe: Recipe, options: Options, limits: Mapping[str, float], *, with_optim: bool
) -> list[str]:
    """List the ways in which a call differs from the run that saved this record."""
    done = {"max_epochs": record.epochs_completed, "max_steps": record.steps_completed}
    found = of_settings(record.recipe, recipe.settings, with_optim=with_optim)
    return found + _of_options({"seed": record.seed, "mode": record.mode}, options) + _of_limits(done, limits)


def from_status(
    status: Status, recipe: Recipe, options: Options, limits: Mapping[str, float], *, with_optim: bool
) -> list[str]:
    """List the ways in which a call differs from the run that wrote this status. No checkpoint is needed."""
    done = {"max_steps": status.step, "max_epochs": status.epochs}
    as_stored = json.loads(json.dumps(recipe.settings))  # JSON turns keys that are numbers into texts.
    found = of_settings(status.recipe, as_stored, with_optim=with_optim)
    return found + _of_options(status.settings, options) + _of_limits(done, limits)


def of_settings(saved: Mapping[str, Any], now: Mapping[str, Any], *, with_optim: bool) -> list[str]:
    """List the differences between the settings of two recipes, in the sections that both have."""
    found: list[str] = []
    if "branch_from" in now and "branch_from" not in saved:
        found.append("branch_from is given, and that run is no branch")
    for section in saved.keys() & now.keys():
        if with_optim or section != "optim":
            found += _of_section(section, saved[section], now[section], is_partial=saved.get("is_partial", False))
    return sorted(change for change in found if not _EPOCHS_ON_ONE_SIDE.search(change))


def of_paths(status: Status, recipe: Recipe) -> list[str]:
    """List the paths in config and hparams that differ. They do not make a call another run."""
    return list(differences(status.settings.get("paths", recipe.paths), recipe.paths, "paths"))


def of_devices(record: Record, devices: int) -> list[str]:
    return list(differences(record.recipe.get("devices", devices), devices, "devices"))


def _of_section(section: str, before: Any, now: Any, *, is_partial: bool) -> list[str]:
    if section in _CODE:
        has_changed = None not in (before, now) and before != now
        return [f"{section}'s code has changed"] if has_changed else []
    if is_partial and section in ("Trainer", "data"):  # Only what was recorded is compared.
        before = {name: value for name, value in before.items() if now.get(name, "auto") != "auto"}
        now = {name: now[name] for name in before}
    if section == "optim" and before.keys() == now.keys() == {"default"}:  # The user never wrote that name.
        before, now = before["default"], now["default"]
    return list(differences(before, now, section))


def _of_options(saved: Mapping[str, object], options: Options) -> list[str]:
    """Compare the seed and the mode, if the call gives them."""
    found: list[str] = []
    for name, given in (("seed", options.seed), ("mode", options.mode)):
        if given is not None and name in saved:
            found += differences(saved[name], given, name)
    return found


def _of_limits(done: Mapping[str, int], limits: Mapping[str, float]) -> list[str]:
    """Name the limits that are below what the run has done. A higher one only makes it longer."""
    return [
        f"{name} is {limits[name]}, and the run has done {count}"
        for name, count in done.items()
        if limits[name] < count
    ]
