"""A dataset that a hook changes between epochs gives its new samples."""

import importlib
import sys
from pathlib import Path

import datasets
import lightning
import pytest
import torch
from torch.utils.data import Dataset, IterableDataset, RandomSampler, Subset, TensorDataset, WeightedRandomSampler

import fulmen
from tests.data.runs import flat, read
from tests.helpers import sgd, trainer

FIRST = list(range(8))


class Shifted(Dataset):
    def __init__(self, size=8):
        self.size, self.shift = size, 0

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return {"n": index + self.shift}


class ShiftedStream(IterableDataset):
    shift = 0

    def __iter__(self):
        return ({"n": index + self.shift} for index in FIRST)

    def read(self, _):
        return iter(self)


def table():
    return datasets.Dataset.from_dict({"n": FIRST}).with_format("torch")


def shift(dataset):
    dataset.shift = 100


# Name: (dataset, change, the samples afterwards)
CHANGES = {
    "attribute": (Shifted, shift, range(100, 108)),
    "indices": (
        lambda: Subset(TensorDataset(torch.arange(20)), FIRST),
        lambda subset: vars(subset).update(indices=range(10, 18)),
        range(10, 18),
    ),
    "in place": (lambda: TensorDataset(torch.arange(8)), lambda rows: rows.tensors[0].add_(100), range(100, 108)),
    "transform": (table, lambda rows: rows.set_transform(lambda got: {"n": [-n for n in got["n"]]}), range(-7, 1)),
    "stream": (ShiftedStream, shift, range(100, 108)),
    "longer": (Shifted, lambda dataset: vars(dataset).update(size=13), range(13)),
    "shorter": (Shifted, lambda dataset: vars(dataset).update(size=3), range(3)),
}


def numbers_in(batch):
    return (batch["n"] if isinstance(batch, dict) else batch[0]).tolist()


def sorted_numbers(batches):
    return sorted(flat([numbers_in(batch) for batch in batches]))


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", CHANGES)
def test_loaders_give_the_new_samples(name, workers):
    make, change, expected = CHANGES[name]
    data = fulmen.DataModule(dataset := make(), dataset, batch_size=4, num_workers=workers)
    train, val = data.train_dataloader(), data.val_dataloader()
    first = list(train.read(0, None, is_mid_epoch=False))
    assert sorted_numbers(batch.data for batch in first) == sorted_numbers(val) == FIRST
    change(dataset)
    second = list(train.read(1, first[-1].position, is_mid_epoch=False))
    assert sorted_numbers(batch.data for batch in second) == sorted_numbers(val) == list(expected)
    assert name == "stream" or len(train) == len(val) == len(second)


@pytest.mark.parametrize("name", ["indices", "longer", "shorter"])
def test_a_run_trains_and_validates_on_the_new_samples(name):
    make, change, expected = CHANGES[name]
    dataset, seen = make(), {}

    def forward(self, batch, stage):
        seen.setdefault((self.current_epoch, stage), []).append(batch)
        return {"loss": self.net(torch.ones(1)).sum()}

    class Change(lightning.Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                change(dataset)

    module = fulmen.Module(forward=forward, net=torch.nn.Linear(1, 1), optim=sgd())
    trainer(max_epochs=2, callbacks=[Change()]).fit(module, fulmen.DataModule(dataset, dataset, batch_size=4))
    for stage in ("fit", "validate"):
        assert (sorted_numbers(seen[0, stage]), sorted_numbers(seen[1, stage])) == (FIRST, list(expected)), stage


ENDLESS = {
    "stream": lambda stream: stream,
    "shards": lambda stream: fulmen.Shards([0], stream.read),
    "mixture": lambda stream: fulmen.Mixture({"only": stream}, {"only": 1}),
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", ENDLESS)
def test_a_stream_that_runs_on_is_changed_at_its_place(kind, workers):
    data = fulmen.DataModule(ENDLESS[kind](stream := ShiftedStream()), batch_size=3, steps_per_epoch=1)
    data.num_workers = workers
    loader = data.train_dataloader()
    assert sorted_numbers(loader) == [0, 1, 2]
    shift(stream)
    assert sorted_numbers(loader) == [103, 104, 105]
    loader.close()


def test_an_unchanged_stream_is_not_opened_again():
    opened = []
    shards = fulmen.Shards([0], lambda shard: opened.append(shard) or range(99))
    epochs = read(fulmen.DataModule(shards, batch_size=2, steps_per_epoch=2), epochs=3)
    assert flat([[batch.data.tolist() for batch in epoch] for epoch in epochs]) == list(range(12)) and opened == [0]


def test_a_sampler_that_runs_on_follows_new_weights_and_a_new_length():
    sampler = WeightedRandomSampler([1, 0], 100)
    loader = fulmen.DataModule(Shifted(2), batch_size=2, steps_per_epoch=1, sampler=sampler).train_dataloader()
    assert sorted_numbers(loader) == [0, 0]
    sampler.weights = sampler.weights.flip(0)
    assert sorted_numbers(loader) == [1, 1]
    dataset = Shifted(99)
    loader = fulmen.DataModule(dataset, batch_size=4, steps_per_epoch=1, sampler=RandomSampler(dataset))
    list(loader := loader.train_dataloader())
    dataset.size = 4
    assert sorted_numbers(loader) == [0, 1, 2, 3]


def test_a_file_that_is_edited_after_its_import_changes_nothing(monkeypatch):
    text = "class Pairs(list):\n    def __getitem__(self, index):\n        return self.{}[index], self.{}[index]\n"
    Path("pairs.py").write_text(text.format("x", "y"))
    monkeypatch.syspath_prepend(Path.cwd())
    dataset = importlib.import_module("pairs").Pairs(FIRST)
    del sys.modules["pairs"]
    dataset.x, dataset.y = torch.zeros(8), torch.ones(8)
    Path("pairs.py").write_text(text.format("y", "x"))
    ((x, y),) = fulmen.DataModule(dataset).train_dataloader()
    assert (x.sum(), y.sum()) == (0, 8)
