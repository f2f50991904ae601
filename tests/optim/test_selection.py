import pytest
import torch
from torch import nn

import fulmen


def model():
    blocks = nn.ModuleList(nn.Linear(2, 2) for _ in range(3))
    backbone = nn.ModuleDict({"embed": nn.Embedding(3, 2), "blocks": blocks, "norm": nn.LayerNorm((1, 2))})
    return {"backbone": backbone, "head": nn.Linear(2, 3)}


def groups_of(optim, networks=None):
    module = fulmen.Module(optim=optim, **networks or model())
    names = {id(parameter): name for name, parameter in module.named_parameters()}
    return [
        [{**group, "names": [names[id(p)] for p in group["params"]]} for group in optimizer.param_groups]
        for optimizer in module.configure_optimizers()
    ]


def owners(optim, networks=None):
    shares = zip(optim, groups_of(optim, networks), strict=True)
    return {name: owner for owner, groups in shares for group in groups for name in group["names"]}


def settings(optim, key):
    return {name: group[key] for group in groups_of(optim)[0] for name in group["names"]}


def test_the_deepest_match_wins_whatever_the_order():
    found = owners({"rest": {}, "body": {"modules": "backbone"}, "one": {"modules": r"backbone\.blocks\.1"}})
    assert [found[f"backbone.blocks.{index}.weight"] for index in range(3)] == ["body", "one", "body"]
    assert found["head.bias"] == "rest"


def test_at_equal_depth_the_longer_match_wins():
    networks = {"head": nn.Linear(1, 1), "head2": nn.Linear(1, 1)}
    found = owners({"short": {"modules": "head"}, "long": {"modules": "head2"}}, networks)
    assert (found["head.bias"], found["head2.bias"]) == ("short", "long")


def test_include_ndim_and_filter_come_first_and_in_order():
    found = owners(
        {
            "deep": {"modules": r"backbone\.blocks\.[01]"},
            "biases": {"include": ["head.bias", r"0\.bias"]},
            "matrices": {"ndim": 2, "exclude": "embed"},
            "filter": {"filter": lambda name, parameter: "embed" in name or "head" in name},
        }
    )
    assert found["backbone.blocks.0.bias"] == found["head.bias"] == "biases"
    assert found["backbone.blocks.0.weight"] == found["head.weight"] == "matrices"
    assert (found["backbone.embed.weight"], found["backbone.blocks.1.bias"]) == ("filter", "deep")


def test_a_tied_parameter_is_excluded_by_either_name():
    networks = model()
    networks["head"].weight = networks["backbone"]["embed"].weight
    assert owners({"muon": {"ndim": 2, "exclude": "head"}, "rest": {}}, networks)["backbone.embed.weight"] == "rest"


def test_a_compiled_child_keeps_its_names():
    networks = {"net": torch.compile(nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1)), backend="eager")}
    assert owners({"last": {"modules": r"net\.1"}, "rest": {}}, networks)["net._orig_mod.1.bias"] == "last"


def test_the_first_matching_group_wins():
    optim = {
        "optimizer": {"type": "AdamW", "lr": 0.5},
        "groups": [{"include": "bias$", "weight_decay": "0"}, {"modules": "head", "lr_scale": 10}],
    }
    rates, decays = settings(optim, "lr"), settings(optim, "weight_decay")
    assert (rates["head.weight"], rates["head.bias"], rates["backbone.embed.weight"]) == (5, 0.5, 0.5)
    assert (decays["head.weight"], decays["head.bias"]) == (0.01, 0)


def test_layer_decay_beside_exclude_bias_norm():
    optim = {
        "optimizer": {"type": "AdamW", "lr": 1.0, "exclude_bias_norm": True},
        "layer_decay": {"layers": r"blocks\.(\d+)", "rate": 0.5},
    }
    rates, decays = settings(optim, "lr"), settings(optim, "weight_decay")
    layers = ["backbone.embed", *(f"backbone.blocks.{index}" for index in range(3)), "backbone.norm", "head"]
    assert [rates[f"{layer}.weight"] for layer in layers] == [0.125, 0.25, 0.5, 1, 1, 1]
    assert [decays[f"{layer}.weight"] for layer in layers] == [0.01] * 4 + [0, 0.01]
    assert (rates["backbone.blocks.0.bias"], decays["backbone.blocks.0.bias"]) == (0.25, 0)


@pytest.mark.parametrize(
    ("optim", "message"),
    [
        (
            {"head": {"optimizer": "SGD", "schedular": None}},
            r"optim.head.schedular: unknown key. Did you mean 'scheduler'",
        ),
        ({"optimzer": {"type": "SGD"}}, r"optim.optimzer: unknown key. Did you mean 'optimizer'"),
        ("AdamWW", r"optim: unknown optimizer 'AdamWW'. Did you mean 'AdamW'"),
        ("torch.optim.Adamm", r"optim: unknown path .* Did you mean 'Adam'"),
        ({"optimizer": {"type": "SGD", "momentun": 0.9}}, r"optim.optimizer.momentun: .* Did you mean 'momentum'"),
        ({"scheduler": {"type": "StepLR", "gama": 0.9}}, r"optim.scheduler.gama: .* Did you mean 'gamma'"),
        ({"scheduler": "Cosine"}, r"optim.scheduler: unknown scheduler .*CosineAnnealingLR"),
        ({"optimizer": "SGD", "lr": 0.1}, r"optim.lr: belongs inside 'optimizer'"),
        ({"warmup": 5}, r"optim.warmup: belongs inside 'scheduler'"),
        ({"type": "SGD", "scheduler": None}, r"optim.scheduler: belongs beside the optimizer"),
        ({"a": {"optimizer": "SGD"}, "frequency": 2}, r"optim.frequency: .* inside each entry"),
        ({"type": "SGD", "lr": "fast"}, r"optim.lr: expected a number"),
        ({"type": "SGD", "lr": -1}, r"optim: SGD refused: Invalid learning rate"),
        ({"modules": "head("}, r"optim.modules: 'head\(' is not a valid regular expression"),
        ({"head": {"modules": "heda"}}, r"optim.head.modules: 'heda' matches no module.* Modules here: backbone,"),
        ({"exclude": ["bias", "nrom"]}, r"optim.exclude: 'nrom' matches no parameter. Did you mean 'norm'"),
        ({"a": {"optimizer": "SGD"}, "b": {}}, r"optim.b: gets no parameter. All that it accepts goes to optim.a"),
        ({"ndim": 5}, r"optim: gets no parameter. None passes all of: ndim=5"),
        ({"groups": [{"ndim": 5}]}, r"optim.groups\[0\]: gets no parameter"),
        ({"groups": [{"ndim": 1, "weight_decy": 0}]}, r"optim.groups\[0\].weight_decy: .* 'weight_decay'"),
        ({"frequency": 0}, r"optim.frequency: must be at least 1"),
        ({"frequency": 1.5}, r"optim.frequency: expected a whole number"),
        ({"interval": "steps"}, r"optim.interval: unknown value 'steps'. Did you mean 'step'"),
        ({"scheduler": {"warmup": 1.5}}, r"optim.scheduler.warmup: give an int count"),
        ({"layer_decay": {"layers": "blocks", "rate": 0.5}}, r"optim.layer_decay.layers: needs exactly one group"),
        ({"layer_decay": {"layers": r"h\.(\d+)", "rate": 0.5}}, r"optim.layer_decay.layers: .* matches no parameter"),
        ({"scheduler": {"T_max": 0}}, r"optim.scheduler.T_max: must be at least 1"),
        ({"scheduler": {"type": "MultiStepLR", "milestones": [0.5]}}, r"milestones\[0\]: expected a whole number"),
        ("Muon", r"Give its entry 'ndim': 2"),
    ],
)
def test_bad_configs_are_refused_with_their_path(optim, message):
    with pytest.raises(ValueError, match=message):
        groups_of(optim)
