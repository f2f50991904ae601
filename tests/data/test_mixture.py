import itertools
import multiprocessing
import random
import re

import pytest
import torch

import fulmen
from tests.data.runs import batches_of, check_positions, check_resumes, flat, run, samples_of
from tests.helpers import Stream
from tests.processes import on_ranks

WEIGHTS = {"a": 5, "b": "2", "c": 1, "unused": 0}
SHARES = [5 / 8, 2 / 8, 1 / 8, 0]
A, B, C, UNUSED = (list(range(1000 * number, 1000 * number + size)) for number, size in enumerate([12, 6, 3, 2]))
KINDS = {
    "indexed": lambda: (A, B),
    "stream": lambda: (A, Stream(B)),
    "shards": lambda: (fulmen.Shards([A[:5], [], A[5:9], A[9:]], iter, shuffle_buffer=3), Stream(B)),
}


def data(kind, weights=WEIGHTS, **options):
    mixture = fulmen.Mixture(dict(zip(WEIGHTS, [*KINDS[kind](), C, UNUSED], strict=True)), weights=weights)
    steps = None if kind == "indexed" else 6
    return fulmen.DataModule(mixture, **{"batch_size": 4, "seed": 1, "steps_per_epoch": steps, **options})


def assert_shares(samples, shares=SHARES):
    for source, share in enumerate(shares):
        counts = itertools.accumulate(sample // 1000 == source for sample in samples)
        assert all(abs(count - share * total) < 1 for total, count in enumerate(counts, 1))


@pytest.mark.parametrize("seed", range(20))
def test_every_stretch_from_the_start_holds_each_share(seed):
    chance = random.Random(seed)
    weights = [chance.choice([1, 1, chance.random(), chance.random() ** 6]) for _ in range(chance.randint(1, 9))]
    mixture = fulmen.Mixture({n: Stream([1000 * n]) for n in range(len(weights))}, dict(enumerate(weights)))
    assert_shares(list(itertools.islice(mixture, 300)), [weight / sum(weights) for weight in weights])


@pytest.mark.parametrize("kind", ["indexed", "stream"])
def test_shares_and_passes_run_on_across_epochs(kind):
    epochs = samples_of(data(kind), epochs=4)
    assert {len(flat(epoch)) for epoch in epochs} == {23 if kind == "indexed" else 24}
    assert_shares(samples := flat(epochs))
    for source in (A, B, C):
        own = [sample for sample in samples if sample in source]
        passes = [own[start : start + len(source)] for start in range(0, len(own) - len(source) + 1, len(source))]
        assert all(sorted(one) == source for one in passes) and (source is not A or passes[0] != passes[1])


def test_with_shards_they_hold_in_each_lane():
    batches = batches_of(samples_of(data("shards", steps_per_epoch=24)))
    for lane in range(4):
        assert_shares(samples := flat(batches[lane::4]))
        assert sorted([sample for sample in samples if sample in A][: len(A)]) == A


@pytest.mark.parametrize("kind", KINDS)
def test_resumes_anywhere_and_ignores_workers(kind):
    epochs = check_positions(lambda: data(kind))
    assert samples_of(data(kind, num_workers=2)) == epochs


def on_two_ranks():
    return {kind: check_resumes(lambda kind=kind: data(kind, batch_size=2), [2], ranks=2) for kind in KINDS}


def test_two_ranks():
    first, second = on_ranks(on_two_ranks)
    for kind in ("indexed", "stream"):
        together = list(zip(batches_of(first[kind]), batches_of(second[kind]), strict=True))
        assert flat(together) == flat(samples_of(data(kind)))
    assert set(flat([first["shards"], second["shards"]])) >= {*A, *B}


def test_new_weights_hold_from_the_resume_on_and_sources_keep_their_places():
    whole, _ = run(data("indexed"), save_at=2)
    rest, _ = run(data("indexed", {"a": 1, "b": 1, "c": 0, "unused": 0}), resume=True)
    assert_shares(flat(rest), [0.5, 0.5, 0, 0])
    assert sorted([sample for sample in flat([whole[0][:2], rest]) if sample in A][: len(A)]) == A


BAD = {
    "Mixture.weights.b: must be at least 0": lambda: data("indexed", WEIGHTS | {"b": -1}),
    "they add up to 0": lambda: data("indexed", dict.fromkeys(WEIGHTS, 0)),
    "Mixture.weights.unsed: unknown source. Did you mean 'unused'?": lambda: data("indexed", WEIGHTS | {"unsed": 1}),
    "b, c, unused has none": lambda: data("indexed", {"a": 1}),
    "Mixture.a: the dataset is empty": lambda: fulmen.Mixture({"a": []}, {"a": 1}),
    "so it needs one": lambda: data("stream", steps_per_epoch=None),
    "Pass its sources as a dict": lambda: fulmen.DataModule(A, fulmen.Mixture({"a": A}, {"a": 1})),
    "Mixture.rare: it has no sample": lambda: run(
        fulmen.DataModule(fulmen.Mixture({"a": A, "rare": Stream([])}, {"a": 1, "rare": 1e-6}), steps_per_epoch=1)
    ),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input(message):
    with pytest.raises(ValueError, match=re.escape(message)):
        BAD[message]()


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("other", "form"),
    [({"ids": [1, 2]}, "{ids: list[2]}"), ((torch.ones(3), 1), "(Tensor[3], int)"), (torch.ones(3), "Tensor[3]")],
)
def test_samples_that_cannot_be_joined_are_described(other, form, workers):
    mixture = fulmen.Mixture({"a": [torch.ones(2)] * 4, "b": [other] * 4}, {"a": 1, "b": 1})
    with pytest.raises(
        (AttributeError, RuntimeError, TypeError), match=re.escape(f"is Tensor[2], and another {form}.")
    ):
        next(iter(fulmen.DataModule(mixture, batch_size=4, num_workers=workers).train_dataloader()))


def with_workers_that_are_not_forked():
    multiprocessing.set_start_method("forkserver", force=True)  # As on macOS, or from Python 3.14: all is pickled.
    kinds = [*(data(kind, num_workers=1) for kind in KINDS), fulmen.DataModule(A, batch_size=4, seed=1, num_workers=1)]
    return [samples_of(one) for one in kinds]


@pytest.mark.slow
def test_workers_need_not_be_forked():
    kinds = [*map(data, KINDS), fulmen.DataModule(A, batch_size=4, seed=1)]
    assert on_ranks(with_workers_that_are_not_forked, ranks=1) == [[samples_of(one) for one in kinds]]
