"""A second call on a folder never costs what the first one left."""

import shutil
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import TensorDataset

import fulmen
from tests.helpers import Plain, assert_same, classifier, loader, mlp, sgd, train_by_hand, trainer
from tests.run.stops import FLAGS, Augmented, check_every_checkpoint_of_fit, fit_in
from tests.run.test_fit import DATA, run, scripted
from tests.run.test_resume import Seen

BEST = train_by_hand(mlp(), DATA * 2)


def test_a_model_checkpoint_of_the_user_has_its_own_folder():
    module, _ = run(max_epochs=4, monitor="val_loss", callbacks=[ModelCheckpoint(save_top_k=-1)])
    assert_same(module.net, BEST)
    assert len(list(Path("run/more_checkpoints").iterdir())) == 4


@pytest.mark.parametrize(
    "options", [lambda: {"callbacks": ModelCheckpoint("run/checkpoints")}, lambda: {"logger": CSVLogger("run", "", "")}]
)
def test_others_may_not_take_the_runs_files(options):
    run(max_epochs=1)
    before = Path("run/metrics.csv").read_text()
    with pytest.raises(ValueError, match=r"run's own|metrics\.csv"):
        run(max_epochs=2, **options())
    assert Path("run/metrics.csv").read_text() == before


def test_a_typo_in_monitor_keeps_the_best():
    run(max_epochs=3, monitor="val_loss", save_every=1)
    with pytest.raises(ValueError, match="Did you mean 'val_loss'"):
        run(max_epochs=4, monitor="val_los", mode="min", save_every=1, keep_last=1, on_change="warn")
    assert_same(run(max_epochs=4, monitor="val_loss", on_change="warn")[0].net, BEST)


def test_the_export_outlives_its_checkpoints():
    run(max_epochs=4, monitor="val_loss")[1].best_path.unlink()
    module, result = run(max_epochs=4, monitor="val_loss")
    assert_same(module.net, BEST)
    assert result.metrics["val_loss"] == 1
    shutil.rmtree("run/checkpoints")
    with pytest.raises(ValueError, match="but no checkpoint"):
        run(max_epochs=4, monitor="val_loss")


def test_a_finished_run_names_new_settings_and_leaves_a_usable_trainer(said):
    run(max_epochs=2)
    _, result = run(classifier(optim=sgd(0.5)), max_epochs=2, monitor="val_loss", on_change="warn")
    (warning,) = said["WARNING"]
    assert "lr was 0.1 and is now 0.5" in warning and "monitor was None" in warning
    assert result.trainer.global_step == 4
    result.trainer.test(dataloaders=loader(DATA), verbose=False)
    assert Path("run/metrics.csv").read_text().splitlines()[-1].startswith("4,2,")


def test_create_trainer_leaves_an_early_stopped_run_alone():
    for _ in range(2):
        again = fulmen.create_trainer("run", max_epochs=8, monitor="val_loss", patience=2, **FLAGS)
        again.fit(classifier(forward=scripted), loader(DATA), loader(DATA))
        assert again.global_step == 8


def test_a_plain_modules_checkpoint_resumes_under_the_stock_trainer_and_is_refused_in_a_run():
    trainer(max_epochs=2, callbacks=[ModelCheckpoint("run/checkpoints")]).fit(Plain(), loader(DATA))
    with pytest.raises(ValueError, match=r"is not from fulmen\.fit"):
        run(max_epochs=3)
    module = classifier(optim=sgd())
    trainer(max_epochs=3).fit(module, loader(DATA), ckpt_path="run/checkpoints/epoch=1-step=4.ckpt")
    assert_same(module.net, train_by_hand(mlp(), DATA * 3))
    assert module.global_step == 6


def test_state_that_cannot_be_loaded_is_named_early():
    class Unsafe(lightning.Callback):
        def state_dict(self):
            return {"score": np.float64(1)}

    module = classifier()
    with pytest.raises(ValueError, match="which weights_only refuses"):
        run(module, max_epochs=50, callbacks=[Unsafe()])
    assert module.global_step == 4


def test_a_newer_folder_is_refused_and_zeroed_metrics_are_not():
    run(max_epochs=1)
    Path("run/metrics.csv").write_bytes(bytes(99))
    assert run(max_epochs=2)[1].trainer.global_step == 4
    Path("run/config.yaml").write_text(Path("run/config.yaml").read_text().replace("format: 2", "format: 9"))
    with pytest.raises(ValueError, match="has format 9"):
        run(max_epochs=3)


def numbered(size, **keywords):
    rows = TensorDataset(torch.arange(float(size)).repeat(4, 1).T, torch.zeros(size).long())
    return fulmen.DataModule(rows, batch_size=4, **keywords)


def seen_in(run_dir, data, **options):
    seen = Seen()
    fit_in(run_dir, lambda: [data], classifier(), callbacks=[seen], **options)
    return seen.samples


def test_reloaded_loaders_run_on_from_epoch_to_epoch():
    options = {"max_epochs": 3, "reload_dataloaders_every_n_epochs": 1}
    assert sorted(seen_in("run", numbered(24, steps_per_epoch=2), **options)) == list(range(24))
    check_every_checkpoint_of_fit(
        lambda: [fulmen.DataModule(Augmented(30), Augmented(4), batch_size=4, steps_per_epoch=3)], **options
    )


def test_a_data_module_takes_each_runs_seed():
    data = numbered(24)
    first, second = (seen_in(f"run{seed}", data, seed=seed, max_epochs=1) for seed in (1, 2))
    assert first != second == seen_in("fresh", numbered(24), seed=2, max_epochs=1)


@pytest.mark.parametrize("size", [12, 40])
def test_a_dataset_of_another_size_goes_on_from_the_same_place(size, said):
    seen_in("run", numbered(24, shuffle=False), max_steps=8)
    assert seen_in("run", numbered(size, shuffle=False), max_epochs=2, on_change="warn") == list(range(8, size))
    assert [f"24 samples and now has {size}" in warning for warning in said["WARNING"]] == [True]


@pytest.mark.parametrize("given", ["data/train", {"a": Augmented(2)}])
def test_what_only_looks_like_a_dataset_is_refused(given):
    with pytest.raises(ValueError, match="expected a dataset, got"):
        fulmen.DataModule(train=given)


def test_another_config_batch_size_or_clipping_is_named(said):
    seen_in("run", numbered(8), max_epochs=1, config={"dropout": 0.1})
    (data := numbered(8)).batch_size = 2
    assert seen_in("run", data, max_epochs=1, config={"dropout": 0.5}, gradient_clip_val=1, on_change="warn") == []
    seen_in("run", numbered(8), max_epochs=2, config={"dropout": 0.5}, on_change="warn")
    finished, extended = said["WARNING"]
    assert all(f"{name} was" in finished for name in ("config.dropout", "gradient_clip_val", "batch_size"))
    assert "config.dropout was 0.1 and is now 0.5" in extended
