"""Data that the model makes: a plain loop is the oracle, and every stop resumes to the same bits."""

import collections
import functools
import shutil
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, StackDataset, TensorDataset

import fulmen
from fulmen.checkpoint.names import oldest_first
from tests.helpers import (
    Plain,
    Rates,
    assert_same,
    batches,
    classifier,
    classify,
    fp16,
    mlp,
    sgd,
    slow,
    train_by_hand,
    trainer,
)
from tests.plain.fits import assert_resumes_exactly, fit
from tests.processes import flags_for, on_kept_ranks, whole_weights

SIZES = [10, 4, 7, 9, 5, 8] * 9


def contrary(net, number, size=None):
    """Labels that depend on the weights: each sample's is the class that they like least."""
    ((x, _),) = batches([SIZES[number] if size is None else size], seed=number)
    return x, net(x).argmin(1)


def collect(module, number):
    assert not torch.is_grad_enabled()
    return list(zip(*contrary(module.net, number), strict=True))


def by_hand(updates, window, reuse=2, make=contrary):
    net, done = mlp(), 0
    for number in range(99):
        with torch.no_grad():
            x, y = make(net, number)
        for item in reuse * list(zip(x.split(window), y.split(window), strict=True)):
            train_by_hand(net, [item])
            if (done := done + 1) == updates:
                return net
    raise AssertionError


def rollouts(collector=collect, reuse=2, **options):
    return fulmen.DataModule(fulmen.Rollouts(collector, reuse), **{"batch_size": 3, "shuffle": False, **options})


def own():
    return classifier(optim=sgd())


@pytest.mark.parametrize("build", [own, Plain])
@pytest.mark.parametrize(
    ("data", "options"),
    [
        ({}, {}),
        ({}, {"accumulate_grad_batches": 2}),
        ({}, {"micro_batch_size": 2, "accumulate_grad_batches": 3}),
        ({"steps_per_epoch": 5, "val": TensorDataset(*batches([4])[0])}, {}),
        ({"steps_per_epoch": 5}, {"reload_dataloaders_every_n_epochs": 1}),
        ({"collate_fn": torch.utils.data.default_collate, "num_workers": 2}, {}),
    ],
)
def test_each_round_sees_every_update_before_it_and_no_window_spans_two_uses(build, data, options):
    fit(module := build(), rollouts(**data), max_steps=23, **options)
    assert_same(module.net, by_hand(23, 3 * options.get("accumulate_grad_batches", 1)))


@pytest.mark.parametrize("limits", [{}, {"max_steps": 100}])
def test_a_schedule_keeps_its_length_when_accumulation_begins_and_the_rounds_leave_the_updates_uncountable(limits):
    callbacks = [rates := Rates(), lightning.pytorch.callbacks.GradientAccumulationScheduler({1: 2})]
    module = classifier(optim={"type": "SGD", "lr": 0.1})
    trainer(max_epochs=3, callbacks=callbacks, **limits).fit(module, rollouts(steps_per_epoch=6))
    assert rates.seen[0][:12] == pytest.approx(0.05 * (1 + np.cos(np.pi * np.arange(12) / 12)))


def test_the_stock_trainer_takes_them_and_no_round_is_collected_ahead():
    def noting(module, number):
        rounds.append((number, module.global_step))
        return collect(module, number)

    rounds = []
    trainer(max_steps=12).fit(module := own(), rollouts(noting))
    assert rounds == [(0, 0), (1, 8)]
    assert_same(module.net, by_hand(12, 3))


@pytest.mark.parametrize(
    "form", [TensorDataset, StackDataset, lambda x, y: iter(zip(x.numpy(), y.tolist(), strict=True))]
)
def test_other_forms_of_samples_give_the_same(form):
    fit(module := own(), rollouts(lambda module, number: form(*contrary(module.net, number))), max_steps=15)
    assert_same(module.net, by_hand(15, 3))


@pytest.mark.parametrize("drop_last", [False, True])
def test_each_use_has_the_rounds_samples_in_an_order_of_its_own(drop_last):
    def forward(self, batch, stage):
        return {"loss": self.net[0].weight.sum(), "num_items": len(batch)}

    class Noting(lightning.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            seen.append(batch.tolist())

    seen, per_use = [], 3 if drop_last else 4
    data = rollouts(lambda _, number: range(100 * number, 100 * number + 10), shuffle=True, drop_last=drop_last)
    fit(classifier(forward=forward), data, max_steps=4 * per_use, callbacks=[Noting()])
    uses = [[one for batch in seen[at : at + per_use] for one in batch] for at in range(0, len(seen), per_use)]
    assert [len(set(use)) for use in uses] == [10 - drop_last] * 4 and uses[0] != uses[1]
    assert [{one // 100 for one in use} for use in uses] == [{0}, {0}, {1}, {1}]


def test_an_optimizer_with_a_frequency_counts_windows_across_rounds():
    module = classifier(optim={"a": sgd(modules=r"net\.0"), "b": sgd(modules=r"net\.2", frequency=2)})

    class Noting(fulmen.callbacks.Callback):
        def on_after_update(self, context, update):
            stepped.append(update.stepped)

    stepped = []
    fit(module, rollouts(reuse=1, batch_size=16), max_steps=4, callbacks=[Noting()])
    assert stepped == [("a",), ("a", "b")] * 2


class Replaying:
    """An environment that drifts, and a replay buffer."""

    def __init__(self, fails_at=None):
        self.place, self.buffer, self.fails_at = np.zeros(4, np.float32), collections.deque(maxlen=12), fails_at
        self.generator = np.random.default_rng(0)

    def __call__(self, module, number):
        module.eval()
        for _ in range(3 + number % 3 + 2 * module.global_rank):
            self.place = 0.8 * self.place + self.generator.normal(size=4).astype(np.float32) + torch.randn(4).numpy()
            action = torch.distributions.Categorical(logits=-module.net(torch.tensor(self.place)).float()).sample()
            self.buffer.append((self.place, int(action)))
            module.log("action", action)
            module.played += 1
        if number == self.fails_at and module.global_rank == module.trainer.world_size - 1:
            raise TimeoutError("the simulator is gone")
        return [self.buffer[at] for at in np.random.permutation(len(self.buffer))[:7]]

    def state_dict(self):
        return {"place": self.place, "buffer": self.buffer, "generator": self.generator}

    def load_state_dict(self, state):
        vars(self).update(state)


def noisy(kind="module"):
    module = Plain() if kind == "plain" else classifier(optim={"type": "Adam", "lr": 0.03})
    if kind == "phases":
        optim = {"a": sgd(modules=r"net\.0"), "b": sgd(modules=r"net\.2")}
        module = classifier(forward={"a": classify, "b": classify}, optim=optim)
    module.net.insert(2, nn.Sequential(nn.Dropout(0.2), module.net.pop(2)))
    module.played = 0
    return module


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("kind", "data", "options"),
    [
        ("module", {}, {"accumulate_grad_batches": 2}),
        ("plain", {"steps_per_epoch": 5}, {}),
        slow("phases", {"val": TensorDataset(*batches([4])[0])}, {"validate_every": 4, "accumulate_grad_batches": 2}),
        slow("module", {}, {"precision": "bf16-mixed", "micro_batch_size": 2}),
        slow("module", {}, {"plugins": fp16}),
    ],
)
def test_a_run_resumes_exactly_at_any_step(kind, data, options):
    def train(**more):
        given = {name: value() if callable(value) else value for name, value in options.items()}
        module = noisy(kind)
        return module, fit(module, rollouts(Replaying(), shuffle=True, **data), max_steps=16, **given, **more)

    assert_resumes_exactly(train, every=2)


def test_a_save_inside_a_rounds_first_window_resumes_exactly():
    class Saving(lightning.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            trainer.save_checkpoint(f"{index}.ckpt")

    def train(**options):
        module, callbacks = noisy(), [] if options else [Saving()]
        trainer(max_steps=9, accumulate_grad_batches=2, callbacks=callbacks).fit(
            module, rollouts(Replaying()), **options
        )
        return module

    whole = train()
    for index in (0, 2, 3, 6, 7):
        assert_same(resumed := train(ckpt_path=f"{index}.ckpt"), whole, exactly=True)
        assert resumed.played == whole.played


def test_the_collector_logs_one_row_for_each_round_and_leaves_the_modes():
    def logging(module, number):
        module.eval()
        module.log_dict({"reward": float(number), "tensor": torch.tensor(2.0)})
        module.log("reward", number + 1.0)
        module.log("games", 3, reduce_fx="sum")
        module.log("games", 4, reduce_fx="sum")
        return collect(module, number)

    result = fit(module := Plain(), rollouts(logging), max_steps=13)
    history = fulmen.Run("run").history
    assert history["reward"] == [(0, 0.5), (8, 1.5), (12, 2.5)] and history["games"][0] == (0, 7)
    assert result.metrics["reward"] == 2.5 and module.net.training


def test_a_collector_that_raises_loses_no_update():
    fit(whole := noisy(), rollouts(Replaying()), run_dir="whole", max_steps=20)
    with pytest.raises(TimeoutError, match=r"(?s)simulator is gone.*round 2 of the Rollouts.*at step 8"):
        fit(noisy(), rollouts(Replaying(fails_at=2)), max_steps=20)
    assert oldest_first(Path("run/checkpoints"))[-1].name == "epoch=0-step=8.ckpt"
    fit(module := noisy(), rollouts(Replaying()), max_steps=20)
    assert_same(module, whole, exactly=True)
    assert (
        Path("run/metrics.csv").read_text() == Path("whole/metrics.csv").read_text() and module.played == whole.played
    )


def test_an_empty_round_is_refused_and_loses_no_update():
    with pytest.raises(ValueError, match="collect returned no sample in round 1"):
        fit(own(), rollouts(lambda module, number: [] if number else collect(module, 0)), max_steps=20)
    assert fulmen.Run("run").checkpoints[-1].name == "epoch=0-step=8.ckpt"


class Unsavable(Replaying):
    def state_dict(self):
        return {"environment": object()}


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fit(noisy(), rollouts(Unsavable()), max_steps=5), r"Unsavable.state_dict\(\) holds an object"),
        (lambda: fit(own(), rollouts(lambda *_: [Path()]), max_steps=5), "a sample of round 0 holds .* PosixPath"),
        (lambda: fit(own(), rollouts(lambda *_: {"x": 1}), max_steps=5), "returned dict in round 0"),
        (lambda: fit(own(), rollouts(lambda *_: None), max_steps=5), "returned NoneType in round 0"),
        (lambda: fit(own(), rollouts(batch_size=11, drop_last=True), max_steps=5), "do not fill one batch of 11"),
        (lambda: fit(own(), rollouts(), max_epochs=2), "Pass max_steps or max_time"),
        (lambda: fit(own(), DataLoader(fulmen.Rollouts(collect), 3), max_steps=2), "Give them to fulmen.DataModule"),
        (lambda: trainer(max_steps=2).fit(Plain(), rollouts()), "fulmen.fit"),
        (lambda: rollouts(global_batch_size=6), "global_batch_size: it cannot go with Rollouts"),
        (lambda: rollouts(batch_size="auto"), "'auto': it cannot go with Rollouts"),
        (lambda: rollouts(val=fulmen.Rollouts(collect)), "only for training"),
        (lambda: rollouts(lambda module: []), r"must take \(module, number\)"),
        (lambda: rollouts(reuse=0), "Rollouts.reuse"),
        (lambda: fulmen.Mixture({"a": fulmen.Rollouts(collect)}, {"a": 1}), "cannot be mixed"),
    ],
)
def test_what_cannot_work_is_refused_before_any_update(make, message):
    with pytest.raises(ValueError, match=message):
        make()
    assert not list(Path().glob("run/checkpoints/*"))


def test_a_finished_run_is_returned_and_an_edited_one_refused():
    def smoothed(self, batch, stage):
        return {"loss": F.cross_entropy(self.net(batch[0]), batch[1], label_smoothing=0.2)}

    def sized(module, number, size):
        return list(zip(*contrary(module.net, number, size), strict=True))

    def run(module, size=6, reuse=2):
        return fit(module, rollouts(functools.partial(sized, size=size), reuse), max_steps=9)

    assert run(own()).metrics == run(own()).metrics
    for edit in ({"module": classifier(forward=smoothed, optim=sgd())}, {"size": 5}, {"reuse": 3}):
        with pytest.raises(ValueError, match="has another run"):
            run(**{"module": own(), **edit})


def test_check_and_explain_take_them():
    data = rollouts(collector := Replaying())
    assert fulmen.check(own(), rollouts()).ok
    fit(noisy(), rollouts(Replaying()), max_steps=12)
    report = fulmen.explain(noisy(), data, run_dir="run", step=9)
    assert report.is_exact and {source for source, _ in report.samples} == {"round 2"} and not collector.buffer


# Ranks

BY_RANK = [(7, 2), (0, 5), (3, 3), (4, 9)] * 9


def of_a_rank(net, number, rank):
    return contrary(net, 2 * number + rank, BY_RANK[number][rank])


def unequal_ranks():
    def collect(module, number):
        module.log("rank", float(module.global_rank))
        return list(zip(*of_a_rank(module.net, number, module.global_rank), strict=True))

    fit(module := own(), rollouts(collect, reuse=1), max_steps=9, **flags_for("ddp"))
    return module.net.state_dict()


def test_ranks_with_unequal_rounds_equal_one_large_batch():
    net = mlp()
    for number in range(4):
        with torch.no_grad():
            parts = [[column.split(3) for column in of_a_rank(net, number, rank)] for rank in range(2)]
        for at in range(max(len(x) for x, _ in parts)):
            train_by_hand(net, [[(x[at], y[at]) for x, y in parts if at < len(x)]])
    assert_same(on_kept_ranks(unequal_ranks)[1], net)
    shares = [share for _, share in fulmen.Run("run").history["rank"]]
    assert shares == pytest.approx([2 / 9, 5 / 6, 1 / 2, 9 / 13])


def replaying_ranks(run_dir, strategy="ddp", fails_at=None):
    module, data = noisy(), rollouts(Replaying(fails_at), shuffle=True)
    try:
        fit(module, data, run_dir=run_dir, max_steps=16, save_every=3, keep_last=None, **flags_for(strategy))
    except (RuntimeError, TimeoutError, ValueError) as error:
        return str(error)
    return whole_weights(module)


@pytest.mark.slow
def test_ranks_resume_exactly_also_after_one_has_failed():
    whole = on_kept_ranks(replaying_ranks, "whole")[0]
    for path in oldest_first(Path(shutil.copytree("whole", "killed"), "checkpoints"))[3:]:
        path.unlink()
    assert "rank 1 has failed in round 2" in on_kept_ranks(replaying_ranks, "failed", "ddp", 2)[0]
    for run_dir in ("killed", "failed"):
        assert_same(on_kept_ranks(replaying_ranks, run_dir)[0], whole, exactly=True)


@pytest.mark.slow
def test_fsdp2_is_refused_by_name():
    assert all("under FSDP2" in text for text in on_kept_ranks(replaying_ranks, "run", "fsdp"))


# A stream that reads the model


class Reading(IterableDataset):
    def __init__(self, net, warm_up=0):
        self.net, self.number = net, -warm_up

    def __iter__(self):
        while True:
            with torch.no_grad():
                batch = batches([3])[0] if self.number < 0 else contrary(self.net, self.number, 3)
            self.number += 1
            yield batch


class Functional(Reading):
    def __init__(self, net):
        super().__init__(lambda x: F.linear(F.linear(x, net[0].weight, net[0].bias).tanh(), net[2].weight, net[2].bias))


class Stateful(Reading):
    def state_dict(self):
        return {"number": self.number}

    def load_state_dict(self, state):
        self.number = state["number"]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("kind", [Reading, Functional])
@pytest.mark.parametrize("load", [DataLoader, fulmen.DataModule])
def test_a_stream_that_reads_the_model_sees_the_current_weights_and_cannot_resume(kind, load, said):
    def run(steps, **options):
        fit(module := Plain(), load(kind(module.net), batch_size=None), max_steps=steps, **options)
        return module.net

    expected = by_hand(20, 3, reuse=1, make=functools.partial(contrary, size=3))
    assert_same(run(20), expected)
    assert_same(run(20), expected)
    with pytest.raises(ValueError, match=r"use fulmen\.Rollouts"):
        run(25)
    assert said["WARNING"] == []
    run(25, on_change="warn")
    assert "cannot be read again" in said["WARNING"][0]


def test_one_that_saves_its_own_state_resumes_exactly():
    for steps in (7, 20):
        fit(module := Plain(), fulmen.DataModule(Stateful(module.net), batch_size=None), max_steps=steps)
    assert_same(module.net, by_hand(20, 3, reuse=1, make=functools.partial(contrary, size=3)))


def test_in_a_worker_it_is_refused():
    with pytest.raises(ValueError, match=r"(?s)calls the model in a worker.*Rollouts"):
        fit(module := Plain(), DataLoader(Reading(module.net), batch_size=None, num_workers=1), max_steps=3)


@pytest.mark.slow
def test_a_stream_that_only_asks_the_model_for_its_dtype_or_calls_a_frozen_one_resumes():
    class Asking(IterableDataset):
        def __iter__(self):
            return ((module.frozen(x).to(module.net[0].weight.dtype), y) for x, y in batches([3] * 9))

    for steps in (4, 6):
        module = Plain()
        module.frozen = nn.Linear(4, 4).requires_grad_(False)
        assert fit(module, DataLoader(Asking(), batch_size=None), max_steps=steps).trainer.global_step == steps


class Agent:
    """Its open episode is in its buffer already, and its table has a factory of its own."""

    def __init__(self):
        self.episode, self.visits = [], collections.defaultdict(lambda: 1)
        self.buffer = collections.deque([self.episode], maxlen=3)

    def __call__(self, module, number):
        self.visits[number // 2] += 1
        self.episode += collect(module, number)[: self.visits[number // 2]]
        return [sample for episode in self.buffer for sample in episode]

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def in_a_lambda(module):
    agent = Agent()
    return lambda module, number: agent(module, number)


def on_the_module(module):
    module.agent = Agent()
    return lambda module, number: module.agent(module, number)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    "wrap", [lambda _: Agent(), in_a_lambda, lambda _: functools.partial(Agent.__call__, Agent()), on_the_module]
)
def test_a_collectors_state_is_found_and_comes_back_whole(wrap):
    def trained(run_dir, *stops):
        for steps in stops:
            fit(module := own(), rollouts(wrap(module), reuse=1), run_dir=run_dir, max_steps=steps)
        return module

    assert_same(trained("resumed", 4, 14), trained("whole", 14), exactly=True)


def test_check_finds_state_that_the_collector_does_not_save():
    class Forgetful(Agent):
        def state_dict(self):
            return {}

    assert "state that no checkpoint holds" in fulmen.check(own(), rollouts(Forgetful())).findings[0]
    assert fulmen.check(own(), rollouts(Agent())).ok


def test_a_later_sample_that_cannot_be_saved_loses_nothing():
    def spoiling(module, number):
        return [(*sample, object()) if number else sample for sample in collect(module, number)]

    with pytest.raises(ValueError, match="a sample of round 1"):
        fit(own(), rollouts(spoiling), max_steps=12)
    fit(module := own(), rollouts(), max_steps=12)
    assert oldest_first(Path("run/checkpoints"))[0].name == "epoch=0-step=8.ckpt"
    assert_same(module.net, by_hand(12, 3))


def test_the_module_is_not_saved_again_as_its_own_collector():
    class Collecting(Plain):
        def collect(self, module, number):
            return collect(module, number)

    assert fulmen.Rollouts(Collecting().collect).collector is None


def test_a_monitor_that_nothing_would_read_is_refused_and_one_with_epochs_is_read():
    def rewarding(module, number):
        module.log("reward", [1, 5, 2, 0, 0][number])
        return list(zip(*contrary(module.net, number, 3), strict=True))

    options = {"max_steps": 4, "monitor": "reward", "mode": "max"}
    with pytest.raises(ValueError, match="steps_per_epoch"):
        fit(own(), rollouts(rewarding, reuse=1), **options)
    assert fit(own(), rollouts(rewarding, reuse=1, steps_per_epoch=1), **options).metrics["reward"] == 5


def test_a_stream_in_a_datamodules_worker_may_not_call_the_model_and_any_may_ask_for_its_type():
    class Asking(IterableDataset):
        def __init__(self, module, calls):
            self.module, self.calls = module, calls

        def __iter__(self):
            for x, y in zip(*batches([12])[0], strict=True):
                yield x.to(self.module.net[0].weight), self.module.net(x).argmin().detach() if self.calls else y

    with pytest.raises(ValueError, match="calls the model in a worker"):
        fit(module := own(), fulmen.DataModule(Asking(module, True), batch_size=4, num_workers=1), max_epochs=1)
    for steps in (2, 3):
        fit(module := own(), fulmen.DataModule(Asking(module, False), batch_size=4), run_dir="typed", max_steps=steps)
    assert module.global_step == 3
