"""A model with features to watch, BatchNorm and dropout."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import fulmen
from tests.helpers import batches, sgd


def forward(self, batch, stage):
    features = self.backbone(batch["x"])
    if stage == "predict":
        return {"features": features}
    return {"loss": F.cross_entropy(self.head(features), batch["y"]), "features": features}


def model(*, plain=False, **keywords):
    torch.manual_seed(0)
    layers = () if plain else (nn.BatchNorm1d(6), nn.Dropout(0.2))
    backbone = nn.Sequential(nn.Linear(4, 6), *layers, nn.Tanh())
    networks = {"backbone": backbone, "head": nn.Linear(6, 3), "teacher": copy.deepcopy(backbone).requires_grad_(False)}
    return fulmen.Module(**{"forward": forward, "optim": sgd() if plain else "AdamW", **networks, **keywords})


def samples(count, seed=0):
    ((x, y),) = batches([count], seed)
    return [{"x": row, "y": label} for row, label in zip(x, y, strict=True)]


def data(train=24, val=7, batch_size=4, **keywords):
    unlabelled = [{"x": sample["x"]} for sample in samples(5, 2)]
    evaluated = samples(val, 1) if val else None
    return fulmen.DataModule(samples(train), evaluated, evaluated, unlabelled, batch_size=batch_size, **keywords)


def head(seed=1):
    torch.manual_seed(seed)
    return nn.Linear(6, 3)


def columns(rows):
    return torch.stack([row["x"] for row in rows]), torch.stack([row["y"] for row in rows])
