"""The end of a run: its final weights, its export and its result. All of it is safe to repeat."""

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from safetensors.torch import load_file
from torch import nn

from fulmen._support import lightning, messages
from fulmen._support.monitor import BestScore
from fulmen._support.names import uncompiled
from fulmen.checkpoint import export, folder, reading
from fulmen.checkpoint import format as checkpoint_format
from fulmen.checkpoint.weights import is_callback_owned, load_weights, whole_weights
from fulmen.module import Module
from fulmen.optim.settings import differences
from fulmen.run import recipe, reports
from fulmen.run.options import Options
from fulmen.run.record import Record


@dataclass(frozen=True)
class Result:
    """What `fulmen.fit` returns."""

    metrics: dict[str, float]
    """What was logged for the final weights: at the best moment with a `monitor`, else at the last."""
    best_path: Path | None
    """None without a `monitor`."""
    last_path: Path | None
    stop_reason: str
    """"max_epochs", "max_steps", "max_time", "early_stopping" or "callback"."""
    trainer: Trainer


def take_up_finished(
    trainer: Trainer,
    module: Module,
    data: tuple[object, object],
    options: Options,
    limits: Mapping[str, float],
    checkpoint: Mapping[str, Any],
) -> None:
    """Leave the Trainer and the data as the run did, and say which new settings come too late."""
    record = Record.of(checkpoint)
    changes = recipe.changes_since(checkpoint, recipe.recipe_of(module, trainer, *data, options), with_optim=True)
    now = {"seed": options.seed, "mode": options.mode, "devices": trainer.world_size}
    now["devices"] = None if getattr(data[0], "global_batch_size", None) else now["devices"]
    devices = len(checkpoint_format.own_part(checkpoint)["training"]["ranks"])
    for name, before in {"seed": record.seed, "mode": record.mode, "devices": devices}.items():
        changes += differences(before, before if now[name] is None else now[name], name)
    for name, done in (("max_epochs", record.epochs_completed), ("max_steps", record.steps_completed)):
        changes += [f"{name} is {limits[name]}, and the run has done {done}"] * (limits[name] < done)
    if changes:
        messages.warn(f"The finished run had another recipe: {'; '.join(changes)}. A new one needs a new run_dir.")
    if {name.partition(".")[0] for name in checkpoint["state_dict"]} - set(dir(module)):
        _build_late_layers(trainer, module, data[0])
    lightning.restore_finished_run(trainer, module, checkpoint)
    if isinstance(data[0], LightningDataModule) and (state := checkpoint.get(type(data[0]).__qualname__)):
        data[0].load_state_dict(state)


def _build_late_layers(trainer: Trainer, module: Module, data: object) -> None:
    """Those that Lightning would have had the module build before training."""
    module.trainer = trainer
    if isinstance(data, LightningDataModule):
        vars(trainer)["datamodule"], data.trainer = data, trainer
        data.setup("fit")
    module.setup("fit")
    module.trainer = None  # So that nothing is sharded.
    module.configure_model()


def final_record(options: Options, known: Record) -> Record:
    paths = [path for path in folder.oldest_first(options.checkpoints) if path.name not in known.damaged]
    if not paths:
        raise ValueError("The run made no step. Check the training data, max_epochs and limit_train_batches.")
    return Record.of(folder.read_outline(paths[-1]))


def finish(module: Module, trainer: Trainer, options: Options, record: Record, finished_by: str | None) -> Result:
    """`finished_by` is the reason of a run that was finished before this call."""
    stop_reason = finished_by or record.stop_reason or "callback"
    last_path, exported = options.checkpoints / record.kept[-1], options.run_dir / export.WEIGHTS
    metrics, weights, best_path = _choose(options, record, is_repeated=finished_by is not None)
    weights = export.final_weights(weights)
    # A hook may have left weights out of the checkpoints, such as frozen ones. The module has those.
    has_hook = inspect.unwrap(type(module).on_save_checkpoint) is not LightningModule.on_save_checkpoint
    is_strict = module.strict_loading and finished_by is not None and not has_hook
    load_weights(module, weights, strict=is_strict)
    if {uncompiled(name) for name in nn.Module.state_dict(module) if not is_callback_owned(name)} - weights.keys():
        weights = whole_weights(module, nn.Module.state_dict(module))
    if trainer.is_global_zero:
        reports.set_users_files_aside(options.run_dir, is_begun=True, names=["summary.md"])
        reports.write_summary(options.run_dir, record, stop_reason, export.export(weights, exported))
    return Result(metrics, best_path, last_path, stop_reason, trainer)


def _choose(
    options: Options, record: Record, *, is_repeated: bool
) -> tuple[dict[str, float], Mapping[str, Any], Path | None]:
    """The final weights, with their metrics, and their checkpoint if a `monitor` chose them."""
    last_path, exported = options.checkpoints / record.kept[-1], options.run_dir / export.WEIGHTS
    if record.final_name() == record.kept[-1]:
        record.best_name, record.best_metrics = record.kept[-1], record.last_metrics
        return record.last_metrics, reading.read(last_path)["state_dict"], last_path
    best_path = options.checkpoints / record.best_name if record.best_name else None
    if best_path and (best := folder.read_if_whole(best_path)):
        return record.best_metrics, best["state_dict"], best_path
    if is_repeated and record.best_metrics and exported.exists():  # The only copy of the best that is left.
        return record.best_metrics, load_file(exported), None
    if best_path:
        messages.warn("The best checkpoint does not load, so the last weights are final.")
    last, record.best_name = reading.read(last_path), None
    chosen = checkpoint_format.own_part(last).get("restore_best")
    if chosen and chosen.get("monitor", "").startswith("val_") and chosen["step"] < record.steps_completed:
        is_beaten = BestScore(chosen["score"]).update(
            record.last_metrics.get(chosen["monitor"], math.nan), chosen["mode"]
        )
        chosen = None if is_beaten else chosen
    return (chosen["metrics"], chosen["weights"], None) if chosen else (record.last_metrics, last["state_dict"], None)
