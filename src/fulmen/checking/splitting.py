"""This file tests whether a batch gives the gradient of its two halves, weighed by their `num_items`."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.data import IterableDataset, default_collate

from fulmen._support import batch as batches
from fulmen._support import lightning
from fulmen._support.names import listing
from fulmen.checking.samples import NotChecked
from fulmen.checkpoint.weights import own_parameters
from fulmen.data.datamodule import DataModule
from fulmen.data.datasets import sample_at
from fulmen.engine.adapters.base import Adapter
from fulmen.engine.batch import Pass
from fulmen.engine.engine import engine_for
from fulmen.engine.forward.output import StepOutput
from fulmen.engine.forward.runner import ForwardRunner, Learner
from fulmen.engine.forward.snapshot import Snapshot
from fulmen.engine.global_loss.arguments import loss_with_graph
from fulmen.engine.global_loss.loss import GlobalLoss
from fulmen.engine.logging.user_log import UserLog

_TOLERANCE = 1e-3  # Of the gradient's norm. float32 rounds far below it.
_MEAN = "Return a mean, and as 'num_items' what it divides by: samples, tokens, or the sum of their class weights."


def compare_halves(module: LightningModule, train: Sequence[Any], data: object) -> Iterator[str]:
    if any(parameter.element_size() < 4 for parameter in module.parameters()):
        module.float()
    modes = {layer: layer.training for layer in module.modules()}
    adapter = engine_for(module, None).adapter
    for phase in adapter.phases or (None,):
        prefix = f"In phase {phase}: " if phase else ""
        with lightning.overriding(adapter, phase=phase):
            yield from (prefix + found for found in _findings(adapter, train, data))
        for layer, mode in modes.items():
            layer.training = mode


def _findings(adapter: Adapter, train: Sequence[Any], data: object) -> Iterator[str]:
    module = adapter.module
    norms = {name: layer for name, layer in module.named_modules() if isinstance(layer, _BatchNorm) and layer.training}
    gradient, splits = _Gradient(adapter), _splits(train, data)
    # Dropout is turned off layer by layer; if that leaves some, by eval mode.
    for is_off in (lambda layer: isinstance(layer, _BatchNorm) or "Dropout" in type(layer).__name__, lambda _: True):
        for layer in module.modules():
            layer.training &= not is_off(layer) or isinstance(layer, nn.RNNBase)  # cuDNN's have no backward otherwise.
            if isinstance(layer, nn.RNNBase | nn.MultiheadAttention):
                layer.dropout = 0
        if _distance(*(gradient(splits[0][0], seed=seed).vector for seed in (1, 2))) < _TOLERANCE / 10:
            break
    else:
        if not all(1.7 * abs(gradient(b).loss + gradient(c).loss) / 2 < abs(gradient(a).loss) for a, b, c in splits):
            raise NotChecked("forward draws random numbers outside dropout layers, so halves cannot be compared")
        yield f"The loss is not a mean over num_items: it grows with the batch, as a sum does. {_MEAN}"
        return
    moved, residual = max(_compare(gradient, *split) for split in splits)
    if moved > _TOLERANCE and gradient.is_global:
        yield (
            f"Samples see each other before the GlobalLoss: splitting a batch moves its gradient by {moved:.1%}. "
            "Pass it one row per sample, and take means over the batch inside its function."
        )
    elif moved > _TOLERANCE and residual < moved / 20:
        yield (f"The loss is not a mean over num_items: splitting a batch moves its gradient by {moved:.1%}. {_MEAN}")
    elif moved > _TOLERANCE:
        yield (
            f"Samples see each other, as in a contrastive loss, or the loss has terms with different denominators: "
            f"splitting a batch moves its gradient by {moved:.1%}. Accumulation, micro-batches and ranks each change "
            "the result. Return fulmen.GlobalLoss(function, *tensors) as the loss, whose function gets all samples."
        )
    for layer in norms.values():
        layer.training = True
    # Under these settings, the layers always see one pass.
    is_fixed = getattr(data, "global_batch_size", None) and adapter.settings.get("micro_batch_size") is None
    if norms and not is_fixed and (moved := max(_compare(gradient, *split)[0] for split in splits)) > _TOLERANCE:
        yield (
            f"Samples see each other through BatchNorm ({listing(norms)}): splitting a batch moves its gradient by "
            f"{moved:.1%}. Use LayerNorm or GroupNorm; freeze the layers; or fix their batches with "
            "DataModule(global_batch_size=...)."
        )


def _splits(train: Sequence[Any], data: object) -> list[list[Any]]:
    """Give the splits to try. Each is a batch and its halves."""
    try:
        if batches.is_time_major(train[0], getattr(data, "batch_size", None)):
            raise ValueError("the batch has its samples on the second axis")
        sizes = list(map(batches.splittable_size, train))
        splits = [
            [batch, *(batches.slice_batch(batch, size, rows) for rows in (slice(size // 2), slice(size // 2, size)))]
            for batch, size in zip(train, sizes, strict=True)
            if size >= min(4, max(sizes)) > 1
        ]
    except ValueError as error:
        dataset: Any = data.datasets["train"] if isinstance(data, DataModule) else getattr(data, "dataset", None)
        if dataset is None or isinstance(dataset, IterableDataset) or not getattr(data, "batch_size", None):
            raise NotChecked(
                "the batch cannot be split, and there are no samples to collate its halves from"
            ) from error
        rows = batches.deep_copy([sample_at(dataset, index % len(dataset)) for index in range(8)])
        splits = [list(map(getattr(data, "collate_fn", None) or default_collate, (rows, rows[:4], rows[4:])))]
    if not splits:
        raise NotChecked("a batch of one sample has no halves")
    return splits


class _Result(NamedTuple):
    """`_Result` holds what forward and backward have given for one batch."""

    vector: Tensor  # The gradient of the batch's losses.
    items: float
    loss: float


class _Gradient:
    """`_Gradient` computes the module's gradient as one vector, and leaves its buffers as they were."""

    def __init__(self, adapter: Adapter) -> None:
        self.module = module = adapter.module
        self.parameters = [p for p in own_parameters(module) if p.requires_grad]
        self._runner = ForwardRunner(adapter, "fit", None, UserLog())
        self._buffers = Snapshot(module)
        self._buffers.take()
        self.is_global = False

    def __call__(self, *parts: Any, seed: int = 0) -> _Result:
        """Return the gradient of one batch, or of several that a GlobalLoss joins."""
        waiting: list[GlobalLoss] = []

        def backward(_: object, output: StepOutput) -> None:
            waiting.extend(filter(None, [output.global_loss]))
            if output.num_items and (losses := [loss for loss in output.losses.values() if loss.requires_grad]):
                torch.autograd.backward(losses)

        self.module.zero_grad()
        for batch in move_data_to_device(batches.deep_copy(parts), self.module.device):
            output = self._runner.run(Pass(0, batch, seed), Learner(backward, []))
        if waiting:
            self.is_global = True
            loss_with_graph(waiting).backward()
        self._buffers.restore()
        found = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in self.parameters]
        vector = torch.cat([(torch.view_as_real(g) if g.is_complex() else g).flatten().cpu() for g in found])
        if not vector.isfinite().all():
            raise NotChecked("the gradient is not finite")
        return _Result(vector, output.num_items, sum(map(float, output.losses.values())))


def _compare(gradient: _Gradient, batch: Any, *halves: Any) -> tuple[float, float]:
    """Return how far the halves' weighted mean is from the batch's gradient, and how far the best mix is."""
    if gradient.is_global:
        return (_distance(gradient(batch).vector, gradient(*halves).vector),) * 2
    whole, ((first, count, _), (second, other, _)) = gradient(batch)[0], map(gradient, halves)
    moved = _distance(whole, (first * count + second * other) / (count + other or 1))
    basis = torch.stack([first, second]).double()
    weights = torch.linalg.pinv(basis @ basis.T) @ (basis @ whole.double())
    return moved, _distance(whole, (weights @ basis).float())


def _distance(expected: Tensor, found: Tensor) -> float:
    return float((expected - found).norm() / expected.norm().clamp(min=1e-12))
