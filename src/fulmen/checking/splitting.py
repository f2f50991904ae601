"""Whether a batch gives the gradient of its two halves, weighed by their `num_items`."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn
from torch.utils.data import IterableDataset, default_collate

from fulmen._support import batch as batches
from fulmen._support import rng
from fulmen._support.names import listing
from fulmen.checking.samples import NotChecked
from fulmen.data.datamodule import DataModule
from fulmen.data.datasets import sample_at
from fulmen.engine.forward.micro_batches import Learner, MicroBatcher
from fulmen.engine.forward.output import StepOutput
from fulmen.engine.forward.rollback import Rollback
from fulmen.engine.recording.user_log import UserLog
from fulmen.module import Module

_TOLERANCE = 1e-3  # Of the gradient's norm. float32 rounds far below it.


def compare_halves(module: Module, train: Sequence[Any], data: object) -> Iterator[str]:
    if any(parameter.element_size() < 4 for parameter in module.parameters()):
        module.float()
    norms = {n: layer for n, layer in module.named_modules() if "BatchNorm" in type(layer).__name__ and layer.training}
    for layer in module.modules():  # Dropout is off. cuDNN's recurrent layers have a backward only in training.
        layer.training = isinstance(layer, nn.RNNBase)
        if isinstance(layer, nn.RNNBase):
            layer.dropout = 0
    gradient, splits = _Gradient(module), _splits(train, data)
    if _distance(gradient(splits[0][0], seed=1)[0], gradient(splits[0][0], seed=2)[0]) > _TOLERANCE / 10:
        raise NotChecked("forward draws random numbers outside dropout layers, so halves cannot be compared")
    moved, residual = max(_compare(gradient, *split) for split in splits)
    if moved > _TOLERANCE and residual < moved / 20:
        yield (
            f"The loss is not a mean over num_items: splitting a batch moves its gradient by {moved:.1%}. Return a "
            "mean, and as 'num_items' how many samples or tokens it is over."
        )
    elif moved > _TOLERANCE:
        yield (
            f"Samples see each other, as in a contrastive loss, or the loss has terms with different denominators: "
            f"splitting a batch moves its gradient by {moved:.1%}. Accumulation, micro-batches and ranks each change "
            "the result; keep the batch whole, and its size fixed."
        )
    for layer in norms.values():
        layer.training = True
    if norms and (moved := max(_compare(gradient, *split)[0] for split in splits)) > _TOLERANCE:
        yield (
            f"Samples see each other through BatchNorm ({listing(norms)}): splitting a batch moves its gradient by "
            f"{moved:.1%}. Use LayerNorm or GroupNorm; or keep the batch size per device fixed, or the layers frozen."
        )


def _splits(train: Sequence[Any], data: object) -> list[list[Any]]:
    """Each is a batch and its halves."""
    try:
        sizes = list(map(batches.splittable_size, train))
        splits = [
            [batch, *(batches.slice_batch(batch, size, rows) for rows in (slice(size // 2), slice(size // 2, size)))]
            for batch, size in zip(train, sizes, strict=True)
            if size >= min(4, max(sizes)) > 1
        ]
    except ValueError as error:
        if not isinstance(data, DataModule) or isinstance(dataset := data.datasets["train"], IterableDataset):
            raise NotChecked(str(error).removeprefix("micro_batch_size: ")) from error
        rows = [sample_at(dataset, index % len(dataset)) for index in range(8)]
        splits = [list(map(data.collate_fn or default_collate, (rows, rows[:4], rows[4:])))]
    if not splits:
        raise NotChecked("a batch of one sample has no halves")
    return splits


class _Gradient:
    def __init__(self, module: Module) -> None:
        self.module = module
        self.parameters = [p for p in module.parameters(with_callbacks=False) if p.requires_grad]
        self._batcher = MicroBatcher(module, "fit", None, UserLog(), None)
        self._buffers = Rollback(module)
        self._buffers.remember()

    def __call__(self, batch: Any, seed: int = 0) -> tuple[Tensor, float]:
        """Of the batch's losses, as one vector; and its `num_items`."""

        def backward(output: StepOutput, *_: object) -> None:
            if output.num_items and (losses := [loss for loss in output.losses.values() if loss.requires_grad]):
                torch.autograd.backward(losses)

        self.module.zero_grad()
        rng.seed_all(seed)
        batch = move_data_to_device(batches.copied(batch), self.module.device)
        items = self._batcher.run(batch, Learner([], backward, list)).num_items
        self._buffers.restore()
        parts = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in self.parameters]
        vector = torch.cat([(torch.view_as_real(g) if g.is_complex() else g).flatten().cpu() for g in parts])
        if not vector.isfinite().all():
            raise NotChecked("the gradient is not finite")
        return vector, items


def _compare(gradient: _Gradient, batch: Any, *halves: Any) -> tuple[float, float]:
    """How far the halves' weighted mean is from the batch's gradient, and how far the best of any weights is."""
    whole, ((first, count), (second, other)) = gradient(batch)[0], map(gradient, halves)
    moved = _distance(whole, (first * count + second * other) / (count + other or 1))
    basis = torch.stack([first, second]).double()
    weights = torch.linalg.pinv(basis @ basis.T) @ (basis @ whole.double())
    return moved, _distance(whole, (weights @ basis).float())


def _distance(expected: Tensor, found: Tensor) -> float:
    return float((expected - found).norm() / expected.norm().clamp(min=1e-12))
