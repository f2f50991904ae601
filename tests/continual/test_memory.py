from collections import Counter, OrderedDict, namedtuple

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from fulmen.continual import state as states
from fulmen.continual.memory import Memory
from fulmen.continual.samples import Packer, Unpacked, load_samples, save_samples
from tests.helpers import slow

Pair = namedtuple("Pair", "left right")


def remember(chunks, size, policy, seed=0, between=lambda memory: memory):
    memory, packer = Memory(), Packer()
    for chunk in chunks:
        memory = between(memory.after(chunk, packer, size=size, policy=policy, seed=seed, label_of=None))
    return list(Unpacked(memory.samples, packer))


@pytest.mark.parametrize("runs", [40, slow(300)])
def test_the_reservoir_is_uniform_across_reloads(runs, tmp_path, monkeypatch):
    def reloaded(memory):
        states.commit(tmp_path, states.State({}, [{}], memory), "", tmp_path)
        return states.load(tmp_path).memory

    monkeypatch.setattr(states.files, "sync", lambda path: None)
    kept = [remember([range(3), range(3, 16), range(16, 20)], 5, "reservoir", seed, reloaded) for seed in range(runs)]
    assert all(len(set(samples)) == 5 for samples in kept)
    counts = Counter(sample for samples in kept for sample in samples)
    assert chisquare([counts[sample] for sample in range(20)]).pvalue > 0.01


@pytest.mark.parametrize(
    ("chunks", "expected"),
    [([range(2)], [0, 1]), ([range(5), range(5, 7)], [3, 4, 5, 6]), ([range(2), range(2, 9)], [5, 6, 7, 8])],
)
def test_the_sliding_window_holds_the_latest(chunks, expected):
    assert remember(chunks, 4, "sliding_window") == expected


def test_classes_get_equal_room_and_a_uniform_draw():
    chunks = [
        [(i, 0) for i in range(8)] + [(0, "rare")],
        [(i, 0) for i in range(8, 10)] + [(i, torch.tensor(1)) for i in range(99)],
    ]
    kept = [remember(chunks, 9, "class_balanced", seed) for seed in range(300)]
    assert all(Counter(str(label) for _, label in samples) == {"0": 4, "rare": 1, "tensor(1)": 4} for samples in kept)
    counts = Counter(index for samples in kept for index, label in samples if str(label) == "0")
    assert chisquare([counts[index] for index in range(10)]).pvalue > 0.01


def test_any_nesting_comes_back_as_it_was(tmp_path):
    tensors = [
        torch.randn(3, 4).T[::2],
        torch.tensor(True),
        torch.ones(0, 2),
        torch.ones(2).bfloat16(),
        torch.arange(6)[1::2][:1],
    ]
    sample = {
        "tensors": tensors,
        (1, "a"): Pair(np.arange(6).reshape(2, 3).T, np.float32(1.5)),
        "ordered": OrderedDict(a=1),
        2: (None, 2**70, 0.1, "\udc80é"),
    }
    packer = Packer()
    save_samples([[], [packer.pack(sample)]], tmp_path / "file")
    _, (packed,) = load_samples(tmp_path / "file")
    assert repr(packer.unpack(packed)) == repr(sample)
    packer.unpack(packed)["tensors"][0].zero_()
    assert torch.equal(packer.unpack(packed)["tensors"][0], tensors[0])
