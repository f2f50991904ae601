"""Hands a run's options and its training loader to the engine, and reads back the optimizers that it built."""

import functools
from collections.abc import Callable
from typing import Any

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader

from fulmen._support import lightning, messages
from fulmen.checkpoint.folder import read_outline
from fulmen.checkpoint.frozen import FrozenParameters, fingerprints_in
from fulmen.data.combined import JoinedLoaders
from fulmen.data.replayed import ReplayedLoader
from fulmen.data.resumable import ResumableLoader
from fulmen.data.worker_signals import outlast_signals
from fulmen.engine.engine import engine_of, training_of
from fulmen.module import Module
from fulmen.optim.settings import settings_of
from fulmen.run import branching
from fulmen.run.folder import RunFolder
from fulmen.run.recipe import Recipe


def configure(
    trainer: Trainer, module: Module, folder: RunFolder, recipe: Recipe, report_change: Callable[[str], None]
) -> None:
    """Set the engine up for a fit in `folder`. It calls `report_change` for what differs from the checkpoint."""
    engine, options = engine_of(module), folder.options
    settings = engine.settings
    settings.keep_config = options.resume_hparams == "config" or folder.is_branching
    settings.report_change = report_change
    settings.before_load = functools.partial(_before_load, module, folder, recipe)
    settings.validate_every = options.validate_every
    settings.frozen = None if options.save_frozen else FrozenParameters(module)
    wrap = functools.partial(_resumable, trainer, folder.record.seed)
    engine.until_run_ends.enter_context(lightning.wrapping_train_loader(trainer, wrap))


def _before_load(module: Module, folder: RunFolder, recipe: Recipe, checkpoint: dict[str, Any]) -> None:
    if folder.is_branching:
        branching.adapt(checkpoint, module.trainer, recipe.settings["data"])
    if watcher := engine_of(module).settings.frozen:
        name = folder.record.best_name
        of_the_best = fingerprints_in(read_outline(folder.options.checkpoints / name)) if name else {}
        watcher.note_resume(checkpoint, of_the_best, is_fresh=module._is_fresh())


def _resumable(trainer: Trainer, seed: int, loader: Any) -> ResumableLoader:
    """Wrap a plain loader so that it can go on from any batch."""
    if isinstance(loader, ResumableLoader):
        return loader
    guard_workers(trainer, loader.flattened if isinstance(loader, CombinedLoader) else [loader])
    loader = JoinedLoaders(loader) if isinstance(loader, CombinedLoader) else loader
    if sized_len(loader) == 0:
        raise ValueError("train: the loader has no batch. Check the data, and batch_size if drop_last is set.")
    share = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
    return ReplayedLoader(loader, seed, share["rank"], share["num_replicas"], lambda: trainer.current_epoch)


def guard_workers(trainer: Trainer, loaders: list[Any]) -> None:
    """Make the loaders' workers outlast a signal to the whole process group, so that the run can save."""
    for loader in loaders:
        if not (isinstance(loader, DataLoader) and loader.num_workers):
            continue
        if getattr(loader.worker_init_fn, "func", None) is not outlast_signals:
            guarded = functools.partial(outlast_signals, then=loader.worker_init_fn)
            undo = engine_of(trainer.lightning_module).until_run_ends
            undo.enter_context(lightning.overriding(loader, worker_init_fn=guarded))


def warn_of_own_optimizers(module: LightningModule, folder: RunFolder) -> None:
    """Say so if new settings were asked for and cannot reach an optimizer."""
    if engine_of(module).settings.keep_config and any(one.entry is None for one in training_of(module).optimizers):
        setting = "branch_from's new settings do" if folder.is_branching else "resume_hparams='config' does"
        messages.warn(f"{setting} not reach optimizers that configure_optimizers built itself.")


def optim_in_use(module: LightningModule, recipe: Recipe) -> dict[str, Any]:
    """Return the settings that the optimizers have, which after a resume may be the checkpoint's."""
    declared, in_use = recipe.settings["optim"], {}
    for managed in training_of(module).optimizers:
        if managed.entry:
            in_use[managed.name] = settings_of(managed.entry)
            # A later call on the finished run builds no optimizer, and cannot know that one needs no default schedule.
            if not managed.entry.names_scheduler and managed.name in declared:
                in_use[managed.name]["scheduler"] = declared[managed.name]["scheduler"]
    return in_use
