import itertools
import pydoc_data.topics
import random
import re
import tracemalloc

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, WeightedRandomSampler

import fulmen
from tests.data.runs import batches_of, check_positions, check_resumes, flat, forward, run, samples_of
from tests.data.test_coverage import seen_in
from tests.helpers import Rates, Stream, slow, trainer
from tests.processes import on_ranks

SAMPLES = range(21)


class CountsItsEpochs:
    def __init__(self):
        self.chance = random.Random(0)

    def __len__(self):
        return len(SAMPLES)

    def __iter__(self):
        return iter(self.chance.sample(SAMPLES, len(SAMPLES)))


class Endless:
    def __iter__(self):
        return (np.random.randint(21) for _ in itertools.count())


KINDS = {
    "random": lambda: {"sampler": RandomSampler(SAMPLES)},
    "own generator": lambda: {"sampler": RandomSampler(SAMPLES, generator=torch.Generator().manual_seed(1))},
    "stateful": lambda: {"sampler": CountsItsEpochs()},
    "batches": lambda: {"batch_sampler": BatchSampler(RandomSampler(SAMPLES), 5, False)},
    "tokens": lambda: {"batch_sampler": fulmen.TokenBatches([1 + n % 3 for n in SAMPLES], 9)},
    "weighted": lambda: {"sampler": WeightedRandomSampler([0, 1, 2] * 7, 21)},
    "steps": lambda: {"sampler": RandomSampler(SAMPLES), "steps_per_epoch": 4},
    "endless": lambda: {"sampler": Endless(), "steps_per_epoch": 5},
}
ONCE_EACH = list(KINDS)[:5]


def data(kind, batch_size=4, **options):
    return fulmen.DataModule(SAMPLES, batch_size=batch_size, seed=1, **KINDS[kind](), **options)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("kind", KINDS)
def test_resumes_anywhere_and_ignores_workers(kind, said):
    epochs = check_positions(lambda: data(kind))
    assert epochs[0] != epochs[1] and said["WARNING"] == []
    assert samples_of(data(kind, num_workers=2)) == epochs
    if kind in ONCE_EACH:
        assert sorted(flat(epochs[0])) == sorted(flat(epochs[1])) == list(SAMPLES)
    if kind == "weighted":
        assert all(sample % 3 for sample in flat(epochs))


def on_two_ranks(kinds, stops):
    return {kind: check_resumes(lambda kind=kind: data(kind, 2), stops, ranks=2) for kind in kinds}


@pytest.mark.parametrize(("kinds", "stops"), [(["stateful", "tokens"], [3]), slow([*KINDS], [2, 3])])
def test_two_ranks_share_the_order_of_one(kinds, stops):
    first, second = on_ranks(on_two_ranks, kinds, stops)
    for kind in kinds:
        together = list(zip(batches_of(first[kind]), batches_of(second[kind]), strict=True))
        assert flat(together) == flat(samples_of(data(kind))), kind


def test_a_resume_reads_no_skipped_sample():
    class Counting(list):
        def __getitem__(self, index):
            reads.append(index)
            return index

    reads, dataset = [], Counting(SAMPLES)
    run(fulmen.DataModule(dataset, batch_size=4, sampler=RandomSampler(SAMPLES)), save_at=4, epochs=1)
    reads.clear()
    rest, _ = run(fulmen.DataModule(dataset, batch_size=4, sampler=RandomSampler(SAMPLES)), resume=True, epochs=1)
    assert reads == flat(rest) and len(reads) == 5


def test_a_long_sampler_is_drawn_only_as_far_as_it_is_used():
    sampler = RandomSampler(SAMPLES, replacement=True, num_samples=20_000_000)
    tracemalloc.start()
    epochs = samples_of(fulmen.DataModule(SAMPLES, batch_size=4, sampler=sampler, steps_per_epoch=2))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(flat(epochs)) == 16 and peak < 10**6


def test_a_sampler_that_is_new_to_a_run_starts_at_its_beginning(said):
    run(fulmen.DataModule(SAMPLES, batch_size=7), save_at=3)
    epochs, _ = run(fulmen.DataModule(SAMPLES, batch_size=7, sampler=SAMPLES), resume=True)
    assert flat(epochs) == list(SAMPLES)
    assert "had indexed data and now has a sampler" in said["WARNING"][0]


def test_fit_refuses_another_kind_of_data_unless_it_is_told_to_go_on(said):
    def fit(steps, train=SAMPLES, **options):
        return seen_in("run", fulmen.DataModule(train, batch_size=7, shuffle=False), max_steps=steps, **options)

    fit(1)
    assert fit(2) == list(SAMPLES[7:14])
    with pytest.raises(ValueError, match="on_change"):
        fit(3, Stream(SAMPLES))
    assert fit(3, Stream(SAMPLES), on_change="warn") == list(SAMPLES[:7])
    assert ["had indexed data and now has a stream" in text for text in said["WARNING"]] == [True]


def test_token_batches_of_a_real_text():
    """The paragraphs of Python's own help."""
    paragraphs = [text.split() for topic in pydoc_data.topics.topics.values() for text in topic.split("\n\n")]
    lengths = np.array([len(words) for words in paragraphs if 0 < len(words) <= 256])
    sampler = fulmen.TokenBatches(lengths, 1024)
    first, second = list(sampler), list(sampler)
    padded = [len(batch) * lengths[batch].max() for batch in first]
    assert len(first) == len(second) == len(sampler) and max(padded) <= 1024
    assert sorted(flat(first)) == list(range(len(lengths)))
    assert lengths.sum() / sum(padded) > 0.95 and sum(padded) > 0.9 * 1024 * len(first)
    assert len({*map(frozenset, first)} & {*map(frozenset, second)}) < len(first) / 4


def test_a_schedule_ends_with_the_token_batches():
    optim, rates = {"optimizer": {"lr": 1.0}, "scheduler": "LinearLR"}, Rates()
    module = fulmen.Module(forward=forward, net=torch.nn.Linear(1, 4), optim=optim)
    trainer(max_epochs=3, callbacks=[rates]).fit(module, data("tokens"))
    assert rates.seen[0][-1] == pytest.approx(1 / len(rates.seen[0]))


BAD = {
    "cannot go with batch_sampler": lambda: fulmen.DataModule(SAMPLES, sampler=SAMPLES, batch_sampler=[[0]]),
    "sampler: needs a training set with indices": lambda: fulmen.DataModule(Stream([1]), sampler=SAMPLES),
    "batch_sampler: needs a training set with": lambda: fulmen.DataModule(Stream([1]), batch_sampler=[[0]]),
    "one rank's part": lambda: fulmen.DataModule(SAMPLES, sampler=DistributedSampler(SAMPLES, 2, 0)),
    "can be iterated in each epoch": lambda: fulmen.DataModule(SAMPLES, sampler=iter(SAMPLES)),
    "Pass it as batch_sampler": lambda: fulmen.DataModule(SAMPLES, sampler=fulmen.TokenBatches([1] * 21, 2)),
    "'auto' cannot go with a batch_sampler": lambda: data("batches", "auto"),
    "sample 1 has 9 tokens, and max_tokens is 8": lambda: fulmen.TokenBatches([3, 9], 8),
    "one whole number for each sample": lambda: fulmen.TokenBatches([], 8),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input(message):
    with pytest.raises(ValueError, match=re.escape(message)):
        BAD[message]()


@pytest.mark.parametrize("chance", [random.Random, np.random.default_rng, np.random.RandomState])
def test_a_sampler_without_a_length_resumes_with_its_own_generator(chance):
    class Unsized:
        def __init__(self):
            self.chance = chance(0)

        def __iter__(self):
            self.chance.shuffle(order := list(SAMPLES))
            return iter(order)

    first, second = check_positions(lambda: fulmen.DataModule(SAMPLES, sampler=Unsized(), batch_size=4, seed=0))
    assert first != second


def test_a_sampler_may_shrink_when_it_is_told_the_epoch(said):
    class Shrinking(list):
        def set_epoch(self, epoch):
            self[:] = SAMPLES[: 21 - 8 * epoch]

    epochs, _ = run(fulmen.DataModule(SAMPLES, sampler=Shrinking(SAMPLES), batch_size=4))
    assert list(map(flat, epochs)) == [list(range(21)), list(range(13))] and said["WARNING"] == []


def test_lengths_of_other_data_and_a_batch_sampler_of_indices_are_refused():
    with pytest.raises(ValueError, match="it has 20, and train has 21"):
        fulmen.DataModule(SAMPLES, batch_sampler=fulmen.TokenBatches([1] * 20, 4))
    with pytest.raises(ValueError, match="Pass it as sampler"):
        run(fulmen.DataModule(SAMPLES, batch_sampler=RandomSampler(SAMPLES)))


def test_a_hugging_face_dataset_may_be_asked_for_whole_batches():
    import datasets

    rows = datasets.Dataset.from_dict({"id": SAMPLES}).with_format("torch")
    data = fulmen.DataModule(rows, sampler=BatchSampler(SAMPLES, 8, False), batch_size=None)
    assert [batch["id"].tolist() for batch in data.train_dataloader()] == list(BatchSampler(SAMPLES, 8, False))
