"""Undoing what a forward pass left in buffers and metrics."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from fulmen._support.compare import is_same
from fulmen._support.metric_states import metric_state, set_metric_state


def metrics_in_use(module: nn.Module, stage: str) -> dict[str, Metric]:
    """Every metric that forward could update in this stage, declared or not."""
    return {
        name: metric
        for name, metric in module.named_modules()
        if isinstance(metric, Metric) and (not name.startswith("metrics.") or name.startswith(f"metrics.{stage}."))
    }


class Rollback:
    """Remembers the buffers of a network, or of its `layers` by name, and the states of some metrics."""

    def __init__(
        self, network: nn.Module, metrics: Iterable[Metric] = (), layers: Callable[[str], bool] = lambda _: True
    ) -> None:
        # `_buffers` also has those that are None so far, which `named_buffers` leaves out.
        self._places = {
            f"{prefix}.{name}".removeprefix("."): (layer._buffers, name)
            for prefix, layer in network.named_modules()
            for name in layer._buffers
            if layers(prefix)
        }
        self._metrics = list(metrics)
        self._buffers: dict[str, Tensor] = {}
        self._layout: list[tuple[int, torch.Size]] = []
        self._metric_states: list[dict[str, Any]] = []
        self.copies: dict[str, Tensor] = {}

    def remember(self) -> None:
        if not (self._places or self._metrics):
            return
        buffers = {key: found for key, (table, name) in self._places.items() if (found := table.get(name)) is not None}
        layout = [(id(buffer), buffer.shape) for buffer in buffers.values()]
        if layout != self._layout:  # Forward may assign new ones.
            self._buffers, self._layout = buffers, layout
            self.copies = {key: buffer.detach().clone() for key, buffer in buffers.items()}
        elif buffers:
            with torch.no_grad():
                torch._foreach_copy_(list(self.copies.values()), list(buffers.values()))
        self._metric_states = [metric_state(metric) for metric in self._metrics]

    def changed(self) -> list[str]:
        return [
            key for key, (table, name) in self._places.items() if not is_same(table.get(name), self.copies.get(key))
        ]

    def restore(self) -> None:
        for key, (table, name) in self._places.items():
            buffer = table[name] = self._buffers.get(key)
            if buffer is None:
                continue
            copy = self.copies[key]
            if buffer.shape != copy.shape or buffer.layout != torch.strided:
                table[name] = copy.clone()
            elif not torch.equal(buffer, copy):  # A constant may be an expanded view, which cannot be written to.
                buffer.detach().copy_(copy)
        for metric, state in zip(self._metrics, self._metric_states, strict=True):
            set_metric_state(metric, state)
