"""This file brings checkpoints of earlier formats up to date, in memory. No other file knows those formats."""

import math
from typing import Any

from fulmen._support.host_keys import drop_host_specific_keys
from fulmen.checkpoint.format import VERSION, own_part
from fulmen.checkpoint.schema import CallbackState, PendingState, RankState, TrainingState, UpdaterState

_OF_A_CALLBACK_LOOP = {"record", "optimizer", "ranks", "guard", "unit", "batches_pending", "applied", "loss_scale"}
_OF_A_CALLBACK_LOOP |= {"limits", "plateau_checks", "is_summed"}
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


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
    if "training" in part:
        part["training"] = _upgraded_training(checkpoint, part["training"])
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


# The engine's part. It was one flat dict, with each rank's own keys in a list under "ranks".


def _upgraded_training(checkpoint: dict[str, Any], old: dict[str, Any]) -> TrainingState:
    """Nest the engine's state by owner. Random states are dropped, as draws now follow from the position.

    Those formats could stand inside a window. Its gradients so far become pending ones, and the window goes on.
    """
    if old["position"] and (old["ranks"][0].get("window") or {}).get("batches"):
        _rewind_to_window_start(checkpoint, old)
    if old["ranks"][0]["data"] is not None:  # Lightning's list has only placeholders for the loaders then.
        checkpoint["loops"]["fit_loop"].get("state_dict", {}).pop("combined_loader", None)
    callbacks = _take_callback_loops(checkpoint, old["limits"])
    return {
        "shared": {
            "seed": checkpoint.get("DataModule", {}).get("pass_seed"),
            "progress": _upgraded_progress(checkpoint, old["position"]),
            "first_epoch": old["first_epoch"],
            "model": _upgraded_updater(old),
            "callbacks": {name: state for name, (state, _) in callbacks.items()},
            "shown": {
                "values": old["callback_metrics"],
                "earlier_names": old.get("earlier_names", []),
                "callback_names": old["callback_names"],
                "validation_names": old["validation_names"],
                "unwritten": old.get("callback_log", {}),
            },
            "split_tests": {},
            "global_phases": old.get("global_phases", []),
            "masks": {},
            "passes": old.get("passes"),
        },
        "ranks": [
            _upgraded_rank(own, old["unit"], {name: pending[rank] for name, (_, pending) in callbacks.items()})
            for rank, own in enumerate(old["ranks"])
        ],
    }


def _upgraded_progress(checkpoint: dict[str, Any], position: dict[str, Any] | None) -> dict[str, Any]:
    step = checkpoint["global_step"]
    if position is None:  # No batch had been trained on.
        return {"epoch": checkpoint["epoch"], "step": step, "logger_step": step}
    progress = {name: position[name] for name in ("epoch", "total_batches", "logger_step")}
    progress |= {"step": step, "is_validated": not position["awaits_validation"]}
    if position["epoch_is_closed"]:
        return progress | {"epoch": position["epoch"] + 1}
    return progress | {
        "epoch_stage": "trained" if position["is_last_batch"] else "training",
        "batches_done": position["batches_done"],
        "window_length": min(1, position["batches_done"]),  # Whether to validate was decided batch by batch.
        "is_time_to_validate": position.get("is_timed_validation", False),
    }


def _upgraded_updater(old: dict[str, Any]) -> UpdaterState:
    def summed(*parts: str) -> dict[str, Any]:
        totals: dict[str, list[float]] = {}
        for own in (rank["log"][part] for rank in old["ranks"] for part in parts):
            for key, (total, weight) in own.items():
                before = totals.setdefault(key.partition("\0")[0], [0.0, 0])
                before[:] = before[0] + total, before[1] + weight
        return totals

    guard = old.get("guard", {})
    return {
        "optimizers": [{"times_idle": 0, **record} for record in old["optimizers"]],
        "schedules": {"limits": old["limits"], "plateau_checks": old.get("plateau_checks", {})},
        "guard": {"skipped": guard.get("skipped", 0), "not_finite": 0, "in_a_row": guard.get("in_a_row", 0)},
        "log": {"row": summed("row", "update"), "epoch": summed("epoch", "update")},
        "loss_scale": old.get("loss_scale"),
        "is_summed": old.get("is_summed", False),
    }


def _upgraded_rank(old: dict[str, Any], normalizer: float | None, callbacks: dict[str, PendingState]) -> RankState:
    data = old["data"]
    if data is not None and "loader" not in data:  # Format 1 does not name the kind of its data.
        data = {"kind": "a stream" if "state" in data else "indexed data", **data}
    extra = old.get("extra", {"tensors": {}, "numbers": {}, "objects": {}})
    tensors = {
        name: None if tensor is None else {"kind": "tensor", "value": tensor, "is_on_cpu": False}
        for name, tensor in extra["tensors"].items()
    }
    return {
        "data": data,
        "data_changes": {},
        "model": {"normalizer": normalizer, "items": old["items"], "gradients": old["gradients"]},
        "callbacks": callbacks,
        "module": {"values": extra["numbers"] | tensors, "set_at_start": [], "objects": extra["objects"]},
        "metrics": old["metrics"],
        "user_log": {},
        "micro_batch_sizes": old["micro_batch_sizes"],
        "epoch_start": None,
        "counting": {},
        "set_by_forward": [],
        "flags": {},
    }


def _take_callback_loops(
    checkpoint: dict[str, Any], limits: list[float | None]
) -> dict[str, tuple[CallbackState, list[PendingState]]]:
    """Move the optimization of callbacks' networks out of those callbacks' own states."""
    found: dict[str, tuple[CallbackState, list[PendingState]]] = {}
    for key, old in list(checkpoint.get("callbacks", {}).items()):
        if not (isinstance(old, dict) and old.keys() >= {"record", "optimizer", "ranks"}):
            continue
        name = old["record"]["name"]
        updater = _upgraded_updater({"limits": limits, "optimizers": [old["record"]], **old})
        pending: list[PendingState] = [
            {"normalizer": 1, "items": {name: rank["items"]}, "gradients": {name: rank["gradients"]}}
            for rank in old["ranks"]
        ]
        found[name] = ({"updater": updater, "optimizer": old["optimizer"]}, pending)
        if own := {field: value for field, value in old.items() if field not in _OF_A_CALLBACK_LOOP}:
            checkpoint["callbacks"][key] = own  # A subclass has added these.
        else:
            del checkpoint["callbacks"][key]
    return found


def _rewind_to_window_start(checkpoint: dict[str, Any], old: dict[str, Any]) -> None:
    """Go back to the start of a window that phases, a closure or a `GlobalLoss` need whole. Its start was saved."""
    position, window, weights = old["position"], old["ranks"][0]["window"], checkpoint.get("state_dict", {})
    first = min(index for index, *_ in window["batches"])
    position["total_batches"] -= position["batches_done"] - first
    position["batches_done"], position["awaits_validation"] = first, False
    statistics = [name for name in weights if name.endswith(_STATISTICS) and not name.startswith("callbacks_")]
    buffers = dict(zip(statistics, old["guard"]["statistics"], strict=False))
    buffers |= old["guard"].get("buffers", {}) | window["buffers"]
    weights.update({name: value for name, value in buffers.items() if name in weights})
    # An optimizer with a frequency may have earlier windows in the same sum, and keeps it.
    restarted = [one["name"] for one in old["optimizers"] if (one["settings"] or {}).get("frequency", 1) == 1]
    for rank in old["ranks"]:
        own, extra = rank["window"], rank["extra"]
        rank["data"], rank["log"]["update"] = own["start"], {}
        rank["items"] |= dict.fromkeys(restarted, 0)
        rank["gradients"] = {name: one for name, one in rank["gradients"].items() if name not in restarted}
        extra["numbers"].update({name: one for name, one in own["scalars"][0].items() if name in extra["numbers"]})
        extra["tensors"].update(
            {name: one for name, one in (buffers | own["buffers"]).items() if name in extra["tensors"]}
        )
