"""`Rollback` heals a divergence, leaves healthy runs alone, and resumes exactly."""

import copy
import math
import shutil
from pathlib import Path

import lightning
import pytest
import torch
from torch.nn.utils import prune
from torch.utils.data import TensorDataset

import fulmen
from fulmen.browsing.command import main
from fulmen.callbacks import EMA, Callback, Rollback
from fulmen.checkpoint.names import oldest_first
from tests.diagnosis.divergences import DIVERGING, HEALTHY, Fault, final_loss, healthy_run
from tests.diagnosis.jobs import KINDS, classify, fit, in_order, network, own, table
from tests.helpers import assert_same, fp16, slow
from tests.processes import flags_for, on_kept_ranks, whole_weights

ADAM = {"optimizer": {"type": "Adam", "lr": 0.03}, "scheduler": {"type": "ExponentialLR", "gamma": 0.99}}


@pytest.mark.slow
def test_at_least_18_of_20_divergences_end_near_the_clean_loss():
    clean = {key: final_loss(*key, [], f"clean {key}") for key in {case[:2] for case in DIVERGING}}
    ratios = [final_loss(*case[:2], [Fault(case[2]), Rollback()], str(case)) / clean[case[:2]] for case in DIVERGING]
    assert len(ratios) == 20 and sum(ratio < 1.05 for ratio in ratios) >= 18, ratios


@pytest.mark.parametrize(
    ("kind", "seed"),
    [(kind, seed) if (kind, seed) == ("curriculum", 0) else slow(kind, seed) for kind in HEALTHY for seed in range(5)],
)
def test_a_healthy_run_never_rolls_back_and_keeps_its_bits(kind, seed):
    module, run = healthy_run(kind, seed, [Rollback(every=50)], "run")
    assert "rollbacks" not in run.history
    assert_same(module, healthy_run(kind, seed, [], "without")[0], exactly=True)


class Wrecking(lightning.Callback):
    """Adds this to the first layer's bias before these steps. With a large negative number, no ReLU fires again."""

    def __init__(self, change, *steps):
        self.change, self.steps = change, steps or (40,)

    def on_train_batch_start(self, trainer, module, *_):
        if trainer.global_step in self.steps:
            with torch.no_grad():
                module.net[1].bias.add_(self.change)


class States(Callback):
    priority = 200

    def __init__(self):
        self.by_step = {}

    def on_after_update(self, context, update):
        (optimizer,), scaler = context.optimizers.values(), context.trainer.scaler
        state = [context.module.state_dict(), optimizer.state_dict()["state"], scaler.get_scale() if scaler else 0]
        self.by_step[update.step + 1] = copy.deepcopy(state), optimizer.param_groups[0]["lr"]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("change", [-1000, math.nan])
def test_it_puts_back_weights_averages_moments_and_the_scale_and_the_schedule_goes_on(change, said):
    callbacks = [Wrecking(change), Rollback(every=15), EMA("net", decay=0.9), states := States()]
    options = {"callbacks": callbacks, "plugins": fp16(init_scale=1024, growth_interval=7), "max_steps": 72}
    run = fit(own(optim=ADAM), in_order(table(), shuffle=True), **options)
    (text,) = [text for text in said["WARNING"] if text.startswith("Rollback")]
    now, target = int(text.split()[3]), int(text.split()[-1][:-1])
    assert 25 <= target <= 40 < now <= 60 and run.history["rollbacks"][0] == (now - 1, 1)
    assert_same(states.by_step[now][0], states.by_step[target][0], exactly=True)
    assert states.by_step[now][1] <= states.by_step[40][1] < states.by_step[target][1] or target == 40
    assert run.updates.step.tolist() == list(range(72)) and run.updates.loss[-5:].mean() < 0.1
    main(["plot", "run", "--output", "curves.svg"])
    assert 'id="rollback"' in Path("curves.svg").read_text() and "rollbacks" in Path("run/summary.md").read_text()


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("kind", ["plain", "manual"])
@pytest.mark.parametrize("change", [-1000, math.nan])
def test_it_heals_a_lightning_module(kind, change):
    run = fit(KINDS[kind](), in_order(table()), callbacks=[Wrecking(change), Rollback(every=15)], max_steps=70)
    assert run.history["rollbacks"][-1][1] == 1 and run.updates.loss[-1] < run.updates.loss[39]


def test_it_gives_up_after_some_tries():
    with pytest.raises(RuntimeError, match=r"Rollback: at step \d+ the loss is .* gone back 2 times in a row"):
        callbacks = [Wrecking(-30, *range(40, 999, 3)), Rollback(every=15, tries=2)]
        fit(own(), in_order(table()), callbacks=callbacks, max_steps=300)


def test_a_stretch_of_bad_samples_that_harms_no_weight_is_no_reason():
    x, y = table(480).tensors
    x[240:360] = math.nan
    run = fit(own(), in_order(TensorDataset(x, y)), callbacks=[Rollback(every=10)])
    assert run.updates.skipped.sum() == 15 and "rollbacks" not in run.history


def test_a_mask_that_a_hook_sets_is_not_taken_back():
    class Pruning(lightning.Callback):
        def on_train_batch_start(self, trainer, module, *_):
            if trainer.global_step == 40:
                module.net[1].weight_mask.zero_()

    prune.identity((module := own(optim=ADAM)).net[1], "weight")
    run = fit(module, in_order(table()), callbacks=[Pruning(), Rollback(every=15)], max_steps=90)
    assert "rollbacks" not in run.history and not module.net[1].weight_mask.any()


def test_an_explosion_in_the_first_updates_is_healed():
    def forward(self, batch, stage):
        return {"loss": self.net(batch[0]).square().mean()}

    module = own(network(), forward, optim={"optimizer": {"type": "Adam", "lr": 0.003}, "scheduler": None})
    run = fit(module, in_order(table()), callbacks=[Wrecking(1000, 5), Rollback()], max_steps=40)
    assert run.history["rollbacks"][-1][1] == 1 and run.updates.loss[-1] < run.updates.loss[0]


def recovering(run_dir, strategy=None, **options):
    flags = {**flags_for(strategy), "use_distributed_sampler": True} if strategy else {}
    module, callbacks = own(optim=ADAM), [Wrecking(-1000, 40, 60), Rollback(every=15), EMA("net")]
    data = in_order(table(), shuffle=True, batch_size=4 if strategy else 8)
    options = {"max_steps": 96, "save_every": 6, "keep_last": None, **options}
    run = fit(module, data, run_dir, callbacks=callbacks, **flags, **options)
    return whole_weights(module), run.updates.tobytes(), run.history["rollbacks"]


@pytest.mark.parametrize(
    ("strategy", "options"),
    [(None, {}), slow("ddp", {}), slow("fsdp", {}), slow("fsdp", {"sharded_checkpoints": True})],
)
def test_a_run_that_is_killed_during_a_recovery_ends_the_same(strategy, options):
    def run(run_dir):
        return on_kept_ranks(with_options, run_dir, strategy, options)[0] if strategy else recovering(run_dir)

    weights, updates, rollbacks = run("whole")
    assert rollbacks[-1][1] == 2
    for step in (42, 54, 60, 72):
        folder = Path(shutil.copytree("whole", f"from {step}"))
        for path in oldest_first(folder / "checkpoints"):
            if int(path.stem.rpartition("=")[2]) > step:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        again = run(folder)
        assert_same(again[0], weights, exactly=True)
        assert again[1:] == (updates, rollbacks)


def with_options(run_dir, strategy, options):
    return recovering(run_dir, strategy, **options)


def test_recompute_loss_gives_the_latest_batchs_loss_with_the_new_weights():
    class Asking(Callback):
        def on_after_update(self, context, update):
            batch = table()[8 * update.step : 8 * update.step + 8]
            pairs.append((context.recompute_loss(), classify(context.module, batch, "fit")["loss"].item()))

    pairs = []
    fit(own(), in_order(table()), callbacks=[Asking()])
    assert len(pairs) == 6 and all(ours == theirs for ours, theirs in pairs)


def test_explain_goes_through_a_rollback():
    recovering("run", keep_last=1)
    callbacks = [Wrecking(-1000, 40, 60), Rollback(every=15), EMA("net")]
    data = in_order(table(), shuffle=True)
    assert fulmen.explain(own(optim=ADAM), data, run_dir="run", step=85, callbacks=callbacks).is_exact
