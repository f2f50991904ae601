"""Networks and batches to time."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn


@dataclass(frozen=True)
class Workload:
    title: str
    network: Callable[[], nn.Module]
    batch: Callable[[], tuple[torch.Tensor, torch.Tensor]]
    steps: int
    accumulation: int = 1

    def batches(self, device):
        torch.manual_seed(0)
        return [tuple(tensor.to(device) for tensor in self.batch()) for _ in range(64)]

    def fresh_network(self, device):
        torch.manual_seed(0)
        return self.network().to(device)


def mlp(*widths):
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def rows(count, *shape):
    return lambda: (torch.randn(count, *shape), torch.randint(10, (count,)))


WORKLOADS = {
    "tiny": Workload("MLP 64-128-10, batch 32", lambda: mlp(64, 128, 10), rows(32, 64), steps=300),
    "mlp": Workload("MLP 784-256-128-100-10, batch 128", lambda: mlp(784, 256, 128, 100, 10), rows(128, 784), 100),
}
