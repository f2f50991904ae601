"""This file adds the passes' gradients in an order that does not depend on the ranks.

Passes are the leaves of a binary tree. A rank adds up the subtrees that it has whole, and `sliced_sums.py` finishes the
tree over the ranks.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from fulmen.engine.parallel import sliced_sums
from fulmen.engine.parallel.base import FORWARD, Reducer
from fulmen.engine.parallel.tree import Gradients, Node, Tree, added

_ELEMENTS_IN_A_CHUNK = 2**24  # The exchange needs room for a few copies of this many, not of all gradients.


class FixedOrderReducer(Reducer):
    """`FixedOrderReducer` adds the passes' gradients along a `Tree`, which gives the same bits on any number of ranks.

    It leaves their sum in the gradients, not their mean over ranks: dividing by three would round.
    """

    has_fixed_order = True

    def __init__(self, inner: Reducer, parameters: Callable[[], list[Tensor]], passes: int, trainer: Trainer) -> None:
        """`inner` runs the backward passes, and never gets to average."""
        self.ranks, self.has_collective_layers, self.divisor = inner.ranks, inner.has_collective_layers, 1
        self._inner, self._list_parameters, self._tree = inner, parameters, Tree(passes)
        self._stages = sliced_sums.stages_for(self.ranks, trainer.num_devices)
        self._device = trainer.strategy.root_device
        self._earlier: Gradients | None = None  # From before this update, as a slower optimizer has them.
        self._leaf: Node | None = None  # The one that the parameters' gradients belong to.

    def note_trainable(self) -> None:
        pass

    def first_normalizer(self, items: float) -> float:
        counts = self.ranks.exchange(self._leaf and items)
        return next((count for count in counts if count is not None), 0) * self._tree.leaves

    def backward(self, loss: Tensor, weight: float, only: list[Tensor] | None, *, retain: bool, is_last: bool) -> None:
        self._inner.backward(loss, weight, only, retain=retain, is_last=False)

    def begin_pass(self, number: int | None, source: int = FORWARD) -> None:
        """Move the previous pass's gradients from the parameters into the tree, so that the next start from none."""
        leaf = None if number is None else Node(source, 0, number)
        if leaf is not None and leaf == self._leaf:
            return
        gradients: Gradients = []
        for parameter in self._list_parameters():
            gradient, parameter.grad = parameter.grad, None
            gradients.append(gradient.coalesce() if gradient is not None and gradient.is_sparse else gradient)
        if self._earlier is None:
            self._earlier = gradients
        elif self._leaf is not None:
            self._tree.add(self._leaf, gradients)
        self._leaf = leaf

    def forget_global_loss(self) -> None:
        self.begin_pass(None)
        self._tree.nodes = {node: found for node, found in self._tree.nodes.items() if node.source == FORWARD}

    def average_gradients(self, parameters: Sequence[Tensor]) -> list[int]:
        self.begin_pass(None)
        assert self._earlier is not None
        total = self._tree.total(len(parameters)) if self.ranks.size == 1 else self._over_ranks(parameters)
        for parameter, gradient in zip(parameters, added(self._earlier, total), strict=True):
            parameter.grad = gradient
        self._earlier = None
        return []

    def _over_ranks(self, parameters: Sequence[Tensor]) -> Gradients:
        """Finish the tree with all ranks' nodes. Parameters of one dtype and device travel together."""
        nodes, self._tree.nodes = self._tree.nodes, {}
        nodes = {node: sums for node, sums in nodes.items() if any(one is not None for one in sums)}
        mine = [(index, one) for sums in nodes.values() for index, one in enumerate(sums) if one is not None]
        header = (list(nodes), _mask(index for index, _ in mine), _mask(i for i, one in mine if one.is_sparse))
        labels, used, sparse = zip(*self.ranks.exchange(header), strict=True)
        groups: dict[object, list[int]] = {}
        for index, parameter in enumerate(parameters):
            if any(mask >> index & 1 for mask in used):
                is_sparse = any(mask >> index & 1 for mask in sparse)
                groups.setdefault(None if is_sparse else (parameter.dtype, parameter.device), []).append(index)
        total: Gradients = [None] * len(parameters)
        for kind, alike in groups.items():
            add_up = self._sparse_sums if kind is None else self._dense_sums
            for indices in _chunks(alike, parameters):
                own = [[sums[index] for index in indices] for sums in nodes.values()]
                for index, gradient in zip(indices, add_up([parameters[i] for i in indices], own, labels), strict=True):
                    total[index] = gradient
        return total

    def _dense_sums(self, parameters: list[Tensor], own: list[Gradients], labels: Sequence[list[Node]]) -> Gradients:
        """Sum dense gradients, each rank one slice of them. `own` has this rank's nodes, and `labels` names all."""
        ranks, first, sizes = self.ranks, parameters[0], [parameter.numel() for parameter in parameters]
        # A missing gradient is -0.0, as adding that changes no bit.
        rows = first.new_full([len(own), sum(sizes) + -sum(sizes) % ranks.size], -0.0)
        for row, sums in zip(rows, own, strict=True):
            places = zip(row[: sum(sizes)].split(sizes), sums, strict=True)
            if pairs := [(place.view(one.shape), one) for place, one in places if one is not None]:
                torch._foreach_copy_([place for place, _ in pairs], [one for _, one in pairs])
        stages = self._stages if first.device == self._device else sliced_sums.in_one_stage(ranks)
        flat = sliced_sums.add_up(rows, labels, self._tree.leaves, ranks, stages)[: sum(sizes)].split(sizes)
        # Each result gets its parameter's strides, as on one rank, since they decide the order in which a norm adds.
        spare = own[0] if own else [None] * len(parameters)
        found = [torch.empty_like(p) if one is None else one for p, one in zip(parameters, spare, strict=True)]
        torch._foreach_copy_(found, [values.view(p.shape) for values, p in zip(flat, parameters, strict=True)])
        return list(found)

    def _sparse_sums(self, parameters: list[Tensor], own: list[Gradients], labels: Sequence[list[Node]]) -> Gradients:
        """Sum sparse gradients. Every rank gets all nodes whole, as DDP does it for these."""
        everyone = self.ranks.all_gather([[one if one is None else one.cpu() for one in sums] for sums in own])
        for node, sums in zip(itertools.chain(*labels), itertools.chain(*everyone), strict=True):
            pairs = zip(sums, parameters, strict=True)
            self._tree.add(node, [one if one is None else _like(one, parameter) for one, parameter in pairs])
        return self._tree.total(len(parameters))

    def share_buffers(self) -> None:
        self._inner.share_buffers()

    def close(self) -> None:
        self._inner.close()


def _chunks(indices: list[int], parameters: Sequence[Tensor]) -> Iterator[list[int]]:
    chunk, size = list[int](), 0
    for index in indices:
        if chunk and size + parameters[index].numel() > _ELEMENTS_IN_A_CHUNK:
            yield chunk
            chunk, size = [], 0
        chunk.append(index)
        size += parameters[index].numel()
    yield chunk


def _like(gradient: Tensor, parameter: Tensor) -> Tensor:
    return (gradient.coalesce() if gradient.is_sparse else gradient).to(parameter.device)


def _mask(indices: Iterable[int]) -> int:
    """Return an integer with these bits set, which is a short way to send a set of indices."""
    return sum(1 << index for index in set(indices))
