"""This file carries the masks of `torch.nn.utils.prune` through a checkpoint.

`ModelPruning` saves only the masked weights.
"""

from collections.abc import Mapping

from torch import Tensor, nn
from torch.nn.utils import prune

from fulmen._support.names import uncompiled


def masks_of(module: nn.Module) -> dict[str, tuple[Tensor, Tensor]]:
    """Return the mask and the unmasked values of each pruned parameter, by its name."""
    found = {}
    for prefix, layer in module.named_modules():
        for key in layer._buffers:
            name = key.removesuffix("_mask")
            if name != key and f"{name}_orig" in layer._parameters:
                pair = getattr(layer, key), getattr(layer, f"{name}_orig").detach()
                found[uncompiled(f"{prefix}.{name}")] = pair
    return found


def prune_again(module: nn.Module, masks: Mapping[str, tuple[Tensor, Tensor]]) -> None:
    """Prune what the module has not pruned by itself. This must follow the optimizers, which keep their parameters."""
    layers = {uncompiled(prefix): layer for prefix, layer in module.named_modules()}
    for full_name, (mask, values) in masks.items():
        prefix, _, name = full_name.rpartition(".")
        if (parameter := layers[prefix]._parameters.get(name)) is not None:
            parameter.detach().copy_(values)
            prune.custom_from_mask(layers[prefix], name, mask.to(parameter.device))
