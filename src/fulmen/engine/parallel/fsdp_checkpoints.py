"""Saving and loading under `ModelParallelStrategy`, in the same layout as under any other strategy.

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
from torch.optim import Optimizer

from fulmen._support import lightning
from fulmen._support.names import uncompiled
from fulmen._support.sharding import is_sharded, sharded_like
from fulmen.checkpoint import format as checkpoint_format
from fulmen.checkpoint import reading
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


def finish_saving(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """Gather the optimizers' shards, or set them apart for the strategy to write. All ranks must call this."""
    if "optimizer_states" not in checkpoint:
        return
    # Taken again, because after the run they come in the strategy's own layout.
    states = checkpoint["optimizer_states"] = [optimizer.state_dict() for optimizer in trainer.optimizers]
    if not lightning.saves_shards(trainer.strategy):
        for state in states:
            state["state"] = {
                parameter: {key: _gathered(value, keep=trainer.is_global_zero) for key, value in values.items()}
                for parameter, values in state["state"].items()
            }
    elif states:
        names = {id(parameter): uncompiled(name) for name, parameter in trainer.lightning_module.named_parameters()}
        parts = [
            reading.outline(state, [names[id(parameter)] for parameter in parameters_of(optimizer)])
            for state, optimizer in zip(states, trainer.optimizers, strict=True)
        ]
        checkpoint[checkpoint_format.KEY]["optimizer_outlines"] = [outline for outline, _ in parts]
        checkpoint["optimizer_states"] = [shards for _, shards in parts]


def _gathered(value: Any, *, keep: bool) -> Any:
    if not is_sharded(value):
        return value
    whole = value.full_tensor()
    return whole.cpu() if keep else None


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
