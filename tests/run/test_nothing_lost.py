"""Work and state that a run must not lose."""

import csv
import enum
import time
import tracemalloc
from pathlib import Path
from unittest import mock

import lightning
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import fulmen
from fulmen._support import files
from fulmen.checkpoint.names import oldest_first
from fulmen.run import checkpointer
from tests.engine.test_changes_by_hooks import assert_resumes_exactly
from tests.helpers import assert_same, batches, classifier, classify, loader, mlp, sgd, trainer
from tests.plain.modules import Classifier, loaders
from tests.run.stops import FLAGS
from tests.run.sweeps import At, crash, data, fit


def test_a_long_epoch_is_saved_every_ten_minutes(monkeypatch):
    minutes = []
    monkeypatch.setattr(checkpointer, "time", mock.Mock(monotonic=lambda: time.monotonic() + 60 * sum(minutes)))
    slow_steps = lightning.pytorch.callbacks.LambdaCallback(on_train_batch_start=lambda *_: minutes.append(4))
    with pytest.raises(InterruptedError):
        fit(on=data(400), callbacks=[slow_steps, At(8, crash)], keep_last=None)
    assert [path.name for path in fulmen.Run("runs/a").checkpoints] == ["epoch=0-step=3.ckpt", "epoch=0-step=6.ckpt"]


class WithMasterWeights(torch.optim.Optimizer):
    def __init__(self, params, lr=0.001):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                master = self.state[parameter].setdefault("master", parameter.float())
                parameter.copy_(master.sub_(parameter.grad, alpha=group["lr"]))


def test_a_32_bit_copy_of_a_16_bit_weight_is_not_rounded():
    def build():
        return {"given": classifier(optim={"optimizer": WithMasterWeights, "scheduler": None}), "on": data()}

    assert_resumes_exactly(build, precision="bf16-true")


class Adapting(torch.optim.Optimizer):
    """Keeps what it learns in its groups, as Prodigy does."""

    def __init__(self, params, lr=1.0, d0=0.01):
        super().__init__(params, {"lr": lr, "d0": d0, "d": d0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["d"], group["steps"] = 1.1 * group["d"], group.get("steps", 0) + 1
            for parameter in group["params"]:
                parameter.sub_(parameter.grad, alpha=group["lr"] * group["d"])


@pytest.mark.parametrize("way", [{"resume_hparams": "config"}, {"run_dir": "branch", "branch_from": "runs/a"}])
def test_what_an_optimizer_has_learnt_outlasts_a_new_config(way):
    fit(given=classifier(optim={"optimizer": {"type": Adapting}, "scheduler": None}), max_epochs=1)
    result = fit(given=classifier(optim={"optimizer": {"type": Adapting, "lr": 0.5}, "scheduler": None}), **way)
    (group,) = result.trainer.optimizers[0].param_groups
    assert (group["lr"], group["steps"], group["d"]) == (0.5, 10, pytest.approx(0.01 * 1.1**10))


class Pool(enum.Enum):
    MEAN, MAX = 1, 2


class WithObjects(fulmen.Module):
    def __init__(self, pool=Pool.MEAN, kind=torch.float32, activation=nn.ReLU):
        super().__init__(forward=classify, net=mlp())
        self.save_hyperparameters()
        self.given = pool, kind, activation


def test_hparams_come_back_as_they_were_or_are_asked_for():
    given = Pool.MAX, torch.bfloat16, nn.GELU
    path = fit(given=WithObjects(*given)).last_path
    assert WithObjects.load_from_checkpoint(path, weights_only=False).given == given
    assert WithObjects.load_from_checkpoint(path, activation=nn.GELU).given == given
    with pytest.raises(ValueError, match=r"'activation' was an object.*weights_only=False"):
        WithObjects.load_from_checkpoint(path)


@pytest.mark.parametrize("is_plain", [False, True])
def test_a_checkpoint_of_a_run_with_an_ema_loads_the_weights_that_were_scored(is_plain):
    module = Classifier() if is_plain else classifier(optim=sgd())
    ema = fulmen.callbacks.EMA("head" if is_plain else "net", decay=0.9)
    result = fulmen.fit(module, *loaders(), run_dir="run", max_epochs=2, monitor="val_loss", callbacks=ema, **FLAGS)
    loaded = type(module).load_from_checkpoint(
        result.best_path, **({} if is_plain else {"forward": classify, "net": mlp()})
    )
    assert trainer().validate(loaded, loaders()[1])[0]["val_loss"] == pytest.approx(result.metrics["val_loss"])


def test_the_stock_trainer_ends_with_the_scored_weights_and_goes_on_from_the_live_ones():
    def begin(epochs):
        module, stock = (
            classifier(optim=sgd()),
            trainer(max_epochs=epochs, callbacks=fulmen.callbacks.EMA("net", decay=0.9)),
        )
        return module, stock

    (whole, unbroken), (module, stock), (resumed, other) = begin(2), begin(1), begin(2)
    unbroken.fit(whole, *loaders())
    stock.fit(module, *loaders())
    score = trainer().validate(classifier(net=module.net), loaders()[1])[0]["val_loss"]
    assert score == pytest.approx(stock.callback_metrics["val_loss"].item())
    stock.save_checkpoint("after.ckpt")
    other.fit(resumed, *loaders(), ckpt_path="after.ckpt")
    stock.fit_loop.max_epochs = 2
    stock.fit(module, *loaders())
    for one in (module, resumed):
        assert_same(one.net, whole.net, exactly=True)


def test_a_wrapper_changes_no_name():
    def build():
        net = mlp()
        net[0] = checkpoint_wrapper(net[0].requires_grad_(False))
        net[2] = checkpoint_wrapper(net[2])
        return classifier(net=net, optim={"last": {"modules": r"net\.2", "include": r"net\.2\.(weight|bias)", **sgd()}})

    for epochs in (1, 2):
        result = fit(given=(module := build()), save_frozen=False, max_epochs=epochs)
    assert list(torch.load(result.last_path)["state_dict"]) == ["net.2.weight", "net.2.bias"]
    assert_same(fulmen.Run("runs/a").load_into(classifier()), module, exactly=True)


NAMES = ["web\r", "a\u2028b", "nul\0", "=1+1", "'=x", "two\nlines", 'a,"b', "\\u{41}"]


def test_logged_names_stay_text():
    def forward(self, batch, stage):
        self.log_dict(dict.fromkeys(NAMES, 1.0), on_step=False, on_epoch=True) if stage == "validate" else None
        return classify(self, batch, stage)

    for epochs in (1, 2):
        fit(given=classifier(forward=forward), max_epochs=epochs)
    history = fulmen.Run("runs/a").history
    assert {name: history[name] for name in NAMES} == {name: [(4, 1.0), (9, 1.0)] for name in NAMES}
    header, *rows = csv.reader(Path("runs/a/metrics.csv").read_text().splitlines())
    assert len(rows) == 2 and not any(cell.startswith("=") for cell in header)


@pytest.mark.slow
def test_a_long_log_is_resumed_without_being_held_in_memory():
    result = fit(max_epochs=1)
    logger, names = result.trainer.loggers[-1], [f"value_{number}" for number in range(10)]
    lines = (",".join([str(step), "0", *10 * ["0.123456789"]]) for step in range(20_000))
    Path("runs/a/metrics.csv").write_text("\n".join([",".join(["step", "epoch", *names]), *lines, ""]))
    tracemalloc.start()
    logger.rewind(15_000, 0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 500_000 and len(fulmen.Run("runs/a").history["value_9"]) == 15_001


def test_a_folder_of_shards_stays_if_its_replacement_is_interrupted():
    for name in ("epoch=0-step=1.ckpt", ".new"):
        Path(name).mkdir()
        Path(name, "meta.pt").write_text(name)
    with mock.patch.object(Path, "replace", side_effect=InterruptedError), pytest.raises(InterruptedError):
        files.commit(Path(".new"), Path("epoch=0-step=1.ckpt"))
    assert [(path / "meta.pt").read_text() for path in oldest_first(Path())] == ["epoch=0-step=1.ckpt"]


def test_a_second_prediction_keeps_the_first_ones_rows():
    stock = trainer(callbacks=fulmen.callbacks.PredictionWriter("preds", "out"))
    for size in (3, 5):
        stock.predict(classifier(), loader(batches([size])))
    paths = "out/earlier-1/predictions-00000.safetensors", "out/predictions-00000.safetensors"
    assert [len(load_file(path)["preds"]) for path in paths] == [3, 5]


@pytest.mark.parametrize("kind", [list, lambda samples: fulmen.Shards([samples], iter)])
def test_a_branch_that_replaces_one_source_keeps_the_others_places(kind, said):
    def fit_on(run_dir, second, steps, **options):
        seen = []

        def forward(self, batch, stage):
            return {"loss": self.net(batch.float().view(-1, 1) / 1000).square().mean()}

        noting = lightning.pytorch.callbacks.LambdaCallback(
            on_train_batch_start=lambda *args: seen.extend(args[2].tolist())
        )
        mixture = fulmen.Mixture({"kept": range(100), "replaced": kind(second)}, {"kept": 1, "replaced": 1})
        module, on = (
            classifier(forward=forward, net=nn.Linear(1, 1)),
            fulmen.DataModule(mixture, batch_size=4, shuffle=False, steps_per_epoch=None if kind is list else 7),
        )
        fit(run_dir, module, on, max_steps=steps, callbacks=noting, **options)
        return [sample for sample in seen if sample < 100], [sample for sample in seen if sample >= 100]

    first, _ = fit_on("parent", range(100, 200), 10)
    second, new = fit_on("branch", range(500, 560), 20, branch_from="parent")
    assert first + second == list(range(len(first + second)))
    assert new == list(range(500, 500 + len(new))) and len(new) > 10 and said["WARNING"] == []
