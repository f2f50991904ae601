"""`branch_from`."""

import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import fulmen
from tests.helpers import ROOT, Rates, assert_same, batches, classifier, mlp, sgd, train_by_hand
from tests.processes import on_ranks
from tests.run.stops import Augmented
from tests.run.sweeps import At, contents, crash, data, fit, last_weights, module
from tests.test_formats import OPTIM, X, Y, linear

ADAM = {"type": "Adam", "lr": 0.01}
STABLE = {"optimizer": ADAM, "scheduler": {"type": "ConstantLR", "warmup": 2}}
COOLED = {"optimizer": ADAM, "scheduler": {"type": "WarmupStableDecay", "warmup": 2, "decay": 4}}


def cool_down(run_dir, **options):
    return fit(run_dir, module(optim=COOLED), max_steps=11, **options)


@pytest.mark.parametrize("source", ["parent", "parent/checkpoints/epoch=0-step=5.ckpt"])
def test_a_cool_down_equals_a_run_that_had_that_schedule_from_the_start(source, said):
    fit("parent", module(optim=STABLE), max_steps=7, keep_last=None)
    before, rates = contents(Path("parent")), Rates()
    child = cool_down("child", branch_from=source, callbacks=rates, seed=None)
    assert_same(last_weights(child), last_weights(cool_down("whole")), exactly=True)
    assert rates.seen[0][-4:] == pytest.approx([0.01, 0.0075, 0.005, 0.0025])
    assert contents(Path("parent")) == before and not said["WARNING"]
    own, parents = (fulmen.Run(name).config["fulmen"] for name in ("child", "parent"))
    assert own["parent"]["id"] == parents["id"] != own["id"] and "branched from" in Path("child/summary.md").read_text()


def test_a_branch_may_warm_up_for_longer_than_its_parent_did():
    fit("parent", module(optim=STABLE), max_steps=4)
    longer, rates = {"optimizer": ADAM, "scheduler": {"type": "ConstantLR", "warmup": 0.75}}, (Rates(), Rates())
    fit("child", module(optim=longer), branch_from="parent", max_steps=12, callbacks=rates[0])
    fit("whole", module(optim=longer), max_steps=12, callbacks=rates[1])
    assert rates[0].seen[0] == pytest.approx(rates[1].seen[0][4:]) and rates[0].seen[0][0] < 0.006


def test_a_branch_resumes_from_its_own_checkpoint_without_its_parent(said):
    fit("parent", module(optim=STABLE), max_steps=7)
    with pytest.raises(InterruptedError):
        cool_down("child", branch_from="parent", callbacks=At(9, crash), save_every=1)
    shutil.rmtree("parent")
    assert_same(last_weights(cool_down("child", branch_from="parent")), last_weights(cool_down("whole")), exactly=True)
    assert not said["WARNING"]


def test_the_best_score_and_patience_start_afresh():
    def options():
        return {"monitor": "val_loss", "patience": 2, "callbacks": fulmen.callbacks.RestoreBest("val_loss")}

    parent = fit("parent", module(0.0), max_epochs=9, **options())
    child = fit("child", module(50.0), branch_from="parent", max_epochs=4, **options())
    assert (parent.stop_reason, child.stop_reason) == ("early_stopping", "max_epochs")
    assert child.metrics["val_loss"] > parent.metrics["val_loss"] and child.best_path.parent.parent.name == "child"


@pytest.mark.parametrize("steps_per_epoch", [None, 3])
def test_other_data_starts_at_its_beginning(said, steps_per_epoch):
    fit("parent", classifier(optim=sgd()), data(steps_per_epoch=steps_per_epoch), max_steps=7)
    ((x, y),) = batches([12], seed=5)
    rows = fulmen.DataModule(list(zip(x, y, strict=True)), batch_size=4, shuffle=False, steps_per_epoch=steps_per_epoch)
    child = fit("child", classifier(optim=sgd()), rows, branch_from="parent", max_steps=11)
    net = fulmen.Run("parent").load_into(classifier()).net
    expected = train_by_hand(net, [*zip(x.split(4), y.split(4), strict=True), (x[:4], y[:4])])
    assert_same(fulmen.Run(child.run_dir).load_into(classifier()).net, expected)
    assert any("starts at its beginning" in text for text in said["INFO"]) and not said["WARNING"]


def test_a_mixture_with_other_weights_keeps_its_place(said):
    def mixed(share):
        mixture = fulmen.Mixture({"a": Augmented(20), "b": Augmented(9)}, weights={"a": 1, "b": share})
        return fulmen.DataModule(mixture, batch_size=4, steps_per_epoch=5)

    fit("parent", on=mixed(1), max_steps=7)
    assert fit("child", on=mixed(3), branch_from="parent", max_steps=9).trainer.global_step == 9
    assert not any("beginning" in text for text in said["INFO"]) and not said["WARNING"]


def test_a_run_of_format_1_can_be_a_parent():
    shutil.copytree(ROOT / "tests/fixtures/format-1/run", "parent")
    given, rows = classifier(net=linear(), optim=OPTIM), torch.utils.data.TensorDataset(X, Y)
    fit("child", given, fulmen.DataModule(rows, batch_size=4, shuffle=False), branch_from="parent", max_steps=7)
    whole = classifier(net=linear(), optim=OPTIM)
    fit("whole", whole, fulmen.DataModule(rows, batch_size=4, shuffle=False), max_steps=7)
    assert_same(given.net, whole.net)


def on_two_ranks():
    fit("parent", module(optim=STABLE), max_steps=7, devices=2)
    return [
        last_weights(cool_down(name, branch_from=source, devices=2)) for name, source in (("b", "parent"), ("c", None))
    ]


def test_on_two_ranks():
    assert_same(*on_ranks(on_two_ranks)[0], exactly=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_steps": 7}, "max_steps is 7, and the checkpoint has done 7 steps"),
        ({"branch_from": "nowhere"}, "neither a whole checkpoint nor a run"),
        ({"branch_from": "parent/model.safetensors"}, "load_into"),
        ({"branch_from": "parent/summary.md"}, "neither a whole checkpoint"),
        ({"given": lambda: module(net=nn.Sequential(nn.Dropout(), mlp()[:1]), optim=STABLE)}, "net.1.2.weight"),
        ({"given": module}, "is Adam, and this run's is SGD"),
    ],
)
def test_a_parent_that_does_not_fit_changes_nothing(options, message):
    fit("parent", module(optim=STABLE), max_steps=7)
    given = options.get("given", lambda: module(optim=STABLE))()
    with pytest.raises((ValueError, RuntimeError), match=message):
        fit("child", **{"branch_from": "parent", "max_steps": 9, **options, "given": given})
    assert not Path("child").exists()


def test_a_count_of_decay_steps_must_fit_the_run():
    optimizer = torch.optim.SGD(mlp().parameters(), 1)
    assert fulmen.optim.WarmupStableDecay(optimizer, 10, decay=1).decay_steps == 10
    for decay in (11, 2.5):
        with pytest.raises(ValueError, match="decay is"):
            fulmen.optim.WarmupStableDecay(optimizer, 10, decay=decay)
