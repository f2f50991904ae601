"""A run that is resumed stays one run in MLflow and in W&B, and they get its checkpoints."""

import os
import signal
import sys
import types
import uuid
from pathlib import Path

import pytest
from lightning.pytorch.loggers import MLFlowLogger, WandbLogger
from lightning.pytorch.loggers import wandb as lightnings_wandb

from tests.helpers import classifier, classify, sgd
from tests.run.sweeps import At, crash, fit


class StandInRun:
    """What Lightning's logger uses of a `wandb.Run`."""

    def __init__(self, run_id):
        self.id, self.name, self.rows, self.artifacts = run_id, run_id, [], []
        self.config = types.SimpleNamespace(update=lambda *_, **__: None)
        self.log = self.rows.append

    def log_artifact(self, artifact, aliases):
        self.artifacts += artifact.files

    def finish(self):
        sys.modules["wandb"].run = None


class StandInArtifact:
    def __init__(self, **_):
        self.files = []

    def add_file(self, path, **_):
        assert Path(path).is_file()
        self.files.append(Path(path).name)


@pytest.fixture
def wandb_runs(monkeypatch):
    runs, wandb = {}, types.ModuleType("wandb")

    def init(id=None, resume=None, **_):
        assert id not in runs or resume == "allow"
        run_id = id or uuid.uuid4().hex
        wandb.run = runs.setdefault(run_id, StandInRun(run_id))
        return wandb.run

    vars(wandb).update(run=None, init=init, Artifact=StandInArtifact, Run=StandInRun, RunDisabled=StandInRun)
    for name in ("wandb", "wandb.sdk", "wandb.sdk.lib", "wandb.wandb_run"):
        monkeypatch.setitem(sys.modules, name, wandb)
    monkeypatch.setattr(lightnings_wandb, "_WANDB_AVAILABLE", True)
    return runs


def stop_and_resume(make_logger):
    with pytest.raises(InterruptedError):
        fit(logger=make_logger(), callbacks=At(7, crash), max_epochs=3)
    fit(logger=make_logger(), max_epochs=3)


def wandb_logger(**options):
    sys.modules["wandb"].run = None  # As in a new process.
    return WandbLogger(**options)


@pytest.mark.parametrize(("log_model", "steps"), [("all", [5, 10, 15]), (True, [15]), (False, [])])
def test_wandb_has_one_run_with_its_checkpoints(wandb_runs, log_model, steps):
    stop_and_resume(lambda: wandb_logger(log_model=log_model))
    (run,) = wandb_runs.values()
    assert [row["trainer/global_step"] for row in run.rows if "val_loss" in row] == [4, 9, 14]
    assert run.artifacts == [f"epoch={step // 5 - 1}-step={step}.ckpt" for step in steps]


def test_a_sibling_has_a_run_of_its_own_and_a_given_id_is_kept(wandb_runs):
    def doubled(self, batch, stage):
        return {"loss": 2 * classify(self, batch, stage)["loss"]}

    for forward in (classify, doubled, doubled):
        fit(given=classifier(forward=forward, optim=sgd()), logger=wandb_logger(), on_change="new")
    assert [sum("val_loss" in row for row in run.rows) for run in wandb_runs.values()] == [2, 2]
    fit("other", logger=wandb_logger(id="mine"))
    assert list(wandb_runs)[2:] == ["mine"]


def test_mlflow_has_one_run_with_its_checkpoints():
    os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
    stop_and_resume(lambda: MLFlowLogger(tracking_uri="file:mlruns", log_model="all"))
    client = MLFlowLogger(tracking_uri="file:mlruns")._mlflow_client
    (run,) = client.search_runs([client.get_experiment_by_name("lightning_logs").experiment_id])
    assert [point.step for point in client.get_metric_history(run.info.run_id, "val_loss")] == [4, 9, 14]
    names = {one.path for one in client.list_artifacts(run.info.run_id)}
    assert (names, run.info.status) == ({"epoch=0-step=5", "epoch=1-step=10", "epoch=2-step=15"}, "FINISHED")


def test_mlflow_shows_a_preempted_run_as_killed():
    os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
    with pytest.raises(SystemExit):
        fit(
            logger=(logger := MLFlowLogger(tracking_uri="file:killed")),
            callbacks=At(2, lambda: signal.raise_signal(15)),
        )
    assert logger.experiment.get_run(logger.run_id).info.status == "KILLED"
