"""This file keeps 32-bit buffers so under a 16-bit "true" precision, which would round rotary frequencies, say."""

from collections.abc import Callable

import torch
from torch import nn

from fulmen.checkpoint.weights import is_callback_owned


class WideBuffers:
    """`WideBuffers` stands in for the precision plugin's `convert_module`.

    A norm layer's statistics follow its weights.
    """

    def __init__(self) -> None:
        self._kept: list[tuple[nn.Module, str, torch.dtype]] = []

    def convert(self, convert_module: Callable[[nn.Module], nn.Module], module: nn.Module) -> nn.Module:
        wide = [
            (layer, key, buffer)
            for name, layer in module.named_modules()
            if not (getattr(layer, "track_running_stats", False) or is_callback_owned(name))
            for key, buffer in layer._buffers.items()
            if buffer is not None and buffer.dtype in (torch.float32, torch.float64)
        ]
        converted = convert_module(module)
        for layer, key, buffer in wide:
            if (narrow := layer._buffers[key]) is not None and narrow.element_size() < 4:
                self._kept.append((layer, key, narrow.dtype))
                layer._buffers[key] = buffer
        return converted

    def give_up(self) -> bool:
        """Convert the buffers after all, for a forward that cannot mix the two types. Say whether there were any."""
        kept, self._kept = self._kept, []
        for layer, key, dtype in kept:
            if (buffer := layer._buffers.get(key)) is not None:
                layer._buffers[key] = buffer.to(dtype)
        return bool(kept)
