"""Drawn configurations end with the same bits wherever they are stopped, and on any ranks."""

import os

import pytest

from tests.configurations import check, draw
from tests.helpers import slow

QUICK_SEEDS = (0, 1, 3, 4, 5, 6, 7, 8, 9)  # Seed 2 is a long one under FSDP2.


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("seed", [seed if seed in QUICK_SEEDS else slow(seed) for seed in range(48)])
def test_a_stopped_run_ends_as_the_unbroken_one(seed):
    check(draw(seed))


@pytest.mark.parametrize(
    ("seed", "unbroken_on", "stopped_on"),
    [
        (0, [1, 2], [3, 1, 4, 2]),
        *(slow(seed, [1, 2], [3, 1, 4, 2]) for seed in range(1, 12)),
        *(slow(seed, [1, 3, 4], [4, 2, 1, 3]) for seed in range(15, 30)),
    ],
    ids=str,
)
def test_a_global_batch_size_ends_alike_on_any_ranks(seed, unbroken_on, stopped_on):
    check(draw(seed, any_ranks=True), unbroken_on, stopped_on)


@pytest.fixture
def as_on_gpus():
    """With this backend, Lightning and fulmen take the branches that they take for NCCL."""
    os.environ["TEST_BACKEND"] = "cpu:gloo"


@pytest.mark.slow
@pytest.mark.parametrize("number", [0, *map(slow, range(1, 6))])
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_stopped_run_as_on_gpus(strategy, number, as_on_gpus):
    configs = [config for config in map(draw, range(100, 400)) if config["strategy"] == strategy]
    check(configs[number])


@pytest.mark.slow
@pytest.mark.parametrize("seed", [12, slow(13), slow(14)])
def test_any_ranks_as_on_gpus(seed, as_on_gpus):
    check(draw(seed, any_ranks=True), [1], [2, 1, 2, 2])
