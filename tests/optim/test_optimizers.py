from functools import partial

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn

from fulmen.optim import LARS, create_optimizer
from fulmen.optim.spec import OPTIMIZERS
from tests.helpers import assert_same, batches, classifier, loader, mlp, trainer


def descend(net, optimizer, steps=4):
    for x, y in batches([8] * steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(x.to(net[0].weight.dtype)), y).backward()
        optimizer.step()
    return net


@pytest.mark.parametrize("name", sorted(OPTIMIZERS.known.keys() - {"LBFGS", "SparseAdam", "Muon"}))
def test_every_optimizer_trains_as_it_does_by_hand(name):
    net = mlp()
    descend(net, OPTIMIZERS.known[name](net.parameters(), lr=0.01))
    module = classifier(optim={"optimizer": {"type": name.lower(), "lr": 0.01}, "scheduler": None})
    trainer(max_epochs=1).fit(module, loader(batches([8] * 4)))
    assert_same(module.net, net)
    assert not torch.equal(net[0].weight, mlp()[0].weight)


@pytest.mark.parametrize(
    "form",
    [
        {"type": "AdamW", "lr": 0.01, "betas": (0.8, 0.9)},
        {"type": " adamw ", "lr": "1e-2", "betas": ["0.8", "0.9"], "amsgrad": "false"},
        {"type": "torch.optim.AdamW", "lr": np.float64(0.01), "betas": "(0.8, 0.9)"},
        {"type": torch.optim.AdamW, "lr": 0.01, "betas": [0.8, 0.9]},
        {"lr": 0.01, "betas": [0.8, 0.9]},
        OmegaConf.create({"_target_": "torch.optim.AdamW", "_partial_": True, "lr": 0.01, "betas": [0.8, 0.9]}),
        partial(torch.optim.AdamW, lr=0.01, betas=OmegaConf.create([0.8, 0.9])),
        lambda params: torch.optim.AdamW(params, lr=0.01, betas=(0.8, 0.9)),
    ],
)
def test_every_form_gives_the_same_optimizer(form):
    optimizer = create_optimizer(mlp().parameters(), form)
    settings = optimizer.param_groups[0]
    assert type(optimizer) is torch.optim.AdamW
    assert (settings["lr"], settings["betas"], settings["amsgrad"]) == (0.01, (0.8, 0.9), False)
    assert type(settings["lr"]) is float


@pytest.mark.parametrize(
    ("form", "fused"),
    [
        ("AdamW", True),
        (torch.optim.SGD, True),
        (partial(torch.optim.Adam, lr=0.1), True),
        ({"type": "AdamW", "fused": False}, False),
        ({"type": "AdamW", "foreach": True}, None),
        ({"type": "AdamW", "foreach": False}, None),
    ],
)
def test_kernels_are_fused_unless_the_user_chose(form, fused):
    assert create_optimizer(mlp().parameters(), form).param_groups[0]["fused"] is fused


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sgd_moves_all_of_a_16_bit_tensor(dtype):
    weight = nn.Parameter(torch.ones(100, dtype=dtype))
    weight.grad = torch.ones_like(weight)
    create_optimizer([weight], {"type": "SGD", "lr": 0.25}).step()
    assert weight.tolist() == [0.75] * 100


def test_momentum_begins_late_for_a_parameter_that_was_frozen():
    nets = [mlp(), mlp()]
    settings = {"lr": 0.1, "momentum": 0.9, "dampening": 0.3}
    ours = create_optimizer(nets[0].parameters(), {"type": "SGD", **settings})
    for net, optimizer in zip(nets, [ours, torch.optim.SGD(nets[1].parameters(), **settings)], strict=True):
        net[0].requires_grad_(False)
        descend(net, optimizer)
        net[0].requires_grad_(True)
        descend(net, optimizer)
    assert_same(*nets)


@pytest.mark.parametrize("name", ["SGD", "SparseAdam", "Adagrad"])
def test_sparse_gradients_accumulate(name):
    def forward(self, batch, stage):
        return {"loss": self.net(batch).square().mean()}

    module = classifier(forward=forward, net=nn.Embedding(5, 2, sparse=True), optim={"optimizer": name})
    expected = nn.Embedding.from_pretrained(module.net.weight.detach().clone(), freeze=False, sparse=True)
    trainer(max_steps=1, accumulate_grad_batches=2).fit(module, loader([torch.tensor([0, 1, 1]), torch.tensor([1])]))
    expected(torch.tensor([0, 1, 1, 1])).square().mean().backward()
    getattr(torch.optim, name)(expected.parameters()).step()
    assert_same(module.net, expected)


def test_exclude_bias_norm_keeps_the_default_decay_for_the_rest():
    net = nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2))
    groups = create_optimizer(net.named_parameters(), {"type": "AdamW", "exclude_bias_norm": True}).param_groups
    assert [(len(group["params"]), group["weight_decay"]) for group in groups] == [(1, 0.01), (3, 0.0)]


def test_lars_follows_its_formula():
    weight, bias = nn.Parameter(torch.tensor([[3.0, 4.0]])), nn.Parameter(torch.tensor([1.0]))
    form = {"type": "lars", "lr": 2.0, "momentum": 0.5, "weight_decay": 0.1, "eta": 0.01, "exclude_bias_norm": True}
    optimizer = create_optimizer([weight, bias], form)
    expected, velocity, gradient = np.array([3.0, 4.0]), 0, np.array([0.0, 2.0])
    for _ in range(2):
        weight.grad, bias.grad = torch.tensor([[0.0, 2.0]]), torch.tensor([1.0])
        optimizer.step()
        norm = np.linalg.norm(expected)
        velocity = 0.5 * velocity + 0.01 * norm / (2 + 0.1 * norm) * (gradient + 0.1 * expected)
        expected = expected - 2 * velocity
    assert weight.flatten().tolist() == pytest.approx(expected)
    assert bias.item() == 1 - 2 * 1 - 2 * 1.5


def test_lars_moves_a_tensor_of_zeros():
    weight = nn.Parameter(torch.zeros(2))
    weight.grad = torch.ones(2)
    LARS([weight], lr=0.5).step()
    assert weight.tolist() == [-0.5, -0.5]


def test_muon_beside_adamw():
    optim = {
        "matrices": {"optimizer": "Muon", "ndim": 2, "scheduler": None},
        "rest": {"optimizer": "AdamW", "scheduler": None},
    }
    module, net = classifier(optim=optim), mlp()
    trainer(max_epochs=1).fit(module, loader(batches([8])))
    nn.functional.cross_entropy(net(batches([8])[0][0]), batches([8])[0][1]).backward()
    torch.optim.Muon([net[0].weight, net[2].weight]).step()
    torch.optim.AdamW([net[0].bias, net[2].bias]).step()
    assert_same(module.net, net)
