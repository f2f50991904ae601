"""A run whose loaders are asked for anew in each epoch follows their lengths, and resumes exactly."""

import math

import pytest
from lightning.pytorch import Callback, LightningDataModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fulmen
from tests.helpers import Rates, assert_same, batches, classifier, mlp, trainer
from tests.run.stops import FLAGS, ending_of
from tests.run.sweeps import fit_with_crashes

((X, Y),) = batches([20])
STREAM = None


class Stream:
    def __iter__(self):
        return zip(X.split(4), Y.split(4), strict=True)


class Planned(LightningDataModule):
    """It has so many samples in each epoch, and none for an epoch after those."""

    def __init__(self, *sizes):
        super().__init__()
        self.sizes = sizes

    def train_dataloader(self):
        size = self.sizes[self.trainer.current_epoch]
        return Stream() if size is STREAM else DataLoader(TensorDataset(X[:size], Y[:size]), 4)

    def val_dataloader(self):
        size = self.sizes[self.trainer.current_epoch]
        return DataLoader(TensorDataset(X[:size], Y[:size]), 20)


def rates_of(module, *sizes, callbacks=()):
    rates = Rates()
    fitter = trainer(max_epochs=len(sizes), reload_dataloaders_every_n_epochs=1, callbacks=[rates, *callbacks])
    fitter.fit(module, Planned(*sizes))
    return rates.seen


def test_the_default_schedule_is_constant_while_the_data_has_no_length(said):
    (seen,) = rates_of(classifier(optim={"type": "SGD", "lr": 0.1}), 20, STREAM, 20)
    cosine = [0.05 * (1 + math.cos(math.pi * step / 15)) for step in range(15)]
    assert seen == pytest.approx([*cosine[:5], *5 * [0.1], *cosine[10:]])
    assert sum("now has no length" in message for message in said["INFO"]) == 1


def test_the_default_schedule_with_a_warmup_becomes_a_cosine_when_the_data_gets_a_length():
    module = classifier(optim={"optimizer": {"type": "SGD", "lr": 0.1}, "scheduler": {"warmup": 2}})
    (seen,) = rates_of(module, STREAM, 20, 20)
    cosine = [0.05 * (1 + math.cos(math.pi * step / 13)) for step in range(13)]
    assert seen[2:] == pytest.approx([*3 * [0.1], *cosine[3:]])


@pytest.mark.parametrize("sizes", [(STREAM, 20, 20), (20, STREAM, 20)])
def test_a_schedule_that_needs_no_length_keeps_a_hooks_cut(sizes):
    class Cut(Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 2:
                trainer.optimizers[0].param_groups[0]["lr"] /= 10

    optim = {"optimizer": {"type": "SGD", "lr": 0.1}, "scheduler": {"type": "ExponentialLR", "gamma": 0.9}}
    (seen,) = rates_of(classifier(optim=optim), *sizes, callbacks=[Cut()])
    assert seen == pytest.approx([(0.1 if step < 2 else 0.01) * 0.9**step for step in range(15)])


def test_another_optimizers_plateau_keeps_its_count():
    def build():
        plateau = {"type": "ReduceLROnPlateau", "patience": 0, "factor": 0.5, "threshold": 0.99}
        optim = {
            "first": {"modules": "net.0", "optimizer": "SGD"},
            "second": {"modules": "net.1", "optimizer": "SGD", "scheduler": plateau, "scheduler_frequency": 2},
        }
        return classifier(net=nn.Sequential(nn.Linear(4, 4), mlp()), optim=optim)

    seen = rates_of(build(), 20, *5 * [STREAM])[1]
    # It hears the second and the fourth validation, and no loss is a hundredth of the one before.
    assert seen == pytest.approx(20 * [seen[0]] + 10 * [seen[0] / 2])


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("sizes", [(20, STREAM, 20), (STREAM, 20, 20), (20, 12, 20)])
@pytest.mark.parametrize("scheduler", [{}, {"scheduler": {"warmup": 2}}])
def test_a_resume_at_a_reload_is_exact_and_does_not_warn(sizes, scheduler, said):
    def build():
        return {
            "given": classifier(optim={"optimizer": {"type": "SGD", "lr": 0.1}, **scheduler}),
            "on": Planned(*sizes),
        }

    def ending(run_dir, *steps):
        arguments, result = fit_with_crashes(run_dir, build, *steps, max_epochs=3, reload_dataloaders_every_n_epochs=1)
        return ending_of(arguments["given"], result.trainer)

    assert_same(ending("stopped", 5, 6, 7, 10, 11), ending("whole"), exactly=True)
    assert not said["WARNING"]


@pytest.mark.parametrize("limit", [{"max_epochs": 2}, {"max_steps": 8}])
def test_a_finished_run_asks_for_no_later_epochs_loaders(limit, said):
    modules = classifier(), classifier()
    for module in modules:
        fulmen.fit(module, Planned(20, 12), run_dir="run", reload_dataloaders_every_n_epochs=1, **limit, **FLAGS)
    assert_same(*modules, exactly=True)
    assert not said["WARNING"]
