"""Every optimizer and scheduler of torch's, stopped and resumed, against a plain loop that never stops."""

import functools
import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler as lrs

import fulmen
from tests.helpers import assert_same, batches, classifier, loader
from tests.run.stops import FLAGS

DATA = batches([4] * 4)


def subclasses(namespace, base):
    return {
        n
        for n, kind in inspect.getmembers(namespace, inspect.isclass)
        if issubclass(kind, base) and kind is not base and n[0] != "_"
    }


def network(width=6):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, width, bias=False), nn.Tanh(), nn.Linear(width, 3, bias=False))


def stopped_twice(optim, width=6):
    for steps in (2, 7, 10):
        fulmen.fit(
            module := classifier(net=network(width), optim=optim),
            loader(DATA),
            run_dir="run",
            max_steps=steps,
            logger=False,
            **FLAGS,
        )
    return module.net


def by_hand(make_optimizer, make_scheduler=None, width=6):
    optimizer = make_optimizer((net := network(width)).parameters())
    scheduler = make_scheduler and make_scheduler(optimizer)
    for x, y in (DATA * 3)[:10]:
        optimizer.zero_grad()
        F.cross_entropy(net(x), y).backward()
        optimizer.step()
        scheduler and scheduler.step()
    return net


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("name", sorted(subclasses(torch.optim, torch.optim.Optimizer) - {"LBFGS", "SparseAdam"}))
def test_optimizers(name, said):
    fused = {"fused": True} if name in ("Adam", "AdamW", "SGD", "Adagrad") else {}
    expected = by_hand(functools.partial(getattr(torch.optim, name), lr=0.05, **fused))
    assert_same(stopped_twice({"optimizer": {"type": name, "lr": 0.05}, "scheduler": None}), expected, exactly=True)
    assert said["WARNING"] == []


def test_torchaos_8_bit_adamw():
    from torchao.optim import AdamW8bit

    with torch.compiler.set_stance("force_eager"):  # It compiles its step, which would take a minute.
        found = stopped_twice({"optimizer": {"type": "torchao.optim.AdamW8bit", "lr": 0.05}, "scheduler": None}, 1024)
        assert_same(found, by_hand(functools.partial(AdamW8bit, lr=0.05), width=1024), exactly=True)


def two(optimizer):
    return [lrs.ConstantLR(optimizer, 0.5, 3), lrs.ExponentialLR(optimizer, 0.9)]


SCHEDULERS = {
    "ChainedScheduler": lambda optimizer: lrs.ChainedScheduler(two(optimizer)),
    "SequentialLR": lambda optimizer: lrs.SequentialLR(optimizer, two(optimizer), [4]),
    "ConstantLR": {"factor": 0.5, "total_iters": 4},
    "CosineAnnealingLR": {"T_max": 6},
    "CosineAnnealingWarmRestarts": {"T_0": 3, "T_mult": 2},
    "CyclicLR": {"base_lr": 0.01, "max_lr": 0.2, "step_size_up": 3, "mode": "triangular2"},
    "ExponentialLR": {"gamma": 0.8},
    "LambdaLR": {"lr_lambda": lambda step: 1 / (1 + step)},
    "LinearLR": {"start_factor": 0.2, "end_factor": 1.0, "total_iters": 5},
    "MultiStepLR": {"milestones": [3, 8]},
    "MultiplicativeLR": {"lr_lambda": lambda step: 0.9},
    "OneCycleLR": {"max_lr": 0.3, "total_steps": 12},
    "PolynomialLR": {"total_iters": 12, "power": 2.0},
    "StepLR": {"step_size": 3, "gamma": 0.5},
}


def test_no_scheduler_is_left_out():
    assert subclasses(lrs, lrs.LRScheduler) - SCHEDULERS.keys() == {"ReduceLROnPlateau"}  # In test_schedules.py.


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("name", SCHEDULERS)
def test_schedulers(name, said):
    given = SCHEDULERS[name]
    make = given if callable(given) else functools.partial(getattr(lrs, name), **given)
    optim = {
        "optimizer": {"type": "SGD", "lr": 0.1, "momentum": 0.9},
        "scheduler": given if callable(given) else {"type": name, **given},
    }
    assert_same(stopped_twice(optim), by_hand(functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9), make))
    assert said["WARNING"] == []
