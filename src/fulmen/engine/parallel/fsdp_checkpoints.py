"""This file saves and loads under `ModelParallelStrategy`, in the same layout as under any other strategy.

The strategy's own way steps an optimizer that has no state yet in order to save it, and cannot load one that
has none (plain SGD) or only some (a frozen or unused layer). So two of its methods are replaced during a run.
"""

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import Tensor
from torch.optim import Optimizer

from fulmen._support import lightning
from fulmen._support.names import uncompiled
from fulmen._support.sharding import gathered, is_sharded, local_part, sharded_like
from fulmen.checkpoint import outlines, reading
from fulmen.checkpoint.snapshot import map_leaves, mark_as_copy
from fulmen.checkpoint.weights import without_compile_wrappers
from fulmen.optim.optimizers import parameters_of


def is_sharding(trainer: Trainer | None) -> bool:
    return trainer is not None and isinstance(trainer.strategy, ModelParallelStrategy)


def own_methods(trainer: Trainer) -> AbstractContextManager[None]:
    """Return a context in which the strategy takes optimizer states and reads checkpoints in fulmen's way."""
    read = functools.partial(_read, trainer.lightning_module)
    return lightning.overriding(trainer.strategy, optimizer_state=lambda one: one.state_dict(), load_checkpoint=read)


def _read(module: LightningModule, path: str | Path, weights_only: bool | None = None) -> dict[str, Any]:
    path = Path(module.trainer.strategy.broadcast(path))
    return reading.read(path, like=module.state_dict(), weights_only=weights_only)


def save_optimizers(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """Gather the optimizers' shards, or set them apart for the strategy to write. All ranks must call this."""
    if "optimizer_states" not in checkpoint:
        return
    # Taken again, because after the run they come in the strategy's own layout.
    checkpoint["optimizer_states"] = [optimizer.state_dict() for optimizer in trainer.optimizers]
    if not lightning.saves_shards(trainer.strategy):
        _gather(trainer, [(checkpoint, "optimizer_states")])
    else:
        names = {id(parameter): uncompiled(name) for name, parameter in trainer.lightning_module.named_parameters()}
        by_optimizer = [[names[id(one)] for one in parameters_of(optimizer)] for optimizer in trainer.optimizers]
        outlines.set_optimizers_apart(checkpoint, by_optimizer)


def finish_saving(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """Do the same for the shards that callbacks have put in the checkpoint. All ranks must call this."""
    weights = without_compile_wrappers(trainer.lightning_module.state_dict())
    if lightning.saves_shards(trainer.strategy):
        outlines.set_callbacks_apart(checkpoint, weights)
        return
    for name, value in checkpoint["state_dict"].items():
        if _is_cut(weights.get(name)) and not is_sharded(value):
            mark_as_copy(value)  # The strategy has gathered it.
    _gather(trainer, [(checkpoint, "state_dict"), *outlines.states_of_callbacks(checkpoint)])


def _gather(trainer: Trainer, places: Sequence[tuple[dict[str, Any], str]]) -> None:
    """Replace the sharded tensors under these keys by whole ones on rank 0, and by None on the others."""

    @functools.cache  # A tensor may stand in several places.
    def on_first_rank(tensor: Tensor) -> Tensor | None:
        if not is_sharded(tensor):
            return tensor
        whole = gathered(tensor)
        if not trainer.is_global_zero:
            return None
        return mark_as_copy(whole) if _is_cut(tensor) else whole

    for holder, key in places:
        holder[key] = map_leaves(holder[key], Tensor, on_first_rank)


def _is_cut(tensor: Any) -> bool:
    """Say whether a rank has only a part of this tensor, so that gathering it takes new memory."""
    return is_sharded(tensor) and local_part(tensor).shape != tensor.shape


def load_optimizers(optimizers: Sequence[Optimizer], states: Sequence[dict[str, Any]]) -> None:
    """Load the optimizers' states, and shard each whole tensor as its parameter is sharded."""
    for optimizer, state in zip(optimizers, states, strict=True):
        keys = [key for group in state["param_groups"] for key in group["params"]]
        parameters = dict(zip(keys, parameters_of(optimizer), strict=True))
        laid_out = {
            key: {name: sharded_like(parameters[key], value) for name, value in values.items()}
            for key, values in state["state"].items()
        }
        optimizer.load_state_dict({**state, "state": laid_out})
