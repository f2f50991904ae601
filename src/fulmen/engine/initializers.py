"""This file finds and runs the methods that give one layer its first values, as its model's constructor would have."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fulmen._support.libraries import has_adapters, is_from_transformers

_METHODS = ("reset_parameters", "_reset_parameters", "init_weights")  # torch's two, and that of timm and torchtitan.


def initialize(path: Sequence[nn.Module]) -> None:
    """Initialize the last layer of `path`, which leads down to it from the root. All other tensors must be on meta.

    The layer's own method comes first, and then those of the modules around it, which may write to it as well.
    """
    inner_first = list(reversed(path))
    with torch.no_grad(), _SkippingMeta():
        waiting: list[nn.Module] = []  # The next transformers model around these initializes them.
        for index, layer in enumerate(inner_first):
            waiting.append(layer)
            if is_from_transformers(layer):
                for inner in waiting:
                    layer._init_weights(inner)  # type: ignore[operator]
                waiting = []
            elif has_adapters(layer) and (not index or inner_first[index - 1] is not layer.base_layer):
                _initialize_adapters(layer, path)
                return  # peft adds them to a finished model.
            elif method := _own_method(layer):
                method()


def is_set_from_outside(path: Sequence[nn.Module]) -> bool:
    """Say whether a module around the layer has a method that may write to it, other than a transformers model's."""
    return any(has_adapters(one) or (_own_method(one) and not is_from_transformers(one)) for one in path[:-1])


def _own_method(layer: nn.Module) -> Callable[[], object] | None:
    """Look in the class, since a wrapper passes unknown attributes on to what it wraps."""
    for name in _METHODS:
        if callable(getattr(type(layer), name, None)):
            method = getattr(layer, name)
            arguments = inspect.signature(method).parameters.values()
            if all(
                one.default is not one.empty or one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD) for one in arguments
            ):
                return method
    return None


def _initialize_adapters(layer: Any, path: Sequence[nn.Module]) -> None:
    """Initialize a LoRA as its config says. Other adapters, and other ways for LoRA, need the base's values."""
    configs: dict[str, Any] = next(
        (vars(one)["peft_config"] for one in reversed(path) if "peft_config" in vars(one)), {}
    )
    for name, config in configs.items():
        way = getattr(config, "init_lora_weights", None)
        if way not in (True, False, "gaussian") or not hasattr(layer, "reset_lora_parameters"):
            raise ValueError("of peft's adapters, only a LoRA with its default or a Gaussian start can be initialized")
        layer.reset_lora_parameters(name, way)


class _SkippingMeta(TorchFunctionMode):
    """`_SkippingMeta` passes over writes to meta tensors.

    torch takes up to a millisecond for each, only to check its shape.
    """

    def __torch_function__(self, function: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
        target = args[0] if args else (kwargs or {}).get("tensor")
        if isinstance(target, Tensor) and _draws_in_place(function) and target.is_meta:
            return target
        return function(*args, **(kwargs or {}))


@functools.cache
def _draws_in_place(function: Callable[..., Any]) -> bool:
    return getattr(function, "__name__", "").endswith(("normal_", "uniform_"))
