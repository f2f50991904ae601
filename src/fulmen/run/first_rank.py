"""This file lets rank 0 alone do slow work on a run's folder, such as verifying or fetching it, while the others wait.

That work begins before Lightning has joined the ranks. Where a launcher has started them all, they are joined earlier
here. Where Lightning starts them itself, they do not exist yet, and learn the result from their environment.
"""

import json
import os
from collections.abc import Callable
from typing import TypeVar

import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer

from fulmen._support import lightning
from fulmen._support.ranks import Ranks

T = TypeVar("T")
_FOR_CHILDREN = "FULMEN_DAMAGED_CHECKPOINTS"


def join_early(trainer: Trainer, module: LightningModule) -> None:
    """Make the process group now if all ranks are running already, as under torchrun or Slurm."""
    are_running = lightning.cluster_environment(trainer).creates_processes_externally and _from_parent() is None
    if trainer.world_size > 1 and are_running and not dist.is_initialized():
        trainer.strategy.connect(module)
        trainer.strategy.setup_environment()


def does(trainer: Trainer, work: Callable[[], T]) -> T:
    """Return on all ranks what `work` returns on rank 0, or raise what it raises. Unjoined ranks each call it."""
    if trainer.world_size == 1 or not dist.is_initialized():
        return work()
    return Ranks(trainer.world_size, lightning.timeout_of(trainer.strategy)).from_first(work)


def wait_for(trainer: Trainer) -> None:
    """Wait for rank 0, however long its last copy to a mirror takes."""
    does(trainer, lambda: None)


def finds_damaged(trainer: Trainer, search: Callable[[], list[str]]) -> list[str]:
    """Do as `does` for the search of damaged checkpoints, and also spare the ranks that Lightning has yet to start."""
    if trainer.world_size == 1 or dist.is_initialized():
        return does(trainer, search)
    if (found := _from_parent()) is not None:
        return found
    os.environ[_FOR_CHILDREN] = json.dumps([os.getpid(), found := search()])
    return found


def _from_parent() -> list[str] | None:
    parent, damaged = json.loads(os.environ.get(_FOR_CHILDREN, "[-1, []]"))
    return damaged if parent == os.getppid() else None
