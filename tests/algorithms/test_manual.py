"""The recipes of docs/guides/algorithms.md, against plain loops."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fulmen
from tests.algorithms.recipes import RECIPES, classification, draw_data, joined, networks, train, windows_of
from tests.algorithms.test_any_split import SaveAt
from tests.algorithms.test_closures import DATA, module_of
from tests.helpers import ROOT, assert_same, loader, sgd, trainer
from tests.test_docs import blocks_of


def defined(name):
    names = {"torch": torch, "F": F, "nn": nn, "fulmen": fulmen}
    (block,) = [block for block in blocks_of(ROOT / "docs/guides/algorithms.md") if f"class {name}(" in block]
    exec(block.partition("\nfulmen.fit(")[0], names)
    return names


def test_sam_applies_the_gradient_of_the_worst_point_nearby():
    nets = networks()
    for batch in map(joined, windows_of(DATA, 2)):
        nearby = copy.deepcopy(nets)
        weights = [*nearby.first.parameters(), *nearby.second.parameters()]
        slope = torch.cat([g.flatten() for g in torch.autograd.grad(classification(nearby, batch, 0), weights)])
        nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(weights) + 0.05 * slope / slope.norm(), weights)
        gradients = torch.autograd.grad(classification(nearby, batch, 0), weights)
        for weight, gradient in zip([*nets.first.parameters(), *nets.second.parameters()], gradients, strict=True):
            weight.data -= 0.1 * gradient
    optim = {"optimizer": {"type": defined("SAM")["SAM"], "lr": 0.1, "momentum": 0}, "scheduler": None}
    assert_same(train(module_of(optim, micro_batch_size=2), DATA, 2), nets)


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint that ended before")
def test_truncated_backpropagation():
    page = defined("Recurrent")
    whole, resumed = (page["Recurrent"](4, optim=sgd()) for _ in range(2))
    plain = copy.deepcopy(nn.ModuleDict({"rnn": whole.rnn, "head": whole.head}))
    optimizer, state = torch.optim.SGD(plain.parameters(), lr=0.1), None
    for index, chunk in [*enumerate(page["chunks"])] * 2:
        outputs, state = plain.rnn(chunk[:, :-1], state.detach() if index else None)
        optimizer.zero_grad()
        F.mse_loss(plain.head(outputs), chunk[:, 1:]).backward()
        optimizer.step()
    trainer(max_epochs=2, callbacks=[SaveAt(1)]).fit(whole, loader(page["chunks"]))
    trainer(max_epochs=2).fit(resumed, loader(page["chunks"]), ckpt_path="saved.ckpt")
    assert_same(whole.rnn, plain.rnn)
    assert_same(resumed, whole, exactly=True)


def test_one_clipping_norm():
    nets = networks()
    optimizer = torch.optim.SGD(nets.parameters(), lr=0.1)
    for batch in map(joined, windows_of(DATA, 2)):
        optimizer.zero_grad()
        classification(nets, batch, 0).backward()
        assert nn.utils.clip_grad_norm_(nets.parameters(), 0.1) > 0.1
        optimizer.step()
    module = module_of({"first": sgd(modules="nets.first"), "rest": sgd()})
    assert_same(train(module, DATA, 2, callbacks=[defined("ClipTogether")["ClipTogether"](0.1)]), nets)


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("name", RECIPES)
def test_check_and_the_batch_size_finder_take_every_recipe(name):
    (batch,) = draw_data([[800]])[0]
    samples, module = torch.utils.data.StackDataset(**batch), RECIPES[name].module()
    report = fulmen.check(module, fulmen.DataModule(samples, batch_size=8), accelerator="cpu")
    expected = ("got no gradient", "Validation changes nets.queue")
    assert [text for text in report.findings if not any(part in text for part in expected)] == report.not_checked == []
    assert fulmen.find_batch_size(module, samples) == 8
    assert_same(module.nets, networks(), exactly=True)
