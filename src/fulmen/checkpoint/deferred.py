"""Keeps the weights that are loaded into a network on the meta device, until that gets its memory.

Each layer carries its own, so they follow it when it is wrapped, copied or sharded. They are mapped from their files or
`Stored`, and take no memory meanwhile.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from torch import Tensor, nn

from fulmen.checkpoint.stored import Stored

_ATTRIBUTE = "_fulmen_deferred"


class _Deferred(NamedTuple):
    value: Any

    def __deepcopy__(self, _: object) -> Self:
        return self


def add(module: nn.Module, values: Mapping[Tensor, Tensor | Stored]) -> None:
    """Note the values that these meta tensors of the module are to get."""
    for layer in module.modules():
        for key, tensor in (*layer._parameters.items(), *layer._buffers.items()):
            if tensor is not None and tensor in values:
                vars(layer).setdefault(_ATTRIBUTE, {})[key] = _Deferred(values[tensor])


def values_of(layer: nn.Module) -> dict[str, Tensor | Stored]:
    """Return the values that wait for a layer's own parameters and buffers, by their names in it."""
    return {key: one.value for key, one in vars(layer).get(_ATTRIBUTE, {}).items()}


def clear(module: nn.Module) -> None:
    for layer in module.modules():
        vars(layer).pop(_ATTRIBUTE, None)
