"""This file starts a new run from another run's checkpoint, for `branch_from`."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, Timer

from fulmen import callbacks
from fulmen._support import lightning, messages
from fulmen._support.names import listing
from fulmen.checkpoint import folder
from fulmen.checkpoint import format as checkpoint_format
from fulmen.checkpoint.schema import TrainingState
from fulmen.data.mixture import with_only_sources
from fulmen.engine.progress import Progress
from fulmen.engine.state import saved_training
from fulmen.run_folder import status
from fulmen.run_folder.record import Record
from fulmen.run_folder.storage import Storage

_START_AFRESH = (Checkpoint, EarlyStopping, Timer, callbacks.RestoreBest, callbacks.Listeners)


def find_parent(
    source: Path, seed: int, limits: Mapping[str, float], known_damaged: Collection[str] | None = None
) -> tuple[Path, Record, list[str]]:
    """Return the checkpoint to branch from, the new run's first record, and the names of newer ones that are damaged.

    `seed` serves if the parent has none. `known_damaged` is as for `newest_whole`.
    """
    found = None
    if source.is_dir() and source.suffix != ".ckpt":
        status.check_format(Storage(source))
        found = folder.newest_whole(source / "checkpoints", known_damaged)
        path, checkpoint = (found.path, found.checkpoint) if found else (source, None)
    else:
        path, checkpoint = source, None
        if source.suffix != ".safetensors":
            with messages.captured():  # The error below says more than a warning of damage.
                checkpoint = folder.read_if_whole(source, verifies=known_damaged is None)
    if checkpoint is None or "optimizer_states" not in checkpoint:
        raise ValueError(
            f"branch_from: {source} is neither a whole checkpoint nor a run with one. To start from weights alone, "
            "use fulmen.Run(...).load_into(module)."
        )
    parent, epochs, steps = Record.of(checkpoint), _epochs_completed(checkpoint), checkpoint["global_step"]
    record = Record(
        seed=parent.seed if "run" in checkpoint_format.own_part(checkpoint) else seed,
        parent={"checkpoint": str(path), "id": parent.id, "step": steps},
        epochs_completed=epochs,
        steps_completed=steps,
    )
    if name := record.limit_reached(limits):
        raise ValueError(
            f"branch_from: {name} is {limits[name]}, and the checkpoint has done {record.steps_completed} steps and "
            f"{epochs} epochs. Limits count from the parent's start, so raise it."
        )
    return path, record, found.damaged if found else []


def _epochs_completed(checkpoint: Mapping[str, Any]) -> int:
    """Read the engine's count, since a checkpoint from another saver has no record or an outdated one."""
    saved = saved_training(checkpoint)
    return saved["shared"]["progress"]["epoch"] if saved else checkpoint["epoch"]


def adapt(checkpoint: dict[str, Any], trainer: Trainer, data: Mapping[str, Any]) -> None:
    """Remove from the parent's checkpoint what a branch starts afresh. `data` is that section of the new recipe."""
    part, recipe = checkpoint_format.own_part(checkpoint), Record.of(checkpoint).recipe
    parents_data = {} if recipe.get("is_partial") else recipe.get("data", {})
    kept = {one.state_key for one in lightning.callbacks_of(trainer) if not isinstance(one, _START_AFRESH)}
    checkpoint["callbacks"] = {key: state for key, state in checkpoint.get("callbacks", {}).items() if key in kept}
    part.pop("restore_best", None)
    part.pop("run", None)
    if not (training := saved_training(checkpoint)):
        return
    shared = training["shared"]
    shared["model"]["schedules"]["plateau_checks"] = {}
    for record in shared["model"]["optimizers"]:
        record["schedule"] = None  # Else the parent's finished warmup and its plateau would carry on.
    if _is_other(parents_data, data, training):
        kept = _same_sources(parents_data, data)
        others = f", but for {listing(sorted(kept))}" if kept else ""
        messages.info(f"The data is not the parent's, so it starts at its beginning{others}.")
        progress = Progress(**shared["progress"])
        progress.start_data_afresh()
        shared["progress"] = progress.state_dict()
        for rank in training["ranks"]:
            rank["user_log"] = {}
            rank["data"] = (
                with_only_sources(rank["data"], kept, data["samples"]["train"][0]) if kept and rank["data"] else None
            )


def _same_sources(before: Mapping[str, Any], now: Mapping[str, Any]) -> set[str]:
    """Name the sources that two mixtures share."""
    if not (isinstance(old := before.get("sources"), dict) and isinstance(new := now.get("sources"), dict)):
        return set()
    return {name for name in old.keys() & new.keys() if old[name][1] == new[name][1]}


def _is_other(before: Mapping[str, Any], now: Mapping[str, Any], training: TrainingState) -> bool:
    """Return whether the branch has other data. Other weights of a Mixture, or another batch size, do not count."""
    if not before:  # Without the parent's recipe, only the size of its data is known.
        place, size = training["ranks"][0]["data"], now.get("samples", {}).get("train")
        return bool(place and size and [place["sample_count"]] != size)
    if isinstance(old := before.get("sources"), dict) and isinstance(new := now.get("sources"), dict):
        return not old.keys() & new.keys() or _same_sources(before, now) != old.keys() & new.keys()
    return _identity(before) != _identity(now)


def _identity(data: Mapping[str, Any]) -> list[object]:
    loaders = [(one["samples"], one["sampler"]) for one in data.get("train", ())]
    others = [data.get(key) for key in ("type", "sources", "sampler", "batch_sampler")]
    return [data.get("samples", {}).get("train"), loaders, *others]
