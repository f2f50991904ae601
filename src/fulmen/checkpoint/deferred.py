"""This file keeps the weights that are loaded into a network on the meta device, until that gets its memory.

Each layer carries its own, so they follow it when it is wrapped, copied or sharded. They are mapped from their files or
`Stored`, and take no memory meanwhile.
"""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from torch import Tensor, nn

from fulmen._support.sharding import is_sharded
from fulmen.checkpoint.stored import Stored

_ATTRIBUTE = "_fulmen_deferred"


class _Deferred(NamedTuple):
    """`_Deferred` holds a value, and the meta tensor that it was loaded into."""

    value: Any
    tensor: Tensor
    writes: int  # How often that tensor had been written to.

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        tensor = copy.deepcopy(self.tensor, memo)
        return self._replace(tensor=tensor, writes=tensor._version)


def add(module: nn.Module, values: Mapping[Tensor, Tensor | Stored]) -> None:
    """Note the values that these meta tensors of the module are to get."""
    for layer in module.modules():
        for key, tensor in (*layer._parameters.items(), *layer._buffers.items()):
            if tensor is not None and tensor in values:
                vars(layer).setdefault(_ATTRIBUTE, {})[key] = _Deferred(values[tensor], tensor, tensor._version)


def values_of(layer: nn.Module) -> dict[str, Tensor | Stored]:
    """Return the values that wait for a layer's own parameters and buffers, by their names in it."""
    return {key: one.value for key, one in vars(layer).get(_ATTRIBUTE, {}).items()}


def refuse_later_changes(module: nn.Module) -> None:
    """Raise if a tensor has been changed since it was loaded. Its value arrives later, and would undo that."""
    for prefix, layer in module.named_modules():
        for key, (value, loaded_into, writes) in vars(layer).get(_ATTRIBUTE, {}).items():
            live = getattr(layer, key)
            is_replaced = isinstance(live, nn.Parameter) and live is not loaded_into and not is_sharded(live)
            if is_replaced or loaded_into._version > writes or not live.is_meta or live.shape != value.shape:
                raise ValueError(
                    f"{f'{prefix}.{key}'.lstrip('.')} was loaded on the meta device, and has since been changed or "
                    "given memory. Leave that to the run, and change values in on_fit_start. A layer that is to start "
                    "afresh belongs in load_pretrained's new."
                )


def clear(module: nn.Module) -> None:
    for layer in module.modules():
        vars(layer).pop(_ATTRIBUTE, None)
