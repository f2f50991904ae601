"""Which of Lightning's strategies fulmen can make exact, and how it talks to each."""

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins import DoublePrecision, HalfPrecision, MixedPrecision, Precision
from lightning.pytorch.strategies import (
    DDPStrategy,
    DeepSpeedStrategy,
    ModelParallelStrategy,
    SingleDeviceStrategy,
)
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.nn.parallel import DistributedDataParallel

from fulmen._support import lightning
from fulmen._support.ranks import Ranks
from fulmen.engine.parallel.base import Parallel
from fulmen.engine.parallel.ddp import DataParallel
from fulmen.engine.parallel.fsdp import Sharded

_DDP_REFUSALS = {
    "static_graph": "cannot skip the all-reduce within a window",
    "model_averaging_period": "lets ranks drift apart",
    "delay_all_reduce_named_params": "reduces on every batch",
}


def check_strategy(trainer: Trainer) -> None:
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


def parallel_for(module: LightningModule, ranks: Ranks) -> Parallel:
    strategy = module.trainer.strategy
    if isinstance(strategy.model, DistributedDataParallel):
        return DataParallel(module, ranks, strategy.model)
    return Sharded(module, ranks) if isinstance(strategy, ModelParallelStrategy) else Parallel(module, ranks)


def backward_is_plain(module: LightningModule) -> bool:
    """Whether strategy, precision and module all leave `loss.backward()` as it is."""
    trainer = module.trainer
    return (
        type(trainer.strategy) is SingleDeviceStrategy
        and type(trainer.precision_plugin) in (Precision, MixedPrecision, HalfPrecision, DoublePrecision)
        and trainer.scaler is None
        and not any(is_overridden(name, module) for name in ("backward", "manual_backward"))
    )
