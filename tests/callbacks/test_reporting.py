import sys
import time
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO

import fulmen
from fulmen import callbacks as cb
from tests.callbacks.models import data, model
from tests.helpers import trainer
from tests.processes import flags_for, on_kept_ranks, rank
from tests.run.stops import FLAGS


@pytest.mark.parametrize(
    ("val", "flags", "expected"),
    [(7, {"val_check_interval": 3}, [(1, 3), (1, 6), (2, 9), (2, 12)]), (0, {"max_steps": 8}, [(1, 6), (2, 8)])],
)
def test_once_per_validation_or_epoch(val, flags, expected):
    reports = []
    run = trainer(max_epochs=2, num_sanity_val_steps=2, callbacks=cb.ReportMetrics(reports.append), **flags)
    run.fit(module := model(), data(val=val))
    run.validate(module, data(), verbose=False)
    assert [(report["epoch"], report["step"]) for report in reports] == expected
    last = reports[-1]
    assert (last["trainable_params"], last["total_params"]) == (30 + 12 + 21, 2 * (30 + 12) + 21)
    assert 0 < reports[0]["total_training_time"] < last["total_training_time"] and last["peak_memory_usage"] > 2**20
    assert type(last["val_loss" if val else "train_loss"]) is float


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("kind", ["fit", "stock", "async"])
def test_only_once_that_moments_checkpoint_is_on_the_disk(kind, monkeypatch):
    def report(values):
        found.append(Path(f"run/checkpoints/epoch={values['epoch'] - 1}-step={values['step']}.ckpt").exists())

    found, save = [], torch.save
    monkeypatch.setattr(torch, "save", lambda *args, **kwargs: time.sleep(0.1) or save(*args, **kwargs))
    flags = {"max_epochs": 2, "val_check_interval": 3, "callbacks": [cb.ReportMetrics(report)]}
    if kind == "fit":
        fulmen.fit(model(), data(), run_dir="run", **flags, **FLAGS)
    else:
        flags["callbacks"].append(ModelCheckpoint("run/checkpoints"))
        trainer(plugins=[AsyncCheckpointIO() if kind == "async" else fulmen.CheckpointWriter()], **flags).fit(
            model(), data()
        )
    assert found == [True] * 4


def test_a_resumed_run_goes_on_counting():
    reports = []
    for epochs in (3, 4):
        fulmen.fit(
            model(), data(), run_dir="run", max_epochs=epochs, callbacks=cb.ReportMetrics(reports.append), **FLAGS
        )
    times = [report["total_training_time"] for report in reports]
    assert [report["epoch"] for report in reports] == [1, 2, 3, 4] and times == sorted(times)


def prune_on_a_rank():
    import optuna

    study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=0, n_warmup_steps=2))
    reporter = cb.OptunaReporter(None if rank() else study.ask(), "val_loss")
    run = trainer(max_epochs=5, callbacks=cb.ReportMetrics(reporter), **flags_for("ddp"))
    with pytest.raises(optuna.TrialPruned):
        run.fit(model(), data())
    return run.global_step, [list(trial.intermediate_values) for trial in study.trials]


def test_optuna_prunes_all_ranks():
    assert on_kept_ranks(prune_on_a_rank) == [(6, [[1, 2]]), (6, [])]


def test_syne_tune_reads_the_reports(capsys):
    from syne_tune.report import retrieve

    run = trainer(max_epochs=2, callbacks=cb.ReportMetrics(cb.SyneTuneReporter()))
    run.fit(model(), data())
    first, last = retrieve(capsys.readouterr().out.splitlines())
    assert (first["epoch"], last["epoch"], last["val_loss"]) == (1, 2, run.callback_metrics["val_loss"].item())


def test_a_missing_extra_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(ModuleNotFoundError, match="pip install optuna"):
        cb.OptunaReporter(None, "val_loss")
