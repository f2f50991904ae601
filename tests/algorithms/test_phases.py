import functools
import re

import lightning
import pytest
import torch
from torchmetrics import MeanSquaredError

import fulmen
from fulmen import callbacks as cb
from tests import processes
from tests.algorithms.recipes import (
    RECIPES,
    Recipe,
    critic_loss,
    draw_data,
    generator_loss,
    joined,
    networks,
    own_batches,
    train,
    windows_of,
)
from tests.algorithms.test_any_split import SaveAt
from tests.helpers import Rates, Rows, assert_same, fp16, sgd, trainer

DATA = draw_data([[5], [4], [6], [3], [5]])
GAN = RECIPES["gan"]
OPTIM = {name: sgd(modules=f"nets.{name}") for name in ("first", "second")}


def critic(self, batch, stage):
    return {"loss": critic_loss(self.nets, batch, 0), "target": batch["x"], "log": {"a": 1.0}}


def generator(self, batch, stage):
    return {"loss": generator_loss(self.nets, batch, 0), "preds": batch["z"], "log": {"b": 2.0}}


def gan(**keywords):
    (nets := networks()).scale.requires_grad_(False)
    return fulmen.Module(**{"forward": {"first": critic, "second": generator}, "optim": OPTIM, **keywords}, nets=nets)


class Updates(cb.Callback):
    def __init__(self, skips=None):
        self.before, self.after, self.outputs, self.skips = [], [], [], skips

    def on_before_update(self, context, update):
        self.before.append((update.step, *update.optimizers))
        if self.before[-1] == self.skips and not processes.rank():
            update.skip("asked")

    def on_after_update(self, context, update):
        self.after.append(update)

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.outputs.append(outputs)


def test_what_callbacks_loggers_and_metrics_see():
    updates, rows, module = Updates(), Rows(), gan(metrics={"fit": {"mse": MeanSquaredError()}}, micro_batch_size=2)
    train(module, DATA, 2, callbacks=[updates], logger=rows, log_every_n_steps=1)
    assert updates.before == [(step, name) for step in range(3) for name in ("first", "second")]
    assert [(u.step, u.optimizers, u.num_items) for u in updates.after] == [
        (step, ("first", "second"), size) for step, size in enumerate([9, 9, 5])
    ]
    assert updates.after[0].loss["first"] == pytest.approx(critic_loss(networks(), joined(DATA[:2]), 0).item())
    assert rows.column("train_loss_second") == pytest.approx([update.loss["second"] for update in updates.after])
    assert (rows.column("train_a"), rows.column("train_b")) == ([1] * 3, [2] * 3)
    assert [output["loss"]["second"] is None for output in updates.outputs] == [True, False, True, False, False]
    assert updates.outputs[1].keys() == {"loss", "log", "preds", "target"}
    whole = joined(DATA)
    assert module.trainer.callback_metrics["train_mse"] == pytest.approx((whole["x"] - whole["z"]).square().mean())


def test_outside_training_each_phase_runs_once_and_nothing_steps():
    module, whole = gan(), joined(DATA)
    (metrics,) = trainer().validate(module, own_batches(DATA), verbose=False)
    assert metrics["val_loss_first"] == pytest.approx(critic_loss(networks(), whole, 0).item())
    assert metrics["val_loss_second"] == pytest.approx(generator_loss(networks(), whole, 0).item())
    assert trainer().predict(module, own_batches(DATA))[0].keys() == module(whole).keys()
    assert_same(module.nets, networks(), exactly=True)


def unless(step_to_drop, loss):
    return lambda nets, batch, step: None if step == step_to_drop else loss(nets, batch, step)


def expected_after_dropping(phase, data):
    first = unless(1, critic_loss) if phase == "first" else critic_loss
    return Recipe({"first": first, "second": unless(1, generator_loss)}).by_hand(windows_of(data, 2))


def skipping(phase, data, strategy=None):
    updates, flags = Updates((1, phase)), processes.flags_for(strategy) if strategy else {}
    return train(GAN.module(), data, 2, callbacks=[updates], **flags), [(u.status, u.stepped) for u in updates.after]


@pytest.mark.parametrize("strategy", [None, "ddp"])
@pytest.mark.parametrize("phase", ["first", "second"])
def test_a_skip_drops_its_phase_and_the_later_ones(phase, strategy):
    data = draw_data([[5, 2]] * 6) if strategy else DATA
    found, updates = processes.on_kept_ranks(skipping, phase, data, strategy)[1] if strategy else skipping(phase, data)
    assert_same(found, expected_after_dropping(phase, data))
    assert updates[1] == ("skipped", ("first",) * (phase == "second"))


@pytest.mark.parametrize("phase", ["first", "second"])
def test_so_does_a_nan(phase):
    def spoiled(nets, batch, step):
        return GAN.losses[phase](nets, batch, step) * (torch.nan if step == 1 else 1)

    module = Recipe(GAN.losses | {phase: spoiled}).module()
    assert_same(train(module, DATA, 2), expected_after_dropping(phase, DATA))
    assert module.skipped_updates == 1


def test_an_fp16_scale_moves_once_per_update():
    data, module = draw_data([[5]] * 6, torch.float32), GAN.module(networks(torch.float32))
    found = train(module, data, 2, plugins=fp16(init_scale=16, growth_interval=1))
    assert_same(found, GAN.by_hand(windows_of(data, 2), networks(torch.float32)), rtol=0, atol=1e-3)
    assert module.trainer.scaler.get_scale() == 16 * 2**3


def test_the_next_phase_sees_the_new_weights_under_autocast():
    seen = []

    def second(self, batch, stage):
        layer = self.nets.first[0]
        seen.append(
            torch.equal(layer(batch["x"]), torch.nn.functional.linear(batch["x"], layer.weight + 0, layer.bias + 0))
        )
        return generator(self, batch, stage)

    module = gan(forward={"first": critic, "second": second}).float()
    train(module, draw_data([[5]] * 2, torch.float32), precision="bf16-mixed")
    assert seen == [True, True]


def test_a_phase_that_sits_out_ends_its_schedule_with_the_run():
    module, rates = RECIPES["five to one"].module(), Rates()
    module.optim = {name: entry | {"scheduler": "LinearLR"} for name, entry in OPTIM.items()}
    train(module, draw_data([[3]] * 10), callbacks=[rates])
    assert rates.seen[1] == pytest.approx([0.06, 0.01])


def test_a_phase_may_write_to_its_batch():
    def careless(nets, batch, step):
        loss = critic_loss(nets, {key: value.clone() for key, value in batch.items()}, step)
        batch.pop("z").zero_()
        return loss

    module = Recipe(GAN.losses | {"first": careless}).module()
    assert_same(train(module, draw_data([[5]] * 4), 2), GAN.by_hand(windows_of(draw_data([[5]] * 4), 2)))


def toggling(name):
    def loss(nets, batch, step):
        for other in GAN.losses:
            nets[other].requires_grad_(other == name)
        return GAN.losses[name](nets, batch, step)

    return loss


def run_toggling(data):
    (module := Recipe({name: toggling(name) for name in GAN.losses}).module()).nets.first.requires_grad_(False)
    return train(module, data, **processes.flags_for("ddp"))


def test_phases_may_freeze_and_unfreeze_under_ddp():
    data = draw_data([[5, 2]] * 3)
    assert_same(processes.on_kept_ranks(run_toggling, data), [GAN.by_hand(windows_of(data, 1)).state_dict()] * 2)


@pytest.mark.parametrize(("window", "size"), [(2, None), (1, 2)])
def test_a_tensor_that_is_handed_over_is_refused_if_the_update_is_split(window, size):
    def first(self, batch, stage):
        self.fake = self.nets.second(batch["z"]).detach()
        return critic(self, batch, stage)

    def second(self, batch, stage):
        return {"loss": self.nets.second(self.fake).mean()}

    train(gan(forward={"first": first, "second": second}), DATA, 1)
    with pytest.raises(ValueError, match=r"Phase first sets self\.fake"):
        train(gan(forward={"first": first, "second": second}, micro_batch_size=size), DATA, window)


class Ramp(lightning.Callback):
    def on_train_batch_start(self, trainer, module, batch, index):
        module.number = 1.0 + index
        module.tensor.fill_(1 / (2 + index))


def ramped(function, self, batch, stage):
    return function(self, batch | {"z": batch["z"] * self.number * self.tensor.clone()}, stage)


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint that ended before")
@pytest.mark.parametrize("name", ["gan", "sam", "global phases"])
def test_every_batch_keeps_what_a_hook_has_set_for_it(name):
    scaled = [[batch | {"z": batch["z"] * (1 + index) / (2 + index)}] for index, (batch,) in enumerate(DATA)]
    for callbacks, path in (([Ramp(), SaveAt(1)], None), ([Ramp()], "saved.ckpt")):
        module = RECIPES[name].module(wrap=lambda function: functools.partial(ramped, function), micro_batch_size=3)
        module.number = 0.0
        module.register_buffer("tensor", torch.zeros(()).double())
        trainer(max_epochs=1, accumulate_grad_batches=3, callbacks=callbacks).fit(
            module, own_batches(DATA), ckpt_path=path
        )
        assert_same(module.nets, RECIPES[name].by_hand(windows_of(scaled, 3)))


class Overstated(torch.utils.data.IterableDataset):
    def __init__(self, data):
        self.data = data

    def __len__(self):
        return 8

    def __iter__(self):
        return iter(own_batches(self.data))


def ending_early(name, data, strategy):
    module, flags = RECIPES[name].module(), processes.flags_for(strategy) if strategy else {}
    run = trainer(max_epochs=2, accumulate_grad_batches=3, **flags)
    run.fit(module, torch.utils.data.DataLoader(Overstated(data), batch_size=None))
    return processes.whole_weights(module.nets)


@pytest.mark.filterwarnings("ignore:Your `IterableDataset` has `__len__`")
@pytest.mark.parametrize("strategy", [None, "ddp"])
def test_an_epoch_that_ends_unannounced_finishes_its_window(strategy):
    data, name = draw_data([[5, 2][: 1 + bool(strategy)]] * 5), "closure phases"
    found = (
        processes.on_kept_ranks(ending_early, name, data, strategy)[0] if strategy else ending_early(name, data, None)
    )
    assert_same(found, RECIPES[name].by_hand(windows_of(data, 3, epochs=2)))


BAD = {
    "forward.secnd: no optimizer has this name. Did you mean 'second'?": {"first": critic, "secnd": generator},
    "optim.second: no phase has this name": {"first": critic},
    "forward.second: must take (self, batch, stage)": {"first": critic, "second": lambda batch: {}},
    "forward: expected a callable": {},
    "forward.first: a phase has one loss": {
        "first": lambda *args: {"loss": {"second": critic(*args)["loss"]}},
        "second": generator,
    },
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input(message):
    with pytest.raises(ValueError, match=re.escape(message)):
        train(gan(forward=BAD[message]), DATA)
