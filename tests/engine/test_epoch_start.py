"""What `on_train_epoch_start` did holds after a resume, and holds once."""

import lightning
import pytest
import torch
from torch import nn

import fulmen
from tests.helpers import assert_same, classify, mlp, sgd, slow
from tests.run.stops import Augmented, ending_of
from tests.run.sweeps import fit_with_crashes


class Scaled(Augmented):
    scale = 1

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x * self.scale, y


class Counter(lightning.Callback):
    def __init__(self, rows, sets_scale):
        self.count, self.rows, self.sets_scale = 0, rows, sets_scale

    def on_train_epoch_start(self, trainer, module):
        self.count += 1
        if self.sets_scale:
            self.rows.scale = self.count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Hooked(fulmen.Module):
    def __init__(self, case, rows):
        torch.manual_seed(0)
        super().__init__(net=nn.Sequential(nn.BatchNorm1d(4), mlp()), optim=sgd())
        self.count = 0
        self.act = lambda: ACTIONS[case](self, rows)

    def forward(self, batch, stage):
        return classify(self, (batch[0] + self.count / 10, batch[1]), stage)

    def on_train_epoch_start(self):
        self.act()


def freeze_statistics(module, rows):
    module.net[0].eval()


def freeze_statistics_in_the_first_epoch(module, rows):
    if module.current_epoch == 0:
        module.net[0].eval()


def count(module, rows):
    module.count += 1


def count_and_scale_the_data(module, rows):
    module.count += 1
    rows.scale = module.count


def halve_the_rate(module, rows):
    module.trainer.optimizers[0].param_groups[0]["lr"] /= 2


def halve_a_weight(module, rows):
    with torch.no_grad():
        module.net[0].weight /= 2


ACTIONS = {
    "eval mode": freeze_statistics,
    "eval mode from an earlier epoch": freeze_statistics_in_the_first_epoch,
    "a counter on the module": count,
    "data that follows the module's counter": count_and_scale_the_data,
    "data that follows a callback's counter": lambda module, rows: None,
    "a rate": halve_the_rate,
    "a weight": halve_a_weight,
}


def ending(case, run_dir, *steps):
    def build():
        rows = Scaled(20)
        data = fulmen.DataModule(rows, Augmented(4, 1), batch_size=4)
        return {"given": Hooked(case, rows), "on": data, "callbacks": [Counter(rows, "callback" in case)]}

    arguments, result = fit_with_crashes(run_dir, build, *steps, max_epochs=3)
    module, (counter,) = arguments["given"], arguments["callbacks"]
    assert counter.count == 3
    assert module.count == (3 if "module" in case else 0)
    assert module.net[0].num_batches_tracked == (0 if "eval mode" in case else 15)
    assert result.trainer.optimizers[0].param_groups[0]["lr"] == (0.1 / 8 if case == "a rate" else 0.1)
    return ending_of(module, result.trainer)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("steps", [[7, 8], slow([5]), slow([2, 14])], ids=str)  # An epoch has five.
@pytest.mark.parametrize("case", ACTIONS)
def test_a_resumed_run_ends_as_the_unbroken_one(case, steps):
    expected = ending(case, "whole")
    assert_same(ending(case, "stopped", *steps), expected, exactly=True)
