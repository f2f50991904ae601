"""Undoing what a forward pass left in buffers and metrics."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric


def metric_state(metric: Metric) -> dict[str, Any]:
    """A copy. A list's items are shared, because metrics only ever append."""
    state = {
        name: value.clone() if isinstance(value, Tensor) else list(value) for name, value in metric.metric_state.items()
    }
    return {"state": state, "updates": metric.update_count}


def set_metric_state(metric: Metric, saved: dict[str, Any]) -> None:
    for name, value in saved["state"].items():
        if isinstance(value, Tensor):
            setattr(metric, name, value.to(metric.device, copy=True))
        else:
            setattr(metric, name, [item.to(metric.device) if isinstance(item, Tensor) else item for item in value])
    # torchmetrics has no public way to set these two.
    metric._update_count, metric._computed = saved["updates"], None


def metrics_in_use(module: nn.Module, stage: str) -> dict[str, Metric]:
    """Every metric that forward could update in this stage, declared or not."""
    return {
        name: metric
        for name, metric in module.named_modules()
        if isinstance(metric, Metric) and (not name.startswith("metrics.") or name.startswith(f"metrics.{stage}."))
    }


class Rollback:
    def __init__(self, module: nn.Module, metrics: Iterable[Metric]) -> None:
        self._places = [(owner, name) for owner in module.modules() for name, _ in owner.named_buffers(recurse=False)]
        self._metrics = list(metrics)
        self._buffers: list[Tensor] = []
        self._copies: list[Tensor] = []
        self._metric_states: list[dict[str, Any]] = []

    def remember(self) -> None:
        buffers = [getattr(owner, name) for owner, name in self._places]
        if list(map(id, buffers)) != list(map(id, self._buffers)):  # Forward may assign new ones.
            self._buffers, self._copies = buffers, [buffer.detach().clone() for buffer in buffers]
        elif buffers:
            with torch.no_grad():
                torch._foreach_copy_(self._copies, buffers)
        self._metric_states = [metric_state(metric) for metric in self._metrics]

    def restore(self) -> None:
        for (owner, name), buffer, copy in zip(self._places, self._buffers, self._copies, strict=True):
            buffer.detach().copy_(copy)
            setattr(owner, name, buffer)
        for metric, state in zip(self._metrics, self._metric_states, strict=True):
            set_metric_state(metric, state)
