"""This file reads the settings that a strategy keeps to itself, and runs its backward."""

import contextlib
from datetime import timedelta
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning.pytorch.plugins.environments import ClusterEnvironment
from lightning.pytorch.strategies import DDPStrategy, Strategy
from torch import Tensor

from fulmen._support.lightning.overrides import overriding


def backward_without_hooks(strategy: Strategy, loss: Tensor, **options: Any) -> None:
    """Run the strategy's backward, where nobody defines the two hooks around it.

    Lightning would call them on every callback all the same, which takes a twentieth of a small model's step.
    """
    precision = strategy.precision_plugin
    if type(precision) not in (Precision, MixedPrecision) or type(strategy).backward is not Strategy.backward:
        strategy.backward(loss, None, **options)
        return
    strategy.pre_backward(loss)
    if (scaler := getattr(precision, "scaler", None)) is not None:
        loss = scaler.scale(loss)
    precision.backward(loss, strategy.lightning_module, None, **options)  # type: ignore[arg-type]
    strategy.post_backward(loss)


def ddp_settings(strategy: DDPStrategy) -> dict[str, Any]:
    """Return DDP's settings. Some must be refused before the wrapper, which has them in public, exists."""
    return {**strategy._ddp_kwargs, "model_averaging_period": strategy._model_averaging_period}


def has_communication_hook(strategy: Strategy) -> bool:
    """Say whether one has been given to the strategy, or registered with the wrapper."""
    return bool(getattr(strategy, "_ddp_comm_hook", None) or getattr(strategy.model, "_comm_hooks", None))


def saves_shards(strategy: Strategy) -> bool:
    return getattr(strategy, "_save_distributed_checkpoint", False)


def saving_shards(strategy: Strategy, sharded: bool) -> contextlib.AbstractContextManager[None]:
    """Make the strategy save shards or one file. Its default is to shard, which cannot be told from a user's choice."""
    return overriding(strategy, _save_distributed_checkpoint=sharded)


def has_checkpoint_io(strategy: object) -> bool:
    """Say whether the user has given the strategy a writer. The public property makes up a default."""
    return getattr(strategy, "_checkpoint_io", None) is not None


def cluster_environment(trainer: Trainer) -> ClusterEnvironment:
    """Return the Trainer's cluster environment. A single-device strategy does not expose it."""
    return trainer._accelerator_connector.cluster_environment


def timeout_of(strategy: Strategy) -> timedelta | None:
    return getattr(strategy, "_timeout", None)


def was_given_to_ddp(strategy: Any, name: str) -> bool:
    return name in strategy._ddp_kwargs
