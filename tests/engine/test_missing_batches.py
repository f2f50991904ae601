"""A batch for which `collate_fn` returns None adds nothing to its update."""

import pytest
from torch.utils.data import DataLoader, default_collate

import fulmen
from tests.helpers import assert_same, batches, classifier, classify, mlp, sgd, train_by_hand, trainer
from tests.processes import flags_for, on_kept_ranks, rank, whole_weights


def collate(samples):
    return None if any(sample is None for sample in samples) else default_collate(samples)


def forward(self, batch, stage):
    return {"loss": None} if batch is None else classify(self, batch, stage)


def samples_of(data, missing):
    """The samples of these batches, with an unreadable one in batch number `missing`."""
    samples = [sample for batch in data for sample in zip(*batch, strict=True)]
    if missing is not None:
        samples[4 * missing + 1] = None
    return samples


def windows_of(data, size, missing):
    numbers = range(len(data))
    return [[data[number] for number in numbers[at : at + size] if number != missing] for at in numbers[::size]]


@pytest.mark.parametrize("kind", ["DataModule", "plain loader"])
@pytest.mark.parametrize("missing", [0, 1, 2, 4], ids=["first", "middle", "last of a window", "last of the epoch"])
def test_with_accumulation(missing, kind):
    data, module = batches([4] * 5), classifier(forward=forward, optim=sgd())
    loader_type = fulmen.DataModule if kind == "DataModule" else DataLoader
    run = trainer(max_epochs=2, accumulate_grad_batches=3)
    run.fit(module, loader_type(samples_of(data, missing), batch_size=4, shuffle=False, collate_fn=collate))
    assert_same(module.net, train_by_hand(mlp(), windows_of(data, 3, missing) * 2))
    assert run.global_step == 4


def train_on_a_rank(strategy, accumulation, missing):
    samples = samples_of(batches([4] * 4, seed=rank()), missing if rank() else None)
    module, data = classifier(forward=forward, optim=sgd()), DataLoader(samples, 4, collate_fn=collate)
    trainer(max_epochs=1, accumulate_grad_batches=accumulation, **flags_for(strategy)).fit(module, data)
    return whole_weights(module.net)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(("accumulation", "missing"), [(1, 1), (2, 2), (2, 1)])
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_on_one_of_two_ranks(strategy, accumulation, missing):
    first = windows_of(batches([4] * 4, seed=0), accumulation, None)
    second = windows_of(batches([4] * 4, seed=1), accumulation, missing)
    expected = train_by_hand(mlp(), [ours + theirs for ours, theirs in zip(first, second, strict=True)])
    for weights in on_kept_ranks(train_on_a_rank, strategy, accumulation, missing, timeout=40):
        assert_same(weights, expected)


def train_with_a_global_batch_size(ranks, missing):
    module, samples = classifier(forward=forward, optim=sgd()), samples_of(batches([4] * 6), missing)
    data = fulmen.DataModule(samples, batch_size=4, global_batch_size=12, shuffle=False, collate_fn=collate)
    trainer(max_epochs=1, devices=ranks, deterministic=True).fit(module, data)
    return module.net.state_dict()


@pytest.mark.parametrize("missing", [1, 2, 3])
def test_under_a_global_batch_size(missing):
    alone = train_with_a_global_batch_size(1, missing)
    assert_same(alone, train_by_hand(mlp(), windows_of(batches([4] * 6), 3, missing)))
    assert_same(on_kept_ranks(train_with_a_global_batch_size, 2, missing, timeout=40), [alone] * 2, exactly=True)
