import copy
import math

import lightning
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from safetensors.torch import load_file
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import fulmen
from fulmen import callbacks as cb
from tests.callbacks.models import data, forward, model
from tests.helpers import (
    Rates,
    Rows,
    assert_same,
    batches,
    classifier,
    classify,
    loader,
    mlp,
    sgd,
    train_by_hand,
    trainer,
)
from tests.processes import flags_for, on_kept_ranks, rank, whole_weights
from tests.run.stops import FLAGS
from tests.run.test_fit import DATA, scripted


def cosine(start, end, steps):
    return [end + (start - end) * (1 + math.cos(math.pi * step / steps)) / 2 for step in range(steps)]


def test_a_teacher_starts_as_a_copy_and_follows_each_applied_update():
    items = batches([4] * 8)
    items[2][0][0] = torch.nan
    module = classifier(optim=sgd(), teacher=mlp(5))
    run = trainer(max_epochs=1, accumulate_grad_batches=2, callbacks=cb.EMA("net", "teacher", (0.5, 1)))
    run.fit(module, loader(items))
    student, teacher = mlp(), mlp().state_dict()
    for step, decay in enumerate(cosine(0.5, 1, 4)):
        if step != 1:
            train_by_hand(student, [items[2 * step : 2 * step + 2]])
            teacher = {
                name: decay * teacher[name] + (1 - decay) * value for name, value in student.state_dict().items()
            }
    assert_same(module.teacher, teacher)


def test_float_buffers_are_averaged_and_integer_ones_copied():
    module = model()
    trainer(max_steps=1, callbacks=cb.EMA("backbone", "teacher", 0.75)).fit(module, data(val=0))
    assert_same(module.teacher[1].running_mean, module.backbone[1].running_mean / 4)
    assert module.teacher[1].num_batches_tracked == 1


def test_without_a_target_it_evaluates_and_exports_with_torchs_average():
    items, live = batches([4] * 5), mlp()
    average = AveragedModel(live, multi_avg_fn=get_ema_multi_avg_fn(0.8))
    for item in items:
        average.update_parameters(train_by_hand(live, [item]))
    module, ema = classifier(optim=sgd()), cb.EMA("net", decay=0.8)
    (before,) = trainer(callbacks=ema).validate(module, loader(items[:1]), verbose=False)
    assert before["val_loss"] == pytest.approx(F.cross_entropy(mlp()(items[0][0]), items[0][1]).item())
    result = fulmen.fit(module, loader(items), loader(items[:1]), run_dir="run", max_epochs=1, callbacks=ema, **FLAGS)
    assert result.metrics["val_loss"] == pytest.approx(F.cross_entropy(average(items[0][0]), items[0][1]).item())
    assert_same(module.net, average.module)
    assert_same(load_file("run/model.safetensors"), nn.ModuleDict({"net": average.module}))
    stock = classifier(optim=sgd())
    trainer(max_epochs=1, callbacks=ema).fit(stock, loader(items), loader(items))
    assert_same(stock.net, average.module)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: cb.EMA("backbon"), "Did you mean 'backbone'"),
        (lambda: cb.EMA("backbone", "head"), "the two differ in"),
        (lambda: cb.EMA("backbone", decay=99), "a number from 0 to 1"),
        (lambda: [cb.EMA("backbone"), cb.EMA("backbone.0")], "stand for the same weights"),
        (lambda: cb.Unfreeze("heda", epoch=1), "Unfreeze.modules: 'heda' matches no module. Did you mean 'head'"),
        (lambda: cb.EMA("backbone", decay=lambda step: 0.9), r"called with \(step, total_steps\)"),
        (lambda: cb.EMA("backbone", decay=lambda step, total: step), "is 2.0 at step 2"),
        (lambda: cb.EMA("backbone", "teacher", name="a"), "a further average without a target"),
        (lambda: cb.OnlineKNN("knn", "x", "y", temperature=0), "must be above 0"),
        (lambda: cb.Unfreeze("head"), "either epoch= or step="),
        (lambda: cb.WeightDecaySchedule(0, 1), "no parameter group has weight decay"),
        (lambda: [cb.WeightDecaySchedule(0, 1), cb.WeightDecaySchedule(0, 2)], "for the same optimizer"),
        (lambda: cb.RankMe("loss", "x"), "logs under that name already"),
        (lambda: cb.OnlineKNN("knn", "x", "y", num_classes=2), "training had class 2"),
        (lambda: cb.RestoreBest("val_los", "min"), "Did you mean 'val_loss'"),
        (lambda: cb.Listeners([cb.MetricListener("score")]), "better low or high"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(ValueError, match=message):
        trainer(max_epochs=1, callbacks=make()).fit(model(plain=True), data())


class Changes(lightning.Callback):
    def __init__(self):
        self.by_batch = []

    def on_train_batch_start(self, trainer, module, *_):
        module.train()
        self.before = whole_weights(module)

    def on_train_batch_end(self, trainer, module, *_):
        after = whole_weights(module)
        self.by_batch.append({name for name in after if not torch.equal(after[name], self.before[name])})


def unfreeze(when, strategy=None):
    module, changes = model(), Changes()
    module.backbone[0].bias.requires_grad_(False)
    flags = flags_for(strategy) if strategy else {}
    trainer(max_epochs=2, callbacks=[changes, cb.Unfreeze("backbone", **when)], **flags).fit(
        module, data(16, batch_size=4 if strategy else 8)
    )
    assert not any("backbone.0.bias" in names for names in changes.by_batch)
    weights = {name: value for name, value in whole_weights(module).items() if "running" not in name}
    return [sum(name.startswith("backbone") for name in names) for names in changes.by_batch], weights


@pytest.mark.parametrize(("when", "expected"), [({"epoch": 1}, [0, 0, 6, 6]), ({"step": 3}, [0, 0, 0, 6])])
def test_unfreeze_holds_weights_and_statistics(when, expected):
    assert unfreeze(when)[0] == expected


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_unfreeze_keeps_ranks_together(strategy):
    first, second = on_kept_ranks(unfreeze, {"step": 1}, strategy)
    assert first[0] == [0, 6, 6, 6]
    assert_same(first[1], second[1], exactly=True)


def test_unfreeze_opens_what_the_user_froze_whole_and_leaves_an_unfinished_module_as_it_came():
    module = model()
    module.backbone.requires_grad_(False).eval()
    trainer(max_steps=2, callbacks=[cb.Unfreeze("backbone", step=1), cb.Unfreeze("head", step=9)]).fit(module, data())
    assert module.backbone[1].num_batches_tracked == 1 and module.backbone[0].weight.requires_grad
    assert module.head.weight.requires_grad


def test_weight_decay_follows_a_cosine_and_spares_groups_without():
    items, net = batches([4] * 4), mlp()
    module = classifier(optim=sgd(optimizer={"type": "SGD", "lr": 0.1, "weight_decay": 9, "exclude_bias_norm": True}))
    trainer(max_epochs=1, callbacks=cb.WeightDecaySchedule(0, 2)).fit(module, loader(items))
    optimizer = torch.optim.SGD([{"params": [p for p in net.parameters() if p.ndim == n]} for n in (2, 1)], lr=0.1)
    for (x, y), decay in zip(items, cosine(0, 2, 4), strict=True):
        optimizer.param_groups[0]["weight_decay"] = decay
        optimizer.zero_grad()
        F.cross_entropy(net(x), y).backward()
        optimizer.step()
    assert_same(module.net, net)


class Fail(lightning.Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 7:
            raise ZeroDivisionError


def test_the_best_weights_come_back_however_training_ends():
    ended, failed, in_a_run = (classifier(forward=scripted, optim=sgd()) for _ in range(3))
    trainer(max_epochs=4, callbacks=cb.RestoreBest("val_loss")).fit(ended, loader(DATA), loader(DATA))
    with pytest.raises(ZeroDivisionError):
        trainer(max_epochs=4, callbacks=[cb.RestoreBest("val_loss"), Fail()]).fit(failed, loader(DATA), loader(DATA))
    options = {"run_dir": "run", "max_epochs": 4, "callbacks": cb.RestoreBest("val_loss"), **FLAGS}
    assert fulmen.fit(in_a_run, loader(DATA), loader(DATA), **options).metrics["val_loss"] == 1
    for module in (ended, failed, in_a_run):
        assert_same(module.net, train_by_hand(mlp(), DATA * 2))


@pytest.mark.parametrize("order", [1, -1])
def test_the_best_of_an_average_is_what_was_evaluated(order):
    module, best = model(), cb.RestoreBest("val_loss", "max")
    trainer(max_epochs=3, callbacks=[best, cb.EMA("backbone", decay=0.5)][::order]).fit(module, data())
    bare = model(forward=forward, backbone=copy.deepcopy(module.backbone), head=module.head)
    assert trainer().validate(bare, data(), verbose=False) == [{"val_loss": best.best_score}]


class Scripted(cb.Listener):
    def __init__(self, votes):
        self.votes = votes

    def vote(self, trainer, metrics):
        assert "train_loss" in metrics
        return {"s": self.STOP, "d": self.DONT_STOP, ".": self.NO_DECISION}[self.votes[trainer.current_epoch]]


def epochs_until_stop(*votes, strategy=None):
    run = trainer(max_epochs=4, callbacks=cb.Listeners(map(Scripted, votes)), **flags_for(strategy) if strategy else {})
    run.fit(classifier(), loader(DATA))
    return run.current_epoch


@pytest.mark.parametrize(("votes", "epochs"), [((".s..",), 2), (("ssss", "dd.d"), 3), (("....", "dddd"), 4)])
def test_a_stop_needs_one_for_it_and_none_against(votes, epochs):
    assert epochs_until_stop(*votes) == epochs


def vote_on_a_rank():
    return epochs_until_stop(["d...", "ss.."][rank()], strategy="ddp")


def test_all_ranks_stop_together():
    assert on_kept_ranks(vote_on_a_rank) == [2, 2]


def two_scores(self, batch, stage):
    scores = {"a": [1, 0, 0, 0, 0, 0, 9], "b": [0, 1, 2, 3, 0, 0, 9]}
    return {
        **classify(self, batch, stage),
        "log": {name: values[self.current_epoch] for name, values in scores.items()},
    }


def test_a_run_follows_two_metrics():
    rows, listeners = Rows(), [cb.MetricListener(name, "max", patience=2) for name in ("val_a", "val_b")]
    options = {"run_dir": "run", "max_epochs": 7, "logger": rows, "callbacks": cb.Listeners(listeners), **FLAGS}
    result = fulmen.fit(classifier(forward=two_scores, optim=sgd()), loader(DATA), loader(DATA), **options)
    assert (result.stop_reason, result.trainer.current_epoch) == ("callback", 6)
    assert (rows.hyperparameters["best_val_a"], rows.hyperparameters["best_val_b"]) == (1, 3)
    for listener, epochs in zip(listeners, (1, 4), strict=True):
        loaded = fulmen.Module.load_from_checkpoint(listener.best_path, forward=classify, net=mlp(9))
        assert_same(loaded.net, train_by_hand(mlp(), DATA * epochs))


def test_a_16_bit_teacher_moves_by_steps_too_small_for_it():
    module = classifier(optim=sgd(0), teacher=mlp())

    class Jump(lightning.Callback):
        def on_train_batch_start(self, *_):
            module.net[0].bias.data.fill_(2)

    module.net[0].bias.data.fill_(1)
    trainer(max_epochs=50, precision="bf16-true", callbacks=[cb.EMA("net", "teacher"), Jump()]).fit(
        module, loader(DATA)
    )
    assert module.teacher[0].bias.tolist() == pytest.approx([2 - 0.999**100] * 6, abs=2**-8)


def test_a_checkpoint_on_exception_has_the_live_weights():
    module, callbacks = classifier(forward=scripted, optim=sgd()), [cb.RestoreBest("val_loss"), Fail()]
    with pytest.raises(ZeroDivisionError):
        trainer(max_epochs=4, callbacks=[*callbacks, OnExceptionCheckpoint(".")]).fit(
            module, loader(DATA), loader(DATA)
        )
    assert_same(module.net, train_by_hand(mlp(), DATA * 2))
    assert_same(torch.load("on_exception.ckpt")["state_dict"], classifier(net=train_by_hand(mlp(), (DATA * 4)[:7])))


def taking_turns(self, batch, stage):
    name = "generator" if self.global_step % 6 == 5 else "critic"
    return {"loss": {name: F.cross_entropy(getattr(self, name)(batch[0]), batch[1])}}


def adversaries(**schedules):
    optim = {name: sgd(1.0, modules=name, scheduler=schedules.get(name)) for name in ("critic", "generator")}
    return fulmen.Module(forward=taking_turns, critic=mlp(), generator=mlp(1), optim=optim)


def test_an_inferred_schedule_ends_with_the_run_when_losses_take_turns():
    def rates(run_dir, steps, **options):
        module, seen = adversaries(generator="LinearLR", critic={"type": "LinearLR", "total_iters": 40}), Rates()
        fulmen.fit(
            module, loader(batches([4] * 18)), run_dir=run_dir, max_steps=steps, callbacks=seen, **options, **FLAGS
        )
        return seen.seen

    critic, generator = rates("whole", 18)
    assert generator == pytest.approx([1 - step / 18 for step in (5, 11, 17)])
    assert critic == pytest.approx([1 - step / 40 for step in range(15)])
    rates("stretched", 8)
    assert rates("stretched", 18)[1] == pytest.approx(generator[1:])


def test_an_average_follows_only_when_its_sources_optimizer_steps():
    module, items = adversaries(), batches([4] * 12)
    module.teacher = mlp()
    trainer(max_epochs=1, callbacks=cb.EMA("generator", "teacher", 0.5)).fit(module, loader(items))
    expected, live = mlp(1).state_dict(), mlp(1)
    for item in items[5::6]:
        expected = {
            name: (expected[name] + now) / 2 for name, now in train_by_hand(live, [item], 1).state_dict().items()
        }
    assert_same(module.teacher, expected)


def warming(step, total):
    return min(0.9, step / total)


def test_several_averages_side_by_side():
    def run(steps):
        averages = [
            cb.EMA("net", decay=0.5),
            cb.EMA("net", decay=0.9, name="slow"),
            cb.EMA("net", decay=warming, name="v1.0"),
        ]
        stop = lightning.pytorch.callbacks.LambdaCallback(
            on_train_batch_start=lambda run, *_: 1 / (run.global_step - steps)
        )
        options = {"max_steps": 6, "save_every": 1, "callbacks": [*averages, stop], **FLAGS}
        fulmen.fit(module := classifier(optim=sgd()), loader(items), run_dir="run", **options)
        return module, averages

    items, live, expected = batches([4] * 6), mlp(), [None] * 3
    for step, item in enumerate(items):
        now = copy.deepcopy(train_by_hand(live, [item]).state_dict())
        pairs = zip(expected, (0.5, 0.9, warming(step, 6)), strict=True)
        expected = [{n: decay * (old or now)[n] + (1 - decay) * now[n] for n in now} for old, decay in pairs]
    with pytest.raises(ZeroDivisionError):
        run(3)
    module, averages = run(99)
    final = copy.deepcopy(module.net)
    assert_same(final, expected[0])
    for average, weights in zip(averages, expected, strict=True):
        with average.applied(module):
            assert_same(module.net, weights)
        assert_same(module.net, final, exactly=True)
    assert load_file("run/model.safetensors").keys() == classifier().state_dict().keys()
