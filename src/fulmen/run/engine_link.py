"""This file hands a run's options to the engine, and reads back the optimizers that it built."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import LightningModule, Trainer
from torch.utils.data import DataLoader, IterableDataset

from fulmen._support import lightning
from fulmen.checkpoint.folder import read_outline
from fulmen.checkpoint.frozen import FrozenParameters, fingerprints_in
from fulmen.data.batch_loader import BatchLoader
from fulmen.data.lengths import is_stream
from fulmen.data.worker_signals import context_for_workers, outlast_signals
from fulmen.engine.engine import Engine, engine_of, setup_of
from fulmen.engine.model_readers import refuse_in_worker, trainable_layers
from fulmen.optim.settings import settings_of
from fulmen.run import branching
from fulmen.run.folder import RunFolder
from fulmen.run.options import Options
from fulmen.run.recipe import Recipe


def configure(
    trainer: Trainer, module: LightningModule, folder: RunFolder, recipe: Recipe, report_change: Callable[[str], None]
) -> None:
    """Set the engine up for a fit in `folder`. It calls `report_change` for what differs from the checkpoint."""
    engine, options = engine_of(module), folder.options
    settings = engine.run.settings
    settings.keep_config = options.resume_hparams == "config" or folder.is_branching
    settings.goes_on_anyway = options.on_change == "warn"
    settings.is_branch = folder.is_branching
    settings.report_change = report_change
    settings.edit_checkpoint = functools.partial(_before_load, module, folder, recipe)
    settings.owes_end_hooks = folder.owes_end_hooks
    settings.validate_every = options.validate_every
    settings.frozen = None if options.save_frozen else FrozenParameters(module)
    settings.prepare_loaders = functools.partial(_prepare_loaders, trainer)
    settings.prepare_validation_loaders = functools.partial(_guard_workers, trainer)
    settings.seed = folder.record.seed


def pass_on_step_options(engine: Engine, options: Options) -> None:
    """Give the engine `micro_batch_size` and `on_nonfinite`, for any stage. The module must not have other values."""
    for name in ("micro_batch_size", "on_nonfinite"):
        given, own = getattr(options, name), engine.adapter.settings.get(name)
        if given is not None and own is not None and given != own:
            raise ValueError(f"{name}: the module has {own!r}, and the run {given!r}. Give it in one place.")
        setattr(engine.run.settings, name, given)


def _before_load(module: LightningModule, folder: RunFolder, recipe: Recipe, checkpoint: dict[str, Any]) -> None:
    if folder.is_branching:
        branching.adapt(checkpoint, module.trainer, recipe.settings["data"])
    if watcher := engine_of(module).run.settings.frozen:
        name = folder.record.best_name
        of_the_best = fingerprints_in(read_outline(folder.options.checkpoints / name)) if name else {}
        watcher.note_resume(checkpoint, of_the_best, is_fresh=engine_of(module).adapter.is_fresh())


def _prepare_loaders(trainer: Trainer, loaders: list[Any]) -> None:
    if any(sized_len(loader) == 0 for loader in loaders):
        raise ValueError("train: the loader has no batch. Check the data, and batch_size if drop_last is set.")
    undo, layers = engine_of(trainer.lightning_module).until_run_ends, trainable_layers(trainer.lightning_module)
    for loader in loaders:
        is_guarded = getattr(getattr(loader, "worker_init_fn", None), "func", None) is outlast_signals
        if isinstance(loader, DataLoader) and loader.num_workers and is_stream(loader) and not is_guarded:
            refusing = functools.partial(refuse_in_worker, layers, loader.worker_init_fn)
            undo.enter_context(lightning.overriding(loader, worker_init_fn=refusing))
        elif isinstance(loader, BatchLoader) and isinstance(loader.whole_dataset, IterableDataset):
            refusing = functools.partial(refuse_in_worker, layers, None)
            undo.enter_context(lightning.overriding(loader, batching=replace(loader.batching, in_new_worker=refusing)))
    _guard_workers(trainer, loaders)


def _guard_workers(trainer: Trainer, loaders: list[Any]) -> None:
    """Make the loaders' workers outlast a signal to the whole process group, so that the run can save."""
    for loader in loaders:
        if not (isinstance(loader, DataLoader) and loader.num_workers):
            continue
        if getattr(loader.worker_init_fn, "func", None) is not outlast_signals:
            guarded = functools.partial(outlast_signals, then=loader.worker_init_fn)
            undo = engine_of(trainer.lightning_module).until_run_ends
            undo.enter_context(lightning.overriding(loader, worker_init_fn=guarded))
            undo.callback(setattr, loader, "multiprocessing_context", loader.multiprocessing_context)
            loader.multiprocessing_context = context_for_workers(loader.multiprocessing_context)


def optim_in_use(module: LightningModule, recipe: Recipe) -> dict[str, Any]:
    """Return the settings that the optimizers have, which after a resume may be the checkpoint's."""
    declared, in_use = recipe.settings["optim"], {}
    for managed in setup_of(module).optimizers:
        if managed.entry:
            in_use[managed.name] = settings_of(managed.entry)
            # A later call on the finished run builds no optimizer, and cannot know that one needs no default schedule.
            if not managed.entry.names_scheduler and managed.name in declared:
                in_use[managed.name]["scheduler"] = declared[managed.name]["scheduler"]
    return in_use
