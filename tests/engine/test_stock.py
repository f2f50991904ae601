"""Lightning's own features, with our Module."""

import contextlib
import warnings
from datetime import timedelta

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.tuner import Tuner

import fulmen
from fulmen import callbacks as cb
from tests.helpers import (
    Plain,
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


def test_a_healthy_run_with_all_defaults_has_no_warning(said, tmp_path):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run = lightning.Trainer(max_epochs=1, accelerator="cpu", accumulate_grad_batches=2, gradient_clip_val=1.0)
        run.fit(classifier(hparams={"width": 6}), loader(batches([2] * 100)))
    assert [
        w.message for w in caught if not any(word in str(w.message) for word in ("workers", "LeafSpec", "GPU"))
    ] == []
    assert said["WARNING"] == []
    assert "width: 6" in (tmp_path / "lightning_logs/version_0/hparams.yaml").read_text()


def test_early_stopping_and_the_best_checkpoint():
    best = ModelCheckpoint("best", monitor="val_loss")
    run = trainer(max_epochs=20, callbacks=[best, EarlyStopping("val_loss", patience=2)])
    run.fit(classifier(optim=sgd(0.0)), loader(batches([4])), loader(batches([4])))
    assert run.current_epoch == 3
    assert best.best_model_path.endswith("epoch=0-step=1.ckpt")


@pytest.mark.parametrize(
    ("trigger", "steps"), [({"every_n_train_steps": 2}, [2, 4]), ({"train_time_interval": timedelta(0)}, [1, 2, 3, 4])]
)
def test_checkpoints_within_an_epoch(trigger, steps, tmp_path, recwarn):
    data, filters = batches([4] * 8), list(warnings.filters)
    saver = ModelCheckpoint(tmp_path, "{step}", monitor="train_loss", save_top_k=-1, **trigger)
    trainer(max_epochs=1, accumulate_grad_batches=2, callbacks=[saver]).fit(classifier(optim=sgd()), loader(data))
    assert sorted(path.name for path in tmp_path.glob("*.ckpt")) == [f"step={step}.ckpt" for step in steps]
    saved = torch.load(tmp_path / "step=2.ckpt")["state_dict"]["net.0.weight"]
    assert_same(saved, train_by_hand(mlp(), [data[:2], data[2:4]])[0].weight.detach())
    assert not [w for w in recwarn if "manual optimization" in str(w.message)]
    assert not [entry for entry in warnings.filters if entry not in filters and "ModelCheckpoint" in str(entry)]


def test_learning_rate_monitor_uses_the_entrys_name():
    rows = Rows()
    run = trainer(max_epochs=1, logger=rows, log_every_n_steps=1, callbacks=[LearningRateMonitor()])
    run.fit(classifier(optim={"body": sgd(1.0, scheduler="ExponentialLR")}), loader(batches([2] * 3)))
    assert rows.column("lr-body") == pytest.approx([1, 0.9, 0.81])


def test_lr_find_sweeps_restores_and_sets_the_rate():
    module, data, rates = classifier(optim=sgd()), batches([8] * 10), Rates()
    run = trainer(max_epochs=4, accumulate_grad_batches=2, callbacks=[rates])
    finder = Tuner(run).lr_find(module, loader(data), loader(data), min_lr=1e-4, max_lr=1, num_training=20)
    assert finder.results["lr"][1:] == pytest.approx([1e-4 * 1e4 ** (k / 20) for k in range(2, 21)])
    assert_same(module.net, mlp(), exactly=True)
    run.fit(module, loader(data))
    assert rates.seen == [[finder.suggestion()] * 20]


@pytest.mark.parametrize(
    ("flags", "steps"),
    [({"fast_dev_run": True}, 1), ({"max_epochs": 2, "limit_train_batches": 0.5, "limit_val_batches": 1}, 2)],
)
def test_limits(flags, steps):
    run = trainer(accumulate_grad_batches=4, **flags)
    run.fit(classifier(optim={"scheduler": {"type": "OneCycleLR", "warmup": 0.1}}), *[loader(batches([2] * 6))] * 2)
    assert run.global_step == steps
    assert {"train_loss", "val_loss"} <= set(run.callback_metrics)


def test_the_trainer_can_go_on_with_an_ordinary_module():
    run = trainer(max_epochs=1, limit_train_batches=2, limit_val_batches=1, gradient_clip_val=1.0)
    run.fit(classifier(), loader(batches([2])))
    run.fit_loop.max_epochs = 2
    run.fit(BoringModel())
    assert (run.current_epoch, run.gradient_clip_val) == (2, 1.0)


def test_stochastic_weight_averaging_does_not_train_in_its_batch_norm_epoch():
    class AtEpochStart(lightning.Callback):
        def on_train_epoch_start(self, trainer, module):
            module.latest = [parameter.detach().clone() for parameter in module.parameters()]

    ours, theirs = classifier(optim=sgd()), Plain()
    for module in (ours, theirs):
        module.net = torch.nn.Sequential(torch.nn.BatchNorm1d(4), mlp())
        averaging = StochasticWeightAveraging(0.05, swa_epoch_start=2, annealing_epochs=1)
        trainer(max_epochs=4, callbacks=[averaging, AtEpochStart()]).fit(module, loader(batches([4] * 3)))
    assert_same(list(ours.parameters()), theirs.latest)  # The average, before that epoch.


def test_scale_batch_size_without_validation_data():
    class Data(lightning.LightningDataModule):
        batch_size = 2

        def train_dataloader(self):
            return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*batches([64])[0]), self.batch_size)

    assert Tuner(trainer(max_epochs=1)).scale_batch_size(classifier(), datamodule=Data(), max_trials=2) > 2


class Boom(lightning.Callback):
    def on_train_batch_end(self, *_):
        raise ZeroDivisionError


@pytest.mark.parametrize("ending", [[], [Boom()]], ids=["finished", "failed"])
def test_the_trainers_callbacks_are_left_as_they_came(ending):
    run = trainer(max_epochs=1, callbacks=[cb.Throughput(), *ending, cb.SkipSpikes(), cb.RankMe("rank", "preds")])
    before, module = list(run.callbacks), classifier()
    with contextlib.suppress(ZeroDivisionError):
        run.fit(module, loader(batches([2])))
    assert (run.callbacks, run.global_step) == (before, 1)
    assert module.automatic_optimization and "validation_step" not in vars(module)


def test_callbacks_from_the_module_get_their_hooks_and_their_place():
    class WithCallbacks(fulmen.Module):
        def configure_callbacks(self):
            return [cb.ReportMetrics(reports.append), cb.RankMe("rank", "preds"), cb.EMA("net", "teacher", 0)]

    reports, module = [], WithCallbacks(forward=classify, net=mlp(), teacher=mlp(1))
    trainer(max_epochs=1).fit(module, loader(batches([4])))
    assert_same(module.teacher, module.net)
    assert "train_rank" in reports[0]
