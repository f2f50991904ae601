import math
from functools import partial

import pytest
import torch
from torch.optim import lr_scheduler as lrs

from fulmen.optim import create_scheduler


def optimizer(*rates):
    return torch.optim.SGD([{"params": [torch.zeros(1)], "lr": rate} for rate in rates or [1.0]], lr=1.0)


def trace(scheduler, steps, group=0):
    rates = []
    for _ in range(steps):
        rates.append(scheduler.optimizer.param_groups[group]["lr"])
        scheduler.optimizer.step()
        scheduler.step()
    return rates


def cosine(steps):
    return [(1 + math.cos(math.pi * k / steps)) / 2 for k in range(steps)]


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        ("cosineannealinglr", cosine(10)),
        (lrs.CosineAnnealingLR, cosine(10)),
        ({"_target_": "torch.optim.lr_scheduler.CosineAnnealingLR", "T_max": "2e1"}, cosine(20)[:10]),
        ({"warmup": 4}, [0.25, 0.5, 0.75, 1, *cosine(6)]),
        ({"type": "CosineAnnealingLR", "warmup": "0.2"}, [0.5, 1, *cosine(8)]),
        ({"warmup": 20}, [k / 20 for k in range(1, 11)]),
        ("LinearLR", [1 - k / 10 for k in range(10)]),
        ({"type": "LinearLR", "start_factor": 0.5}, [0.5 + k / 20 for k in range(10)]),
        ("ConstantLR", [1] * 10),
        (None, [1] * 10),
        ("ExponentialLR", [0.9**k for k in range(10)]),
        (partial(lrs.StepLR, step_size=5), [1] * 5 + [0.1] * 5),
        ({"type": "MultiStepLR", "milestones": ["2"], "gamma": "0.5"}, [1] * 2 + [0.5] * 8),
        ({"type": "WarmupStableDecay", "decay": 0.5, "warmup": 2}, [0.5] + [1] * 6 + [0.75, 0.5, 0.25]),
        ("WarmupStableDecay", [1] * 9 + [0.5]),
        (lambda o: lrs.LambdaLR(o, lambda k: 1 / (k + 1)), [1 / k for k in range(1, 11)]),
    ],
)
def test_rates_follow_the_closed_form(form, expected):
    assert trace(create_scheduler(optimizer(), form, total_steps=10), 10) == pytest.approx(expected)


def test_step_lr_defaults():
    assert trace(create_scheduler(optimizer(), "StepLR"), 31)[29:] == [1, 0.1]


@pytest.mark.parametrize(("form", "peaks"), [("OneCycleLR", [1, 0.1]), ({"type": "OneCycleLR", "max_lr": 3}, [3, 0.3])])
def test_one_cycle_keeps_the_groups_apart(form, peaks):
    for group, peak in enumerate(peaks):
        assert max(trace(create_scheduler(optimizer(1.0, 0.1), form, 10), 10, group)) == pytest.approx(peak)


def test_a_warmup_goes_on_from_its_state():
    first = create_scheduler(optimizer(), {"warmup": 4}, 10)
    trace(first, 6)
    second = create_scheduler(optimizer(), {"warmup": 4}, 10)
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    second.load_state_dict(first.state_dict())
    assert trace(second, 4) == pytest.approx(cosine(6)[2:])


@pytest.mark.parametrize("form", ["CosineAnnealingLR", {"type": "ConstantLR", "warmup": 0.1}])
def test_a_length_that_is_needed_is_asked_for(form):
    with pytest.raises(ValueError, match="needs the length of the run"):
        create_scheduler(optimizer(), form)


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("LinearWarmupCosineAnnealing", "'type': 'CosineAnnealingLR', 'warmup'"),
        ("pl_bolts.optimizers.LinearWarmupCosineAnnealingLR", "'type': 'CosineAnnealingLR', 'warmup'.*pl_bolts"),
        ("LinearWarmup", "'type': 'ConstantLR', 'warmup'"),
        ("get_linear_schedule_with_warmup", "'type': 'LinearLR', 'warmup'"),
        ("cosine", "'type': 'CosineAnnealingLR', 'warmup'"),
        ("WarmupStableDecy", "Did you mean 'WarmupStableDecay'"),
    ],
)
def test_another_librarys_name_gets_the_form_to_write(name, advice):
    with pytest.raises(ValueError, match=advice):
        create_scheduler(optimizer(), name, 10)
