"""A checkpoint that a callback saves inside a window is that of the window's start."""

import lightning
import pytest
import torch
from torch import nn

import fulmen
from fulmen import callbacks as cb
from tests.helpers import assert_same, trainer
from tests.run.stops import Augmented, ending_of, noisy_module


class SaveAt(lightning.Callback):
    def __init__(self, hook, batch, path):
        self.batch, self.path = batch, path
        setattr(self, hook, self.save)

    def save(self, trainer, *_):
        if trainer.fit_loop.total_batch_idx == self.batch:
            trainer.save_checkpoint(self.path)


class SaveLast(SaveAt, lightning.pytorch.callbacks.Checkpoint):
    """As a `Checkpoint`, it is called after all other callbacks."""


class CountBatches(lightning.Callback):
    def __init__(self):
        self.counts, self.seen = {"started": 0, "ended": 0}, []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.counts["started"] += 1
        self.seen.append((trainer.current_epoch, batch_idx))

    def on_train_batch_end(self, *_):
        self.counts["ended"] += 1

    def state_dict(self):
        return dict(self.counts)

    def load_state_dict(self, state):
        self.counts = dict(state)


def run(*savers, ckpt_path=None):
    """Two epochs of eight batches, in windows of three. The module has BatchNorm, dropout and a slower optimizer."""
    module, counter = noisy_module(), CountBatches()
    head = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 3))
    watchers = [cb.OnlineProbe("probe", "preds", "target", head), cb.OnlineKNN("knn", "preds", "target", 50, 3)]
    lightning.seed_everything(2 if ckpt_path else 1, verbose=False)
    running = trainer(max_epochs=2, accumulate_grad_batches=3, callbacks=[counter, *watchers, *savers])
    running.fit(module, fulmen.DataModule(Augmented(32), Augmented(9, 1), batch_size=4), ckpt_path=ckpt_path)
    assert counter.counts == {"started": 16, "ended": 16}
    return ending_of(module, running), counter.seen


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("hook", "batch", "start"),
    [
        ("on_train_batch_end", 0, (0, 0)),
        ("on_train_batch_end", 4, (0, 3)),
        ("on_train_batch_end", 8, (1, 0)),
        ("on_train_batch_start", 5, (0, 3)),
        ("on_train_batch_start", 15, (1, 6)),
        ("on_after_backward", 12, (1, 3)),
    ],
    ids=str,
)
def test_it_resumes_at_the_windows_first_batch_and_ends_with_the_same_bits(hook, batch, start):
    whole, seen = run(SaveAt(hook, batch, "inside.ckpt"))
    resumed, seen_again = run(ckpt_path="inside.ckpt")
    assert seen_again == seen[seen.index(start) :]
    assert_same(resumed, whole, exactly=True)


def test_saving_changes_nothing():
    assert_same(run(SaveAt("on_train_batch_end", 4, "inside.ckpt"))[0], run()[0], exactly=True)


def floats_in(value, path=""):
    """Every floating-point tensor, by its path."""
    if isinstance(value, torch.Tensor):
        return {path: value} if value.is_floating_point() else {}
    if not isinstance(value, dict | list | tuple):
        return {}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {name: found for key, item in items for name, found in floats_in(item, f"{path}/{key}").items()}


def test_it_holds_no_gradient_or_other_tensor_of_that_window():
    run(SaveLast("on_train_batch_end", 2, "before.ckpt"), SaveAt("on_train_batch_end", 4, "inside.ckpt"))
    assert_same(floats_in(torch.load("inside.ckpt")), floats_in(torch.load("before.ckpt")), exactly=True)
