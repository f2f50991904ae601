"""However a batch is fetched, it has what seeding every generator before each sample gives."""

import collections
import hashlib
import random
import tracemalloc

import datasets
import numpy as np
import pytest
import torch
from scipy import stats
from torch.utils.data import Dataset, Subset, TensorDataset, default_collate

import fulmen
from fulmen.data.order import permuted
from tests.run import sweeps

SIZE = 160


def seed_of(*parts):
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest())


def seed(*parts):
    value = seed_of(*parts)
    torch.default_generator.manual_seed(value)
    random.seed(value)
    np.random.seed(value >> 32 ^ value & 0xFFFFFFFF)


def one_by_one(dataset, collate):
    """The documented order and seeds of version 0.1.0."""
    own = seed_of(7, "train")
    order = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(seed_of(own, "order", 0))).tolist()
    for first in range(0, len(dataset), 16):
        samples = []
        for place, index in enumerate(order[first : first + 16], first):
            seed(own, place)
            if isinstance(dataset, WithOwnGenerator):
                dataset.own = np.random.default_rng(seed_of("own generator", own, place, 0))
            samples.append(dataset[index])
        seed(own, "collate", first)
        yield (collate or default_collate)(samples)


class Drawing(Dataset):
    def __init__(self, draw, every=1):
        self.draw, self.every = draw, every

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return index, float(self.draw()) if index % self.every == 7 % self.every else 0.0


class WithOwnGenerator(Drawing):
    def __init__(self):
        super().__init__(random.random, every=SIZE // 2)
        self.own = np.random.default_rng(0)

    def __getitem__(self, index):
        return *super().__getitem__(index), self.own.random()


class WrongInBatches(Drawing):
    def __getitems__(self, indices):
        return [(index, -1.0) for index in indices]


def forked():
    with torch.random.fork_rng():
        return torch.rand(())


def put_back():
    state = random.getstate()
    value = random.random()
    random.setstate(state)
    return value


def put_back_in_numpy():
    state = np.random.get_state()
    value = np.random.rand()
    np.random.set_state(state)
    return value


def table(**columns):
    numbers = np.arange(SIZE)
    return datasets.Dataset.from_dict({"x": np.stack([numbers / 3] * 3, 1), "y": numbers, **columns})


def pad_to_longest(batch):
    return {"y": [[0] * max(batch["y"]) for _ in batch["y"]]}


def listed(samples):
    return samples


DRAWS = {"torch": lambda: torch.rand(()), "python": random.random, "numpy": np.random.randn}
FIXED, ARRAY = datasets.List(datasets.Value("float16"), 3), datasets.Array2D((2, 3), "float32")
RAGGED = [[1] * (n % 3) for n in range(SIZE)]
DATA = {
    **{name: (lambda draw=draw: Drawing(draw), None) for name, draw in DRAWS.items()},
    **{f"{name} at times": (lambda draw=draw: Drawing(draw, every=SIZE // 2), None) for name, draw in DRAWS.items()},
    "forked": (lambda: Drawing(forked), None),
    "initial seed": (lambda: Drawing(lambda: torch.initial_seed() % 1000), None),
    "put back": (lambda: Drawing(put_back), None),
    "put back in numpy": (lambda: Drawing(put_back_in_numpy), None),
    "own generator": (WithOwnGenerator, None),
    "getitems": (lambda: WrongInBatches(float), None),
    "random collate": (lambda: Drawing(float), lambda samples: random.sample(samples, 3)),
    "subset": (lambda: Subset(Subset(TensorDataset(torch.arange(SIZE)), torch.arange(3, 150)), range(9, 99)), None),
    "arrow": (lambda: table().with_format("torch"), None),
    "arrow, nested": (lambda: table(z=np.ones((SIZE, 2, 3), np.uint8), flag=[True] * SIZE).with_format("torch"), None),
    "arrow, fixed": (lambda: table().cast_column("x", FIXED).with_format("torch"), None),
    "arrow, arrays": (lambda: table(z=np.ones((SIZE, 2, 3))).cast_column("z", ARRAY).with_format("torch"), None),
    "arrow, dtype": (lambda: table().with_format("torch", dtype=torch.float64), None),
    "arrow, numpy": (lambda: table().with_format("numpy"), None),
    "arrow, python": (table, None),
    "arrow, selected": (lambda: Subset(table().shuffle(0).with_format("torch", ["y"]), range(5, 99)), None),
    "arrow, texts": (lambda: table(id=list(map(str, range(SIZE)))).with_format("torch"), None),
    "arrow, ragged": (lambda: table(ids=RAGGED).with_format("torch"), listed),
    "arrow, missing": (lambda: table(z=[None, *range(SIZE - 1)]).with_format("torch"), listed),
    "arrow, missing inside": (lambda: table(z=[[None]] + [[1]] * (SIZE - 1)).with_format("torch"), listed),
    "arrow, missing elsewhere": (lambda: table(z=[None, *range(SIZE - 1)]).with_format("torch", ["y"], True), listed),
    "arrow, transform": (lambda: table().with_transform(pad_to_longest), listed),
}


def described(value):
    if isinstance(value, dict | list | tuple):
        return type(value), [described(one) for one in (value.items() if isinstance(value, dict) else value)]
    return type(value), getattr(value, "dtype", None), repr(value.tolist() if hasattr(value, "tolist") else value)


@pytest.mark.parametrize("name", DATA)
def test_samples_order_and_draws_are_those_of_fetching_one_by_one(name, said):
    make, collate = DATA[name]
    found = fulmen.DataModule(make(), batch_size=16, seed=7, collate_fn=collate).train_dataloader()
    assert described(list(found)) == described(list(one_by_one(make(), collate)))
    assert said["WARNING"] == []
    assert any("seed_samples=False" in text for text in said["INFO"]) == (
        name in ("getitems", "arrow, missing", "arrow, missing inside", "arrow, transform")
    )


@pytest.mark.parametrize("draw", DRAWS.values())
def test_a_first_draw_late_in_the_run_has_its_own_seed(draw):
    last = int(list(one_by_one(Drawing(float), None))[-1][0][3])

    class Late(Drawing):
        def __getitem__(self, index):
            return float(draw()) if index == last else 0.0

    found = fulmen.DataModule(Late(None), batch_size=16, seed=7).train_dataloader()
    assert described(list(found)) == described(list(one_by_one(Late(None), None)))


def test_a_dataset_that_draws_nothing_is_read_once_and_seeded_per_batch(monkeypatch):
    reads, seeds, seed_python = collections.Counter(), [], random.seed
    monkeypatch.setattr(random, "seed", lambda value: seeds.append(value) or seed_python(value))

    class Counting(Dataset):
        def __len__(self):
            return 6400

        def __getitem__(self, index):
            reads[index] += 1
            return index

    list(fulmen.DataModule(Counting(), batch_size=128).train_dataloader())
    assert (set(reads.values()), len(reads)) == ({1}, 6400)
    assert len(seeds) < 640


def test_a_billion_samples_take_no_memory():
    tracemalloc.start()
    batch = next(iter(fulmen.DataModule(range(10**9), batch_size=64).train_dataloader()))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 10**6 and len(batch.unique()) == 64 and batch.max() > 10**8


@pytest.mark.slow
def test_a_run_that_has_begun_keeps_its_stored_order():
    size, own = 10**7 + 1, seed_of(7, "train")
    loader = fulmen.DataModule(range(size), batch_size=4, seed=7).train_dataloader()
    position = {"kind": "indexed data", "samples": 8, "batches": 2, "global_size": 4, "sample_count": size}
    batch = next(loader.read(0, position, is_mid_epoch=True))
    expected = torch.randperm(size, generator=torch.Generator().manual_seed(seed_of(own, "order", 0)))
    assert batch.data.tolist() == expected[8:12].tolist()
    assert batch.position == position | {"samples": 12, "batches": 3}


@pytest.mark.parametrize("size", [1, 2, 3, 17, 1000, 1025])
def test_a_computed_order_has_every_index_once(size):
    assert sorted(permuted(range(size), size, 5)) == list(range(size))


def test_a_computed_order_looks_random():
    size, count = 10**7 + 19, 200_000
    first, second = (np.array(permuted(range(count), size, key)) / size for key in (1, 2))
    side = 3163  # Of the square that it works on: neighbours there must be unrelated too.
    for one, other in ((first[:-1:2], first[1::2]), (first, second), (first[:-side], first[side:])):
        cells = np.histogram2d(one, other, bins=20, range=[[0, 1]] * 2)[0]
        assert stats.chisquare(cells.flatten()).pvalue > 1e-3
    assert stats.chisquare(np.bincount((first * size).round().astype(int) % 64)).pvalue > 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize("train", [Drawing(float), fulmen.Shards([5, 6], range)], ids=["indexed", "shards"])
def test_batches_are_pinned_without_workers(train):
    data = fulmen.DataModule(train, collate_fn=torch.tensor)
    data.trainer = fulmen.create_trainer("run", accelerator="cuda", devices=1)
    assert next(iter(data.train_dataloader())).is_pinned()


@pytest.mark.parametrize("seed_samples", [True, False])
def test_a_resume_without_seeded_samples_says_that_draws_may_differ(seed_samples, said):
    for epochs, times in ((1, 0), (2, not seed_samples)):
        sweeps.fit(on=sweeps.data(seed_samples=seed_samples), max_epochs=epochs)
        assert sum("may differ from an unbroken one" in text for text in said["INFO"]) == times
