"""What training draws follows from its position. No hook, validation or resume changes it."""

import functools
import inspect
import random
import tempfile

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.data import DataLoader

import fulmen
from tests.helpers import assert_same, classify, sgd, slow, trainer
from tests.run import sweeps
from tests.run.stops import FLAGS, Augmented, noisy_module

HOOKS = [name for name, _ in inspect.getmembers(fulmen.callbacks.Callback, inspect.isfunction) if name[0] != "_"]
_PLACES = ("batch", "epoch", "backward", "zero_grad", "optimizer_step", "update", "metrics")
# Lightning's own loop calls a validation's hooks, and so all callbacks there draw from one seeding.
HOOKS_WITH_A_POSITION = [hook for hook in HOOKS if "validation" not in hook and any(place in hook for place in _PLACES)]


def draw():
    """One number from each global generator. NumPy keeps a second normal for its next call."""
    return torch.rand(()).item(), random.random(), np.random.randn()


def noisy_forward(self, batch, stage):
    return classify(self, (batch[0] + sum(draw()) / 3, batch[1]), stage)


def test_numpys_cached_normal_does_not_change_a_resumed_run():
    whole, _ = sweeps.fit_with_crashes("whole", lambda: {"given": sweeps.module(forward=noisy_forward)})
    resumed, _ = sweeps.fit_with_crashes("cut", lambda: {"given": sweeps.module(forward=noisy_forward)}, 3, 5)
    assert_same(resumed["given"], whole["given"], exactly=True)


def test_numpys_cached_normal_does_not_let_validation_change_training():
    watched, alone = sweeps.module(forward=noisy_forward), sweeps.module(forward=noisy_forward)
    sweeps.fit("watched", watched, val_check_interval=1)
    sweeps.fit("alone", alone, limit_val_batches=0)
    assert_same(watched, alone, exactly=True)


def drawing_in(hooks, name):
    """A callback that keeps what it draws in these hooks in `drawn`."""

    def override(hook):
        def method(self, *args, **kwargs):
            drawn.setdefault(hook, []).append(draw())
            return getattr(fulmen.callbacks.Callback, hook)(self, *args, **kwargs)

        return method

    drawn = {}
    return type(name, (fulmen.callbacks.Callback,), {"drawn": drawn, **{hook: override(hook) for hook in hooks}})()


def weights_after(entry, data, callbacks):
    module = noisy_module(forward=noisy_forward, optim=sgd())
    train, val = Augmented(12), Augmented(4, 1)
    if data == "DataModule":
        loaders = [fulmen.DataModule(train, val, batch_size=4)]
    else:
        loaders = [DataLoader(train, 4, shuffle=True), DataLoader(val, 4)]
    flags = {"max_epochs": 2, "accumulate_grad_batches": 2, "num_sanity_val_steps": 1, "callbacks": callbacks}
    folder = tempfile.mkdtemp(dir=".")
    if entry == "fit":
        fulmen.fit(module, *loaders, run_dir=folder, seed=1, **flags, **FLAGS)
    else:
        lightning.seed_everything(1, verbose=False)
        trainer(enable_checkpointing=True, default_root_dir=folder, **flags).fit(module, *loaders)
    return module.state_dict()


@functools.cache
def weights_without_callbacks(entry, data):
    return weights_after(entry, data, [])


@functools.cache
def beside_a_callback_that_draws_in(hooks, entry, data):
    """The weights, and what a second callback drew."""
    second = drawing_in(HOOKS_WITH_A_POSITION, "Second")
    return weights_after(entry, data, [drawing_in(hooks, "First"), second]), second.drawn


@pytest.mark.parametrize("data", ["DataModule", "plain loaders"])
@pytest.mark.parametrize("entry", ["fit", "stock Trainer"])
@pytest.mark.parametrize("hooks", [tuple(HOOKS), *(slow((hook,)) for hook in HOOKS)], ids=["every hook", *HOOKS])
class TestACallbackThatDraws:
    def test_leaves_the_bits_alone(self, hooks, entry, data):
        weights, _ = beside_a_callback_that_draws_in(hooks, entry, data)
        assert_same(weights, weights_without_callbacks(entry, data), exactly=True)

    def test_does_not_change_what_another_draws(self, hooks, entry, data):
        (_, drawn), (_, expected) = (beside_a_callback_that_draws_in(given, entry, data) for given in (hooks, ()))
        assert {"on_train_batch_start", "on_after_backward", "on_before_update", "on_metrics"} <= expected.keys()
        assert [hook for hook in HOOKS if drawn.get(hook) != expected.get(hook)] == []


def test_each_new_stock_trainer_draws_anew_and_a_seed_repeats_them_all():
    def three_fits():
        seen = []

        def forward(self, batch, stage):
            seen.append((batch[1].tolist(), draw()))
            return classify(self, batch, stage)

        module, data = sweeps.module(forward=forward), DataLoader(Augmented(64), 16, shuffle=True)
        torch.manual_seed(0)
        for _ in range(3):
            trainer(max_steps=1).fit(module, data)
        return seen

    seen = three_fits()
    assert len({str(order) for order, _ in seen}) == len({drawn for _, drawn in seen}) == 3
    assert three_fits() == seen


@pytest.mark.parametrize("window", [1, 2])
def test_no_two_batches_or_updates_draw_the_same_numbers(window):
    def forward(self, batch, stage):
        if stage == "fit" and self.current_epoch > 0:  # The first batches are also tried out.
            in_forward.append(draw())
        return classify(self, batch, stage)

    in_forward, at_updates = [], []
    noting = LambdaCallback(on_before_optimizer_step=lambda *_: at_updates.append(draw()))
    running = trainer(max_epochs=3, accumulate_grad_batches=window, callbacks=[noting])
    running.fit(sweeps.module(forward=forward), sweeps.data())
    numbers = [number for drawn in in_forward + at_updates for number in drawn]
    assert min(len(in_forward), len(at_updates)) > 8
    assert len(set(numbers)) == len(numbers)
