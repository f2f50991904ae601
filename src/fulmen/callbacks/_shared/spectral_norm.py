"""This file handles layers under spectral normalization, whose buffers estimate one weight's singular vectors."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class SpectralNorm(NamedTuple):
    """`SpectralNorm` holds a weight and the estimates of its first singular vectors."""

    weight: Tensor
    u: Tensor
    v: Tensor
    dim: int

    @torch.no_grad()
    def iterate(self, times: int) -> None:
        matrix = self.weight.movedim(self.dim, 0).flatten(1).to(self.u.dtype)
        for _ in range(times):
            self.v.copy_(F.normalize(matrix.T @ self.u, dim=0))
            self.u.copy_(F.normalize(matrix @ self.v, dim=0))


def spectral_norms(network: nn.Module) -> Iterator[SpectralNorm]:
    """Yield a network's spectral norms, of both of torch's kinds: the parametrization, and the older hook."""
    for layer in network.modules():
        if isinstance(layer, nn.utils.parametrize.ParametrizationList):
            for step in layer:
                if hasattr(step, "_u"):
                    u, v = step.get_buffer("_u"), step.get_buffer("_v")
                    yield SpectralNorm(layer.get_parameter("original"), u, v, step.dim)  # type: ignore[arg-type]
        for hook in vars(layer)["_forward_pre_hooks"].values():
            if hasattr(hook, "n_power_iterations"):
                weight, u, v = (getattr(layer, f"{hook.name}_{part}") for part in ("orig", "u", "v"))
                yield SpectralNorm(weight, u, v, hook.dim)
