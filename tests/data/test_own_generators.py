"""Generators that the data holds for itself draw anew in each worker and epoch, and the same after a resume."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import fulmen
from tests.data.runs import batches_of, check_resumes, flat, run, samples_of


class Jitter:
    """As in albumentations, it has a NumPy and a Python generator, which are unseeded by default."""

    def __init__(self):
        self.random_generator, self.py_random = np.random.default_rng(), random.Random()

    def __call__(self, value):
        return value + (self.random_generator.random() + self.py_random.random()) / 2


class Images:
    def __init__(self):
        self.transform = Jitter()

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.transform(index)


class Collator:
    def __init__(self):
        self.generator = torch.Generator()

    def __call__(self, samples):
        return torch.tensor(samples) + torch.rand(len(samples), generator=self.generator, dtype=torch.float64)


class Frames(IterableDataset):
    """Its workers take their parts of one permutation."""

    def __init__(self, transform=float):
        self.order, self.transform = np.random.default_rng(0), transform

    def __iter__(self):
        worker, order = get_worker_info(), self.order.permutation(8).tolist()
        return map(self.transform, order[worker.id :: worker.num_workers] if worker else order)


def shards():
    jitter = Jitter()
    return fulmen.Shards([range(4), range(4, 8)], lambda part: map(jitter, part))


DATA = {
    "plain dataset": lambda: DataLoader(Images(), 2, num_workers=2),
    "plain collator": lambda: DataLoader(range(8), 2, num_workers=2, collate_fn=Collator()),
    "plain stream's collator": lambda: DataLoader(Frames(), 2, num_workers=2, collate_fn=Collator()),
    "dataset": lambda: fulmen.DataModule(Images(), batch_size=2),
    "dataset, workers": lambda: fulmen.DataModule(Images(), batch_size=2, num_workers=2),
    "dataset, unseeded samples": lambda: fulmen.DataModule(Images(), batch_size=2, seed_samples=False),
    "collator": lambda: fulmen.DataModule(range(8), batch_size=2, num_workers=2, collate_fn=Collator()),
    "stream": lambda: fulmen.DataModule(Frames(Jitter()), batch_size=2, num_workers=1),
    "shards": lambda: fulmen.DataModule(shards(), batch_size=2, num_workers=2),
    "mixture": lambda: fulmen.DataModule(
        fulmen.Mixture({"frames": Frames(Jitter())}, {"frames": 1}), batch_size=2, steps_per_epoch=4
    ),
}


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("name", DATA)
def test_draws_are_fresh_and_the_same_after_a_resume(name, said):
    whole, weights = run(DATA[name](), save_at=5, epochs=3)
    assert all(sorted(map(int, flat(epoch))) == list(range(8)) for epoch in whole)
    assert len({round(value % 1, 9) for value in flat(whole)}) == 24
    rest, resumed = run(DATA[name](), resume=True, epochs=3)
    assert batches_of(rest) == batches_of(whole)[5:] and torch.equal(resumed, weights) and said["WARNING"] == []


def test_a_plain_streams_workers_keep_their_one_permutation_and_its_transform_draws_anew():
    first, second = map(flat, check_resumes(lambda: DataLoader(Frames(Jitter()), 2, num_workers=2), [5]))
    assert sorted(map(int, first)) == sorted(map(int, second)) == list(range(8)) and not set(first) & set(second)


def test_the_users_worker_init_fn_has_the_last_word_and_is_put_back():
    def start(_):
        get_worker_info().dataset.transform = float

    loader = DataLoader(Images(), 4, num_workers=1, worker_init_fn=start)
    assert flat(run(loader, epochs=1)[0]) == list(range(8)) and loader.worker_init_fn is start


def test_a_stream_leaves_a_generator_that_others_draw_from_as_it_was():
    frames = Frames()
    first, second = map(flat, samples_of(fulmen.DataModule(frames, batch_size=2, seed=0)))
    assert first != second and frames.order.random() == np.random.default_rng(0).random()


def test_workers_do_not_matter_and_the_generator_is_left_as_it_was():
    images = Images()
    before = images.transform.py_random.getstate()
    found = [samples_of(fulmen.DataModule(images, batch_size=2, num_workers=count, seed=0)) for count in (0, 2)]
    assert found[0] == found[1] and images.transform.py_random.getstate() == before
