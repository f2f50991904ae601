"""Backward passes that add up to the gradient of one large batch.

A pending gradient is the sum of `num_items / unit * gradient` over batches. Any `unit` gives the same
update, provided all ranks share it. The last update's item count keeps the sum near its final size, which
matters in fp16, and is exact when batches are equal.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fulmen.engine import gradients
from fulmen.engine.parallel.base import Parallel
from fulmen.engine.slot import Slot
from fulmen.engine.state import Outcome


class Accumulator:
    def __init__(self, slots: Sequence[Slot], parallel: Parallel) -> None:
        self.slots = slots
        self.parallel = parallel
        self.unit: float | None = None

    def add(
        self, outcome: Outcome, *, backwards_per_window: int, is_last: bool, is_only: bool, is_direct: bool
    ) -> None:
        """One backward. `is_last`: the update follows at once. `is_only`: no other piece is part of it.

        `is_direct`: Lightning would add nothing to it but time.
        """
        items, ranks = outcome.num_items, self.parallel.ranks
        if is_only and ranks.size == 1 and items and not any(slot.pending_items for slot in self.slots):
            self.unit = items  # The whole update, so nothing needs weighing at all.
        elif self.unit is None:
            self.unit = max(ranks.exchange(items * backwards_per_window)) or 1
        if not items and not self.parallel.layers_talk:
            return
        passes = self._passes(outcome)
        weight = items / self.unit
        for remaining, (loss, only) in enumerate(passes, start=1 - len(passes)):
            if not items:
                _zero_every_gradient_of(loss)
            if is_direct:
                loss.backward(torch.full_like(loss, weight), retain_graph=remaining < 0, inputs=only)
                continue
            weighted = loss if weight == 1 else loss * weight
            self.parallel.backward(weighted, only, retain_graph=remaining < 0, is_last=is_last and not remaining)

    def count(self, outcome: Outcome) -> None:
        """Called once a batch is through, so that a try that ran out of memory counts for nothing."""
        for slot in self.slots:
            slot.pending_items += outcome.items_behind(slot.name)

    def _passes(self, outcome: Outcome) -> list[tuple[Tensor, list[Tensor] | None]]:
        """Each distinct loss, with the parameters it may reach (None: all)."""
        shared = outcome.losses.get(None if len(self.slots) > 1 or None in outcome.losses else self.slots[0].name)
        if shared is not None and shared.requires_grad:
            return [(shared, None)]
        passes: dict[int, tuple[Tensor, list[Tensor]]] = {}
        for slot in self.slots:
            loss = outcome.losses.get(slot.name, shared)
            trainable = [] if loss is None else [p for p in slot.parameters if p.requires_grad]
            if loss is None or not trainable or not (loss.requires_grad or outcome.num_items):
                continue
            if not loss.requires_grad:
                raise ValueError(
                    f"{'loss' if loss is shared else f'loss.{slot.name}'}: depends on no trainable parameter. "
                    "Look for a .detach() or no_grad(). To add nothing from a batch, return None as the loss."
                )
            passes.setdefault(id(loss), (loss, []))[1].extend(trainable)
        return list(passes.values())

    def mean_factor(self, items_on_all_ranks: float) -> float:
        """What turns a pending gradient, averaged over ranks, into the weighted mean."""
        assert self.unit is not None
        return self.unit * self.parallel.ranks.size / items_on_all_ranks

    def set_unit(self, items_on_all_ranks: float) -> None:
        unit = items_on_all_ranks / self.parallel.ranks.size
        if self.unit is not None and unit != self.unit:
            self.rescale_pending(self.unit / unit)
        self.unit = unit

    def rescale_pending(self, factor: float | Tensor) -> None:
        for slot in self.slots:
            gradients.multiply(gradients.local_gradients(slot.parameters), factor)


def _zero_every_gradient_of(loss: Tensor) -> None:
    """The mean of no items may be NaN, and NaN times a weight of 0 is still NaN."""
    seen, stack = set(), [loss.grad_fn]
    while stack:
        if (node := stack.pop()) is None or node in seen or not node.next_functions:
            continue
        seen.add(node)
        node.register_hook(lambda found, _: tuple(g if g is None else g.new_zeros(g.shape) for g in found))
        stack.extend(following for following, _ in node.next_functions)
