"""This file reaches the loaders that Lightning has set up, their lengths, and its way of moving a batch."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.trainer.connectors.data_connector import _get_distributed_sampler, _parse_num_batches
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.data import _update_dataloader
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.utils.data import DataLoader

from fulmen._support.lightning.overrides import overriding, standing_in
from fulmen._support.lightning.trainer import evaluation_loop_of


def has_validation_data(trainer: Trainer) -> bool:
    """Say whether there is any. `enable_validation` is also false when `limit_val_batches` is 0."""
    return trainer.fit_loop.epoch_loop.val_loop._data_source.is_defined()


def transfer_batch(trainer: Trainer, batch: Any) -> Any:
    """Do to a batch what the training loop does before any hook of the step sees it."""
    batch = trainer.lightning_module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch), 0)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=0)


def loaders_of(trainer: Trainer) -> list[Any]:
    """Return the running loop's loaders, in the order of `dataloader_idx`."""
    loops = {RunningStage.TRAINING: trainer.fit_loop, RunningStage.PREDICTING: trainer.predict_loop, None: None}
    loop: Any = loops.get(trainer.state.stage, evaluation_loop_of(trainer))
    combined = loop and loop._combined_loader
    return [] if combined is None else combined.flattened


def mode_of(loaders: CombinedLoader) -> Any:
    return loaders._mode


def given_data(trainer: Trainer) -> tuple[object, object]:
    """Return what `fit` was given to train and to validate on."""
    return trainer.fit_loop._data_source.instance, trainer.fit_loop.epoch_loop.val_loop._data_source.instance


def fit_loaders(trainer: Trainer) -> list[Any]:
    """Return the training and validation loaders, as far as they are set up."""
    found = (trainer.fit_loop._combined_loader, trainer.fit_loop.epoch_loop.val_loop._combined_loader)
    return [loader for combined in found if combined is not None for loader in combined.flattened]


def predicted_indices(loader: Any, batch_idx: int) -> list[int] | None:
    """Return a batch's indices in `predict`, where Lightning has a DataLoader's batch sampler remember them."""
    seen = getattr(getattr(loader, "batch_sampler", None), "seen_batch_indices", None)
    return None if seen is None else list(seen[batch_idx])


def moving_batches_with(
    module: LightningModule, prepare: Callable[..., Any], move: Callable[..., Any]
) -> contextlib.AbstractContextManager[None]:
    """Have Lightning's loops call these two functions in place of the module's ways to its transfer hooks."""
    return standing_in(module, _on_before_batch_transfer=prepare, _apply_batch_transfer_handler=move)


def call_before_transfer(module: LightningModule, batch: Any, dataloader_idx: int) -> Any:
    return type(module)._on_before_batch_transfer(module, batch, dataloader_idx)


def call_transfer(module: LightningModule, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
    return type(module)._apply_batch_transfer_handler(module, batch, device, dataloader_idx)


def has_transfer_hooks(module: LightningModule, datamodule: LightningDataModule | None) -> bool:
    hooks = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
    return any(is_overridden(hook, owner) for hook in hooks for owner in (module, datamodule))


def measure_training_data(trainer: Trainer) -> None:
    """Have Lightning work out the epoch's length and the validation interval again, for the same loaders."""
    loop = trainer.fit_loop
    loaders, loop._combined_loader = loop._combined_loader, None
    with overriding(loop._data_source, dataloader=lambda: loaders), overriding(loop, _last_train_dl_reload_epoch=0):
        loop.setup_data()


def measure_evaluation_data(trainer: Trainer) -> None:
    """Count the running evaluation's batches again. Lightning does that only when it asks for new loaders."""
    loop = evaluation_loop_of(trainer)
    most = getattr(trainer, f"limit_{loop._stage.dataloader_prefix}_batches")
    for index, loader in enumerate(loaders_of(trainer)):
        if math.isfinite(loop._max_batches[index]) and (length := sized_len(loader)) is not None:
            loop._max_batches[index] = _parse_num_batches(loop._stage, length, most)


def shares_out_loaders(trainer: Trainer) -> bool:
    """Return the Trainer's `use_distributed_sampler`."""
    return trainer._accelerator_connector.use_distributed_sampler


def loader_of_rank(loader: DataLoader[Any], rank: int, ranks: int) -> DataLoader[Any]:
    """Return the training loader that Lightning makes of this one on a rank. It offers that only to the rank itself."""
    sampler = _get_distributed_sampler(loader, True, 0, RunningStage.TRAINING, num_replicas=ranks, rank=rank)
    return _update_dataloader(loader, sampler, RunningStage.TRAINING)


def set_training_length(trainer: Trainer, batches: int) -> None:
    """Have the Trainer expect this many batches in an epoch, whatever the loaders' `len` says."""
    trainer.fit_loop.max_batches = batches
    if trainer.val_check_batch is not None and isinstance(trainer.val_check_interval, float):
        trainer.val_check_batch = max(1, int(batches * trainer.val_check_interval))


def read_evaluation_loader_through(
    trainer: Trainer, number: int, read: Callable[[Iterator[Any], int], Iterator[Any]], most: float
) -> None:
    """Have the opened evaluation take up to `most` batches of one loader from `read`, and not stop at its `len`.

    `read` is given the loader's iterator, and the number of batches that have been taken from it.
    """
    loop = evaluation_loop_of(trainer)
    turns, loader = loop._combined_loader._iterator, loop._combined_loader.flattened[number]
    if mode_of(loop._combined_loader) != "sequential" or number < turns._iterator_idx:
        return

    def open_later() -> Iterator[Any]:
        yield from read(iter(loader), 0)

    turns.limits, turns.iterables = list(turns.limits), list(turns.iterables)
    turns.limits[number], loop._data_fetcher.length = most, None
    if number == turns._iterator_idx:
        turns.iterators = [read(turns.iterators[0], turns._idx)]
    else:
        turns.iterables[number] = open_later()
