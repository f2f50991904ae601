"""This file checks what a run needs to get the same bits on any number of ranks, and tells it what is missing."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn

from fulmen._support import lightning, messages
from fulmen._support.ranks import Ranks
from fulmen.checkpoint.schema import SharedState
from fulmen.data.batch_loader import BatchLoader
from fulmen.data.datamodule import DataModule
from fulmen.engine.batch import Pass


class PassPlan(NamedTuple):
    """`PassPlan` says how a run with `global_batch_size` divides an update into passes."""

    passes: int  # In a full update.
    batch_size: int
    wants_same_bits: bool
    has_fixed_order: bool  # Whether the passes' gradients are added in an order that the ranks do not change.

    @classmethod
    def of(cls, trainer: Trainer) -> "PassPlan | None":
        """Return the Trainer's plan, or None if its data has no `global_batch_size`."""
        data = lightning.datamodule_of(trainer)
        if not (isinstance(data, DataModule) and data.global_batch_size):
            return None
        is_asked = torch.are_deterministic_algorithms_enabled()  # `deterministic=True` sets it.
        is_sharded = isinstance(trainer.strategy, ModelParallelStrategy)
        return cls(data.global_batch_size // data.batch_size, data.batch_size, is_asked, is_asked and not is_sharded)


def broken(cause: str) -> str:
    """Return the warning that the same bits are not to be had, with its cause."""
    return f"The weights will depend on the number of ranks, in their last bits at least: {cause}"


def refuse_accumulation(trainer: Trainer) -> None:
    if (count := trainer.accumulate_grad_batches) > 1:
        raise ValueError(
            f"accumulate_grad_batches: global_batch_size is the size of an update already. Leave out the {count}, and "
            f"make global_batch_size {count} times as large if you meant both."
        )


def refuse_loose_passes(loader: object) -> None:
    """Refuse a loader with a `global_batch_size` that has reached the run without its DataModule."""
    if isinstance(loader, BatchLoader) and loader.batching.global_batch_size:
        raise ValueError("global_batch_size: give the DataModule itself to fit or the Trainer, not its loaders.")


def arithmetic_of(device: torch.device) -> dict[str, Any]:
    """Return what decides how kernels round, besides their inputs."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    kind = f"CPU ({torch.backends.cpu.get_cpu_capability()})" if device.type == "cpu" else name
    found = {"device": kind, "thread count": torch.get_num_threads(), "torch": str(torch.__version__)}
    if device.type != "cuda":
        return found | {"float32 products": _precision(torch.backends.mkldnn.matmul)}  # type: ignore[attr-defined]
    cudnn: Any = torch.backends.cudnn
    return found | {
        "float32 products": _precision(torch.backends.cuda.matmul),
        "float32 convolutions": _precision(cudnn.conv),
        "cuDNN": cudnn.version(),
        "cuDNN's benchmark": cudnn.benchmark,
    }


def _precision(backend: Any) -> str:
    """Return how a backend multiplies float32 numbers, such as "tf32". Unless that is set, it does so in full."""
    return "ieee" if backend.fp32_precision == "none" else backend.fp32_precision


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """List for a message where two results of `arithmetic_of` differ. The text is empty if they do not."""
    return "; ".join(f"{name}: {before[name]} and {one}" for name, one in now.items() if before.get(name, one) != one)


def advice_on(found: str) -> str:
    """End a sentence with these `differences`, and add the fix if the thread count is among them."""
    text = f"({found})."
    if "thread count" in found:
        text += " Set OMP_NUM_THREADS, or launchers choose the thread count by the number of ranks."
    return text


def changes_since(saved: SharedState, plan: PassPlan, device: torch.device, report: Callable[[str], None]) -> list[str]:
    """Return how the passes differ from a checkpoint's, and `report` what else keeps the bits from being the same."""
    before = saved["passes"]
    assert before is not None
    if plan.wants_same_bits and (found := differences(before, arithmetic_of(device))):
        report(f"The run will not match an unbroken one bit for bit, as its arithmetic has changed {advice_on(found)}")
    elif saved["model"]["is_summed"] and not plan.has_fixed_order:
        report("The run had deterministic=True. Without it, it matches an unbroken one only to rounding.")
    if before["batch_size"] == plan.batch_size:
        return []
    return [f"passes of {before['batch_size']} and now has {plan.batch_size}"]


def check_conditions(plan: PassPlan, module: LightningModule, ranks: Ranks) -> None:
    """Refuse or warn of what keeps the plan from holding. All ranks must call this, before the first step."""
    refuse_accumulation(module.trainer)
    if plan.has_fixed_order and lightning.has_communication_hook(module.trainer.strategy):
        raise ValueError(
            "strategy: with global_batch_size and deterministic=True fulmen adds the gradients itself, so the "
            "communication hook would never run. Leave out one of the three."
        )
    if plan.wants_same_bits and (causes := list(_causes(plan, module, ranks))):
        messages.warn(broken(" Also, ".join(causes)))


def check_collective(passes: Sequence[Pass], ranks: Ranks, *, is_training: bool) -> None:
    """Refuse an `all_gather` in forward that would hang, or that would train on a part of the update's samples."""
    counts = ranks.exchange(sum(not one.is_filler for one in passes))
    fix = "Return a fulmen.GlobalLoss, which gets the rows of all passes."
    if len(set(counts)) > 1:
        raise ValueError(f"self.all_gather: the ranks have {counts} passes, so some would wait for ever. {fix}")
    if is_training and counts[0] > 1:
        raise ValueError(f"self.all_gather would see only one of each rank's {counts[0]} passes. {fix}")


def _causes(plan: PassPlan, module: LightningModule, ranks: Ranks) -> Iterator[str]:
    """Yield each reason why this run's weights will depend on the number of ranks."""
    if not plan.has_fixed_order:
        yield "FSDP2 adds gradients in an order of its own. Use DDP."
    if torch.is_deterministic_algorithms_warn_only_enabled():
        yield "deterministic='warn' lets kernels run that are not deterministic. Pass deterministic=True."
    if module.device.type == "cuda" and torch.backends.cudnn.benchmark:
        yield "benchmark=True lets cuDNN choose its kernels by their speed. Leave that out."
    if any(isinstance(layer, nn.SyncBatchNorm) for layer in module.modules()):
        yield "SyncBatchNorm sees the passes that run at the same time. Use BatchNorm, which sees one."
    if any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm for layer in module.modules()):
        yield "an embedding with max_norm rescales the rows that its rank has looked up. Leave that out."
    first, *others = ranks.exchange(arithmetic_of(module.device))
    if found := next(filter(None, (differences(first, other) for other in others)), None):
        yield f"the ranks differ {advice_on(found)}"
