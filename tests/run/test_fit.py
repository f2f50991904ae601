import csv
from datetime import timedelta
from pathlib import Path

import lightning
import pytest
import torch
from omegaconf import OmegaConf
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset, default_collate

import fulmen
from fulmen._support.files import FolderLock
from tests.helpers import Plain, Rows, assert_same, batches, classifier, classify, loader, mlp, sgd, train_by_hand
from tests.processes import flags_for, on_ranks, whole_weights
from tests.run.stops import FLAGS, Augmented, fit_in

DATA = batches([4] * 2)
SCORES = [3.0, 1.0, 2.0, 2.5, 0.5, 4.0, 4.0, 4.0]


def scripted(self, batch, stage):
    """The validation loss is best after two epochs, and better still after five."""
    return classify(self, batch, stage) if stage == "fit" else {"loss": torch.tensor(SCORES[self.current_epoch])}


def run(module=None, **options):
    module = module or classifier(forward=scripted, optim=sgd())
    return fit_in("run", lambda: (loader(DATA), loader(DATA)), module, **options)


def checkpoints():
    return sorted(path.name for path in Path("run/checkpoints").iterdir())


def test_an_early_stopped_run_ends_with_its_best_weights_and_a_whole_folder():
    module, result = run(max_epochs=8, monitor="val_loss", patience=2)
    assert (result.stop_reason, result.metrics["val_loss"]) == ("early_stopping", 1.0)
    assert (result.best_path.name, result.last_path.name) == ("epoch=1-step=4.ckpt", "epoch=3-step=8.ckpt")
    assert checkpoints() == ["epoch=1-step=4.ckpt", "epoch=2-step=6.ckpt", "epoch=3-step=8.ckpt"]
    bare = nn.ModuleDict({"net": mlp(1)})
    bare.load_state_dict(load_file("run/model.safetensors"))
    assert_same([module.net.state_dict(), bare["net"].state_dict()], [train_by_hand(mlp(), DATA * 2).state_dict()] * 2)
    rows = list(csv.DictReader(Path("run/metrics.csv").read_text().splitlines()))
    assert [(row["step"], float(row["val_loss"])) for row in rows] == [("1", 3), ("3", 1), ("5", 2), ("7", 2.5)]
    summary = Path("run/summary.md").read_text()
    assert all(text in summary for text in ("early stopping", "skipped updates", "SGD", "2.5", "training time"))
    assert list(Path("run").rglob("events.out.tfevents.*"))


def test_a_finished_run_does_not_train_and_more_patience_continues_from_the_last_weights():
    _, first = run(max_epochs=8, monitor="val_loss", patience=2)
    Path("run/model.safetensors").unlink()
    module, again = run(classifier(forward=lambda *_: 1 / 0, optim=sgd()), max_epochs=8, monitor="val_loss", patience=2)
    assert (again.metrics, again.stop_reason, again.best_path) == (first.metrics, first.stop_reason, first.best_path)
    assert_same(module.net, train_by_hand(mlp(), DATA * 2))
    assert Path("run/model.safetensors").exists()
    module, longer = run(max_epochs=7, monitor="val_loss", patience=3)
    assert (longer.stop_reason, longer.metrics["val_loss"]) == ("max_epochs", 0.5)
    assert_same(module.net, train_by_hand(mlp(), DATA * 5))


@pytest.mark.parametrize(
    "damage", [lambda data: data[:900], lambda data: b"", lambda data: data[:2000] + b"?" * 9 + data[2009:]]
)
def test_a_damaged_checkpoint_is_named_skipped_and_left_in_place(damage, said):
    last = run(max_epochs=2)[1].last_path
    last.write_bytes(broken := damage(last.read_bytes()))
    module, _ = run(max_epochs=5)
    assert_same(module.net, train_by_hand(mlp(), DATA * 5))
    assert last.read_bytes() == broken and [last.name in text for text in said["WARNING"]] == [True]


def folder_content():
    return {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}


def test_nothing_is_overwritten_when_no_checkpoint_loads_or_one_is_of_a_newer_format():
    last = run(max_epochs=1)[1].last_path
    checkpoint = torch.load(last)
    checkpoint["fulmen"]["format"] += 1
    for write, message in [
        (lambda: torch.save(checkpoint, last), "Upgrade"),
        (lambda: last.write_text("x"), "None of the"),
    ]:
        write()
        before = folder_content()
        with pytest.raises(ValueError, match=message):
            run(max_epochs=2)
        assert folder_content() == before


def test_a_folder_in_use_or_unwritable_is_refused():
    with FolderLock(Path("run")), pytest.raises(RuntimeError, match="in use by another run"):
        run(max_epochs=1)
    Path("file").touch()
    with pytest.raises(OSError, match=r"Cannot write to .*file/run"):
        fulmen.fit(classifier(), loader(DATA), run_dir="file/run")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"patience": 2}, "patience: needs a value to watch"),
        ({"monitor": "val_los"}, "Did you mean 'val_loss'"),
        ({"monitor": "val_f1", "mode": "max"}, "'val_f1', which nobody logs.* Logged: .*val_loss"),
        ({"monitor": "val_loss", "limit_val_batches": 0}, "no validation data"),
        ({"max_epoch": 1}, "max_epoch: unknown option. Did you mean 'max_epochs'"),
        ({"keep_last": 0}, "keep_last: must be at least 1"),
        ({"resume_hparams": "confg"}, "Did you mean 'config'"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        run(**{"max_epochs": 1, **options})
    assert not list(Path().rglob("*.ckpt"))


@pytest.mark.parametrize("data", [(loader([]),), (loader(DATA), loader([])), (None,), (fulmen.DataModule(val=[1]),)])
def test_an_empty_or_missing_split(data):
    with pytest.raises(ValueError, match=r"no batch|got None|no train dataset"):
        fit_in("run", lambda: data, classifier(), max_epochs=1)


def test_the_users_loggers_callbacks_and_config_pass_through_unchanged():
    loggers, callbacks = [Rows()], [lightning.Callback()]
    config = {"lr": 0.1, "template": "${not a reference"}
    optim = sgd(include="weight|bias")
    _, result = run(classifier(optim=optim), max_epochs="2", logger=loggers, callbacks=callbacks, config=config)
    assert (len(loggers), len(callbacks), result.trainer.logger) == (1, 1, loggers[0])
    assert callbacks[0] in result.trainer.callbacks and len(loggers[0].column("val_loss")) == 2
    saved = OmegaConf.load("run/config.yaml")
    assert (saved.lr, saved.template, saved.fulmen.seed) == (0.1, config["template"], 1)
    assert loggers[0].hyperparameters["lr"] == 0.1
    assert r"weight\|bias" in Path("run/summary.md").read_text()


def test_saving_by_time_and_keeping_all():
    run(max_epochs=2, save_every=timedelta(0), keep_last=None)
    assert checkpoints() == [f"epoch={(step - 1) // 2}-step={step}.ckpt" for step in range(1, 5)]


def test_a_log_file_gets_lines_and_no_bar(said, capsys):
    run(max_epochs=3, enable_progress_bar=None)
    assert [text.split(",")[0] for text in said["INFO"][1:]] == ["epoch 0", "finished at step 6"]
    assert "it/s" not in capsys.readouterr().out


def test_the_seed_governs_the_run():
    def weights(name, seed):
        return (
            fit_in(name, lambda: [fulmen.DataModule(Augmented(8), Augmented(2))], max_epochs=3, seed=seed)[0]
            .net[2][0]
            .weight
        )

    assert torch.equal(weights("a", 1), weights("b", 1)) and not torch.equal(weights("a", 1), weights("c", 2))


def test_create_trainer_resumes_and_later_tests_the_live_weights():
    for epochs in (1, 3):
        module, trainer = classifier(optim=sgd()), fulmen.create_trainer("run", max_epochs=epochs, **FLAGS)
        trainer.fit(module, loader(DATA))
    trainer.test(module, loader(DATA), verbose=False)
    assert type(trainer) is lightning.Trainer
    assert_same(module.net, train_by_hand(mlp(), DATA * 3))


def test_fast_dev_run_leaves_no_checkpoint():
    assert "val_loss" in run(fast_dev_run=True)[1].metrics
    assert not list(Path().rglob("*.ckpt"))


def test_a_compiled_and_tied_model_exports_for_the_bare_network():
    def tied():
        net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        net[1].weight = net[0].weight
        return net

    module, bare = classifier(net=torch.compile(tied(), backend="eager")), nn.ModuleDict({"net": tied()})
    module.callbacks_modules["probe"] = nn.Linear(1, 1)
    run(module, max_epochs=1)
    bare.load_state_dict(load_file("run/model.safetensors"))
    assert_same(list(bare.parameters()), list(module.net.parameters()), exactly=True)


STRATEGIES = ("ddp", "fsdp", "fsdp_sharded")


def fit_on_a_rank():
    ends = {}
    for strategy in STRATEGIES:
        for epochs in (1, 4):
            module = classifier(forward=scripted, optim=sgd())
            options = {"monitor": "val_loss", "sharded_checkpoints": strategy == "fsdp_sharded"}
            options |= flags_for("ddp" if strategy == "ddp" else "fsdp_sharded")
            _, result = fit_in(strategy, lambda: (loader(DATA), loader(DATA)), module, max_epochs=epochs, **options)
        ends[strategy] = whole_weights(module), result.best_path.is_dir()
    return ends


@pytest.mark.slow
def test_two_ranks_end_with_the_best_weights_and_export_them_whole():
    expected = nn.ModuleDict({"net": train_by_hand(mlp(), DATA * 2)})
    for ends in on_ranks(fit_on_a_rank):
        for strategy in STRATEGIES:
            weights, is_sharded = ends[strategy]
            assert_same(weights, expected)
            assert is_sharded == (strategy == "fsdp_sharded")
            assert_same(load_file(f"{strategy}/model.safetensors"), expected)
            assert len(list(Path(strategy, "checkpoints").iterdir())) == 3


def test_a_checkpoint_of_a_plain_lightning_module_resumes():
    plain, module = Plain(), classifier(optim=sgd())
    first = lightning.Trainer(max_epochs=1, logger=False, **FLAGS)
    first.fit(plain, loader(DATA))
    lightning.Trainer(max_epochs=2, logger=False, **FLAGS).fit(
        module, loader(DATA), ckpt_path=first.checkpoint_callback.best_model_path
    )
    assert_same(module.net, train_by_hand(mlp(), DATA * 2))


def test_a_data_set_in_memory_is_never_copied_whole():
    """Its samples are views, and a deep copy of a view copies all that lies behind it."""
    rows, storages = TensorDataset(*batches([100])[0]), []

    def collate(samples):
        storages.extend(inputs.untyped_storage() for inputs, _ in samples)
        return default_collate(samples)

    fulmen.fit(classifier(), fulmen.DataModule(rows, batch_size=8, collate_fn=collate), max_steps=2, **FLAGS)
    whole = rows.tensors[0]
    assert {one.data_ptr() for one in storages if one.nbytes() == whole.nbytes} == {whole.data_ptr()}
