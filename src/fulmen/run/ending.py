"""This file ends a run: loads its final weights, exports them and builds the result. All of it is safe to repeat."""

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
from fulmen.checkpoint import export, frozen, portable, reading
from fulmen.checkpoint.folder import is_whole
from fulmen.checkpoint.names import WEIGHTS
from fulmen.checkpoint.weights import is_callback_owned, load_weights, made_whole, without_compile_wrappers
from fulmen.engine.engine import Engine, engine_for
from fulmen.engine.progress import Progress
from fulmen.engine.state import saved_training
from fulmen.run import changes, end_hooks, first_rank, reports, scores, status_file
from fulmen.run.parts import RunParts
from fulmen.run_folder.final import Final, choose


@dataclass(frozen=True)
class Result:
    """`Result` holds the outcome of a run, as `fulmen.fit` returns it.

    Example:
        result = fulmen.fit(module, data, run_dir="runs/a", max_epochs=10)
        result.trainer.test(module, data)
    """

    metrics: dict[str, float]
    """What was logged for the final weights: at the best moment with a `monitor`, else at the last."""
    best_path: Path | None
    """It is None without a `monitor`."""
    last_path: Path | None
    stop_reason: str
    """It is "max_epochs", "max_steps", "max_time", "early_stopping" or "callback"."""
    trainer: Trainer
    run_dir: Path | None = field(default=None, kw_only=True)
    """The run's folder. With `on_change="new"` it may be a sibling of the one that was asked for."""


def take_up_finished(parts: RunParts, module: LightningModule, train: object) -> None:
    """Leave the Trainer and the data as a finished run left them, and say which new settings come too late."""
    trainer, folder = parts
    assert folder.recipe is not None and folder.start is not None
    checkpoint = reading.read_lazily(folder.start)
    found = changes.from_record(folder.record, folder.recipe, folder.options, folder.limits, with_optim=True)
    if not getattr(train, "global_batch_size", None):
        found += changes.of_devices(folder.record, trainer.world_size)
    if found := found + folder.differences:
        messages.warn(f"The finished run had another recipe: {'; '.join(found)}. A new one needs a new run_dir.")
    built = {uncompiled(name) for name in nn.Module.state_dict(module)}
    is_missing = any(name not in built and not is_callback_owned(name) for name in checkpoint["state_dict"])
    if is_missing and lightning.attached_trainer(module) is not trainer:
        _build_late_layers(trainer, module, train)
    trainer.strategy.connect(module)  # A later `test` then finds the module, and logs at the run's last step.
    if saved := saved_training(checkpoint):
        Progress(**saved["shared"]["progress"]).write_to(trainer)
    if isinstance(train, LightningDataModule) and (state := checkpoint.get(name := type(train).__qualname__)):
        entry = {name: state}
        portable.unseal(entry, lambda: {name: train.state_dict()})
        train.load_state_dict(entry[name])


def _build_late_layers(trainer: Trainer, module: LightningModule, data: object) -> None:
    """Build the layers that Lightning would have had the module build before training."""
    module.trainer = trainer
    if isinstance(data, LightningDataModule):
        vars(trainer)["datamodule"], data.trainer = data, trainer
        data.setup("fit")
    module.setup("fit")
    module.trainer = None  # Without a Trainer nothing is sharded.
    module.configure_model()


def finish(parts: RunParts, module: LightningModule, finished_by: str | None) -> Result:
    """Load and export the final weights, and write the summary.

    `finished_by` is the stop reason of a run that was finished before this call, and otherwise None.
    """
    trainer, options, record = parts.trainer, parts.folder.options, parts.folder.record
    stop_reason, last_path = finished_by or record.stop_reason or "callback", options.checkpoints / record.kept[-1]
    is_repeated, may_lose_best = finished_by is not None, options.on_change == "warn"
    final = choose(
        options.run_dir,
        record,
        last_path,
        trusts_export=is_repeated,
        may_lose_best=may_lose_best,
        is_whole=lambda path: first_rank.does(trainer, lambda: is_whole(path)),
    )
    left_by_hooks = None if final.best_path else end_hooks.weights_left(parts, module, is_repeated=is_repeated)
    if left_by_hooks:
        final = final._replace(weights={name: one for name, one in left_by_hooks.items() if name not in final.frozen})
    weights = _load(engine_for(module, trainer), final, is_repeated=is_repeated)
    weights = made_whole(
        {n: one for n, one in weights.items() if not is_callback_owned(n)}, keep=trainer.is_global_zero
    )
    parts.folder.final_sums = scores.sums_of(module)
    if trainer.is_global_zero:
        reports.set_users_files_aside(options.run_dir, is_begun=True, names=["summary.md"])
        weights_hash = export.export(weights, options.run_dir / WEIGHTS, final.frozen, by_hooks=bool(left_by_hooks))
        reports.write_summary(options.run_dir, record, stop_reason, weights_hash, final)
        status_file.write_finished(options.run_dir, record, final.metrics, is_mirrored=bool(options.mirror))
    if not is_repeated:
        _require_frozen_as_at_best(module, final)
    if final.chosen_by:
        score = f" {final.metrics[final.chosen_by]:.4g}" if final.chosen_by in final.metrics else ""
        messages.info(f"The final weights are {reports.origin_of(final)}{score}")
    return Result(final.metrics, final.best_path, last_path, stop_reason, trainer, run_dir=options.run_dir)


def _require_frozen_as_at_best(module: LightningModule, final: Final) -> None:
    """Raise if the module cannot be given the final weights, because no file and no copy has some of them."""
    if names := frozen.differing(module, final.frozen):
        raise ValueError(
            f"save_frozen: {listing(names)} changed while frozen, after the best checkpoint had left them out, so this "
            "module cannot get the final weights. The run is finished and its files are right: the same call with a "
            "newly built module returns them. For such a run, pass save_frozen=True."
        )


def _load(engine: Engine, final: Final, *, is_repeated: bool) -> Mapping[str, Any]:
    """Load the final weights into the module, and return those to export."""
    module, watcher = engine.module, engine.run.settings.frozen
    originals = watcher.originals(final.frozen) if watcher else {}  # Training or the last checkpoint has changed these.
    if is_repeated:
        frozen.require_same(module, {name: mark for name, mark in final.frozen.items() if name not in originals})
    # A hook may have left weights out of the checkpoints, such as frozen ones. The module has those.
    has_hook = inspect.unwrap(type(module).on_save_checkpoint) is not LightningModule.on_save_checkpoint
    is_strict = module.strict_loading and is_repeated and not (has_hook or final.frozen)
    weights = copy.copy(final.weights)
    weights.update(originals)  # type: ignore[attr-defined]
    load_weights(module, weights, strict=is_strict)
    if is_repeated:
        frozen.require_same(module, {name: final.frozen[name] for name in originals})
    engine.adapter.has_trained = True
    own = {uncompiled(name) for name in nn.Module.state_dict(module) if not is_callback_owned(name)}
    if own - final.weights.keys() - final.frozen.keys():
        live = without_compile_wrappers(nn.Module.state_dict(module))
        return {name: value for name, value in live.items() if name not in final.frozen}
    return final.weights
