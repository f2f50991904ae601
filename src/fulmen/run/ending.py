"""The end of a run: its final weights, its export and its result. All of it is safe to repeat."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningDataModule, Trainer
from safetensors.torch import load_file

from fulmen._support import lightning, messages
from fulmen.checkpoint import export, folder, reading
from fulmen.checkpoint import format as checkpoint_format
from fulmen.checkpoint.weights import load_weights
from fulmen.data.datamodule import DataModule
from fulmen.module import Module
from fulmen.optim.settings import differences, settings_of
from fulmen.optim.spec import parse_optim
from fulmen.run import reports
from fulmen.run.options import Options
from fulmen.run.record import Record, flags_of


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
    trainer: Trainer, module: Module, data: Any, options: Options, checkpoint: Mapping[str, Any]
) -> None:
    """Leave the Trainer and the data as the run did, and say which new settings come too late."""
    lightning.restore_finished_run(trainer, module, checkpoint)
    record = Record.of(checkpoint)
    changes = [
        *differences(record.config, options.config, "config"),
        *differences(record.flags, flags_of(trainer), "Trainer"),
    ]
    if isinstance(data, LightningDataModule) and (state := checkpoint.get(type(data).__qualname__)):
        data.load_state_dict(state)
        if isinstance(data, DataModule):
            changes += differences(state["batch_size"], data.batch_size, "batch_size")
    saved = {one["name"]: one["settings"] for one in checkpoint_format.own_part(checkpoint)["training"]["optimizers"]}
    for entry in parse_optim(module.optim) if all(saved.values()) else ():
        path = entry.selector.path
        changes += (
            differences(saved[entry.name], settings_of(entry), path) if entry.name in saved else [f"{path} is new"]
        )
    if options.monitor != record.monitor or options.mode not in (None, record.mode):
        changes.append(f"it watched {record.monitor!r}" + f" with mode {record.mode!r}" * bool(record.mode))
    if changes:
        messages.warn(f"The finished run had other settings: {'; '.join(changes)}. New ones need a new run_dir.")


def final_record(options: Options, known: Record) -> Record:
    paths = [path for path in folder.oldest_first(options.checkpoints) if path.name not in known.damaged]
    if not paths:
        raise ValueError("The run made no step. Check the training data, max_epochs and limit_train_batches.")
    return Record.of(folder.read_outline(paths[-1]))


def finish(module: Module, trainer: Trainer, options: Options, record: Record, finished_by: str | None) -> Result:
    """`finished_by` is the reason of a run that was finished before this call."""
    stop_reason = finished_by or record.stop_reason or "callback"
    last_path, exported = options.checkpoints / record.kept[-1], options.run_dir / export.WEIGHTS
    best_path = options.checkpoints / record.best_name if record.best_name else None
    weights: Mapping[str, Any]
    if best_path and (best := reading.read(last_path) if best_path == last_path else folder.read_if_whole(best_path)):
        metrics, weights = record.best_metrics, best["state_dict"]
    elif finished_by and record.best_metrics and exported.exists():  # The only copy of the best that is left.
        metrics, weights, best_path = record.best_metrics, load_file(exported), None
    else:
        if best_path:
            messages.warn("The best checkpoint does not load, so the last weights are final.")
        last, best_path, record.best_name = reading.read(last_path), None, None
        chosen = checkpoint_format.own_part(last).get("restore_best")
        metrics, weights = (
            (chosen["metrics"], chosen["weights"]) if chosen else (record.last_metrics, last["state_dict"])
        )
    weights = export.final_weights(weights)
    load_weights(module, weights, strict=module.strict_loading)
    if trainer.is_global_zero:
        export.export(weights, exported)
        reports.write_summary(options.run_dir, record, stop_reason)
    return Result(metrics, best_path, last_path, stop_reason, trainer)
