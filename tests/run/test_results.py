"""The result is what it claims to be, and another experiment is not taken for this one."""

import csv
import functools
import os
import random
import shutil
import stat
from datetime import timedelta
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping
from omegaconf import OmegaConf
from safetensors.torch import load_file
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import TensorDataset

import fulmen
from fulmen import callbacks as cb
from tests.helpers import ROOT, Rows, assert_same, batches, classifier, classify, loader, mlp, sgd, train_by_hand
from tests.run.stops import FLAGS, ending_of

DATA = batches([4] * 10)


def fit(module=None, run_dir="run", train=DATA, val=DATA, **options):
    module = module or classifier(optim=sgd())
    return module, fulmen.fit(module, loader(train), val and loader(val), run_dir=run_dir, **{**FLAGS, **options})


def loss_of(net):
    x, y = map(torch.cat, zip(*DATA, strict=True))
    return pytest.approx(F.cross_entropy(net(x), y).item())


@pytest.mark.parametrize("monitor", [None, "val_loss"])
@pytest.mark.parametrize(
    ("limits", "steps"),
    [({"max_steps": 19, "val_check_interval": 10}, 19), ({"max_epochs": 3, "check_val_every_n_epoch": 2}, 30)],
)
def test_the_last_weights_are_scored_and_compete(monitor, limits, steps):
    expected = train_by_hand(mlp(), (DATA * 3)[:steps])
    for _ in range(2):  # The second call finds the run finished.
        module, result = fit(monitor=monitor, **limits)
        assert_same(
            [module.net.state_dict(), load_file("run/model.safetensors")["net.0.bias"]],
            [expected.state_dict(), expected[0].bias],
        )
        assert result.metrics["val_loss"] == loss_of(expected)
        assert result.best_path == (monitor and result.last_path)


def test_and_with_restore_best():
    module, result = fit(max_steps=19, val_check_interval=10, callbacks=cb.RestoreBest("val_loss"))
    assert result.metrics["val_loss"] == loss_of(train_by_hand(mlp(), (DATA * 2)[:19])) == loss_of(module.net).expected


def test_the_last_reading_steers_nothing():
    def forward(self, batch, stage):
        return (
            classify(self, batch, stage)
            if stage == "fit"
            else {"loss": torch.tensor(scores.get(self.global_step, 9.0))}
        )

    def run(run_dir, steps):
        optim = sgd(scheduler={"type": "ReduceLROnPlateau", "patience": 1})
        callbacks = [EarlyStopping("val_loss", patience=3), cb.Listeners([cb.MetricListener("val_loss", patience=3)])]
        options = {"monitor": "val_loss", "patience": 3, "val_check_interval": 5, "callbacks": callbacks}
        module, result = fit(classifier(forward=forward, optim=optim), run_dir, max_steps=steps, **options)
        return ending_of(module, result.trainer), result

    scores = {5: 2.0, 7: 1.0, 15: 1.5}
    assert run("run", 7)[1].metrics["val_loss"] == 1
    (continued, result), (whole, _) = run("run", 50), run("whole", 50)
    assert_same(continued, whole, exactly=True)
    assert (result.metrics["val_loss"], result.best_path.name, whole["step"]) == (1.5, "epoch=1-step=15.ckpt", 30)


@pytest.mark.parametrize("best", [15, 20])
def test_every_value_of_the_result_is_from_the_final_weights_moment(best):
    def forward(self, batch, stage):
        loss = classify(self, batch, stage)["loss"] * 0
        return {"loss": loss + (self.current_epoch if stage == "fit" else abs(self.global_step - best))}

    module = classifier(forward=forward, optim=sgd(1.0, scheduler="ExponentialLR"))
    metrics = fit(module, max_epochs=3, monitor="val_loss", val_check_interval=5)[1].metrics
    expected = {"val_loss": 0, "train_loss": 1, "grad_norm": 0, "lr_default": 0.9 ** (best - 1)} | (
        {"train_loss_epoch": 1} if best == 20 else {}
    )
    assert metrics == pytest.approx(expected)


def test_a_value_logged_in_on_metrics_can_be_monitored():
    class Score(cb.Callback):
        def on_metrics(self, context, metrics):
            context.log("score", 1.0)

    module = classifier(optim=sgd(1.0, scheduler={"type": "ReduceLROnPlateau", "patience": 0, "monitor": "score"}))
    options = {"monitor": "score", "mode": "min", "patience": 2, "check_val_every_n_epoch": 2, "callbacks": Score()}
    trainer = fit(module, max_epochs=20, **options)[1].trainer
    assert (trainer.current_epoch, trainer.optimizers[0].param_groups[0]["lr"]) == (6, pytest.approx(0.01))


def draws():
    return torch.rand(1).item(), random.random(), np.random.rand(), torch.initial_seed()


@pytest.mark.parametrize("job", ["fit", "update"])
def test_generators_and_the_environment_are_left_as_found(job):
    module = classifier()
    lightning.seed_everything(5)
    expected = draws()
    lightning.seed_everything(5)
    del os.environ["PL_GLOBAL_SEED"]
    environment = dict(os.environ)
    if job == "fit":
        fit(module, max_epochs=1)
    else:
        fulmen.ModelUpdater(module, max_epochs=1, seed=3, **FLAGS).update(TensorDataset(*DATA[0]))
    assert (draws(), dict(os.environ)) == (expected, environment)


def test_a_frozen_model_runs_in_eval_mode_and_keeps_what_forward_writes():
    def forward(self, batch, stage):
        self.net.calls += 1
        return {"features": self.net(batch[0]), "x": batch[0], "y": batch[1]}

    class Features(lightning.Callback):
        def on_train_batch_end(self, trainer, module, outputs, *_):
            assert_same(outputs["features"], outputs["x"], atol=1e-4, rtol=0)

    net = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.5))
    net.register_buffer("calls", torch.tensor(0))
    probe = cb.OnlineProbe("probe", "features", "y", nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3)))
    fit(fulmen.Module(forward=forward, net=net, optim=None), val=None, max_epochs=1, callbacks=[probe, Features()])
    assert (net[0].num_batches_tracked, probe.network[0].num_batches_tracked, net.calls, net[1].training) == (
        0,
        10,
        10,
        True,
    )


def test_a_checkpoint_of_an_averaged_run_loads_the_exported_weights():
    path = fit(max_epochs=1, monitor="val_loss", callbacks=cb.EMA("net"))[1].best_path
    loaded = fulmen.Module.load_from_checkpoint(path, forward=classify, net=mlp())
    assert_same(loaded.net[0].bias, load_file("run/model.safetensors")["net.0.bias"])


@pytest.mark.parametrize("kind", ["fresh", "trained", "loaded", "network loaded"])
def test_testing_on_a_resuming_trainer_overwrites_only_a_fresh_module(kind, said):
    trained, module = fit(max_epochs=1)[0], classifier()
    if kind == "trained":
        fit(module, "other", max_steps=2)
    elif kind == "loaded":
        module.load_state_dict(classifier(net=mlp(7)).state_dict())
    elif kind == "network loaded":
        module.net.load_state_dict(mlp(7).state_dict())
    expected = loss_of((trained if kind == "fresh" else module).net)
    assert fulmen.create_trainer("run", **FLAGS).test(module, loader(DATA), verbose=False) == [{"test_loss": expected}]
    assert any("gets the weights of" in text and "step=10.ckpt" in text for text in said["INFO"]) == (kind == "fresh")


def test_the_export_is_whole_when_a_hook_trims_checkpoints():
    class Trimming(fulmen.Module):
        def on_save_checkpoint(self, checkpoint):
            del checkpoint["state_dict"]["net.0.weight"]

    for _ in range(2):
        (net := mlp())[0].requires_grad_(False)
        module = fit(Trimming(forward=classify, net=net), max_epochs=1)[0]
        assert_same(load_file("run/model.safetensors"), module, exactly=True)


def test_the_export_says_what_it_lacks(said):
    net = mlp()
    net.register_buffer("graph", torch.eye(3).to_sparse())
    net.register_buffer("phases", torch.ones(2, dtype=torch.complex128))
    fit(classifier(net=net), max_epochs=2)
    assert load_file("run/model.safetensors").keys() == classifier().state_dict().keys()
    assert ["lacks net.graph, net.phases" in text for text in said["WARNING"]] == [True]
    modes = {stat.S_IMODE(path.stat().st_mode) for path in Path("run").iterdir() if path.is_file()}
    Path("new").touch()
    assert modes == {stat.S_IMODE(Path("new").stat().st_mode)}


def other_code(self, batch, stage):
    return {"loss": F.cross_entropy(self.net(batch[0]), batch[1], label_smoothing=0.1)}


def same_code(self, batch, stage):
    """Only the name, this text and the layout differ."""
    logits = self.net((batch[0]))  # fmt: skip  # noqa: UP034
    return {"loss": F.cross_entropy(logits, batch[1]), "preds": logits, "target": batch[1]}


@pytest.mark.parametrize("epochs", [1, 2], ids=["finished", "continued"])
def test_one_warning_lists_every_difference_of_the_recipe(epochs, said):
    fit(classifier(hparams={"width": 6}, temperature=0.1), max_epochs=1, seed=1, callbacks=cb.EMA("net"))
    net = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 3))
    module = classifier(
        forward=other_code, net=net, hparams={"width": 7}, temperature=0.2, optim={"type": "AdamW", "lr": 1}
    )
    fit(
        module,
        train=DATA[:5],
        max_epochs=epochs,
        seed=2,
        gradient_clip_val=1,
        callbacks=cb.EMA("net", decay=0.9),
        on_change="warn",
    )
    (warning,) = said["WARNING"]
    named = ("hparams.width was 6", "temperature was 0.1", "samples differ", "optimizer.lr", "seed")
    assert [text for text in (*named, "data.train", "gradient_clip_val", "0.999, 0.999") if text not in warning] == []
    stretches = OmegaConf.load("run/config.yaml").fulmen.stretches
    assert [(one.from_step, one.hparams.width) for one in stretches] == [(0, 6), (10, 7)][:epochs]


def test_what_is_no_part_of_the_recipe(said, monkeypatch):
    def data(workers):
        return fulmen.DataModule(TensorDataset(*DATA[0]), num_workers=workers)

    module, run_dir = classifier(), Path("run").resolve()
    fulmen.fit(module, data(0), run_dir=run_dir, max_epochs=1, **FLAGS)
    fulmen.fit(module, data(0), run_dir=run_dir, max_epochs=2, **FLAGS)
    monkeypatch.chdir(run_dir)
    other = classifier(forward=same_code, net=torch.compile(mlp(), backend="eager"))
    fulmen.fit(other, data(1), run_dir=run_dir, max_epochs=4, callbacks=cb.Throughput(), **FLAGS)
    assert said["WARNING"] == []
    with pytest.raises(ValueError, match="max_epochs is 1, and the run has done 4"):
        fulmen.fit(classifier(), data(0), run_dir=run_dir, max_epochs=1, **FLAGS)


def test_of_an_older_folder_only_what_it_recorded_is_compared():
    shutil.copytree(ROOT / "tests/fixtures/format-1/run", "run")
    optim = {
        "optimizer": {"type": "SGD", "lr": 0.1, "momentum": 0.9},
        "scheduler": {"type": "ExponentialLR", "warmup": 1},
    }
    module = classifier(forward=other_code, net=nn.Linear(4, 3), optim=optim, hparams={"new": 1})
    with pytest.raises(ValueError, match=r"another recipe: hparams\.new was None and is now 1\.\n"):
        fulmen.fit(
            module, fulmen.DataModule(TensorDataset(*DATA[0]), batch_size=4), run_dir="run", max_steps=4, **FLAGS
        )


def test_the_users_own_files_are_kept(said):
    Path("run").mkdir()
    for name in ("config.yaml", "summary.md", "metrics.csv"):
        Path("run", name).write_text(f"my {name}")
    fit(max_epochs=1)
    fit(max_epochs=2)
    assert sorted(path.read_text() for path in Path("run").glob("*.user.*")) == [
        "my config.yaml",
        "my metrics.csv",
        "my summary.md",
    ]
    assert len(said["WARNING"]) == 1


def kept():
    return len(list(Path("run/checkpoints").glob("*.ckpt")))


def test_a_default_deletes_nothing_that_an_earlier_call_asked_to_keep():
    fit(max_epochs=4, keep_last=None)
    fit(max_epochs=6)
    assert kept() == 6
    fit(max_epochs=7, keep_last=2)
    assert kept() == 2
    best = fit(max_epochs=8, monitor="train_loss", mode="max", on_change="warn")[1].best_path
    fit(max_epochs=12, on_change="warn")
    assert (best.exists(), kept()) == (True, 3)


def test_values_from_the_environment_are_stored_unresolved(said, monkeypatch):
    def config():
        return OmegaConf.create({"token": "${oc.env:TOKEN}", "model": {"url": "https://${token}@hub", "text": "plain"}})

    rows = Rows()
    for epochs, token in enumerate(["s3cr3t-one", "s3cr3t-two"], start=1):
        monkeypatch.setenv("TOKEN", token)
        module, result = fit(classifier(hparams=config().model), max_epochs=epochs, config=config(), logger=rows)
        assert module.hparams.url == f"https://{token}@hub"
    assert [path for path in Path("run").rglob("*") if path.is_file() and b"s3cr3t" in path.read_bytes()] == []
    assert (rows.hyperparameters["url"], said["WARNING"]) == ("https://${oc.env:TOKEN}@hub", [])
    assert "s3cr3t" not in str(rows.hyperparameters) and OmegaConf.load("run/config.yaml").token == token
    loaded = fulmen.Module.load_from_checkpoint(result.last_path, forward=classify, net=mlp())
    assert (loaded.hparams.url, loaded.hparams_initial.url) == (module.hparams.url, rows.hyperparameters["url"])


class CrashAt(lightning.Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.step:
            raise ZeroDivisionError


def test_tensorboard_is_the_first_logger_and_shows_each_step_once():
    def forward(self, batch, stage):
        self.logger.experiment.add_scalar("own", 1, self.global_step)
        return classify(self, batch, stage)

    with pytest.raises(ZeroDivisionError):
        fit(classifier(forward=forward), max_epochs=2, log_every_n_steps=1, callbacks=CrashAt(15))
    fit(classifier(forward=forward), max_epochs=2, log_every_n_steps=1)
    events = EventAccumulator("run/tensorboard").Reload()
    assert [event.step for event in events.Tensors("train_loss")] == list(range(20))


def steps_in_csv():
    return [int(row["step"]) for row in csv.DictReader(Path("run/metrics.csv").read_text().splitlines())]


def test_metrics_csv_saved_by_a_spreadsheet(said):
    fit(max_epochs=2)
    header, *rows = Path("run/metrics.csv").read_text().splitlines()
    Path("run/metrics.csv").write_text("\ufeff" + "\r\n".join([header, *(row.replace(",", ".0,", 1) for row in rows)]))
    fit(max_epochs=3)
    assert (steps_in_csv(), said["WARNING"]) == ([9, 19, 29], [])
    Path("run/metrics.csv").write_text(text := Path("run/metrics.csv").read_text().replace(",", ";"))
    fit(max_epochs=4)
    assert (steps_in_csv(), Path("run/metrics.unreadable.csv").read_text(), len(said["WARNING"])) == ([39], text, 1)


@pytest.mark.parametrize("blocks", [False, True], ids=["deleted", "unwritable"])
def test_training_never_fails_over_its_log(blocks, said):
    class Delete(lightning.Callback):
        def on_train_epoch_start(self, trainer, _):
            if trainer.current_epoch == 1:
                Path("run/metrics.csv").unlink()
                Path("run/metrics.csv" if blocks else "elsewhere").mkdir()

    assert fit(max_epochs=3, callbacks=Delete())[1].trainer.global_step == 30
    assert len(said["WARNING"]) == 1 and (blocks or steps_in_csv() == [19, 29])


def test_rows_with_the_users_own_step_survive_a_resume():
    def forward(self, batch, stage):
        self.log_dict({"step": 1000.0 + self.global_step, "own": 1.0})
        return classify(self, batch, stage)

    for run_dir, epochs in (("run", 1), ("run", 2), ("whole", 2)):
        fit(classifier(forward=forward, optim=sgd()), run_dir, val=None, max_epochs=epochs, log_every_n_steps=5)
    assert Path("run/metrics.csv").read_text() == Path("whole/metrics.csv").read_text()
    assert [step for step in steps_in_csv() if step > 999] == [1004, 1009, 1014, 1019]


def test_limits_as_people_write_them():
    trainer = fit(max_time=3600, max_steps=None, max_epochs=1.0)[1].trainer
    (timer,) = [callback for callback in trainer.callbacks if isinstance(callback, lightning.pytorch.callbacks.Timer)]
    assert (trainer.global_step, timedelta(seconds=timer.time_remaining()) > timedelta(minutes=59)) == (10, True)


@pytest.mark.parametrize(
    "flags",
    [
        {"max_epochs": 2.5},
        {"accumulate_grad_batches": 0},
        {"accumulate_grad_batches": 1.5},
        {"run_dir": Path("s3://b/k")},
    ],
    ids=str,
)
def test_limits_that_make_no_sense_are_refused_by_name(flags):
    with pytest.raises(ValueError, match=f"^{next(iter(flags))}: "):
        fit(**flags)
    assert list(Path().iterdir()) == []
    if "run_dir" not in flags:
        with pytest.raises(ValueError, match=f"^{next(iter(flags))}: "):
            lightning.Trainer(**FLAGS, **flags).fit(classifier(), loader(DATA))


def test_a_mount_that_does_not_sync_folders(monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(22, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync)
    assert fit(max_epochs=1)[1].last_path.exists()


def test_the_last_good_checkpoint_is_not_given_up_for_one_with_nan(said):
    class Spoil(lightning.Callback):
        def on_train_epoch_start(self, trainer, module):
            module.net.centre.fill_(torch.nan if trainer.current_epoch else 0)

    (net := mlp()).register_buffer("centre", torch.zeros(2))
    net.register_buffer("unset", torch.tensor([torch.nan, -torch.inf]))
    fit(classifier(net=net), max_epochs=5, callbacks=Spoil())
    assert [
        "NaN in net.centre. The last checkpoint without it, epoch=0-step=10.ckpt" in w for w in said["WARNING"]
    ] == [True]
    assert Path("run/checkpoints/epoch=0-step=10.ckpt").exists()


def test_callbacks_from_the_module_are_the_same_recipe(said):
    class Averaged(fulmen.Module):
        def configure_callbacks(self):
            return cb.EMA("net")

    for epochs in (1, 1, 2):
        fit(Averaged(forward=classify, net=mlp()), max_epochs=epochs)
    assert said["WARNING"] == []


def smoothed(self, batch, stage, smoothing=0.0):
    return {"loss": F.cross_entropy(self.net(batch[0]), batch[1], label_smoothing=smoothing)}


def by_own_loss(self, batch, stage):
    return {"loss": self.loss(self.net(batch[0]), batch[1])}


class Own(fulmen.Module):
    def __init__(self, lr=0.1):
        super().__init__(forward=classify, net=mlp())
        self.step_size = lr

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.step_size)


class OtherOwn(Own):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda new: classifier(forward=functools.partial(smoothed, smoothing=new / 2)), "now give a loss"),
        (lambda new: classifier(forward=by_own_loss, loss=nn.CrossEntropyLoss(label_smoothing=new / 2)), "a loss"),
        (lambda new: classifier(weights={"a": 1.0 + new}), "module.weights.a"),
        (lambda new: Own(0.1 + new), "lr in the optimizer was 0.1"),
        (lambda new: OtherOwn() if new else Own(), "lr in the optimizer was 0.1"),
        (lambda new: classifier(hparams={"root": f"/data/{new}", "num_workers": new, "unset": torch.nan}), None),
    ],
)
def test_settings_in_other_places(make, named, said):
    for new in (0, 0, 1):
        fit(make(new), val=None, max_epochs=1, on_change="warn")
    assert [named in warning for warning in said["WARNING"]] == [True] * bool(named)


def test_what_a_run_changes_in_the_module_is_no_other_recipe(said):
    class Annealing(fulmen.Module):
        def on_train_epoch_end(self):
            self.temperature *= 0.5

    module = Annealing(forward=classify, net=mlp(), temperature=1.0)
    module.net[0].requires_grad_(False)
    for given, epochs in ((module, 1), (module, 1), (module, 2)):
        fit(given, max_epochs=epochs, val_check_interval=timedelta(hours=1), callbacks=cb.Unfreeze(r"net\.0", step=1))
    assert (module.temperature, said["WARNING"]) == (0.25, [])


@pytest.mark.parametrize("hook", ["setup", "configure_model"])
def test_a_finished_run_with_layers_that_are_built_late(hook, said):
    kind = type("Late", (fulmen.Module,), {hook: lambda self, *_, **__: setattr(self, "net", mlp())})
    first, again = (fit(kind(forward=classify), max_epochs=1)[0] for _ in range(2))
    assert_same(again, first, exactly=True)
    assert said["WARNING"] == []
