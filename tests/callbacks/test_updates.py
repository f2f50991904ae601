"""`Callback`, its `context` and its `update`, as a user's own callback meets them."""

import dataclasses
import statistics
from pathlib import Path
from unittest import mock

import lightning
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.strategies import DDPStrategy
from torch import nn

import fulmen
from fulmen import callbacks as cb
from tests.callbacks.models import columns, head, model, samples
from tests.helpers import (
    Rows,
    assert_same,
    batches,
    classifier,
    classify,
    fp16,
    loader,
    mlp,
    sgd,
    train_by_hand,
    trainer,
)
from tests.processes import flags_for, on_kept_ranks, rank, whole_weights
from tests.run.stops import FLAGS


class Watch(cb.Callback):
    def __init__(self, skip=()):
        self.before, self.after, self.skip = [], [], skip

    def on_before_update(self, context, update):
        self.before.append(update)
        if update.step in self.skip:
            update.skip("asked for")

    def on_after_update(self, context, update):
        self.after.append(update)


def loss_and_norm(net, items):
    x, y = map(torch.cat, zip(*items, strict=True))
    loss = F.cross_entropy(net(x), y)
    return loss.item(), nn.utils.get_total_norm(torch.autograd.grad(loss, net.parameters())).item()


SIZES = [5, 2, 3, 3, 4]


def watched(strategy, policy):
    watch, flags = Watch(), flags_for(strategy) if strategy else {}
    run = trainer(max_epochs=1, accumulate_grad_batches=2, gradient_clip_val=1e-3, callbacks=watch, **flags)
    run.fit(classifier(optim=sgd(0), micro_batch_size=2, on_nonfinite=policy), loader(batches(SIZES, rank())))
    if rank():
        return None  # Reading is no collective, so one rank may do it alone.
    assert [(u.loss, u.grad_norms) for u in watch.before] == [(u.loss, u.grad_norms) for u in watch.after]
    return [(u.step, u.status, u.optimizers, u.num_items, u.ends_epoch, u.loss, u.grad_norms) for u in watch.after]


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("policy", ["skip", "ignore"])
@pytest.mark.parametrize("strategy", [None, "ddp", "fsdp"])
def test_an_update_has_the_values_of_one_large_batch(strategy, policy):
    found = on_kept_ranks(watched, strategy, policy)[0] if strategy else watched(None, policy)
    seeds, expected = range(2 if strategy else 1), []
    for step in range(3):
        window = [item for seed in seeds for item in batches(SIZES, seed)[2 * step : 2 * step + 2]]
        loss, norm = map(pytest.approx, loss_and_norm(mlp(), window))
        count = sum(len(y) for _, y in window)
        expected.append((step, "applied", ("default",), count, step == 2, loss, {"default": norm}))
    assert found == expected


def test_named_losses_and_frequencies():
    def forward(self, batch, stage):
        loss = classify(self, batch, stage)["loss"]
        return {"loss": {"top": loss, "rest": 2 * loss}}

    watch, items, optim = Watch(), batches([4] * 3), {"top": sgd(0, modules=r"net\.2"), "rest": sgd(0, frequency=2)}
    trainer(max_epochs=1, callbacks=watch).fit(classifier(forward=forward, optim=optim), loader(items))
    assert [update.optimizers for update in watch.after] == [("top",), ("top", "rest"), ("top", "rest")]
    loss = loss_and_norm(mlp(), items[:1])[0]
    assert watch.after[0].loss == pytest.approx({"top": loss, "rest": 2 * loss})


def test_every_rise_of_global_step_has_its_status():
    watch, items = Watch(skip=[3]), batches([4] * 5)
    items[2][0][0] = torch.nan
    module = classifier(optim=sgd())
    trainer(
        max_epochs=1, callbacks=watch, plugins=fp16(init_scale=2.0**30, backoff_factor=2.0**-22, growth_factor=2.0)
    ).fit(module, loader(items[:2] + items[3:] + items[2:3]))
    assert [update.status for update in watch.after] == ["overflow", "applied", "applied", "skipped", "skipped"]
    assert ([update.step for update in watch.before], module.skipped_updates) == ([1, 2, 3], 2)
    assert watch.after[1].grad_norms["default"] == pytest.approx(loss_and_norm(mlp(), items[1:2])[1], rel=1e-2)
    with pytest.raises(RuntimeError, match="Call it in on_before_update"):
        watch.after[0].skip("late")
    with pytest.raises(dataclasses.FrozenInstanceError):
        watch.after[0].status = "applied"


def test_a_frozen_model_has_updates_too():
    watch = Watch()
    trainer(max_epochs=1, accumulate_grad_batches=2, callbacks=watch).fit(
        classifier(optim=None), loader(batches(SIZES))
    )
    assert [(u.optimizers, u.num_items, u.grad_norms) for u in watch.after] == [((), n, {}) for n in (7, 6, 4)]
    assert watch.before == []


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(4))
        self.norm, self.mlp = nn.BatchNorm1d(4), mlp()

    def forward(self, x):
        self.centre = 0.5 * self.centre + x.mean(0)
        return self.mlp(self.norm(x) + self.centre)


def with_a_skip(strategy, policy, is_skipping):
    items = batches([4] * 8, rank())
    module = classifier(net=Centred(), teacher=Centred(), optim=sgd(scheduler="ExponentialLR"), on_nonfinite=policy)
    watch = Watch(skip=[1] if is_skipping and (rank() or not strategy) else [])
    flags = flags_for(strategy) if strategy else {}
    if strategy == "ddp":
        flags["strategy"] = DDPStrategy(broadcast_buffers=True)
    run = trainer(max_epochs=1, accumulate_grad_batches=2, callbacks=[cb.EMA("net", "teacher", 0.5), watch], **flags)
    run.fit(module, loader(items if is_skipping else items[:2] + items[4:]))
    return whole_weights(module), module.skipped_updates, [update.status for update in watch.after]


def with_and_without(strategy, policy):
    return with_a_skip(strategy, policy, True), with_a_skip(strategy, policy, False)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("strategy", "policy"), [(None, "skip"), (None, "raise"), (None, "ignore"), ("ddp", "skip"), ("fsdp", "raise")]
)
def test_a_skip_by_one_rank_is_as_if_the_window_had_not_been(strategy, policy):
    results = on_kept_ranks(with_and_without, strategy, policy) if strategy else [with_and_without(None, policy)]
    for (weights, skipped, statuses), (expected, *_) in results:
        assert_same(weights, expected, exactly=True)
        assert (skipped, statuses) == (1, ["applied", "skipped", "applied", "applied"])


def test_skips_never_raise_and_give_their_reason(said):
    module = classifier(optim=sgd())
    trainer(max_epochs=1, callbacks=Watch(skip=range(30))).fit(module, loader(batches([2] * 30)))
    assert_same(module.net, mlp(), exactly=True)
    assert module.skipped_updates == 30 and "(asked for)" in said["WARNING"][0]


def test_a_skipped_window_does_not_reach_a_slower_optimizer():
    items, optim = batches([4] * 2), {"top": sgd(modules=r"net\.2"), "rest": sgd(frequency=2)}
    trainer(max_epochs=1, callbacks=Watch(skip=[0])).fit(module := classifier(optim=optim), loader(items))
    assert_same(module.net, train_by_hand(mlp(), items[1:]))


def test_gradients_may_be_changed_before_they_are_clipped():
    class Enlarge(cb.Callback):
        def on_before_update(self, context, update):
            for parameter in context.module.parameters():
                parameter.grad = parameter.grad * 1000

    module = classifier(optim=sgd(1.0))
    trainer(max_epochs=1, gradient_clip_val=5.0, callbacks=Enlarge()).fit(module, loader(batches([4])))
    moves = [after - before for after, before in zip(module.parameters(), mlp().parameters(), strict=True)]
    assert nn.utils.get_total_norm(moves).item() == pytest.approx(5)


class Overstated:
    def __init__(self, items):
        self.items = items

    def __len__(self):
        return 8

    def __iter__(self):
        return iter(self.items)


@pytest.mark.parametrize("ending", [[], [None] * 3], ids=["too short", "None batches"])
def test_a_probe_steps_with_the_model_when_an_epoch_ends_unannounced(ending):
    (x, y), probe, watch = columns(samples(20)), head(), Watch()
    items = [{"x": rows, "y": labels} for rows, labels in zip(x.split(4), y.split(4), strict=True)]
    callbacks = [cb.OnlineProbe("probe", "features", "y", probe, optim=sgd(0.5)), watch]
    run = trainer(max_epochs=2, accumulate_grad_batches=2, callbacks=callbacks)
    run.fit(model(plain=True, optim=sgd(0)), Overstated(items + ending))
    windows = list(zip(model(plain=True).backbone(x).detach().split(8), y.split(8), strict=True))
    assert_same(probe, train_by_hand(head(), windows * 2, lr=0.5))
    assert [update.ends_epoch for update in watch.after] == ([False] * (3 if ending else 2) + [True]) * 2


class Tokens(cb.Callback):
    def on_train_start(self, trainer, module):
        self.total_steps, self.logging_steps, self.heard = cb.Context(module).total_steps, [], []

    def on_after_update(self, context, update):
        context.log("tokens", torch.tensor(10 + update.step))
        self.logging_steps += [update.step] * context.is_logging_step

    def on_validation_epoch_end(self, trainer, module):
        cb.Context(module).log("val_seven", 7)

    def on_metrics(self, context, metrics):
        self.heard.append((context.trainer.global_step, metrics["tokens"], metrics.get("val_seven")))
        context.log("heard", len(self.heard))


@pytest.mark.parametrize(
    ("val", "heard"), [(True, [(3, 12, 7), (8, 17, 7)]), (False, [(5, 14, None)])], ids=["validation", "none"]
)
def test_logging_and_metrics(val, heard):
    rows, tokens, data = Rows(), Tokens(), loader(batches([2] * 5))
    flags = {"log_every_n_steps": 2, "val_check_interval": 3, "num_sanity_val_steps": 1}
    trainer(max_epochs=2, max_steps=9, logger=rows, callbacks=tokens, **flags).fit(
        classifier(), data, data if val else None
    )
    assert (tokens.total_steps, tokens.logging_steps, tokens.heard) == (9, [1, 3, 5, 7], heard)
    assert {row["step"]: row["tokens"] for row in rows.rows if "tokens" in row} == {
        x: 10 + x for x in (1, 3, 4, 5, 7, 8)
    }
    assert (rows.column("val_seven"), rows.column("heard")) == (([7, 7], [1, 2]) if val else ([], [1]))


def test_what_is_refused():
    class Bad(cb.Callback):
        def on_after_update(self, context, update):
            context.log("norms", update.grad_norms)

    with pytest.raises(ValueError, match=r"context.log\('norms'\): expected one number"):
        trainer(max_epochs=1, callbacks=Bad()).fit(classifier(), loader(batches([2])))
    with pytest.raises(ValueError, match=r"needs a fulmen\.Module"):
        trainer(callbacks=Bad()).fit(BoringModel())


def gather_uneven():
    class Gather(cb.Callback):
        def on_after_update(self, context, update):
            self.found = context.all_gather({"rows": torch.full((rank() * 3, 2), 5.0), "rank": rank()})

    trainer(max_steps=1, callbacks=(gather := Gather()), **flags_for("ddp")).fit(classifier(), loader(batches([2])))
    return gather.found


def test_all_gather_takes_uneven_shapes():
    for found in on_kept_ranks(gather_uneven):
        assert_same(found, [{"rows": torch.full((3 * rank, 2), 5.0), "rank": rank} for rank in range(2)])


class Ask(cb.Callback):
    def on_after_update(self, context, update):
        if update.step == 1 and context.trainer.global_rank == context.trainer.world_size - 1:
            context.request_checkpoint()


def ask(under_fit, strategy=None):
    module, data, flags = classifier(), loader(batches([2] * 6)), flags_for(strategy) if strategy else {}
    if under_fit:
        fulmen.fit(module, data, run_dir="run", max_epochs=1, callbacks=Ask(), **FLAGS, **flags)
    else:
        trainer(max_epochs=1, callbacks=Ask(), **flags).fit(module, data)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("under_fit", [True, False])
@pytest.mark.parametrize(("strategy", "step"), [(None, 2), ("ddp", 3), ("fsdp", 3)])
def test_a_requested_checkpoint(under_fit, strategy, step):
    on_kept_ranks(ask, under_fit, strategy) if strategy else ask(under_fit)
    steps = sorted(torch.load(path)["global_step"] for path in Path().rglob("*.ckpt"))
    assert steps == [step] + [6] * under_fit


def collectives(hook, count):
    callback = type("Quiet", (cb.Callback,), {hook: lambda *_: None})()
    with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gathers:
        trainer(max_epochs=1, callbacks=callback, **flags_for("ddp")).fit(classifier(), loader(batches([2] * count)))
    return gathers.call_count


def collectives_per_update():
    return [(collectives(hook, 40) - collectives(hook, 36)) / 4 for hook in ("on_after_update", "on_before_update")]


@pytest.mark.slow
def test_only_the_right_to_skip_costs_an_exchange():
    assert on_kept_ranks(collectives_per_update)[0] == [1, 2]


def test_priority_orders_callbacks_and_savers_stay_last():
    heard = []

    def speaker(name, priority, base=object):
        members = {"priority": priority, "on_train_batch_end": lambda *_: heard.append(name)}
        members["on_after_update"] = lambda *_: heard.append(f"{name}'s update")
        return type(name, (cb.Callback, base), members)()

    callbacks = [speaker("saver", -9, lightning.pytorch.callbacks.Checkpoint), speaker("late", 1), speaker("early", -1)]
    trainer(max_steps=1, callbacks=callbacks, enable_checkpointing=True).fit(classifier(), loader(batches([2])))
    assert heard == [name + suffix for name in ("early", "late", "saver") for suffix in ("'s update", "")]


def scripted_losses(values, **options):
    def forward(self, batch, stage):
        return {"loss": self.net[0].bias.sum() * 0 + values[self.global_step]}

    watch, module = Watch(), classifier(forward=forward, optim=sgd())
    callbacks = [cb.SkipSpikes(window=8, sigma=3), watch]
    options = {"run_dir": "run", "max_steps": len(values), **options}
    fulmen.fit(module, loader(batches([2] * 50)), callbacks=callbacks, **FLAGS, **options)
    return [update.step for update in watch.after if update.status == "skipped"]


@pytest.mark.parametrize(("above", "skipped"), [(0.01, [10]), (-0.01, [])])
def test_a_spike_is_so_many_deviations_above_the_mean_of_the_window(above, skipped):
    values = [1.0, 90.0, 1.0, 2.0, 1.5, 1.0, 2.0, 1.0, 1.5, 2.0]  # The 90 comes before half a window, and then leaves.
    limit = statistics.mean(values[2:]) + 3 * statistics.stdev(values[2:])
    assert scripted_losses([*values, limit + above, 1.0]) == skipped


def test_a_lasting_shift_is_accepted_also_across_a_resume(said):
    values = [1.0, 2.0] * 4 + [50.0, 51.0] * 6 + [999.0]
    assert scripted_losses(values, max_steps=10) + scripted_losses(values) == [8, 9, 10, 11, 12, 20]
    assert sum("takes that as the new level" in text for text in said["WARNING"]) == 1


def test_a_spike_of_the_gradient_alone_is_skipped():
    def forward(self, batch, stage):
        loss = classify(self, batch, stage)["loss"]
        return {"loss": loss.detach() + (loss - loss.detach()) * (1e4 if self.global_step == 9 else 1)}

    module, items = classifier(forward=forward, optim=sgd()), batches([8] * 12)
    trainer(max_epochs=1, callbacks=cb.SkipSpikes(16)).fit(module, loader(items))
    assert_same(module.net, train_by_hand(mlp(), items[:9] + items[10:]))


def test_an_epochs_short_last_batch_is_no_spike():
    module = classifier(optim=sgd(0.01))
    trainer(max_epochs=4, callbacks=cb.SkipSpikes(16)).fit(module, loader(batches([256] * 9 + [2])))
    assert module.skipped_updates == 0
