import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import fulmen
from tests.helpers import ROOT, Rows, assert_same, classify, mlp
from tests.run.sweeps import At, contents, crash, fit, module


def test_a_finished_run_shows_what_fit_returned_and_is_left_untouched():
    trained, rows = module(), Rows()
    config = {"note": "${not.a.reference} \\${x}", "lr": 1e-5}
    result = fit(given=trained, monitor="val_loss", config=config, logger=rows, log_every_n_steps=2, keep_last=None)
    before, run = contents(Path("runs")), fulmen.Run("runs/a")
    assert (run.status, run.metrics, run.checkpoints[-1]) == ("finished", result.metrics, result.last_path)
    assert len(run.checkpoints) == 2 and result.run_dir == Path("runs/a").resolve()
    assert {key: run.config[key] for key in config} == config
    assert run.history["val_loss"] == [(row["step"], row["val_loss"]) for row in rows.rows if "val_loss" in row]
    assert_same(run.load_into(module()), trained, exactly=True)
    assert contents(Path("runs")) == before


def test_a_run_is_running_then_stopped_and_has_its_best_weights_so_far():
    seen = []

    def look():
        seen.append(fulmen.Run("runs/a").status)
        crash()

    with pytest.raises(InterruptedError):
        fit(callbacks=At(12, look), max_epochs=3, monitor="val_loss", mode="max", keep_last=None)
    run, whole = fulmen.Run("runs/a"), module()
    result = fit("runs/two-epochs", whole, monitor="val_loss", mode="max")
    assert (seen, run.status) == (["running"], "stopped")
    assert run.metrics["val_loss"] == result.metrics["val_loss"]
    assert_same(run.load_into(module()), whole, exactly=True)


def test_a_finished_run_that_goes_on_does_not_show_its_old_export():
    fit()
    with pytest.raises(InterruptedError):
        fit(max_epochs=4, callbacks=At(16, crash))
    run = fulmen.Run("runs/a")
    assert run.status == "stopped"
    assert_same(run.load_into(module()), torch.load(run.checkpoints[-1])["state_dict"], exactly=True)


@pytest.mark.parametrize("name", ["run", "sharded"])
@pytest.mark.parametrize("version", sorted(path.name for path in (ROOT / "tests/fixtures").iterdir()))
def test_released_folders_open(version, name):
    folder = shutil.copytree(ROOT / "tests/fixtures" / version / name, Path("old"))
    before, run = contents(folder), fulmen.Run(folder)
    assert (run.status, [path.name for path in run.checkpoints]) == ("finished", ["epoch=1-step=4.ckpt"])
    assert run.metrics["train_loss"] == run.history["train_loss"][-1][1]
    assert run.config["fulmen"]["seed"] == 0
    assert_same(run.load_into(nn.ModuleDict({"net": nn.Linear(4, 3)})), load_file(folder / "model.safetensors"))
    assert contents(folder) == before


def test_a_part_loads_and_every_misfit_is_named():
    trained = module(head=nn.Linear(3, 2))
    fit(given=trained)
    run, other = (
        fulmen.Run("runs/a"),
        module(net=nn.Sequential(nn.Identity(), mlp(1)), head=nn.Linear(3, 5), more=mlp()),
    )
    before = {name: value.clone() for name, value in other.state_dict().items()}
    with pytest.raises(ValueError) as error:
        run.load_into(other)
    assert all(name in str(error.value) for name in before if not name.startswith("net."))
    assert "head.weight is [2, 3] there and [5, 3] here" in str(error.value)
    assert_same(other, before, exactly=True)
    run.load_into(other, only="net")
    assert_same(other.net, trained.net, exactly=True)
    assert torch.equal(other.head.weight, before["head.weight"])
    with pytest.raises(ValueError, match="'nte' matches no module"):
        run.load_into(other, only="nte")


@pytest.mark.parametrize("source", ["runs/a", "runs/a/model.safetensors"])
def test_load_from_checkpoint_takes_a_folder_or_its_export(source, said):
    trained = module(hparams={"width": 6})
    fit(given=trained, callbacks=fulmen.callbacks.EMA("net", decay=0.5))
    loaded = fulmen.Module.load_from_checkpoint(source, forward=classify, net=module().net)
    assert_same(loaded.net, trained.net, exactly=True)
    assert (loaded.hparams.get("width"), said["WARNING"]) == (6 if source == "runs/a" else None, [])
    with pytest.raises((ValueError, RuntimeError), match=r"more\.0\.weight.*more\.2\.bias"):
        fulmen.Module.load_from_checkpoint(source, forward=classify, net=module().net, more=mlp())


def test_what_is_no_run_is_refused():
    Path("other").mkdir()
    Path("other/config.yaml").write_text("lr: 1\n")
    for path, message in [("other", "is no run"), ("absent", "no such folder"), ("gs://bucket/a", "gcsfs")]:
        with pytest.raises(ValueError, match=message):
            fulmen.Run(path)
    fit()
    Path("runs/a/fulmen.json").write_text('{"format": 99}')
    for call in (lambda: fulmen.Run("runs/a"), fit):
        with pytest.raises(ValueError, match=r"format 99.*Upgrade"):
            call()


def test_each_stretch_has_its_versions_devices_and_commit(monkeypatch):
    def git(*arguments):
        return subprocess.check_output(
            ["git", "-c", "user.name=a", "-c", "user.email=a@example.org", *arguments], text=True
        )

    monkeypatch.setattr(sys.modules["__main__"], "__file__", str(Path("train.py").resolve()), raising=False)
    Path("train.py").write_text("")
    for arguments in (["init"], ["add", "train.py"], ["commit", "-m", "first"]):
        git(*arguments)
    for epochs in (1, 2):
        fit(max_epochs=epochs)
        Path("train.py").write_text("# changed\n")
    first, second = fulmen.Run("runs/a").config["fulmen"]["provenance"]
    commit = git("rev-parse", "HEAD").strip()
    assert [(one["from_step"], one["git"]) for one in (first, second)] == [
        (0, {"commit": commit, "dirty": False}),
        (5, {"commit": commit, "dirty": True}),
    ]
    assert (first["versions"]["torch"], first["devices"]["count"]) == (torch.__version__, 1)
