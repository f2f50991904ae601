"""This file adds up the passes' gradients as the leaves of a binary tree, which fixes the order of the additions."""

from typing import NamedTuple

import torch
from torch import Tensor

Gradients = list[Tensor | None]  # By parameter.


class Node(NamedTuple):
    """`Node` names the sum of the `2**level` passes that begin at pass `number * 2**level`."""

    source: int  # Each source of gradients has a tree of its own.
    level: int
    number: int

    def parent(self) -> "Node":
        return Node(self.source, self.level + 1, self.number // 2)


def added(first: Gradients, second: Gradients) -> Gradients:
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
    """`Tree` adds up the passes' gradients pairwise, in an order that only their numbers decide."""

    def __init__(self, leaves: int) -> None:
        self.leaves = leaves
        self.nodes: dict[Node, Gradients] = {}

    def add(self, node: Node, gradients: Gradients) -> None:
        """Add a node's gradients. Nodes may come in any order, and siblings are summed as soon as both are there."""
        while 2**node.level < self.leaves:
            sibling = node._replace(number=node.number ^ 1)
            if sibling in self.nodes:
                gradients = added(self.nodes.pop(sibling), gradients)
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
            found = added(found, self.nodes.pop(root))
        return found
