import copy
import random
import re
from datetime import timedelta

import lightning
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torchmetrics import SumMetric

import fulmen
from fulmen import GlobalLoss
from fulmen import callbacks as cb
from fulmen._support import rng
from fulmen._support.memory import PeakTracker
from fulmen.engine.global_loss import whole_batch
from tests import processes
from tests.algorithms.recipes import (
    MOMENTUM,
    RECIPES,
    Recipe,
    clip,
    draw_data,
    info_nce,
    joined,
    networks,
    own_batches,
    train,
    windows_of,
)
from tests.engine.test_micro_batches import FailInBackward
from tests.engine.test_ranks import Traffic
from tests.helpers import Rows, assert_same, fp16, is_a_trial, sgd, slow, trainer

DATA = draw_data([[5], [4], [6], [3], [5]])
CLIP = RECIPES["clip"]


def module_of(forward, nets=None, **keywords):
    optim = {"optimizer": MOMENTUM, "scheduler": None}
    return fulmen.Module(forward=forward, nets=networks() if nets is None else nets, **{"optim": optim, **keywords})


def in_pieces(size, random_states):
    """The oracle for layers that draw or normalize: the same micro-batches, each run once and with its graph."""

    def loss(nets, batch, step, whole):
        pairs = []
        for x, z in zip(batch["x"].split(size), batch["z"].split(size), strict=True):
            rng.restore(random_states[z.sum().item()])
            pairs.append(views(nets, x, z))
        return info_nce(*map(torch.cat, zip(*pairs, strict=True)), nets.scale.exp())

    return Recipe({"": loss})


def views(nets, x, z):
    x.data.mul_(1 + random.random() + np.random.rand())
    return F.normalize(nets.first(x)), F.normalize(nets.second(z))


def noisy_networks(dtype=torch.float64):
    nets = networks()
    nets.first = nn.Sequential(
        nn.BatchNorm1d(4), nn.Dropout(0.3), nn.utils.parametrizations.spectral_norm(nets.first[0]), nn.Linear(6, 4)
    )
    lightning.seed_everything(3, verbose=False)
    return nets.to(dtype)


def noisy(self, batch, stage):
    return {"loss": GlobalLoss(info_nce, *views(self.nets, batch["x"], batch["z"]), self.nets.scale.exp())}


def test_both_passes_draw_alike_and_batch_norm_sees_each_sample_once():
    first_states = {}

    def forward(self, batch, stage):
        if not is_a_trial(self):
            first_states.setdefault(batch["z"].sum().item(), rng.capture())
        return noisy(self, batch, stage)

    found = train(module_of(forward, noisy_networks(), micro_batch_size=3), draw_data([[6]] * 6), 2)
    expected = in_pieces(3, first_states).by_hand(windows_of(draw_data([[6]] * 6), 2), noisy_networks())
    assert_same(found, expected)
    assert found["first.0.num_batches_tracked"] == 12


@pytest.mark.parametrize("precision", ["bf16-mixed", "fp16"])
def test_mixed_precision_gives_the_update_of_a_whole_batch(precision):
    data, seen = draw_data([[8]] * 2, torch.float32), set()

    def forward(self, batch, stage):
        if not is_a_trial(self):
            seen.add(self.nets.first(batch["x"]).dtype)
        return {"loss": clip(self.nets, batch, 0, GlobalLoss)}

    flags = {"plugins": fp16(init_scale=1024)} if precision == "fp16" else {"precision": precision}
    found = train(module_of(forward, networks(torch.float32), micro_batch_size=3), data, 2, **flags)
    start, expected = networks(torch.float32).state_dict(), CLIP.by_hand([data], networks(torch.float32)).state_dict()
    step, true_step = (torch.cat([(w[key] - start[key]).flatten() for key in start]) for w in (found, expected))
    assert (step - true_step).norm() < (0.003 if precision == "fp16" else 0.03) * true_step.norm()
    assert seen == {torch.float16 if precision == "fp16" else torch.bfloat16}


def test_an_overflow_drops_the_update_and_lowers_the_scale():
    module, data = CLIP.module(networks(torch.float32), micro_batch_size=2), draw_data([[5]], torch.float32)
    assert_same(train(module, data, plugins=fp16(init_scale=2.0**40)), networks(torch.float32), exactly=True)
    assert (module.trainer.scaler.get_scale(), module.skipped_updates) == (2.0**39, 0)


def test_metrics_logs_buffers_and_callbacks_see_each_sample_once():
    def forward(self, batch, stage):
        size = len(batch["x"])
        self.metrics[stage]["seen"].update(size)
        self.nets.count += size
        self.calls += 1
        self.log("size", float(size), on_step=False, on_epoch=True, reduce_fx="sum")
        a = self.nets.first(batch["x"]) * self.calls / self.nets.count
        return {"loss": GlobalLoss(function, a), "log": {"x": batch["x"].mean()}, "features": a, "target": batch["y"]}

    def function(a):
        sizes.append(len(a))
        return {"loss": a.var(), "log": {"rows": len(a)}}

    (nets := networks()).register_buffer("count", torch.tensor(0))
    sizes, outputs, rows, metrics = [], [], Rows(), {"seen": SumMetric(), "labels": (SumMetric(), "target")}
    module = module_of(forward, nets, metrics={"fit": metrics}, calls=0, micro_batch_size=4)
    watch = lightning.pytorch.callbacks.LambdaCallback(on_train_batch_end=lambda *args: outputs.append(args[2]))
    train(module, DATA, 2, logger=rows, log_every_n_steps=1, callbacks=[watch])
    logged = module.trainer.callback_metrics
    assert (logged["train_seen"], logged["size"], nets.count, module.calls) == (23, 23, 23, 8)
    assert logged["train_labels"] == joined(DATA)["y"].sum()
    assert sizes == rows.column("train_rows") == [9, 9, 5]
    assert rows.column("train_x") == pytest.approx(
        [joined(window)["x"].mean().item() for window in windows_of(DATA, 2)]
    )
    assert [len(output["features"]) for output in outputs] == [5, 4, 6, 3, 5]
    assert [output["loss"] is None for output in outputs] == [True, False, True, False, False]
    assert [output["loss"] for output in outputs[1::2]] == pytest.approx(rows.column("train_loss")[:2])


def test_a_teacher_follows_and_a_probe_changes_nothing():
    def forward(self, batch, stage):
        student, teacher = self.nets.first(batch["x"]), self.nets.second(batch["z"])
        return {"loss": GlobalLoss(info_nce, student, teacher, 2.0), "features": student, "target": batch["y"]}

    (nets := networks()).scale.requires_grad_(False)
    expected, head = copy.deepcopy(nets), nn.Linear(4, 4).double()
    probe = cb.OnlineProbe("probe", "features", "target", trained_head := copy.deepcopy(head), optim=sgd())
    module = module_of(forward, nets, micro_batch_size=2)
    found = train(module, DATA, 2, callbacks=[cb.EMA("nets.first", "nets.second", 0.8), probe])
    expected.second.load_state_dict(expected.first.state_dict())
    optimizers = [MOMENTUM(expected.first.parameters()), torch.optim.SGD(head.parameters(), lr=0.1)]
    for batch in map(joined, windows_of(DATA, 2)):
        student = expected.first(batch["x"])
        info_nce(student, expected.second(batch["z"]).detach(), 2).backward()
        F.cross_entropy(head(student.detach()), batch["y"]).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        for average, live in zip(expected.second.parameters(), expected.first.parameters(), strict=True):
            average.data.lerp_(live.data, 0.2)
    assert_same(found, expected)
    assert_same(trained_head, head)


def cramped(self, batch, stage):
    self.nets.count += len(batch["x"])
    a, b = F.normalize(self.nets.first(batch["x"])), F.normalize(self.nets.second(batch["z"]))
    if len(a) > self.room and self.global_step >= 1:
        if self.where == "forward":
            raise torch.OutOfMemoryError("out of memory")
        a = FailInBackward.apply(a)

    def function(*args):
        self.nets.rows += len(args[0])
        return info_nce(*args)

    return {"loss": GlobalLoss(function, a, b, self.nets.scale.exp())}


def run_cramped(where, data, **flags):
    nets = networks()
    for name in ("count", "rows"):
        nets.register_buffer(name, torch.tensor(0), persistent=False)
    module = module_of(cramped, nets, micro_batch_size="auto", where=where, room=9 if processes.rank() else 2)
    return train(module, data, 2, **flags), int(nets.count), int(nets.rows)


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_running_out_of_memory_in_either_pass(where):
    found, count, rows = run_cramped(where, DATA)
    assert_same(found, CLIP.by_hand(windows_of(DATA, 2)))
    assert count == rows == 23


def cramped_on_ranks(data):
    return [run_cramped(where, data, **processes.flags_for("ddp")) for where in ("forward", "backward")]


def test_one_rank_running_out_of_memory():
    data = draw_data([[5, 3], [4, 4], [6, 2], [3, 5]])
    for results in processes.on_kept_ranks(cramped_on_ranks, data):
        for found, _, rows in results:
            assert_same(found, CLIP.by_hand(windows_of(data, 2)))
            assert rows == 32


def peak_of(micro_batches):
    def forward(self, batch, stage):
        wide = self.nets.first(batch["x"]).repeat(1, 2000).tanh().tanh().tanh()
        return {"loss": GlobalLoss(torch.var, wide[:, :4])}

    with PeakTracker() as tracker:
        train(module_of(forward, micro_batch_size=16), draw_data([[16 * micro_batches]] * 2))
    return tracker.peak


def test_only_one_micro_batch_has_activations():
    assert 16 * 8000 * 8 * 3 < peak_of(32) < 1.05 * peak_of(2) < 1.1 * peak_of(1)


@pytest.mark.parametrize(("size", "forwards"), [(None, 1), (2, 7)])
def test_the_last_micro_batch_is_not_run_again(size, forwards):
    calls = []
    module = module_of(lambda *args: calls.append(is_a_trial(args[0])) or noisy(*args), micro_batch_size=size)
    train(module, draw_data([[8]] * 3))
    assert calls.count(False) == 3 * forwards


def all_reduces(name):
    traffic, module = Traffic(), RECIPES[name].module(micro_batch_size=2)
    train(module, draw_data([[4, 3]] * 10), 2, callbacks=[traffic], **processes.flags_for("ddp"))
    return len(traffic.reductions)


@pytest.mark.parametrize(("name", "count"), [("clip", 5), ("gan", 10), ("five to one", 6)])
def test_one_all_reduce_per_optimizer_step(name, count):
    assert processes.on_kept_ranks(all_reduces, name) == [count] * 2


class Pairs(torch.utils.data.Dataset):
    def __init__(self, size):
        self.batch = draw_data([[size]])[0][0]

    def __len__(self):
        return len(self.batch["x"])

    def __getitem__(self, index):
        return {key: value[index] for key, value in self.batch.items()}


def fit_pairs(name, strategy, size):
    data = fulmen.DataModule(Pairs(size), Pairs(9), batch_size=4 if strategy else 8, shuffle=False)
    module = RECIPES[name].module(micro_batch_size=3)
    run = trainer(max_epochs=2, **(processes.flags_for(strategy) if strategy else {}))
    run.fit(module, data)
    return processes.whole_weights(module.nets), run.callback_metrics["val_loss"], run.callback_metrics["train_loss"]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize(("name", "size"), [("clip", 17), ("moco", 17), ("captured scale", 19)])
def test_a_rank_without_samples_and_the_order_of_rows(name, size, strategy):
    whole = Pairs(size).batch
    windows = [[[{key: value[start : start + 8] for key, value in whole.items()}]] for start in range(0, size, 8)]
    alone = fit_pairs(name, None, size)
    for found in processes.on_kept_ranks(fit_pairs, name, strategy, size):
        assert_same(found, alone)
        if name != "moco":  # Its function also moves the queue in validation.
            assert_same(found[0], RECIPES[name].by_hand(windows * 2))


def test_evaluation_spans_one_batch_whatever_its_micro_batches():
    (metrics,) = trainer().validate(CLIP.module(micro_batch_size=2), own_batches(DATA), verbose=False)
    losses = [len(b["x"]) * clip(networks(), b, 0, lambda f, *args: f(*args)).item() for (b,) in DATA]
    assert metrics["val_loss"] == pytest.approx(sum(losses) / 23)


def with_head(nets, batch, step, whole):
    return whole(lambda a, b: info_nce(nets.second(a), b, 2), nets.first(batch["x"]), nets.first(batch["z"]))


def with_own_weight(nets, batch, step, whole):
    return whole(lambda a: (a * nets.weight).var(), nets.first(batch["x"]))


def weighted_networks():
    (nets := networks()).weight = nn.Parameter(torch.arange(4.0).double())
    return nets


def run_sharded(function, data):
    module = Recipe({"": function}).module(weighted_networks(), micro_batch_size=2)
    return train(module, data, 2, **processes.flags_for("fsdp"))


def test_the_function_may_call_a_sharded_network_but_not_read_its_weights():
    data = draw_data([[5, 3], [4, 4], [6, 2], [3, 5]])
    expected = Recipe({"": with_head}).by_hand(windows_of(data, 2), weighted_networks())
    assert_same(processes.on_kept_ranks(run_sharded, with_head, data)[0], expected)
    with pytest.raises(AssertionError, match=r"(?s)GlobalLoss: the function failed.*Under FSDP2"):
        processes.on_ranks(run_sharded, with_own_weight, data)


def sometimes(nets, batch, step, whole):
    if step % 3 == 1:
        return None
    return clip(nets, batch, step, whole) if step % 3 else nets.first(batch["x"]).square().mean()


def test_forward_may_change_its_kind_of_loss():
    recipe, data = Recipe({"": sometimes}), draw_data([[5], [4]] * 6)
    assert_same(train(recipe.module(micro_batch_size=2), data, 2), recipe.by_hand(windows_of(data, 2)))


def unless_small(nets, batch, step, whole):
    return clip(nets, batch, step, whole) if len(batch["x"]) > 1 else None


def run_with_gaps(data):
    module, run = Recipe({"": unless_small}).module(), trainer(max_epochs=1, **processes.flags_for("ddp"))
    run.fit(module, own_batches(data), own_batches(data[1:]))
    return module.nets.state_dict(), run.callback_metrics["val_loss"]


def test_the_first_one_may_come_late_and_on_one_rank_alone():
    data = draw_data([[1, 1], [4, 1], [3, 5]])
    first, second = processes.on_kept_ranks(run_with_gaps, data)
    assert_same(first, second, exactly=True)
    assert_same(first[0], CLIP.by_hand([[data[1][:1]], [data[2]]]))


def switching(nets, batch, step, whole):
    return clip(nets, batch, step, whole) if len(batch["x"]) > 1 else nets.first(batch["x"]).square().mean()


def after_a_step(nets, batch, step, whole):
    return clip(nets, batch, step, whole) if step else nets.first(batch["x"]).square().mean()


def run_switching(data, stage, strategy, seconds):
    whole_batch._PATIENCE = timedelta(seconds=seconds)
    module, run = Recipe({"": switching}).module(), trainer(max_epochs=1, **processes.flags_for(strategy))
    getattr(run, stage)(module, own_batches(data))
    return processes.whole_weights(module.nets)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_all_ranks_may_switch_to_one_together(strategy):
    data = draw_data([[1, 1], [4, 3], [3, 5]])
    weights, _ = processes.on_ranks(run_switching, data, "fit", strategy, 100)
    assert_same(weights, Recipe({"": after_a_step}).by_hand(windows_of(data, 1)))


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("stage", "strategy", "last", "seconds"),
    [("fit", "ddp", 1, 1), ("fit", "fsdp", 1, 1), ("validate", "ddp", 1, 1), ("validate", "ddp", 5, 100)],
)
def test_a_switch_on_one_rank_alone_is_an_error_and_no_hang(stage, strategy, last, seconds):
    with pytest.raises(AssertionError, match=r"GlobalLoss: rank \d has its first one|taken different paths: rank"):
        processes.on_ranks(run_switching, draw_data([[1, 1], [4, 1], [3, last]]), stage, strategy, seconds, timeout=60)


def captured_inside(self, batch, stage):
    kept = {"labels": batch["y"]}
    return {"loss": GlobalLoss(lambda a: F.cross_entropy(a, kept["labels"]), self.nets.first(batch["x"]))}


def captured_on_self(self, batch, stage):
    self.centre = batch["x"].mean()
    return {"loss": GlobalLoss(lambda a: (a - self.centre).square().mean(), self.nets.first(batch["x"]))}


def captured(self, batch, stage):
    scale = self.nets.scale.exp()
    return {"loss": GlobalLoss(lambda a: (a * scale).var(), self.nets.first(batch["x"]))}


def captured_labels(self, batch, stage):
    labels = batch["y"]
    return {"loss": GlobalLoss(lambda a: F.cross_entropy(a, labels), self.nets.first(batch["x"]))}


def of_features(build):
    return lambda self, batch, stage: {"loss": build(self.nets.first(batch["x"]))}


OWN_GENERATOR = torch.Generator()
BAD = {
    "argument 2 differs between micro-batches": of_features(lambda a: GlobalLoss(torch.mul, a, a.mean())),
    "argument 2 differs between micro-batches or ranks: 3, and 2": of_features(lambda a: GlobalLoss(max, a, len(a))),
    "rows of shape [3], and torch.float64 rows of shape [2]": of_features(lambda a: GlobalLoss(torch.var, a @ a.T)),
    "must return a scalar tensor, such as a mean; got shape [5, 4]": of_features(lambda a: GlobalLoss(torch.abs, a)),
    "must return a scalar tensor, such as a mean; got float": of_features(lambda a: GlobalLoss(lambda a: 1.0, a)),
    "forward gave other values (argument 1)": of_features(
        lambda a: GlobalLoss(torch.var, a + torch.rand(a.shape, generator=OWN_GENERATOR))
    ),
    "uses a tensor that forward has computed from parameters": captured,
    "'labels', which the function captures, differs": captured_labels,
    "'kept.labels', which the function captures": captured_inside,
    "'self.centre', which the function captures": captured_on_self,
    "'itself.weight', which": of_features(lambda a: GlobalLoss(nn.CrossEntropyLoss(a.detach()[0].exp()), a, a.abs())),
    "depends on no trainable parameter": of_features(lambda a: GlobalLoss(torch.var, a.detach())),
    "the first argument is the function": of_features(lambda a: GlobalLoss(a.var())),
    "has no value until the whole batch is there": of_features(lambda a: a.mean() + GlobalLoss(torch.var, a)),
    "must be forward's whole loss": of_features(lambda a: {"default": GlobalLoss(torch.var, a)}),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_refused_before_any_weight_changes(message):
    module = module_of(BAD[message], micro_batch_size=3, optim={"default": sgd()})
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        train(module, DATA)
    assert_same(module.nets, networks(), exactly=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["clip", slow("global phases")])
def test_compiled(name):
    (module := RECIPES[name].module(micro_batch_size=3)).compile(backend="aot_eager")
    assert_same(train(module, DATA, 2), RECIPES[name].by_hand(windows_of(DATA, 2)))


def test_without_an_optimizer_the_loss_that_hooks_get_has_no_graph():
    def forward(self, batch, stage):
        return {"loss": GlobalLoss(lambda rows: rows.square().mean(), self.nets(batch))}

    losses, data = [], torch.utils.data.DataLoader(torch.ones(4, 2), 2)
    watcher = LambdaCallback(on_train_batch_end=lambda _, __, outputs, *___: losses.append(outputs["loss"]))
    trainer(max_epochs=1, callbacks=[watcher]).fit(module_of(forward, nn.Linear(2, 2), optim=None), data)
    assert len(losses) == 2 and not any(loss.requires_grad for loss in losses)
