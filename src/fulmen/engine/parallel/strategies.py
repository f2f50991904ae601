"""This file decides which of Lightning's strategies fulmen can make exact, and how it talks to each."""

from collections.abc import Sequence
from contextlib import ExitStack

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import (
    DDPStrategy,
    DeepSpeedStrategy,
    ModelParallelStrategy,
    SingleDeviceStrategy,
)
from torch.nn.parallel import DistributedDataParallel

from fulmen._support import lightning
from fulmen._support.ranks import Ranks
from fulmen.engine.hooks import Hooks
from fulmen.engine.optimization.optimizer import ManagedOptimizer
from fulmen.engine.parallel import ddp
from fulmen.engine.parallel.base import ModuleReducer, Reducer
from fulmen.engine.parallel.fixed_order import FixedOrderReducer
from fulmen.engine.parallel.fsdp import FSDPReducer
from fulmen.engine.parallel.passes import PassPlan

_DDP_REFUSALS = {
    "static_graph": "cannot skip the all-reduce within a window",
    "model_averaging_period": "lets ranks drift apart",
    "delay_all_reduce_named_params": "reduces on every batch",
}


def check_strategy(trainer: Trainer) -> None:
    """Refuse a strategy, or a setting of DDP, under which the updates would not be exact."""
    strategy = trainer.strategy
    is_known = isinstance(strategy, SingleDeviceStrategy | DDPStrategy | ModelParallelStrategy)
    if not is_known or isinstance(strategy, DeepSpeedStrategy) or "XLA" in type(strategy).__name__:
        raise ValueError(
            f"strategy: under {type(strategy).__name__}, fulmen cannot keep its updates exact. Use 'ddp', or shard "
            "with FSDP2: strategy=ModelParallelStrategy(data_parallel_size=<devices>, tensor_parallel_size=1)."
        )
    if isinstance(strategy, DDPStrategy):
        settings = lightning.ddp_settings(strategy)
        for name, reason in _DDP_REFUSALS.items():
            if settings.get(name):
                raise ValueError(f"strategy: DDP with {name} {reason}. Leave it out.")


def reducer_for(hooks: Hooks, ranks: Ranks, plan: PassPlan | None, undo: ExitStack) -> Reducer:
    """Return the reducer for the Trainer's strategy. `undo` is closed when its run ends."""
    strategy = hooks.trainer.strategy
    if isinstance(strategy.model, DistributedDataParallel):
        if plan and plan.has_fixed_order:
            undo.enter_context(ddp.compiling_whole_graphs(strategy.model))
        else:
            ddp.refuse_sparse_over_nccl(strategy.model)
        return ddp.DDPReducer(hooks, ranks, strategy.model)
    if isinstance(strategy, ModelParallelStrategy):
        return FSDPReducer(hooks, ranks)
    return ModuleReducer(hooks, ranks)


def with_fixed_order(
    reducer: Reducer, optimizers: Sequence[ManagedOptimizer], plan: PassPlan | None, trainer: Trainer
) -> Reducer:
    """Wrap the reducer in a `FixedOrderReducer` if the run wants the same bits on any number of ranks."""
    if not (plan and plan.has_fixed_order):
        return reducer
    return FixedOrderReducer(reducer, lambda: [p for one in optimizers for p in one.parameters], plan.passes, trainer)
