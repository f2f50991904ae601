"""This file recognizes other libraries' layers without importing those libraries."""

from torch import nn


def is_from_transformers(layer: nn.Module) -> bool:
    return any(kind.__module__ == "transformers.modeling_utils" for kind in type(layer).__mro__)


def has_adapters(layer: nn.Module) -> bool:
    """Say whether this is peft's wrapper around one layer of a base model."""
    return hasattr(type(layer), "adapter_layer_names") and "base_layer" in layer._modules
