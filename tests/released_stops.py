"""Checkpoints from the middle of an epoch, for each kind of data, and the samples that the run had still to see.

A release writes its own into `fixtures`: python -m tests.released_stops FOLDER [CASE ...]
"""

import json
import os
import shutil
import sys
from pathlib import Path

import lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, WeightedRandomSampler

import fulmen

X = torch.arange(20.0)[:, None]
FLAGS = {"accelerator": "cpu", "enable_progress_bar": False, "logger": False, "max_epochs": 3, "seed": 5}


class Shuffling(IterableDataset):
    def __iter__(self):
        return ((X[index],) for index in torch.randperm(len(X)))


def read(first):
    return ((row,) for row in X[first : first + 5])


def mixture():
    sources = {"low": TensorDataset(X[:12]), "high": TensorDataset(X[12:])}
    return fulmen.Mixture(sources, weights={"low": 1, "high": 2})


def shuffled():
    return fulmen.DataModule(TensorDataset(X), batch_size=4)


def mean_loss(outputs, x):
    return F.mse_loss(outputs, x.sin())


def centred_loss(outputs, x):
    return F.mse_loss(outputs - outputs.mean() / 2, x.sin())


def forward(self, batch, stage):
    return {"loss": mean_loss(self.net(batch[0]), batch[0])}


def global_forward(self, batch, stage):
    return {"loss": fulmen.GlobalLoss(centred_loss, self.net(batch[0]), batch[0])}


# Name: (data, forward, batches in a window). Each is saved after the third batch of the second epoch.
CASES = {
    "shuffled": (shuffled, forward, 1),
    "loader": (lambda: DataLoader(TensorDataset(X), 4, shuffle=True), forward, 1),
    "stream": (lambda: fulmen.DataModule(Shuffling(), batch_size=4), forward, 1),
    "window": (shuffled, forward, 2),
    "global-loss-window": (shuffled, global_forward, 2),
    "endless": (lambda: fulmen.DataModule(TensorDataset(X), batch_size=3, steps_per_epoch=5), forward, 1),
    "sampler": (
        lambda: fulmen.DataModule(TensorDataset(X), batch_size=4, sampler=WeightedRandomSampler(range(1, 21), 20)),
        forward,
        1,
    ),
    "shards": (
        lambda: fulmen.DataModule(fulmen.Shards([0, 5, 10, 15], read, shuffle_buffer=3), batch_size=3),
        forward,
        1,
    ),
    "mixture": (lambda: fulmen.DataModule(mixture(), batch_size=4), forward, 1),
    "passes": (lambda: fulmen.DataModule(TensorDataset(X), batch_size=2, global_batch_size=4), forward, 1),
}


def network():
    layer = nn.Linear(1, 1)
    layer.weight.data, layer.bias.data = torch.full((1, 1), 0.5), torch.zeros(1)
    return nn.Sequential(nn.BatchNorm1d(1, affine=False, eps=1.0), layer)


class Recorder(lightning.pytorch.callbacks.Checkpoint):
    """Lists each batch as `[epoch, index, samples]`, and saves to `path` if there is one."""

    def __init__(self, path=None):
        self.path, self.batches = path, []

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.batches.append([trainer.current_epoch, index, batch[0].flatten().long().tolist()])
        if self.path and (trainer.current_epoch, index) == (1, 2):
            trainer.save_checkpoint(self.path, weights_only=False)


def run(case, run_dir, recorder):
    data, function, window = CASES[case]
    optim = {"optimizer": {"type": "SGD", "lr": 0.1, "momentum": 0.9}, "scheduler": None}
    module = fulmen.Module(forward=function, net=network(), optim=optim)
    module.hparams.pop("system.working_dir")
    fulmen.fit(module, data(), run_dir=run_dir, callbacks=[recorder], accumulate_grad_batches=window, **FLAGS)
    return module.net


def write(cases):
    batches = {}
    for case in cases:
        run(case, f"runs/{case}", recorder := Recorder(f"{case}.ckpt"))
        batches[case] = recorder.batches
    Path("batches.json").write_text(json.dumps(batches) + "\n")
    shutil.rmtree("runs")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    write(sys.argv[2:] or CASES)
