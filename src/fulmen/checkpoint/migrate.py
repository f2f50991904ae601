"""Brings checkpoints of earlier formats up to date, in memory. No other file knows those formats."""

import math
from typing import Any

from fulmen._support.host_keys import drop_host_specific_keys
from fulmen.checkpoint.format import VERSION, own_part


def upgrade(checkpoint: dict[str, Any]) -> None:
    """Change a checkpoint of format 1 or 2 into one of format 3, and refuse a newer one.

    A checkpoint that is up to date, or that fulmen did not write, stays as it is.
    """
    part = own_part(checkpoint)
    version = part.get("format", VERSION)
    if version == VERSION:
        return
    part.setdefault("from_environment", [])
    if "run" in part:  # This comes first, because it reads the "training" part in its old layout.
        _upgrade_run(checkpoint, version)
    part["format"] = VERSION


def _upgrade_run(checkpoint: dict[str, Any], version: int) -> None:
    """Upgrade the run's record. The fields that format 1 lacks get `Record`'s defaults when it is read."""
    run = own_part(checkpoint)["run"]
    if version == 1:
        run["recipes"] = [_recipe_of_format_1(checkpoint)]
    run.pop("config", None)
    run.pop("flags", None)


def _recipe_of_format_1(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Collect the few settings that format 1 recorded, in several places, into a partial recipe."""
    part = own_part(checkpoint)
    run, training = part["run"], part.get("training", {})
    limits = run.get("limits", {})
    max_epochs = limits.get("max_epochs") if math.isinf(limits.get("max_steps", 0)) else None
    hparams = dict(checkpoint.get("hyper_parameters", {}))
    hparams.pop("system.working_dir", None)
    batch_size = checkpoint.get("DataModule", {}).get("batch_size")
    recipe = {
        "from_step": 0,
        "devices": len(training.get("ranks", [None])),
        "is_partial": True,
        "config": drop_host_specific_keys(run.get("config", {}), max_epochs),
        "hparams": drop_host_specific_keys(hparams, max_epochs),
        "monitor": run.get("monitor"),
        "Trainer": run.get("flags", {}),
        "data": {"batch_size": batch_size} if batch_size else {},
    }
    optim = {optimizer["name"]: optimizer["settings"] for optimizer in training.get("optimizers", ())}
    if all(optim.values()):  # One that the user's `configure_optimizers` built has no settings.
        recipe["optim"] = optim
    return recipe
