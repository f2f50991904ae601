"""`EMA` averages or copies every kind of tensor that a network may hold."""

import copy

import pytest
import torch
from torch import nn

from fulmen import callbacks as cb
from tests.helpers import assert_same, batches, classifier, loader, mlp, sgd, trainer
from tests.run.sweeps import fit_with_crashes

ITEMS = batches([4] * 4)
MASK = torch.full((3, 3), -torch.inf).triu(1)
CONSTANTS = {
    "mask": MASK,
    "half_mask": MASK.bfloat16(),
    "unknown": torch.tensor([torch.nan, torch.inf, 0.1]),
    "flags": torch.tensor([True, False]),
    "empty": torch.empty(0),
    "transposed": torch.arange(6.0).reshape(2, 3).T,
    "expanded": torch.tensor([0.1, -torch.inf]).expand(3, 2),
    "positions": torch.arange(3).expand(2, 3),
    "sparse": torch.eye(3).to_sparse(),
}


class Holder(nn.Module):
    """After step n (from 1), each buffer that moves has the value n."""

    def __init__(self):
        super().__init__()
        self.layers = mlp()
        for name, tensor in CONSTANTS.items():
            self.register_buffer(name, copy.deepcopy(tensor))
        self.frozen_mask = nn.Parameter(MASK.clone(), requires_grad=False)
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("in_place", torch.zeros(2))
        self.register_buffer("tied", self.in_place)
        self.register_buffer("replaced", torch.zeros(2))
        self.register_buffer("narrow", torch.zeros(2, dtype=torch.bfloat16))
        self.register_buffer("complex", torch.zeros(2, dtype=torch.complex64))
        self.register_buffer("code", torch.zeros(2, dtype=torch.float8_e4m3fn))
        self.register_buffer("least", torch.tensor(torch.inf))
        self.register_buffer("late", None)
        self.register_buffer("growing", torch.zeros(0))

    def forward(self, x):
        if self.training:
            step = int(self.count.add_(1))
            for buffer in (self.in_place, self.narrow, self.complex, self.code):
                buffer.fill_(step)
            self.replaced = torch.full((2,), float(step))
            self.growing = torch.full((step,), float(step))
            if step > 1:
                self.late = torch.tensor(float(step))
                self.least.fill_(step)
        return self.layers(x)


def mean_of(values):
    average, *rest = values
    for value in rest:
        average = (average + value) / 2
    return average


def build(has_target):
    teacher = {"teacher": Holder()} if has_target else {}
    return classifier(net=Holder(), optim=sgd(), **teacher), cb.EMA("net", *teacher, decay=0.5)


@pytest.mark.parametrize("has_target", [False, True])
def test_each_kind_is_averaged_or_copied(has_target):
    module, ema = build(has_target)
    trainer(max_epochs=1, callbacks=ema).fit(module, loader(ITEMS), loader(ITEMS))
    found = (module.teacher if has_target else module.net).state_dict()
    constants = CONSTANTS | {"frozen_mask": MASK}
    assert_same({name: found[name] for name in constants}, constants, rtol=0, atol=0, equal_nan=True)
    expected = dict.fromkeys(("in_place", "tied", "replaced", "narrow", "complex"), mean_of(range(not has_target, 5)))
    expected |= dict.fromkeys(("late", "least"), mean_of([2, 3, 4])) | dict.fromkeys(("count", "code", "growing"), 4)
    assert {name: found[name].flatten().tolist()[-1] for name in expected} == expected
    assert len(found["growing"]) == 4


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("has_target", [False, True])
def test_such_averages_resume(has_target):
    def arguments():
        module, ema = build(has_target)
        for network in module.modules():  # torch cannot load into these.
            for name in ("expanded", "positions"):
                network._buffers.pop(name, None)
        return {"given": module, "callbacks": [ema]}

    whole, _ = fit_with_crashes("whole", arguments, max_steps=6)
    broken, _ = fit_with_crashes("broken", arguments, 1, 3, max_steps=6)
    found, expected = (
        {name: tensor.to_dense().to(torch.complex64) for name, tensor in one["given"].state_dict().items()}
        for one in (broken, whole)
    )
    assert_same(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("has_target", [False, True])
def test_a_frozen_quantized_weight_stays_as_it_is(has_target):
    quantization = pytest.importorskip("torchao.quantization")
    net = mlp()
    quantization.quantize_(net[0].requires_grad_(False), quantization.Int8WeightOnlyConfig())
    before, teacher = net[0].weight.dequantize(), {"teacher": copy.deepcopy(net)} if has_target else {}
    module = classifier(net=net, optim=sgd(), **teacher)
    trainer(max_epochs=1, callbacks=cb.EMA("net", *teacher, decay=0.5)).fit(module, loader(ITEMS), loader(ITEMS))
    assert_same((module.teacher if has_target else net)[0].weight.dequantize(), before, exactly=True)


def test_a_quantized_weight_that_trains_is_averaged_in_32_bits():
    training = pytest.importorskip("torchao.prototype.quantized_training")
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(net := mlp(), training.int8_weight_only_quantized_training())
    seen = []

    class Watcher(cb.Callback):
        def on_after_update(self, context, update):
            seen.append(net[0].weight.detach().dequantize())

    module = classifier(net=net, optim={"optimizer": {"type": "SGD", "lr": 0.1, "foreach": False}, "scheduler": None})
    trainer(max_epochs=1, callbacks=[cb.EMA("net", decay=0.5, name="spare"), Watcher()]).fit(module, loader(ITEMS))
    (average,) = (value for name, value in module.state_dict().items() if name.endswith("net/0/weight"))
    assert_same(average, mean_of(seen))
