"""This file offers the searches behind `batch_size="auto"` and `num_workers="auto"` as functions."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from fulmen._support import config
from fulmen._support.ranks import Ranks
from fulmen.data.batching import Batching
from fulmen.data.datamodule import DataModule
from fulmen.data.datasets import check_dataset
from fulmen.data.workers import time_workers
from fulmen.engine.batch_size import search_batch_size
from fulmen.engine.engine import engine_for
from fulmen.engine.meta_weights import has_meta_tensors
from fulmen.engine.plain_module import as_lightning_module


def find_batch_size(
    module: LightningModule,
    dataset: Any,
    *,
    max_batch_size: int | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    trainer: Trainer | None = None,
) -> int:
    """Find the largest per-device batch whose training step fits, less some headroom. The module is left as it was.

    It runs real training steps, takes up to a quarter off for safety, and prints what it tried. An update over all
    devices gets at most 1% of the data, and the size is at least 1. On the CPU, a size is tried only if it is expected
    to fit in the free memory. The samples are spread evenly over the data and may miss a rare long one, so add
    `micro_batch_size="auto"` for those. It is refused where layers talk across ranks, as under FSDP2 or SyncBatchNorm.

    Args:
        module: Any LightningModule. Its training step and its optimizers are tried on real batches.
        dataset, max_batch_size, collate_fn: As for `DataModule`.
        trainer: It gives the device, precision, accumulation and number of ranks. Without one, the module's device is
            used.

    Example:
        size = fulmen.find_batch_size(module, dataset, max_batch_size=512)
    """
    engine = engine_for(as_lightning_module(module), None)
    if has_meta_tensors(engine.module):
        raise ValueError("module: it is on the meta device until a run begins. Give the DataModule batch_size='auto'.")
    data = DataModule(dataset, batch_size="auto", max_batch_size=max_batch_size, collate_fn=collate_fn)
    module, home = engine.module, next(module.parameters(), torch.empty(0)).device
    device = trainer.strategy.root_device if trainer else home
    try:
        module.to(device)
        return min(Ranks.joined().exchange(search_batch_size(engine, data, trainer, device)))
    finally:
        module.to(home)


def find_num_workers(
    dataset: Any,
    batch_size: int = 32,
    *,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    ranks_per_node: int = 1,
    seconds: float = 20.0,
) -> int:
    """Find the fewest workers that load about as fast as any number.

    It times more and more workers, up to this rank's share of the cores, without counting their start-up. A higher
    number is chosen only if it is 15% faster. A stream other than `Shards` gets 0.

    Args:
        dataset, batch_size, collate_fn: As for `DataModule`.
        ranks_per_node: How many processes share this machine's cores.
        seconds: About how long the search may take.

    Example:
        workers = fulmen.find_num_workers(dataset, batch_size=64)
    """
    check_dataset(dataset, "dataset")
    batching = Batching(config.whole_number(batch_size, "batch_size"), 0, shuffle=True, collate_fn=collate_fn)
    found = time_workers(dataset, batching, ranks_on_these_cores=ranks_per_node, seconds=seconds)
    return max(Ranks.joined().exchange(found))
