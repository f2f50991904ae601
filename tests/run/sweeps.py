"""A small run with options, for the tests of folders, siblings, branches and mirrors."""

import lightning
import pytest
import torch
from torch import nn

import fulmen
from tests.helpers import classifier, mlp, sgd
from tests.run.stops import FLAGS, Augmented


def module(lr=0.1, **keywords):
    return classifier(**{"net": nn.Sequential(nn.Dropout(0.1), mlp()), "optim": sgd(lr), **keywords})


def data(size=20, **options):
    return fulmen.DataModule(Augmented(size), Augmented(8, 1), **{"batch_size": 4, **options})


def fit(run_dir="runs/a", given=None, on=None, **options):
    """Five steps an epoch."""
    limit = {} if "max_steps" in options else {"max_epochs": 2}
    options = {"seed": 0, "num_sanity_val_steps": 0, **limit, **FLAGS, **options}
    return fulmen.fit(given or module(), on or data(), run_dir=run_dir, **options)


def weights(run_dir):
    return fulmen.Run(run_dir).load_into(module()).state_dict()


def last_weights(result):
    return torch.load(result.last_path)["state_dict"]


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


class At(lightning.Callback):
    """Calls a function before the batch that follows this step."""

    def __init__(self, step, function):
        self.step, self.function = step, function

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.step:
            self.function()


def crash():
    raise InterruptedError


def fit_with_crashes(run_dir, build, *steps, **options):
    """Crashes after each of these steps and then finishes, each time with new arguments for `fit` from `build`.

    Returns the last arguments, and the result.
    """
    for step in steps:
        arguments = build()
        arguments["callbacks"] = [*arguments.get("callbacks", []), At(step, crash)]
        with pytest.raises(InterruptedError):
            fit(run_dir, save_every=1, **arguments, **options)
    arguments = build()
    return arguments, fit(run_dir, save_every=1 if steps else None, **arguments, **options)
