"""This file puts a transformers model that trains in train mode.

`from_pretrained` leaves it in eval mode, without dropout.
"""

import contextlib
from collections.abc import Iterator, Sequence

from torch import nn

from fulmen._support.libraries import is_from_transformers
from fulmen.engine.optimization.optimizer import ManagedOptimizer


def wake(module: nn.Module, optimizers: Sequence[ManagedOptimizer], undo: contextlib.ExitStack) -> list[nn.Module]:
    """Call `train` on each model that an optimizer has and that is wholly in eval mode, and return those models.

    It comes before any hook of training, so a hook can still call `eval`. `undo` gives the modes back.
    """
    trained = {id(one) for managed in optimizers for one in managed.parameters if one.requires_grad}
    woken = []
    for model in _outermost_models(module):
        own = [layer for layer in model.modules() if type(layer).__module__.startswith("transformers")]
        if not any(layer.training for layer in (model, *own)) and trained & set(map(id, model.parameters())):
            for layer in model.modules():
                undo.callback(setattr, layer, "training", layer.training)
            woken.append(model.train())
    return woken


def _outermost_models(layer: nn.Module) -> Iterator[nn.Module]:
    for child in layer.children():
        if is_from_transformers(child):
            yield child
        else:
            yield from _outermost_models(child)
