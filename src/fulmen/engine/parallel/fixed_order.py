"""Adding the passes' gradients in an order that does not depend on the ranks.

Passes are the leaves of a binary tree. A rank adds up the subtrees that it has whole. One all-to-all gives each rank
a slice of every such sum, with which it finishes the tree, and an all-gather shares the slices.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fulmen.engine.parallel.base import FORWARD, Reducer

Gradients = list[Tensor | None]  # By parameter.


class Node(NamedTuple):
    """Names the sum of the `2**level` passes that begin at pass `number * 2**level`."""

    source: int  # Each source of gradients has a tree of its own.
    level: int
    number: int

    def parent(self) -> "Node":
        return Node(self.source, self.level + 1, self.number // 2)


def _added(first: Gradients, second: Gradients) -> Gradients:
    """Return the sum of two lists of gradients, in their own memory. Their order does not change its bits."""
    dense, found = [], list[Tensor | None]()
    for one, other in zip(first, second, strict=True):
        if one is None or other is None:
            found.append(other if one is None else one)
        elif one.is_sparse or other.is_sparse:
            found.append((one + other).coalesce() if one.is_sparse and other.is_sparse else _dense_sum(one, other))
        else:
            found.append(one)
            dense.append((one, other))
    if dense:
        torch._foreach_add_(*map(list, zip(*dense, strict=True)))
    return found


def _dense_sum(one: Tensor, other: Tensor) -> Tensor:
    return one.to_dense() + other.to_dense()


class Tree:
    """Adds up the passes' gradients pairwise, in an order that only their numbers decide."""

    def __init__(self, leaves: int) -> None:
        self.leaves = leaves
        self.nodes: dict[Node, Gradients] = {}

    def add(self, node: Node, gradients: Gradients) -> None:
        """Add a node's gradients. Nodes may come in any order, and siblings are summed as soon as both are there."""
        while 2**node.level < self.leaves:
            sibling = node._replace(number=node.number ^ 1)
            if sibling in self.nodes:
                gradients = _added(self.nodes.pop(sibling), gradients)
            elif sibling.number * 2**node.level < self.leaves:
                break
            node = node.parent()
        self.nodes[node] = gradients

    def total(self, size: int) -> Gradients:
        """Return the sum for `size` parameters, and empty the tree. Leaves that have not come count as nothing."""
        while waiting := [node for node in self.nodes if 2**node.level < self.leaves]:
            lowest = min(waiting, key=lambda node: node.level)
            self.add(lowest.parent(), self.nodes.pop(lowest))
        found: Gradients = [None] * size
        for root in sorted(self.nodes):
            found = _added(found, self.nodes.pop(root))
        return found


class FixedOrderReducer(Reducer):
    """Adds the passes' gradients along a `Tree`, which gives the same bits on any number of ranks.

    It leaves their sum in the gradients, not their mean over ranks: dividing by three would round.
    """

    has_fixed_order = True

    def __init__(self, inner: Reducer, parameters: Callable[[], list[Tensor]], passes: int) -> None:
        """`inner` runs the backward passes, and never gets to average."""
        self.ranks, self.has_collective_layers, self.divisor = inner.ranks, inner.has_collective_layers, 1
        self._inner, self._list_parameters, self._tree = inner, parameters, Tree(passes)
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
        for parameter, gradient in zip(parameters, _added(self._earlier, total), strict=True):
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
        for kind, indices in groups.items():
            add_up = self._sparse_sums if kind is None else self._dense_sums
            own = [[sums[index] for index in indices] for sums in nodes.values()]
            for index, gradient in zip(indices, add_up([parameters[i] for i in indices], own, labels), strict=True):
                total[index] = gradient
        return total

    def _dense_sums(self, parameters: list[Tensor], own: list[Gradients], labels: Sequence[list[Node]]) -> Gradients:
        """Sum dense gradients, each rank one slice of them. `own` has this rank's nodes, and `labels` names all."""
        ranks, first, sizes = self.ranks, parameters[0], [parameter.numel() for parameter in parameters]
        width = -(-sum(sizes) // ranks.size)
        padding = first.new_zeros(width * ranks.size - sum(sizes))

        def sliced(sums: Gradients) -> Tensor:
            """Flatten a node's sums into one slice per rank. A missing one is -0.0, as adding that changes no bit."""
            pairs = zip(sums, sizes, strict=True)
            flat = [first.new_full([size], -0.0) if one is None else one.reshape(-1) for one, size in pairs]
            return torch.cat([*flat, padding]).view(ranks.size, 1, width)

        slices = list(map(sliced, own)) or [first.new_empty(ranks.size, 0, width)]
        received = ranks.all_to_all(slices[0] if len(slices) == 1 else torch.cat(slices, 1), list(map(len, labels)))
        del slices
        for node, row in zip(itertools.chain(*labels), received, strict=True):
            self._tree.add(node, [row])
        (finished,) = self._tree.total(1)
        assert finished is not None
        flat = ranks.all_gather_tensor(finished).view(-1)[: sum(sizes)].split(sizes)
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


def _like(gradient: Tensor, parameter: Tensor) -> Tensor:
    return (gradient.coalesce() if gradient.is_sparse else gradient).to(parameter.device)


def _mask(indices: Iterable[int]) -> int:
    """Return an integer with these bits set, which is a short way to send a set of indices."""
    return sum(1 << index for index in set(indices))
