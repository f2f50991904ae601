"""A run says which weights it ends with, and never ends with others than it was asked for."""

import os
import warnings
from pathlib import Path

import pytest

import fulmen
from tests.helpers import assert_same, classifier, mlp, sgd, train_by_hand
from tests.run.sweeps import At, crash, fit
from tests.run.test_fit import DATA, run, scripted

BEST = "those of step 4, the best by val_loss"


@pytest.mark.parametrize("by", ["monitor", "RestoreBest"])
def test_the_last_line_and_the_summary_have_the_final_weights_score_and_step(by, said):
    options = {"monitor": "val_loss"} if by == "monitor" else {"callbacks": fulmen.callbacks.RestoreBest("val_loss")}
    for _ in range(2):
        run(max_epochs=4, enable_progress_bar=None, **options)
        assert said["INFO"][-1] == f"The final weights are {BEST} 1"
        assert BEST in Path("run/summary.md").read_text()


def test_a_run_does_not_go_on_without_its_best_checkpoint():
    run(max_epochs=3, monitor="val_loss")[1].best_path.unlink()
    with pytest.raises(ValueError, match=r"is gone or damaged. Restore it, or pass on_change='warn'"):
        run(max_epochs=4, monitor="val_loss")
    assert run(max_epochs=3, monitor="val_loss")[1].metrics["val_loss"] == 1
    assert run(max_epochs=4, monitor="val_loss", on_change="warn")[1].metrics["val_loss"] == 2.5


def test_a_damaged_best_checkpoint_is_not_replaced_by_the_last_weights():
    with pytest.raises(InterruptedError):
        run(max_epochs=4, monitor="val_loss", callbacks=At(7, crash))
    Path("run/checkpoints/epoch=1-step=4.ckpt").write_bytes(b"cut")
    for call in (lambda: run(max_epochs=4, monitor="val_loss"), lambda: fulmen.Run("run").load_into(classifier())):
        with pytest.raises(ValueError, match=r"best checkpoint.*on_change='warn'"):
            call()
    module, _ = run(max_epochs=4, monitor="val_loss", on_change="warn")
    assert_same(module.net, train_by_hand(mlp(), DATA * 4))


def test_a_best_that_a_damaged_checkpoint_had_replaced_is_trained_again():
    options = {"max_epochs": 5, "monitor": "val_loss"}
    run(**options)[1].best_path.write_bytes(b"cut")
    assert run(**options)[1].metrics["val_loss"] == 0.5


def test_a_frozen_weight_that_cannot_be_put_back_is_an_error():
    def build():
        return classifier(forward=scripted, optim=sgd(), frozen=mlp(1).requires_grad_(False))

    module, options = build(), {"max_epochs": 4, "monitor": "val_loss", "save_frozen": False}
    with pytest.raises(ValueError, match=r"frozen.0.bias changed while frozen.*save_frozen=True"):
        run(module, callbacks=At(6, lambda: module.frozen[0].bias.data.add_(1)), **options)
    again, _ = run(build(), **options)
    assert_same(again.frozen, mlp(1))
    assert_same(again.net, train_by_hand(mlp(), DATA * 2))


def test_a_branch_refuses_another_seed():
    fit("parent", max_epochs=1)
    with pytest.raises(ValueError, match=r"parent's seed, 0.*Leave seed out"):
        fit("branch", branch_from="parent", seed=1)
    assert fit("branch", branch_from="parent", seed=None).trainer.global_step == 10


def test_a_key_fulmen_in_the_config_is_kept():
    fit("run", config={"fulmen": {"max_epochs": 2}, "other": 1})
    config = fulmen.Run("run").config
    assert (config["other"], config["fulmen"]["config"]) == (1, {"fulmen": {"max_epochs": 2}})


@pytest.mark.parametrize("seconds", [1e12, 1e30, "inf"])
def test_an_endless_max_time_is_no_limit(seconds):
    assert fit(max_time=seconds).stop_reason == "max_epochs"


def test_a_folder_name_must_be_utf_8():
    with pytest.raises(ValueError, match=r"run_dir: .* is not UTF-8"):
        fit(os.fsdecode(b"caf\xe9"))
    assert fit("café").run_dir.name == "café"


def test_a_frozen_reference_in_eval_mode_gives_no_warning(said):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(given=classifier(reference=mlp().eval().requires_grad_(False)))
    assert not said["WARNING"] and not any("eval mode" in str(one.message) for one in caught)
