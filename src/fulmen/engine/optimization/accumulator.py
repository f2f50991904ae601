"""This file runs backward passes that add up to the gradient of one large batch.

A pending gradient is the sum of `num_items / loss_normalizer * gradient` over batches. Any normalizer gives the
same update, provided all ranks share it. The last update's item count keeps the sum near its final size, which
matters in fp16, and is exact when batches are equal.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fulmen._support.sharding import is_sharded, local_part
from fulmen.checkpoint.schema import PendingState
from fulmen.engine.forward.output import StepOutput
from fulmen.engine.optimization import gradients
from fulmen.engine.optimization.optimizer import ManagedOptimizer
from fulmen.engine.parallel.base import Reducer


class Accumulator:
    """`Accumulator` weighs each loss by its items, and counts the items behind each optimizer's pending gradient."""

    def __init__(self, optimizers: Sequence[ManagedOptimizer], reducer: Reducer, *, normalizes: bool = True) -> None:
        """With `normalizes=False` the gradients are plain sums, so the ranks need not agree on a normalizer."""
        self.optimizers = optimizers
        self.reducer = reducer
        self.normalizes = normalizes
        self.loss_normalizer: float | None = None if normalizes else 1
        self.pending_items: dict[str, float] = {}  # On this rank, behind each optimizer's gradients.
        self.window_items: float = 0  # On this rank, behind any loss since the last update.
        self.passes_pending = 0  # Since the last update.
        self._is_whole_update = False  # Whether one backward is all of it, and so has the weight 1.
        self._spent: Sequence[ManagedOptimizer] = ()  # Their gradients have been used, and are about to be dropped.
        self.clear(optimizers)

    def parameters(self) -> list[Tensor]:
        return [parameter for managed in self.optimizers for parameter in managed.parameters]

    def agree_on_normalizer(self, expected_items: float) -> None:
        """Choose the first normalizer from the ranks' guesses at their items. All must call this in the first batch."""
        if self.loss_normalizer is None:
            self.loss_normalizer = self.reducer.first_normalizer(expected_items) or 1

    def backward(self, output: StepOutput, *, micro_batches: int = 1, batches: int = 1, is_last: bool) -> None:
        """Add an output's gradient, weighted by its items.

        `micro_batches` (in its pass) and `batches` (in a window) serve to guess the first update's items. `is_last`
        says that the update follows at once.
        """
        items, ranks = output.num_items, self.reducer.ranks
        is_whole_update = is_last and micro_batches == ranks.size == 1 and not self.passes_pending
        is_whole_update &= not self.reducer.has_fixed_order
        if is_whole_update and self.normalizes and items and not any(self.pending_items.values()):
            self.loss_normalizer = items  # The weight is then 1, so the gradients need no scaling afterwards.
            self._is_whole_update = True
        if self.loss_normalizer is None:
            self.agree_on_normalizer(float(output.weight) * micro_batches * batches)
        if not items and not self.reducer.has_collective_layers:
            return
        losses, weight = self._losses(output), self.weight_of(items)
        for number, (loss, only) in enumerate(losses, start=1):
            if output.items_on_device is not None and not self._is_whole_update:
                loss, weight = loss * (output.items_on_device * self.weight_of(1)).float(), 1
            if not items:
                _zero_every_gradient_of(loss)
            is_final = number == len(losses)
            self.reducer.backward(loss, weight, only, retain=not is_final, is_last=is_last and is_final)

    def count_items(self, output: StepOutput) -> None:
        """Count a pass once it is through, so that a try that ran out of memory counts for nothing."""
        self.passes_pending += 1
        for name in self.pending_items:
            self.pending_items[name] = self.pending_items[name] + self._summable(output.items_behind(name))
        for part in output.parts or (output,):
            if part.losses or not self.optimizers:
                self.window_items = self.window_items + self._summable(part.weight)

    def may_have_items(self, optimizer: str) -> bool:
        """Say whether anything is behind an optimizer's gradient, without reading a count that is on the device."""
        count: object = self.pending_items[optimizer]
        return isinstance(count, Tensor) or bool(count)

    def counts_on_device(self) -> list[Tensor]:
        """Return the counts that are still tensors. `take_counts` must get their values before the update."""
        counts: list[object] = [*self.pending_items.values(), self.window_items]
        return [one for one in counts if isinstance(one, Tensor)]

    def take_counts(self, values: Sequence[float]) -> None:
        found = iter(int(value) if value.is_integer() else value for value in values)
        for name, count in self.pending_items.items():
            self.pending_items[name] = next(found) if isinstance(count, Tensor) else count
        self.window_items = next(found, self.window_items)
        if self._is_whole_update and self.window_items:
            self.loss_normalizer = self.window_items

    def _summable(self, items: Any) -> Any:
        """Round a count to a multiple of 2**-32 if the order is fixed, as such numbers add up exactly in any order."""
        if isinstance(items, Tensor):
            return items
        return items if type(items) is int or not self.reducer.has_fixed_order else round(items * 2**32) / 2**32

    def _losses(self, output: StepOutput) -> list[tuple[Tensor, list[Tensor] | None]]:
        """Return each distinct loss with the parameters that it may reach. None stands for all of them."""
        is_shared = len(self.optimizers) > 1 or None in output.losses
        shared = output.losses.get(None if is_shared else self.optimizers[0].name)
        if shared is not None and shared.requires_grad:
            return [(shared, None)]
        losses: dict[int, tuple[Tensor, list[Tensor]]] = {}
        for managed in self.optimizers:
            loss = output.losses.get(managed.name, shared)
            trainable = [] if loss is None else [p for p in managed.parameters if p.requires_grad]
            if loss is None or not trainable or not (loss.requires_grad or output.num_items):
                continue
            if not loss.requires_grad:
                raise ValueError(
                    f"{'loss' if loss is shared else f'loss.{managed.name}'}: depends on no trainable parameter. "
                    "Look for a .detach() or no_grad(). To add nothing from a batch, return None as the loss."
                )
            losses.setdefault(id(loss), (loss, []))[1].extend(trainable)
        return list(losses.values())

    def inputs_for(self, phase: str | None) -> list[Tensor] | None:
        """Return the parameters that a phase's loss may reach, or None if it may reach all."""
        if phase is None or len(self.optimizers) == 1:
            return None
        return [
            p for managed in self.optimizers if managed.name == phase for p in managed.parameters if p.requires_grad
        ]

    def weight_of(self, items: float) -> float:
        """Return the factor for the gradient of a loss that is the mean of this many items."""
        assert self.loss_normalizer is not None
        return items / self.loss_normalizer

    @contextlib.contextmanager
    def reduced_by(self, factor: float) -> Iterator[None]:
        """Divide the weights of the losses by `factor` inside this context. `mean_factor` makes up for it there."""
        normalizer, self.loss_normalizer = self.loss_normalizer, factor * (self.loss_normalizer or 1)
        try:
            yield
        finally:
            self.loss_normalizer = normalizer

    def mean_factor(self, items_on_all_ranks: float) -> float:
        """Return the factor that turns a pending gradient, averaged over ranks, into the weighted mean."""
        assert self.loss_normalizer is not None
        return self.loss_normalizer * self.reducer.divisor / items_on_all_ranks

    def clear(self, optimizers: Iterable[ManagedOptimizer]) -> None:
        """Drop these optimizers' pending gradients and their counts."""
        for managed in optimizers:
            self.pending_items[managed.name] = 0
            for parameter in managed.parameters:
                parameter.grad = None

    def spend(self, optimizers: Sequence[ManagedOptimizer], *, will_be_dropped: bool) -> None:
        """Start these optimizers' counts again, and leave their gradients: until `drop_spent`, or to the module."""
        self.pending_items |= {managed.name: 0 for managed in optimizers}
        self._spent = optimizers if will_be_dropped else ()

    def drop_spent(self) -> None:
        if self._spent:
            self.clear(self._spent)
            self._spent = ()

    def begin_window(self, items_on_all_ranks: Iterable[float]) -> None:
        """Start counting anew after an update, and take the next normalizer from the items behind that update."""
        self.passes_pending = self.window_items = 0
        self._is_whole_update = False
        if self.normalizes and (counts := list(filter(None, items_on_all_ranks))):
            normalizer = min(counts) / self.reducer.divisor
            if self.loss_normalizer is not None and normalizer != self.loss_normalizer:
                self.rescale_pending(self.loss_normalizer / normalizer)
            self.loss_normalizer = normalizer

    def rescale_pending(self, factor: float | Tensor) -> None:
        for managed in self.optimizers:
            if managed not in self._spent:
                gradients.multiply(gradients.local_gradients(managed.parameters), factor)

    def state_dict(self) -> PendingState:
        """Return a copy of what optimizers with a `frequency` still have pending after an update."""
        pending: dict[str, list[Tensor | None]] = {}
        for managed in self.optimizers:
            found = [parameter.grad for parameter in managed.parameters]
            if managed not in self._spent and any(one is not None for one in found):
                pending[managed.name] = [None if one is None else local_part(one).clone() for one in found]
        items = {name: one.clone() if isinstance(one, Tensor) else one for name, one in self.pending_items.items()}
        return {"normalizer": self.loss_normalizer, "items": items, "gradients": pending}

    def load_state_dict(self, saved: Sequence[PendingState], *, was_summed: bool) -> None:
        """Take this rank's share of what all ranks have saved. On another number of ranks, the sums stay the same."""
        ranks = self.reducer.ranks
        by_rank = [(saved[0] if one["gradients"] is None else one)["gradients"] or {} for one in saved]
        has_same_layout = (len(saved), was_summed) == (ranks.size, self.reducer.has_fixed_order)
        self.loss_normalizer = saved[0]["normalizer"]
        for managed in self.optimizers:
            name = managed.name
            if has_same_layout:
                items, values = saved[ranks.own]["items"][name], by_rank[ranks.own].get(name, [])
            else:
                lists = [theirs[name] for theirs in by_rank if name in theirs]
                if was_summed:  # Each rank's is the sum over all of them already.
                    lists = lists[:1]
                values = _new_share(managed.parameters, lists, self.reducer.divisor)
                items = sum(one["items"][name] for one in saved) if values and not ranks.own else 0
            self.pending_items[name] = items.item() if isinstance(items, Tensor) else items
            for parameter, value in zip(managed.parameters, values, strict=False):
                if value is not None and value.is_sparse:
                    parameter.grad = value.to(parameter.device)
                elif value is not None:
                    parameter.grad = torch.zeros_like(parameter)
                    local_part(parameter.grad).copy_(value)


def _new_share(parameters: list[Tensor], by_rank: list[list[Tensor | None]], divisor: int) -> list[Tensor | None]:
    """Return the ranks' gradients, added up and divided. Shards of another layout are lost, and give an empty list."""
    columns = [[one for one in column if one is not None] for column in zip(*by_rank, strict=True)]
    pairs = zip(parameters, columns, strict=False)
    if any(is_sharded(parameter) or one.shape != parameter.shape for parameter, column in pairs for one in column):
        return []
    return [sum(column[1:], column[0]) / divisor if column else None for column in columns]


def _zero_every_gradient_of(loss: Tensor) -> None:
    """Make every node of the loss's graph pass on zeros.

    A weight of 0 would not do: the mean of no items may be NaN, and NaN times 0 is still NaN.
    """
    seen, stack = set(), [loss.grad_fn]
    while stack:
        if (node := stack.pop()) is None or node in seen or not node.next_functions:
            continue
        seen.add(node)
        node.register_hook(lambda found, _: tuple(g if g is None else g.new_zeros(g.shape) for g in found))
        stack.extend(following for following, _ in node.next_functions)
