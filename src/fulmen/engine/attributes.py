"""This file lists the attributes that a user has put on a module, which training may change like any buffer."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor, nn

from fulmen.engine.base import ModuleBase

_NUMBERS = frozenset({int, float, bool})
_OF_TORCH = frozenset(vars(nn.Module()))
_OF_LIGHTNING = frozenset({*vars(LightningModule()), "_hparams", "_hparams_initial", "_hparams_name"})
_OF_FULMEN = _OF_LIGHTNING | {*ModuleBase.__annotations__, "task_id", "validated_task_id", "_versions"}


def _names_of_libraries(layer: nn.Module) -> frozenset[str]:
    """Name the attributes that torch, Lightning and fulmen keep on this kind of layer."""
    if isinstance(layer, ModuleBase):
        return _OF_FULMEN
    return _OF_LIGHTNING if isinstance(layer, LightningModule) else _OF_TORCH


def names_set_by_user(layer: nn.Module) -> set[str]:
    """Name a layer's attributes, without those that the libraries keep on it."""
    return vars(layer).keys() - _names_of_libraries(layer)


def own_attributes(module: nn.Module) -> dict[str, Any]:
    """Return the public attributes that its user has set, other than networks and parameters."""
    others = _OF_FULMEN if isinstance(module, ModuleBase) else _OF_LIGHTNING
    return {name: value for name, value in vars(module).items() if name not in others and name[0] != "_"}


def own_numbers(module: nn.Module) -> dict[str, Any]:
    """Return its attributes that are numbers, private ones too."""
    others = _names_of_libraries(module)
    return {name: value for name, value in vars(module).items() if type(value) in _NUMBERS and name not in others}


def own_scalars(module: nn.Module) -> dict[str, Any]:
    """Return its attributes and buffers that are numbers or tensors with one element."""
    others = (own_attributes(module) | module._buffers).items()
    return own_numbers(module) | {name: one for name, one in others if isinstance(one, Tensor) and one.numel() == 1}


def keywords_of(module: nn.Module) -> tuple[str, ...]:
    """Name the attributes that a `fulmen.Module` was built with. Any other module has none."""
    return module._keywords if isinstance(module, ModuleBase) else ()


def loose_attributes(module: nn.Module) -> dict[str, Tensor | nn.Module]:
    """Return the tensors and networks among a `fulmen.Module`'s keywords that torch does not know of."""
    return module._loose_attributes() if isinstance(module, ModuleBase) else {}


def references_of(module: nn.Module) -> Mapping[str, str]:
    """Map a `fulmen.Module`'s hparams that came from the environment to what is stored in their place."""
    return module._references if isinstance(module, ModuleBase) else {}
