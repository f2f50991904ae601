"""What every callback is held to. Each case is two instances side by side."""

import lightning
import pytest
import torch
from torch import nn

import fulmen
from fulmen import callbacks as cb
from tests.callbacks.models import data, head, model
from tests.helpers import assert_same, slow, trainer
from tests.processes import flags_for, on_kept_ranks, on_ranks
from tests.run.stops import SaveEverywhere, ending_of

SLOW = {"optimizer": {"type": "SGD", "lr": 0.1, "momentum": 0.9}, "frequency": 2}
WATCHERS = {
    "OnlineProbe": lambda: [
        cb.OnlineProbe("a", "features", "y", nn.Sequential(nn.Dropout(0.5), head())),
        cb.OnlineProbe("b", "features", "y", nn.Sequential(nn.BatchNorm1d(6), head()), optim=SLOW),
    ],
    "OnlineKNN": lambda: [
        cb.OnlineKNN("a", "features", "y", 10, 3),
        cb.OnlineKNN("b", "x", "y", 99, 1, distance="euclidean"),
    ],
    "RankMe": lambda: [cb.RankMe("a", "features"), cb.RankMe("b", "x")],
    "GradientNorm": lambda: [cb.GradientNorm(), cb.GradientNorm(per_module=True, every_n_steps=1)],
    "Throughput": lambda: [cb.Throughput(), cb.Throughput()],
    "PredictionWriter": lambda: [cb.PredictionWriter("features", "a"), cb.PredictionWriter(["x"], "b")],
    "EMA": lambda: [cb.EMA("backbone", decay=(0.5, 0.9), name="a"), cb.EMA("head", decay=0.5, name="b")],
    "Listeners": lambda: [cb.Listeners([cb.MetricListener(name)]) for name in ("val_loss", "train_loss")],
    "ReportMetrics": lambda: [cb.ReportMetrics(len), cb.ReportMetrics(len)],
}
STEERERS = {
    "EMA as the result": lambda: [cb.EMA("backbone", decay=(0.5, 0.9)), cb.EMA("head", decay=0.5)],
    "EMA with a target": lambda: [cb.EMA("backbone", "teacher", (0.5, 1)), cb.EMA("backbone")],
    "Unfreeze": lambda: [cb.Unfreeze("backbone", step=1), cb.Unfreeze(r"backbone\.1", epoch=1)],
    "WeightDecaySchedule": lambda: [cb.WeightDecaySchedule(0, 1, optimizer=name) for name in ("head", "rest")],
    "SkipSpikes": lambda: [cb.SkipSpikes(4, sigma=0), cb.SkipSpikes(6, sigma=0.5)],
    "Rollback": lambda: [cb.Rollback(every=2)],
    "RestoreBest": lambda: [cb.RestoreBest("train_loss"), cb.RestoreBest("val_loss", "max")],
}
CASES = WATCHERS | STEERERS
CLOCKED = ("items_per_second", "data_wait_share", "peak_memory_mb")


def run(callbacks, strategy, ckpt_path=None):
    module = model(micro_batch_size=2, optim={"head": {"modules": "head"}, "rest": {}})
    lightning.seed_everything(2 if ckpt_path else 1, verbose=False)
    flags = {"max_epochs": 2, "accumulate_grad_batches": 2, "gradient_clip_val": 0.1, "val_check_interval": 2}
    flags |= flags_for(strategy) if strategy else {}
    running = trainer(callbacks=callbacks, num_sanity_val_steps=1, log_every_n_steps=2, **flags)
    running.fit(module, data(32 if strategy else 20), ckpt_path=ckpt_path)
    ending = ending_of(module, running)
    ending["metrics"] = {name: value for name, value in ending["metrics"].items() if name not in CLOCKED}
    return ending, module, running


def check(case, strategy=None, stride=1):
    saver = SaveEverywhere()
    whole, module, running = run([*CASES[case](), saver], strategy)
    stops = [path for path in saver.paths if running.global_step > 1 + int(path[6:-5]) // 3]
    assert len(stops) >= 8
    for path in stops[stride // 3 :: stride]:
        assert_same(run(CASES[case](), strategy, path)[0], whole, exactly=True)
    if case in WATCHERS:
        alone = run([], strategy)[0]
        assert_same({name: whole["weights"][name] for name in alone["weights"]}, alone["weights"], exactly=True)
        assert (whole["step"], whole["metrics"]["train_loss"]) == (alone["step"], alone["metrics"]["train_loss"])
    running.callbacks.remove(saver)
    (validated,), (tested,) = (
        running.validate(module, data(), verbose=False),
        running.test(module, data(), verbose=False),
    )
    assert validated == {name.replace("test", "val"): value for name, value in tested.items()}
    return sum(len(state["features"]) for state in running.predict(module, data()))


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("stride", [5, slow(1)])
@pytest.mark.parametrize("case", CASES)
def test_in_one_process(case, stride):
    assert check(case, stride=stride) == 5


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("case", "strategy", "stride"),
    [
        *((case, "ddp", 9) for case in ("OnlineProbe", "OnlineKNN", "EMA with a target", "SkipSpikes")),
        ("OnlineProbe", "fsdp", 12),
        ("EMA", "fsdp", 12),
        *(slow(case, strategy, 4) for strategy in ("ddp", "fsdp") for case in CASES),
    ],
)
def test_on_two_ranks(case, strategy, stride):
    assert sum(on_kept_ranks(check, case, strategy, stride)) == 5


def test_every_callback_has_a_case():
    public = {value for value in vars(cb).values() if isinstance(value, type) and issubclass(value, lightning.Callback)}
    assert public - {type(callback) for make in CASES.values() for callback in make()} == {
        cb.Callback,
        cb.TrainableCallback,
    }


def owners():
    return [WATCHERS["OnlineProbe"]()[0], WATCHERS["OnlineKNN"]()[1], WATCHERS["EMA"]()[0]]


def fit_and_validate(strategy=None):
    module, flags = model(), flags_for(strategy) | {"sharded_checkpoints": "sharded" in strategy} if strategy else {}
    result = fulmen.fit(module, data(32), run_dir="run", max_epochs=2, callbacks=owners(), accelerator="cpu", **flags)
    (found,) = result.trainer.validate(module, data(32), verbose=False)
    return found, {name: result.metrics[name] for name in ("val_loss", "val_a_loss", "val_a_acc", "val_b_acc")}


def test_what_callbacks_own_comes_back_from_a_finished_run_and_a_checkpoint():
    for _ in range(2):
        found, expected = fit_and_validate()
        assert found == expected
    fresh, path = model(), "run/checkpoints/epoch=1-step=16.ckpt"
    loaded = fulmen.Module.load_from_checkpoint(
        path, forward=fresh._forward_function, backbone=fresh.backbone, head=fresh.head, teacher=fresh.teacher
    )
    assert trainer(callbacks=owners()).validate(loaded, data(), verbose=False) == [expected]
    assert trainer(callbacks=owners()).validate(model(), data(), ckpt_path=path, verbose=False) == [expected]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("strategy", ["fsdp", "fsdp_sharded"])
def test_and_under_fsdp2(strategy):
    for _ in range(2):
        found, expected = on_kept_ranks(fit_and_validate, strategy)[0]
        assert found == pytest.approx(expected)


def spawned():
    module, callbacks = model(plain=True), [cb.OnlineProbe("a", "features", "y", head()), *owners()[1:]]
    flags = {"strategy": "ddp_spawn", "devices": 2} if torch.multiprocessing.parent_process() else {}
    trainer(max_epochs=1, callbacks=callbacks, **flags).fit(module, data(batch_size=4 if flags else 8, seed=0))
    return trainer(callbacks=callbacks).validate(module, data(), verbose=False)[0]


@pytest.mark.slow
def test_and_from_spawned_ranks():
    assert on_ranks(spawned, ranks=1)[0] == pytest.approx(spawned(), abs=1e-5)
