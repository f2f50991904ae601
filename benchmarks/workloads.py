"""Networks and batches to time."""

import itertools
import os
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import nn


@dataclass(frozen=True)
class Workload:
    title: str
    network: Callable[[], nn.Module]
    batch: Callable[[], tuple[torch.Tensor, torch.Tensor]]
    steps: int
    accumulation: int = 1
    two_optimizers: bool = False

    def shares(self, net):
        """Each optimizer's parameters."""
        everything = list(net.parameters())
        matrices = [parameter for parameter in everything if parameter.ndim == 2]
        return (
            [matrices, [parameter for parameter in everything if parameter.ndim != 2]]
            if self.two_optimizers
            else [everything]
        )

    def batches(self, device):
        torch.manual_seed(int(os.environ.get("LOCAL_RANK", 0)))  # Ranks with the same batches are refused.
        return [tuple(tensor.to(device) for tensor in self.batch()) for _ in range(64)]

    def fresh_network(self, device):
        torch.manual_seed(0)
        return self.network().to(device)


def mlp(*widths):
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def rows(count, *shape):
    return lambda: (torch.randn(count, *shape), torch.randint(10, (count,)))


def convolutional():
    blocks = [
        (nn.Conv2d(*pair, 3, 2, 1), nn.BatchNorm2d(pair[1]), nn.ReLU()) for pair in itertools.pairwise((1, 32, 64, 128))
    ]
    return nn.Sequential(*itertools.chain(*blocks), nn.Flatten(), nn.Linear(128 * 16, 10))


def transformer():
    layers = [nn.TransformerEncoderLayer(192, 4, 768, 0.0, batch_first=True, norm_first=True) for _ in range(4)]
    return nn.Sequential(nn.Embedding(1000, 192), *layers, nn.Flatten(0, 1), nn.Linear(192, 1000))


def tokens():
    return torch.randint(1000, (8, 32)), torch.randint(1000, (8 * 32,))


MLP = Workload("MLP 784-256-128-100-10, batch 128", lambda: mlp(784, 256, 128, 100, 10), rows(128, 784), steps=100)
WORKLOADS = {
    "tiny": Workload("MLP 64-128-10, batch 32", lambda: mlp(64, 128, 10), rows(32, 64), steps=300),
    "mlp": MLP,
    "two": replace(MLP, title="the same, two optimizers", two_optimizers=True),
    "accumulation": replace(MLP, title="the same, accumulation 4", accumulation=4),
    "conv": Workload("3 convolutions, 32 images of 28x28", convolutional, rows(32, 1, 28, 28), steps=40),
    "transformer": Workload("transformer, 4 layers of 192, 8x32 tokens", transformer, tokens, steps=20),
}
