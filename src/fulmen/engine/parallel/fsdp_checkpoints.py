"""Saving and loading under `ModelParallelStrategy`, in the same layout as under any other strategy.

The strategy's own way steps an optimizer that has no state yet in order to save it, and cannot load one that
has none (plain SGD) or only some (a frozen or unused layer). So two of its methods are set aside for a run.
"""

import functools
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import Tensor, nn
from torch.optim import Optimizer

from fulmen._support import lightning
from fulmen._support.names import uncompiled
from fulmen.checkpoint import format as checkpoint_format
from fulmen.checkpoint import reading
from fulmen.checkpoint.snapshot import on_cpu
from fulmen.checkpoint.weights import without_compile_wrappers
from fulmen.engine.gradients import is_sharded


def is_sharding(trainer: Trainer | None) -> bool:
    return trainer is not None and isinstance(trainer.strategy, ModelParallelStrategy)


def take_over(trainer: Trainer, module: LightningModule) -> None:
    if is_sharding(trainer):
        vars(trainer.strategy).update(optimizer_state=_state_of, load_checkpoint=functools.partial(_read, module))


def hand_back(trainer: Trainer) -> None:
    """Saving stays ours, for a checkpoint written after `fit`."""
    vars(trainer.strategy).pop("load_checkpoint", None)


def _state_of(optimizer: Optimizer) -> dict[str, Any]:
    return optimizer.state_dict()


def _read(module: LightningModule, path: str | Path, weights_only: bool | None = None) -> dict[str, Any]:
    path = Path(module.trainer.strategy.broadcast(path))
    return reading.read(path, like=module.state_dict(), weights_only=weights_only)


def finish_saving(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """A collective: gathers the optimizers' shards, or sets them apart for the strategy to write."""
    states = checkpoint.get("optimizer_states", [])
    if not lightning.saves_shards(trainer.strategy):
        for state in states:
            state["state"] = {
                parameter: {key: _gathered(value, keep=trainer.is_global_zero) for key, value in values.items()}
                for parameter, values in state["state"].items()
            }
    elif states:
        names = {id(parameter): uncompiled(name) for name, parameter in trainer.lightning_module.named_parameters()}
        parts = [
            reading.outline(state, [names[id(parameter)] for parameter in _parameters_of(optimizer)])
            for state, optimizer in zip(states, trainer.optimizers, strict=True)
        ]
        checkpoint[checkpoint_format.KEY]["optimizer_outlines"] = [outline for outline, _ in parts]
        checkpoint["optimizer_states"] = [shards for _, shards in parts]


def _gathered(value: Any, *, keep: bool) -> Any:
    if not is_sharded(value):
        return value
    whole = value.full_tensor()
    return whole.cpu() if keep else None


def whole_weights(module: nn.Module) -> OrderedDict[str, Any]:
    """A copy of the state dict on the CPU, on every rank. A collective, if the module is sharded."""
    weights = without_compile_wrappers(module.state_dict())
    for name, value in weights.items():
        if is_sharded(value):
            weights[name] = value.to(value.device_mesh.device_type).full_tensor().cpu()
    return on_cpu(weights, frozen=True)


def load_weights(module: nn.Module, weights: dict[str, Any], *, strict: bool) -> None:
    """Whole tensors or shards, into a module that is sharded or not."""
    live = module.state_dict()
    for name in weights.keys() & live.keys():
        weights[name] = laid_out_like(live[name], weights[name])
    module.load_state_dict(weights, strict=strict)


def load_optimizers(optimizers: Sequence[Optimizer], states: Sequence[dict[str, Any]]) -> None:
    for optimizer, state in zip(optimizers, states, strict=True):
        keys = [key for group in state["param_groups"] for key in group["params"]]
        parameters = dict(zip(keys, _parameters_of(optimizer), strict=True))
        laid_out = {
            key: {name: laid_out_like(parameters[key], value) for name, value in values.items()}
            for key, values in state["state"].items()
        }
        optimizer.load_state_dict({**state, "state": laid_out})


def _parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def laid_out_like(live: Any, saved: Any) -> Any:
    if not (is_sharded(live) and type(saved) is Tensor and saved.shape == live.shape):
        return saved
    from torch.distributed.tensor import distribute_tensor  # Slow to import.

    return distribute_tensor(saved.to(live.device, copy=True), live.device_mesh, live.placements, src_data_rank=None)
