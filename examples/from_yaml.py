"""A run described in a YAML file, with overrides such as `optim.optimizer.lr=1e-2` on the command line."""

import argparse
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from omegaconf import MISSING, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset
from yaml import YAMLError

import fulmen


@dataclass
class Model:
    width: int = 64
    dropout: float = 0.0


@dataclass
class Config:
    """OmegaConf checks these keys, and fulmen what is inside the last three."""

    model: Model = field(default_factory=Model)
    optim: Any = MISSING
    data: dict[str, Any] = field(default_factory=dict)
    fit: dict[str, Any] = MISSING


def forward(self, batch, stage):
    return {"loss": F.cross_entropy(self.net(batch[0]), batch[1])}


def run(config):
    images, labels = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(images / 16).float(), torch.tensor(labels))
    data = fulmen.DataModule(TensorDataset(*digits[300:]), TensorDataset(*digits[:300]), **config.data)
    torch.manual_seed(0)
    width = config.model.width
    net = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Dropout(config.model.dropout), nn.Linear(width, 10))
    result = fulmen.fit(fulmen.Module(forward=forward, net=net, optim=config.optim), data, config=config, **config.fit)
    print(", ".join(f"{name} {value:.8f}" for name, value in result.metrics.items() if name.endswith("_loss")))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    args = parser.parse_args(arguments)
    try:
        with args.file.open("rb") as file:  # As bytes, so that the YAML reader sees a byte-order mark.
            config = OmegaConf.merge(Config, OmegaConf.load(file), OmegaConf.from_dotlist(args.overrides))
        run(config)
    except (OSError, ValueError, YAMLError, OmegaConfBaseException) as error:
        raise SystemExit(f"{args.file}: {error}") from error


if __name__ == "__main__":
    main()
