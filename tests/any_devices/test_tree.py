"""The fixed order of sums, and what it costs."""

import functools
import math
import random

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import TensorDataset

import fulmen
from fulmen.engine.parallel.tree import Node, Tree
from tests.helpers import batches, classifier, trainer
from tests.processes import on_ranks


def pairwise(values):
    """The largest power of two comes first."""
    if len(values) == 1:
        return values[0]
    half = 2 ** (math.ceil(math.log2(len(values))) - 1)
    return pairwise(values[:half]) + pairwise(values[half:])


@pytest.mark.parametrize("count", [1, 2, 3, 5, 6, 7, 12, 13, 64, 100])
def test_any_order_of_arrival_gives_the_pairwise_sum(count):
    values = list(torch.randn(count, 50))
    for seed in range(3):
        tree = Tree(count)
        for number in random.Random(seed).sample(range(count), count):
            tree.add(Node(0, 0, number), [values[number].clone()])
        assert torch.equal(tree.total(1)[0], pairwise(values))


def test_the_sums_that_wait_grow_with_the_logarithm():
    for start, count in [(0, 64), (1, 64), (37, 200), (255, 2)]:
        tree = Tree(512)
        for number in range(start, start + count):
            tree.add(Node(0, 0, number), [torch.zeros(1)])
            assert len(tree.nodes) <= 2 * math.log2(count)


def gradient_traffic(passes):
    """The floats that this rank gives to each collective during training."""
    sent = []

    def spy(name, original, *args, **options):
        tensor = args[name in ("all_to_all_single", "all_gather")]
        sent.extend([(name, tensor.numel())] * tensor.is_floating_point())
        return original(*args, **options)

    for name in ("all_to_all_single", "all_gather", "all_reduce", "broadcast"):
        setattr(dist, name, functools.partial(spy, name, getattr(dist, name)))
    data = fulmen.DataModule(TensorDataset(*batches([99])[0]), batch_size=2, global_batch_size=2 * passes)
    trainer(max_steps=3, devices=2, deterministic=True).fit(classifier(), data)
    return sent


@pytest.mark.parametrize(("passes", "sums"), [(8, [1, 1]), (6, [2, 2]), (1, [1, 0])])
def test_gradients_are_exchanged_once_per_update(passes, sums):
    size = 52  # The MLP's 51 weights, padded for two ranks.
    for found, count in zip(on_ranks(gradient_traffic, passes), sums, strict=True):
        assert found == [("all_to_all_single", count * size), ("all_gather", size // 2)] * 3
