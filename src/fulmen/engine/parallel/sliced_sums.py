"""This file finishes a `Tree` of gradients over the ranks, so that each rank adds up only one slice of them.

An all-to-all gives each rank its slice of the others' partial sums, and an all-gather shares the finished slices. With
several machines that happens within each machine first, so that little more than one gradient leaves it.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fulmen._support.ranks import Ranks
from fulmen.engine.parallel.tree import Node, Tree


class Stage(NamedTuple):
    """`Stage` holds one round of exchanges, in which the ranks of each team talk only to each other."""

    teams: list[list[int]]
    group: dist.ProcessGroup | None = None  # That of this rank's team. None if one team has all ranks.


def in_one_stage(ranks: Ranks) -> list[Stage]:
    return [Stage([list(range(ranks.size))])]


def stages_for(ranks: Ranks, per_machine: int) -> list[Stage]:
    """Return the stages for machines with this many ranks each. All ranks must call this."""
    if not 1 < per_machine < ranks.size:
        return in_one_stage(ranks)
    return _two_stages(dist.group.WORLD, per_machine)


@functools.lru_cache(maxsize=1)  # Each group takes memory on the device for as long as the process lives.
def _two_stages(world: dist.ProcessGroup, per_machine: int) -> list[Stage]:
    within = [list(range(first, first + per_machine)) for first in range(0, world.size(), per_machine)]
    across = [list(range(first, world.size(), per_machine)) for first in range(per_machine)]
    return [Stage(teams, dist.new_subgroups_by_enumeration(teams)[0]) for teams in (within, across)]


def add_up(rows: Tensor, labels: Sequence[list[Node]], leaves: int, ranks: Ranks, stages: Sequence[Stage]) -> Tensor:
    """Return the tree's sum on every rank.

    Args:
        rows: This rank's partial sums, flat. Their length must be a multiple of the number of ranks.
        labels: The nodes that each rank has, in the order of its rows.
        leaves: The size of the tree.
        ranks: All of them must call this.
        stages: From `stages_for`.
    """
    stage, *later = stages
    team = next(team for team in stage.teams if ranks.own in team)
    slices = rows.view(len(rows), len(team), rows.shape[1] // len(team)).transpose(0, 1).contiguous()
    received = ranks.all_to_all(slices, [len(labels[rank]) for rank in team], stage.group)
    del slices
    tree = Tree(leaves)
    for node, row in zip(itertools.chain(*(labels[rank] for rank in team)), received, strict=True):
        tree.add(node, [row])
    if later:
        partial = torch.stack([row for (row,) in tree.nodes.values() if row is not None]) if tree.nodes else received
        finished = add_up(partial, _labels_after(stage, labels, leaves), leaves, ranks, later)
    else:
        (finished,) = tree.total(1)  # type: ignore[assignment]
    return ranks.all_gather_tensor(finished, stage.group).view(-1)


def _labels_after(stage: Stage, labels: Sequence[list[Node]], leaves: int) -> list[list[Node]]:
    """Work out which nodes each rank has once every team has added up what it can."""
    after: dict[int, list[Node]] = {}
    for team in stage.teams:
        tree = Tree(leaves)
        for node in itertools.chain(*(labels[rank] for rank in team)):
            tree.add(node, [])
        after |= {rank: list(tree.nodes) for rank in team}
    return [after[rank] for rank in range(len(labels))]
