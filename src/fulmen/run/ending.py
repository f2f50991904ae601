"""The end of a run: its final weights, its export and its result. All of it is safe to repeat."""

import copy
import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from torch import nn

from fulmen._support import lightning, messages
from fulmen._support.names import listing, uncompiled
from fulmen.checkpoint import export, folder, frozen
from fulmen.checkpoint import format as checkpoint_format
from fulmen.checkpoint.names import WEIGHTS, oldest_first
from fulmen.checkpoint.weights import is_callback_owned, load_weights, whole_weights
from fulmen.engine.engine import engine_of
from fulmen.module import Module
from fulmen.optim.settings import differences
from fulmen.run import recipe, reports, status_file
from fulmen.run.options import Options
from fulmen.run_folder.final import Final, choose
from fulmen.run_folder.record import Record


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
    run_dir: Path | None = field(default=None, kw_only=True)
    """The run's folder. With `on_change="new"` it may be a sibling of the one that was asked for."""


def take_up_finished(
    trainer: Trainer,
    module: Module,
    data: tuple[object, object],
    options: Options,
    limits: Mapping[str, float],
    checkpoint: Mapping[str, Any],
) -> None:
    """Leave the Trainer and the data as the run did, and say which new settings come too late."""
    now = recipe.recipe_of(module, trainer, *data, options)
    changes = recipe.changes_of_call(checkpoint, now, options, limits, with_optim=True)
    if not getattr(data[0], "global_batch_size", None):
        devices = len(checkpoint_format.own_part(checkpoint)["training"]["ranks"])
        changes += differences(devices, trainer.world_size, "devices")
    if changes:
        messages.warn(
            f"The finished run had another recipe: {'; '.join(changes)}. A new one needs a new run_dir, or "
            "on_change='new'."
        )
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
    paths = [path for path in oldest_first(options.checkpoints) if path.name not in known.damaged]
    if not paths:
        raise ValueError("The run made no step. Check the training data, max_epochs and limit_train_batches.")
    return Record.of(folder.read_outline(paths[-1]))


def finish(module: Module, trainer: Trainer, options: Options, record: Record, finished_by: str | None) -> Result:
    """`finished_by` is the reason of a run that was finished before this call."""
    stop_reason, last_path = finished_by or record.stop_reason or "callback", options.checkpoints / record.kept[-1]
    final = choose(options.run_dir, record, last_path, trusts_export=finished_by is not None)
    weights = _load(module, final, is_repeated=finished_by is not None)
    if trainer.is_global_zero:
        reports.set_users_files_aside(options.run_dir, is_begun=True, names=["summary.md"])
        weights_hash = export.export(weights, options.run_dir / WEIGHTS, final.frozen)
        reports.write_summary(options.run_dir, record, stop_reason, weights_hash)
        status_file.write_finished(options.run_dir, record, final.metrics, is_mirrored=bool(options.mirror))
    return Result(final.metrics, final.best_path, last_path, stop_reason, trainer, run_dir=options.run_dir)


def _load(module: Module, final: Final, *, is_repeated: bool) -> Mapping[str, Any]:
    """Returns the weights to export."""
    if is_repeated:
        frozen.require_same(module, final.frozen)
    # A hook may have left weights out of the checkpoints, such as frozen ones. The module has those.
    has_hook = inspect.unwrap(type(module).on_save_checkpoint) is not LightningModule.on_save_checkpoint
    is_strict = module.strict_loading and is_repeated and not (has_hook or final.frozen)
    weights, watcher = copy.copy(final.weights), engine_of(module).settings.frozen
    weights.update(watcher.originals(final.frozen) if watcher and not is_repeated else {})  # type: ignore[attr-defined]
    load_weights(module, weights, strict=is_strict)
    if not is_repeated and (names := frozen.differing(module, final.frozen)):
        messages.warn(
            f"{listing(names)} changed after the best checkpoint, which leaves them out, so the module has their last "
            "values. The files are right: build the module again, and load them with fulmen.Run(...).load_into."
        )
    own = {uncompiled(name) for name in nn.Module.state_dict(module) if not is_callback_owned(name)}
    if own - final.weights.keys() - final.frozen.keys():
        return {n: v for n, v in whole_weights(module, nn.Module.state_dict(module)).items() if n not in final.frozen}
    return final.weights
