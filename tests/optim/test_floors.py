"""`lr_scale` and `layer_decay` scale a group's whole schedule."""

import lightning
import pytest
import torch
from torch.optim import lr_scheduler as lrs

from tests.helpers import batches, classifier, loader, sgd, trainer
from tests.run.sweeps import fit_with_crashes, last_weights

GROUPS = {"layer_decay": {"layers": r"net\.(\d+)", "rate": 0.5}, "groups": [{"include": "2.bias", "lr_scale": 10}]}


def in_sequence(optimizer):
    return lrs.SequentialLR(optimizer, [lrs.ConstantLR(optimizer, 0.5), lrs.CosineAnnealingLR(optimizer, 6, 0.02)], [2])


SCHEDULERS = {
    "cosine": {"eta_min": 0.02},
    "cosine after a warmup": {"eta_min": 0.02, "warmup": 2},
    "restarts": {"type": "CosineAnnealingWarmRestarts", "T_0": 3, "eta_min": 0.02},
    "plateau": {"type": "ReduceLROnPlateau", "monitor": "train_loss", "patience": 0, "threshold": 0.99, "min_lr": 0.02},
    "one cycle": {"type": "OneCycleLR", "max_lr": 0.3},
    "cyclic": {"type": "CyclicLR", "base_lr": 0.02, "max_lr": 0.3, "step_size_up": 2},
    "a factory": in_sequence,
}


class AllRates(lightning.Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_start(self, trainer, *_):
        self.seen.append([group["lr"] for group in trainer.optimizers[0].param_groups])


def rates(**entry):
    watcher = AllRates()
    trainer(max_epochs=4, callbacks=watcher).fit(classifier(optim=sgd(**entry)), loader(batches([4] * 2)))
    return torch.tensor(watcher.seen)


@pytest.mark.parametrize("scheduler", SCHEDULERS.values(), ids=SCHEDULERS)
def test_each_group_has_a_multiple_of_torchs_schedule(scheduler):
    expected = rates(scheduler=scheduler) * torch.tensor([1, 0.5, 10])
    torch.testing.assert_close(rates(scheduler=scheduler, **GROUPS), expected)


def test_a_group_with_its_own_rate_shares_the_floor_as_in_torch():
    found = rates(scheduler={"eta_min": 0.02, "T_max": 7}, groups=[{"include": "bias", "lr": 0.5}])
    assert found[-1].tolist() == pytest.approx([0.02, 0.02])


def test_scaled_floors_resume():
    def arguments():
        return {"given": classifier(optim=sgd(scheduler={"eta_min": 0.02}, **GROUPS))}

    whole, broken = fit_with_crashes("whole", arguments)[1], fit_with_crashes("broken", arguments, 4)[1]
    torch.testing.assert_close(last_weights(broken), last_weights(whole), rtol=0, atol=0)
