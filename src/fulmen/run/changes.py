"""This file compares a call with the run in a folder. Every comparison of recipes goes through this file."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

from fulmen._support import secrets
from fulmen._support.config import limit
from fulmen._support.host_keys import drop_host_specific_keys
from fulmen.optim.settings import differences
from fulmen.run.options import Options
from fulmen.run.recipe import Recipe
from fulmen.run_folder import migrate
from fulmen.run_folder.record import Record
from fulmen.run_folder.status import Status

# A recipe leaves out an `epochs` that equals `max_epochs`. So a higher limit makes that key appear or vanish.
_EPOCHS_ON_ONE_SIDE = re.compile(r"[._]epochs was (None |.* now None$)")


def from_record(
    record: Record, recipe: Recipe, options: Options, limits: Mapping[str, float], *, with_optim: bool
) -> list[str]:
    """List the ways in which a call differs from the run that saved this record."""
    done = {"max_epochs": record.epochs_within_limit, "max_steps": record.steps_completed}
    found = of_settings(record.recipe, recipe.settings, with_optim=with_optim)
    return found + _of_options({"seed": record.seed, "mode": record.mode}, options) + _of_limits(done, limits)


def from_status(
    status: Status, recipe: Recipe, options: Options, limits: Mapping[str, float], *, with_optim: bool
) -> list[str]:
    """List the ways in which a call differs from the run that wrote this status. No checkpoint is needed."""
    most = limit(status.settings.get("trainer", {}).get("max_epochs"))
    done = {"max_steps": status.step, "max_epochs": min(status.epochs, most)}
    as_stored = json.loads(json.dumps(recipe.settings))  # JSON turns keys that are numbers into texts.
    found = of_settings(status.recipe, as_stored, with_optim=with_optim)
    return found + _of_options(status.settings, options) + _of_limits(done, limits)


def of_settings(saved: Mapping[str, Any], now: Mapping[str, Any], *, with_optim: bool) -> list[str]:
    """List the differences between the settings of two recipes, in the sections that both have."""
    saved = migrate.comparable(saved, now)
    found: list[str] = []
    if "branch_from" in now and "branch_from" not in saved:
        found.append("branch_from is given, and that run is no branch")
    for section in saved.keys() & now.keys() - {"scale"}:
        if with_optim or section != "optim":
            found += _of_section(section, saved[section], now[section], is_partial=saved.get("is_partial", False))
    before, after = saved.get("scale"), now["scale"]
    if before and after["samples"] and before["samples"] == after["samples"] and before["ranks"] != after["ranks"]:
        found = of_settings(_without_sizes(saved), _without_sizes(now) | {"scale": after}, with_optim=with_optim)
    return sorted(change for change in found if not _EPOCHS_ON_ONE_SIDE.search(change))


def _without_sizes(settings: Any) -> Any:
    """Leave out the settings that only say how an update's samples are shared out."""
    if isinstance(settings, list):
        return list(map(_without_sizes, settings))
    if not isinstance(settings, Mapping):
        return settings
    left_out = ("scale", "batch_size", "accumulate_grad_batches")
    return {name: _without_sizes(value) for name, value in settings.items() if name not in left_out}


def of_devices(record: Record, devices: int) -> list[str]:
    return list(differences(record.recipe.get("devices", devices), devices, "devices"))


def _of_section(section: str, before: Any, now: Any, *, is_partial: bool) -> list[str]:
    if section in ("config", "hparams"):  # An earlier version may have recorded what is now left out.
        before = drop_host_specific_keys(secrets.left_out(before), math.nan)
    if section == "shapes":
        changed = [name for name in before.keys() & now.keys() if before[name] != now[name]]
        return [f"{name} has other shapes, or other parameters are frozen" for name in changed]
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


def _of_limits(done: Mapping[str, float], limits: Mapping[str, float]) -> list[str]:
    """Name the limits that are below what the run has done. A higher one only makes it longer."""
    return [
        f"{name} is {limits[name]}, and the run has done {count}"
        for name, count in done.items()
        if limits[name] < count
    ]
