import functools
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics import SumMetric

import fulmen
from fulmen import callbacks as cb
from tests import processes
from tests.algorithms.recipes import (
    LBFGS,
    RECIPES,
    SAM,
    SHARPNESS,
    Recipe,
    classification,
    draw_data,
    joined,
    networks,
    own_batches,
    train,
    windows_of,
)
from tests.algorithms.test_phases import Updates
from tests.helpers import assert_same, fp16, is_a_trial, sgd, trainer

DATA = draw_data([[5], [4], [6], [3], [5]])


def classify(self, batch, stage):
    return {"loss": classification(self.nets, batch, 0)}


def module_of(optim, forward=classify, **keywords):
    return fulmen.Module(forward=forward, optim=optim, **{"nets": networks(), **keywords})


def test_a_closure_repeats_the_draws_and_leaves_no_trace():
    def forward(self, batch, stage):
        self.metrics[stage]["seen"].update(len(batch["x"]))
        masks.extend([] if is_a_trial(self) else [F.dropout(torch.ones(20))])
        self.norm(batch["x"])
        return classify(self, batch, stage)

    masks, updates, norm = [], Updates(), nn.BatchNorm1d(4, affine=False).double()
    optim = {"optimizer": SHARPNESS, "scheduler": None}
    module = module_of(optim, forward, norm=norm, metrics={"fit": {"seen": SumMetric()}})
    train(module, DATA, 2, callbacks=[updates])
    assert (module.trainer.callback_metrics["train_seen"], norm.num_batches_tracked) == (23, 5)
    assert len({tuple(mask.tolist()) for mask in masks}) == 5 < len(masks)
    assert len(updates.before) == 3
    assert updates.after[0].loss == pytest.approx(classification(networks(), joined(DATA[:2]), 0).item())


class OptionalClosure(SAM):
    def step(self, closure=None):
        super().step(closure)


def test_the_key_gives_a_closure_to_an_optimizer_that_could_do_without():
    optim = {"optimizer": {"type": OptionalClosure, "lr": 0.1, "momentum": 0.9}, "scheduler": None, "closure": True}
    assert_same(train(module_of(optim), DATA, 2), RECIPES["sam"].by_hand(windows_of(DATA, 2)))


class Wrapping(torch.optim.Optimizer):
    """As the published implementations are: another optimizer inside holds the momentum."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.base = torch.optim.SGD(self.param_groups, lr=lr, momentum=0.9)
        self.param_groups = self.base.param_groups

    def step(self, closure):
        closure()
        self.base.step()


def test_an_optimizer_inside_another_resumes():
    optim = {"optimizer": {"type": Wrapping, "lr": 0.1}, "scheduler": {"type": "ExponentialLR", "gamma": 0.9}}
    train(first := module_of(optim), DATA)
    first.trainer.save_checkpoint("first.ckpt")
    trainer(max_epochs=2).fit(resumed := module_of(optim), own_batches(DATA), ckpt_path="first.ckpt")
    assert_same(resumed.nets, train(module_of(optim), DATA, max_epochs=2), exactly=True)


def test_beside_an_ordinary_optimizer_each_steps_from_the_same_weights():
    optim = {"first": {"modules": "nets.first", "optimizer": LBFGS, "scheduler": None}, "rest": sgd()}
    nets = networks()
    lbfgs, plain = LBFGS(nets.first.parameters()), torch.optim.SGD(nets.second.parameters(), lr=0.1)
    for batch in map(joined, windows_of(DATA, 2)):

        def closure(batch=batch):
            nets.zero_grad()
            (loss := classification(nets, batch, 0)).backward()
            return loss

        closure()
        gradients = [p.grad for p in nets.second.parameters()]
        lbfgs.step(closure)
        for parameter, gradient in zip(nets.second.parameters(), gradients, strict=True):
            parameter.grad = gradient
        plain.step()
    assert_same(train(module_of(optim), DATA, 2), nets)


def test_every_evaluation_is_clipped_and_unscaled():
    norms = []

    class Watching(SAM):
        def step(self, closure):
            closure()
            norms.append(
                nn.utils.get_total_norm([p.grad for p in self.param_groups[0]["params"] if p.grad is not None])
            )

    data, flags = draw_data([[5]] * 2, torch.float32), {"plugins": fp16(init_scale=1024)}
    for limit in (0.01, 0):
        optim = {"optimizer": functools.partial(Watching, lr=0.1), "gradient_clip_val": limit}
        train(module_of(optim, nets=networks(torch.float32)), data, 2, **flags)
    classification(nets := networks(torch.float32), joined(data), 0).backward()
    whole = nn.utils.get_total_norm([p.grad for p in nets.parameters() if p.grad is not None])
    assert list(map(float, norms)) == pytest.approx([0.01, whole.item()], rel=2e-3)


def test_a_step_that_runs_into_nan_is_taken_back(said):
    def loss(nets, batch, step):
        has_moved = not torch.equal(nets.first[0].bias, start.first[0].bias)
        return classification(nets, batch, step) * (torch.nan if has_moved else 1)

    start = networks()
    module = Recipe({"": loss}, [LBFGS]).module()
    assert_same(train(module, DATA[:2]), start, exactly=True)
    assert module.skipped_updates == 2
    assert "loss that is not finite" in said["WARNING"][0]


def test_gradient_norm_logs_the_first_evaluation():
    module = RECIPES["lbfgs"].module()
    train(module, DATA[:1], callbacks=[cb.GradientNorm()])
    classification(nets := networks(), DATA[0][0], 0).backward()
    norm = nn.utils.get_total_norm([p.grad for p in nets.parameters() if p.grad is not None]).item()
    found = [value for name, value in module.trainer.callback_metrics.items() if name.startswith("grad_norm")]
    assert found == pytest.approx([norm] * 3)


def drawing(self, batch, stage, generator=torch.Generator()):  # noqa: B008
    return {"loss": classification(self.nets, batch, 0) * torch.rand((), generator=generator)}


BAD = {
    "closure: LBFGS cannot step without one": {"optim": {"optimizer": "LBFGS", "closure": False}},
    "each take a closure": {
        "optim": {"a": {"modules": "nets.first", "optimizer": "LBFGS"}, "b": {"optimizer": "LBFGS"}}
    },
    "frequency: a closure runs the batches": {
        "optim": {"a": {"modules": "nets.first", "optimizer": "LBFGS", "frequency": 2}, "b": {}}
    },
    "when it ran again on the same batch and weights": {"optim": "LBFGS", "forward": drawing},
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_refused_before_any_weight_changes(message):
    module = module_of(**BAD[message])
    with pytest.raises(ValueError, match=re.escape(message)):
        train(module, DATA)
    assert_same(module.nets, networks(), exactly=True)


def refused_when_sharded():
    for name in ("lbfgs", "schedule-free"):
        with pytest.raises(ValueError, match="does not support under FSDP2"):
            train(RECIPES[name].module(), draw_data([[2, 2]]), **processes.flags_for("fsdp"))


def test_fsdp_refuses_closures_and_evaluation_weights_by_name():
    processes.on_kept_ranks(refused_when_sharded)  # It holds the assertions.
