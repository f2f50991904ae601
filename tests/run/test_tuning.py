import copy
import gc
import os
import time

import pytest
import torch
from torch.utils.data import TensorDataset

import fulmen
from fulmen._support import memory
from tests.helpers import assert_same, batches, classifier, classify, trainer
from tests.processes import flags_for, on_ranks, rank
from tests.run.stops import Augmented, fit_in, noisy_module


def cramped(self, batch, stage):
    if len(batch[0]) > self.room:
        raise torch.OutOfMemoryError("out of memory")
    return classify(self, batch, stage)


@pytest.fixture(autouse=True)
def cheap_collections():
    """The search collects garbage after each trial, which would walk all that other tests have imported."""
    gc.freeze()
    yield
    gc.unfreeze()


def dataset(size):
    return TensorDataset(*batches([size])[0])


@pytest.mark.parametrize("room", [1, 2, 3, 7, 333])
def test_the_largest_that_fits_less_at_most_a_quarter(room, said):
    found = fulmen.find_batch_size(classifier(forward=cramped, room=room), dataset(100_000))
    assert 0.75 * room <= found <= room
    assert "out of memory" in said["INFO"][0]


@pytest.mark.parametrize(
    ("size", "keywords", "expected"),
    [(100_000, {"max_batch_size": 48}, 48), (4000, {}, 40), (7, {}, 1)],
)
def test_caps(size, keywords, expected):
    assert fulmen.find_batch_size(classifier(), dataset(size), **keywords) == expected
    assert fulmen.find_batch_size(classifier(), dataset(4000), trainer=trainer(accumulate_grad_batches=4)) == 10


def test_on_the_cpu_no_trial_exceeds_the_free_memory(monkeypatch):
    def greedy(self, batch, stage):
        needs.append(torch.ones(len(batch[0]), 2**18).nbytes)  # 1 MB a sample.
        return classify(self, batch, stage)

    needs = []
    monkeypatch.setattr(memory, "free_host_bytes", lambda: 100 * 2**20)
    assert 40 < fulmen.find_batch_size(classifier(forward=greedy), dataset(100_000)) < 100
    assert max(needs) <= 100 * 2**20


def test_a_tuned_run_equals_one_given_the_size_and_keeps_it_on_resume(said):
    def run(name, batch_size, room, steps):
        data = fulmen.DataModule(Augmented(4000), Augmented(5), batch_size=batch_size)
        module, _ = fit_in(
            name, lambda: [data], noisy_module(forward=cramped, room=room), max_steps=steps, on_change="warn"
        )
        return module, data.batch_size

    tuned, size = run("tuned", "auto", 20, 3)
    assert_same(tuned, run("given", size, 20, 3)[0], exactly=True)
    assert run("tuned", "auto", 100, 4)[1] == size == 16


def test_the_module_is_left_as_it_was():
    module = noisy_module().eval()
    before, random_state = copy.deepcopy(module), torch.get_rng_state()
    fulmen.find_batch_size(module, Augmented(900))
    assert_same(module, before, exactly=True)
    assert torch.equal(torch.get_rng_state(), random_state) and not module.training
    assert all(parameter.grad is None for parameter in module.parameters())


def tune_on_a_rank():
    data = fulmen.DataModule(dataset(100_000), batch_size="auto")
    trainer(max_steps=2, **flags_for("ddp")).fit(classifier(forward=cramped, room=10 if rank() else 40), data)
    return data.batch_size


def test_ranks_take_the_smallest():
    assert on_ranks(tune_on_a_rank) == [8, 8]


class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 1000

    def __getitem__(self, index):
        time.sleep(0.02)
        return index


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="the cores are set through Linux's call")
@pytest.mark.slow
def test_workers_are_used_where_they_help_and_stay_within_the_cores(monkeypatch, said):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(4)))
    assert fulmen.find_num_workers(Slow(), batch_size=4, ranks_per_node=2, seconds=6) == 2
    assert "samples a second" in said["INFO"][0]


def test_auto_workers_become_a_number():
    data = fulmen.DataModule(dataset(64), num_workers="auto")
    trainer(max_steps=1).fit(classifier(), data)
    assert data.num_workers == 0


def test_the_trial_passes_a_closure_as_training_does():
    class OtherName(torch.optim.SGD):
        def step(self, evaluate):
            return super().step(evaluate)

    module = classifier(forward=cramped, room=7, optim={"optimizer": lambda p: OtherName(p, 0.1), "closure": True})
    assert 5 <= fulmen.find_batch_size(module, dataset(1000)) <= 7
