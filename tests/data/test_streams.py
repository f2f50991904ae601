"""Streams that every rank would train on, that no seed repeats, or that have a state of another form."""

import random
import time

import pytest
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.utils.data import DataLoader, IterableDataset

import fulmen
from tests.data.runs import check_resumes, flat, run
from tests.data.test_coverage import seen_in
from tests.helpers import Stream, loader, trainer
from tests.processes import flags_for, on_kept_ranks, on_ranks, rank


class Drawn(IterableDataset):
    def __iter__(self):
        return iter(torch.rand(8))


class Batches:
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


PLAIN = {
    "stream": lambda: DataLoader(Stream(range(8)), 2),
    "stream, workers": lambda: DataLoader(Stream(range(8)), 2, num_workers=1),
    "batches": lambda: Batches(torch.arange(8).split(2)),
    "one batch": lambda: Batches([torch.arange(8)]),
    "one of two": lambda: {"a": DataLoader(range(16), 2), "b": DataLoader(Stream(range(8)), 2)},
    "sharded": lambda: DataLoader(Stream(range(rank(), 16, 2)), 2),
    "sharded, same start": lambda: DataLoader(Stream([0, 1, *range(rank(), 12, 2)]), 2),
    "sharded by folder": lambda: DataLoader(Stream([f"part-{rank()}/{number}.jpg" for number in range(8)]), 2),
    "drawn": lambda: DataLoader(Drawn(), 2),
    "steps": lambda: range(4),
    "zeros": lambda: Batches([torch.zeros(2)] * 4),
    "indexed": lambda: loader([torch.arange(2)] * 8),
}
REFUSED = ("stream", "stream, workers", "batches", "one batch", "one of two")


def steps_or_error(name, use_distributed_sampler=True):
    module = fulmen.Module(
        forward=lambda self, batch, stage: {"loss": self.net.weight.sum()}, net=torch.nn.Linear(1, 1)
    )
    stock = trainer(
        max_epochs=1, max_steps=9, **flags_for("ddp") | {"use_distributed_sampler": use_distributed_sampler}
    )
    try:
        stock.fit(module, PLAIN[name]())
    except ValueError as error:
        return stock.global_step, "Pass fulmen.DataModule" in str(error)
    return stock.global_step


@pytest.mark.parametrize("name", PLAIN)
def test_only_data_that_all_ranks_would_train_on_is_refused(name):
    assert on_kept_ranks(steps_or_error, name) == [(0, True) if name in REFUSED else 4] * 2


def test_ranks_may_be_given_the_same_batches_on_purpose():
    assert on_kept_ranks(steps_or_error, "stream", False) == [4, 4]


def split_by_tensors():
    strategy = ModelParallelStrategy(1, tensor_parallel_size=2, save_distributed_checkpoint=False)
    module = fulmen.Module(
        forward=lambda self, batch, stage: {"loss": self.net.weight.sum()},
        net=torch.nn.Linear(1, 1),
        parallelize=lambda module, mesh: None,
    )
    (stock := trainer(max_epochs=1, devices=2, strategy=strategy)).fit(module, PLAIN["stream"]())
    return stock.global_step


def test_ranks_under_tensor_parallelism_need_the_same_batches():
    assert on_ranks(split_by_tensors) == [4, 4]


def shuffled(numbers, seed=None):
    return random.Random(seed).sample(numbers, len(numbers))


class ByTheClock(IterableDataset):
    """It shuffles as a WebDataset does that was given no seed."""

    def __init__(self, clock=time.time_ns):
        self.clock = clock

    def __iter__(self):
        return iter(shuffled(range(40), self.clock()))


UNREPEATABLE = {
    "stream": lambda: fulmen.DataModule(ByTheClock(), batch_size=4),
    "stream, worker": lambda: fulmen.DataModule(ByTheClock(), batch_size=4, num_workers=1),
    "plain": lambda: DataLoader(ByTheClock(), 4),
    "shards": lambda: fulmen.DataModule(fulmen.Shards([range(20), range(20, 40)], shuffled), batch_size=4),
    "shards, workers": lambda: fulmen.DataModule(
        fulmen.Shards([range(20), range(20, 40)], shuffled), batch_size=4, num_workers=2
    ),
    "mixture": lambda: fulmen.DataModule(
        fulmen.Mixture({"web": ByTheClock()}, {"web": 1}), batch_size=4, steps_per_epoch=10
    ),
}


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("name", UNREPEATABLE)
def test_a_resume_says_once_that_it_is_not_exact(name, said):
    run(UNREPEATABLE[name](), save_at=3)
    assert said["WARNING"] == []
    run(UNREPEATABLE[name](), resume=True)
    assert ["cannot resume exactly" in text for text in said["WARNING"]] == [True]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("name", ["stream", "plain", "shards"])
def test_fit_says_it_once_too(name, said):
    for steps in (3, 6):
        seen_in("run", UNREPEATABLE[name](), max_steps=steps)
    assert ["whatever the seed" in text for text in said["WARNING"]] == [True]


def test_a_clock_in_whole_seconds_is_not_another_experiment(said):
    for steps in (3, 6):
        time.sleep(1 - time.time() % 1)
        seen_in("run", fulmen.DataModule(ByTheClock(lambda: int(time.time())), batch_size=4), max_steps=steps)
    assert ["whatever the seed" in text for text in said["WARNING"]] == [True]


def test_a_seed_that_was_taken_from_the_clock_once_is_named_as_a_cause():
    seen_in("run", fulmen.DataModule(ByTheClock(lambda: 1), batch_size=4), max_steps=3)
    with pytest.raises(ValueError, match="seeded by the clock"):
        seen_in("run", fulmen.DataModule(ByTheClock(lambda: 2), batch_size=4), max_steps=6)


class ToldItsPlace(IterableDataset):
    """As litData's `StreamingDataset`, it is its own iterator, and its loader must tell `state_dict` the place."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 10

    def __iter__(self):
        self.left = shuffled(range(10), self.epoch)
        return self

    def __next__(self):
        if not self.left:
            self.epoch += 1
            raise StopIteration
        return self.left.pop()

    def state_dict(self, num_samples_yielded, num_workers, batch_size):
        return {"num_samples_yielded": num_samples_yielded}

    def load_state_dict(self, state):
        raise AssertionError("Only its own loader may do this.")


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_whose_state_dict_takes_arguments_is_read_again(workers, said):
    epochs = check_resumes(lambda: fulmen.DataModule(ToldItsPlace(), batch_size=4, num_workers=workers), [2, 3, 4])
    assert list(map(flat, epochs)) == [shuffled(range(10), epoch)[::-1] for epoch in range(2)] and not said["WARNING"]
