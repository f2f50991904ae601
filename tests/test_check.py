"""`fulmen.check` finds each kind of mistake by running the code, and changes nothing."""

import copy
import random
import re
import threading
import types
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.utils.data import DataLoader

import fulmen
from tests.helpers import assert_same, batches, classifier, classify, loader, mlp
from tests.run.stops import Augmented, SeekingStream


def data(train=None):
    return fulmen.DataModule(train or Augmented(32), Augmented(8), batch_size=8)


def check(module, given=None, **options):
    return fulmen.check(module, given or data(), accelerator="cpu", **options)


def with_loss(loss):
    return classifier(forward=lambda self, batch, stage: {"loss": loss(self.net(batch[0]), batch[1])})


def counting(self, batch, stage):
    self.tally.calls += stage == "fit"
    return classify(self, batch, stage)


def careless(self, batch, stage):
    self.net.centre.lerp_(batch[0].mean(0), 0.1)
    return classify(self, batch, stage)


def with_centre():
    (net := mlp()).register_buffer("centre", torch.zeros(4))
    return classifier(forward=careless, net=net)


def shrinking(self, batch, stage):
    self.net[0].bias.data.mul_(1 if stage == "fit" else 0.9)
    return classify(self, batch, stage)


MISTAKES = {
    "a sum": (
        lambda: with_loss(lambda x, y: F.cross_entropy(x, y, reduction="sum")),
        "not a mean over num_items.* 50.0%",
    ),
    "a mask": (
        lambda: with_loss(lambda x, y: (x[:, 0] * (1 + 9 * y)).sum() / (1 + 9 * y).sum()),
        "not a mean over num_items",
    ),
    "contrastive": (
        lambda: with_loss(lambda x, _: F.cross_entropy(x @ x.T, torch.arange(len(x)))),
        r"see each other, as in a contrastive.* \d+\.\d%.* Return fulmen.GlobalLoss",
    ),
    "before a GlobalLoss": (
        lambda: with_loss(lambda x, _: fulmen.GlobalLoss(torch.var, x / x.std(0).mean().sqrt())),
        r"see each other before the GlobalLoss",
    ),
    "in a phase": (
        lambda: classifier(
            forward={"a": classify, "b": lambda self, batch, stage: {"loss": self.net(batch[0]).square().sum()}},
            optim={"a": {"modules": "net.0"}, "b": {}},
        ),
        "In phase b: The loss is not a mean",
    ),
    "BatchNorm": (
        lambda: classifier(net=nn.Sequential(nn.BatchNorm1d(4), mlp())),
        r"through BatchNorm \(net.0\).* \d+\.\d%",
    ),
    "lost state": (
        lambda: classifier(forward=counting, tally=types.SimpleNamespace(calls=0)),
        "Training changes tally",
    ),
    "a noisy sum": (lambda: with_loss(lambda x, _: (x + 9 + torch.randn_like(x)).square().sum()), "as a sum does"),
    "in validation": (
        lambda: classifier(forward=lambda s, b, stage: {"loss": s.net(b[0]).mean() / (stage == "fit")}),
        "val_loss that is not finite",
    ),
    "validation": (lambda: classifier(forward=shrinking), "Validation changes net.0.bias"),
    "a refusal": (lambda: classifier(lr=0.1), "lr is only an attribute"),
    "no gradient": (lambda: classifier(idle=nn.Linear(1, 1)), "no gradient in 6 steps: idle.weight, idle.bias"),
    "eval mode": (lambda: classifier(net=nn.Sequential(nn.Dropout(), mlp()).eval()), r"Call net.train\(\)"),
    "not finite": (
        lambda: with_loss(lambda x, y: (-x.abs()).log().mean()),
        "6 of 6 updates have a loss or gradient that is not finite",
    ),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_each_mistake_is_one_finding(name, capsys, said):
    make, text = MISTAKES[name]
    report = check(make())
    assert not report.ok and [bool(re.search(text, finding)) for finding in report.findings] == [True], report
    assert report.findings[0][:20] in capsys.readouterr().out
    assert said == {"INFO": [], "WARNING": []}


def test_the_figure_is_how_far_the_gradient_moves():
    ((x, y),), net = batches([8]), nn.Sequential(nn.BatchNorm1d(4), mlp())
    whole, split = (
        torch.cat([g.flatten() for g in torch.autograd.grad(F.cross_entropy(logits, y), net.parameters())])
        for logits in (net(x), torch.cat([net(x[:4]), net(x[4:])]))
    )
    assert f"by {(whole - split).norm() / whole.norm():.1%}" in check(classifier(net=net), loader([(x, y)])).findings[0]


class Forgetful(SeekingStream):
    def state_dict(self):
        return {**self.state, "next": 0}


@pytest.mark.parametrize("kind", [SeekingStream, Forgetful])
def test_a_state_dict_that_does_not_resume(kind):
    report = check(classifier(), data(kind(list(zip(*batches([32])[0], strict=True)))))
    assert ["Forgetful.state_dict() does not resume it" in text for text in report.findings] == [True] * (
        kind is Forgetful
    )


class Talkative(fulmen.Module):
    def configure_callbacks(self):
        return LambdaCallback(on_train_start=lambda *_: 1 / 0)

    def on_train_start(self):
        self.logger.log_hyperparams({"size": self.trainer.datamodule.batch_size * self.trainer.max_epochs})


class Saving(fulmen.Module):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["mine"] = self.tally.calls

    def on_load_checkpoint(self, checkpoint):
        self.tally.calls = checkpoint["mine"]


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: classifier(net=nn.Sequential(nn.Dropout(), mlp())), {"precision": "bf16-mixed", "max_epochs": 9}),
        (lambda: Saving(forward=counting, net=mlp(), tally=types.SimpleNamespace(calls=0)), {}),
        (lambda: classifier(teacher=mlp()), {"callbacks": fulmen.callbacks.EMA("net", "teacher")}),
        (lambda: classifier(net=nn.utils.spectral_norm(nn.Linear(4, 3)), optim={"scheduler": {"warmup": 500}}), {}),
        (lambda: classifier(optim=None), {}),
        (lambda: classifier(optim={"frequency": 4}), {}),
        (lambda: Talkative(forward=classify, net=mlp()), {"max_epochs": 3}),
    ],
)
def test_healthy_code_has_no_finding(make, options):
    report = check(make(), **options)
    assert (report.ok, report.findings, report.not_checked) == (True, [], [])


@pytest.mark.parametrize("kind", ["stream", "loader"])
def test_nothing_is_changed(kind):
    def draws():
        return (
            torch.get_rng_state().tolist(),
            random.getstate(),
            np.random.get_state()[1].tolist(),
            generator.get_state().tolist(),
        )

    stream, generator = SeekingStream(list(zip(*batches([32])[0], strict=True))), torch.Generator()
    given = data(stream) if kind == "stream" else DataLoader(Augmented(32), 8, shuffle=True, generator=generator)
    module = classifier(net=nn.Sequential(nn.BatchNorm1d(4), mlp()))
    before, expected = draws(), copy.deepcopy(module)
    assert check(module, given, run_dir="run").not_checked == []
    assert_same(module, expected, exactly=True)
    assert (draws(), stream.state, list(Path().iterdir()), module.training) == (
        before,
        {"pass": 0, "next": 0},
        [],
        True,
    )


@pytest.mark.parametrize(
    ("make", "given", "reason", "ok"),
    [
        (lambda: classifier(lock=threading.Lock()), None, "the module cannot be copied", False),
        (
            lambda: classifier(forward=lambda s, b, stage: classify(s, b if stage == "fit" else 0, stage)),
            None,
            "TypeError",
            False,
        ),
        (classifier, (batch for batch in batches([4])), "would use it up", False),
        (lambda: with_loss(lambda x, y: (x + torch.randn_like(x)).square().mean()), None, "draws random numbers", True),
    ],
)
def test_it_says_what_it_did_not_check(make, given, reason, ok):
    report = check(make(), given)
    assert (report.ok, report.findings, reason in report.not_checked[0]) == (ok, [], True)


def test_bad_options_are_refused():
    with pytest.raises(ValueError, match="Did you mean 'max_epochs'"):
        check(classifier(), max_epoch=1)


def test_declared_metrics_are_no_finding():
    from torchmetrics.classification import MulticlassAccuracy

    from tests.helpers import classifier
    from tests.run.stops import Augmented

    module = classifier(metrics={stage: {"acc": MulticlassAccuracy(3)} for stage in ("fit", "validate")})
    assert fulmen.check(module, fulmen.DataModule(Augmented(24), Augmented(8), batch_size=8)).findings == []


@pytest.mark.parametrize("hook", ["on_fit_start", "on_train_epoch_start", "on_train_batch_start"])
def test_batch_norm_that_a_hook_freezes_is_no_finding(hook):
    def freeze(self, *_):
        self.net[0].eval()

    kind = type("Freezing", (fulmen.Module,), {hook: freeze})
    assert check(kind(forward=classify, net=nn.Sequential(nn.BatchNorm1d(4), mlp()))).ok


def test_an_attribute_that_follows_the_mode_is_no_finding():
    class Switching(nn.Identity):
        mode = "training"

        def train(self, mode=True):
            self.mode = "training" if mode else "inference"
            return super().train(mode)

    assert check(classifier(net=nn.Sequential(mlp(), Switching().train()))).ok


def test_a_pretrained_llama_is_no_finding():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes)).save_pretrained("llama")
    module = fulmen.Module(
        forward=lambda self, batch, stage: {"loss": self.net(input_ids=batch[0], labels=batch[0]).loss},
        net=transformers.LlamaForCausalLM.from_pretrained("llama").train(),
    )
    tokens = torch.utils.data.TensorDataset(torch.randint(32, (32, 6)))
    assert check(module, fulmen.DataModule(tokens, tokens, batch_size=8)).ok
