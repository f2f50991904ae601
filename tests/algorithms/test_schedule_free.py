import functools

import pytest
import schedulefree
import torch
from lightning.pytorch.tuner import Tuner
from safetensors.torch import load_file

import fulmen
from fulmen import callbacks as cb
from tests.algorithms.recipes import Recipe, classification, draw_data, joined, own_batches, train, windows_of
from tests.algorithms.test_closures import module_of
from tests.helpers import QUIET, Rates, assert_same, trainer

DATA = draw_data([[5], [4], [6], [3]])
KINDS = [schedulefree.AdamWScheduleFree, schedulefree.SGDScheduleFree, schedulefree.RAdamScheduleFree]


def by_hand(kind, epochs):
    return Recipe({"": classification}, [functools.partial(kind, lr=0.05)]).by_hand(windows_of(DATA, 1, epochs))


def nets_of(weights):
    return {name.removeprefix("nets."): value for name, value in weights.items()}


@pytest.mark.parametrize("kind", KINDS)
def test_validation_uses_the_evaluation_weights_and_changes_no_bit(kind):
    module, rates = module_of({"type": kind, "lr": 0.05}), Rates()
    run = trainer(max_epochs=2, val_check_interval=1, num_sanity_val_steps=1, callbacks=[rates])
    run.fit(module, own_batches(DATA), own_batches(DATA))
    expected = by_hand(kind, 2)
    assert_same(module.nets, expected, exactly=True)
    assert run.callback_metrics["val_loss"] == pytest.approx(classification(expected, joined(DATA), 0).item())
    assert rates.seen == [[0.05] * 8]


@pytest.mark.parametrize("resume_hparams", ["checkpoint", "config"])
def test_checkpoints_and_the_export_have_them_and_a_longer_run_goes_on_exactly(resume_hparams):
    for epochs in (1, 3):
        module = module_of({"type": KINDS[0], "lr": 0.05})
        options = {"run_dir": "run", "max_epochs": epochs, "monitor": "val_loss", "resume_hparams": resume_hparams}
        result = fulmen.fit(module, own_batches(DATA), own_batches(DATA), **options, **QUIET)
        expected = by_hand(KINDS[0], epochs)
        for weights in (load_file("run/model.safetensors"), torch.load(result.best_path)["state_dict"]):
            assert_same(nets_of(weights), expected, exactly=True)
        assert_same(module.nets, expected, exactly=True)


def test_restore_best_and_a_save_of_weights_alone_take_them():
    class Save(cb.Callback):
        def on_train_epoch_end(self, trainer, module):
            trainer.save_checkpoint(f"{trainer.current_epoch}.ckpt", weights_only=True)

    module = module_of({"type": KINDS[0], "lr": 0.05})
    run = trainer(max_epochs=3, callbacks=[cb.RestoreBest("val_loss", mode="max"), Save()])
    run.fit(module, own_batches(DATA), own_batches(DATA))
    assert_same(module.nets, by_hand(KINDS[0], 1), exactly=True)
    assert_same(nets_of(torch.load("2.ckpt")["state_dict"]), by_hand(KINDS[0], 3), exactly=True)


def test_a_finished_run_has_the_same_recipe(said):
    for _ in range(2):
        fulmen.fit(module_of({"type": KINDS[0], "lr": 0.05}), own_batches(DATA), run_dir="run", max_epochs=1, **QUIET)
    assert said["WARNING"] == []


def test_a_search_for_the_learning_rate_leaves_no_trace():
    module, run = module_of({"type": KINDS[0], "lr": 0.05}), trainer(max_epochs=2)
    Tuner(run).lr_find(module, own_batches(DATA), num_training=8, update_attr=False)
    run.fit(module, own_batches(DATA))
    assert_same(module.nets, by_hand(KINDS[0], 2), exactly=True)


def test_the_variant_with_a_closure_gets_no_schedule_either():
    rates = Rates()
    train(module_of({"type": schedulefree.AdamWScheduleFreeClosure, "lr": 0.04}), DATA, callbacks=[rates])
    assert rates.seen == [[0.04] * 4]


def test_a_named_schedule_is_kept():
    rates = Rates()
    optim = {"optimizer": {"type": KINDS[0], "lr": 0.04}, "scheduler": "LinearLR"}
    train(module_of(optim), DATA, callbacks=[rates])
    assert rates.seen == [pytest.approx([0.04, 0.03, 0.02, 0.01])]
