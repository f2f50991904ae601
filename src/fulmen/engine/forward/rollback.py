"""Undoing what a forward pass left in buffers and metrics."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from fulmen._support.compare import is_large, is_same, write_mark
from fulmen._support.metric_states import metric_state, set_metric_state
from fulmen._support.sharding import is_sharded
from fulmen.engine.base import ModuleBase


def metrics_in_use(module: nn.Module, stage: str) -> dict[str, Metric]:
    """Every metric that forward could update in this stage, declared or not."""
    return {
        name: metric
        for name, metric in module.named_modules()
        if isinstance(metric, Metric) and (not name.startswith("metrics.") or name.startswith(f"metrics.{stage}."))
    }


class Rollback:
    """Remembers a network's buffers and its own tensor attributes, and the states of some metrics."""

    def __init__(
        self,
        network: nn.Module,
        metrics: Iterable[Metric] = (),
        layers: Callable[[str], bool] = lambda _: True,
        *,
        spares_constants: bool = False,
        with_numbers: bool = False,
    ) -> None:
        """`layers` chooses them by name. `spares_constants`: a large tensor is copied only once it has changed.

        `with_numbers`: also the layers' attributes that are numbers, such as the length of a cache.
        """
        self._numbers = {
            f"{prefix}.{name}".removeprefix("."): (vars(layer), name)
            for prefix, layer in (network.named_modules() if with_numbers else ())
            if layers(prefix) and not isinstance(layer, Metric)
            for name, value in (layer._own_attributes() if isinstance(layer, ModuleBase) else vars(layer)).items()
            if type(value) in (int, float, bool) and name != "training"
        }
        self._values: list[object] = []
        # `_buffers` also has those that are None so far, which `named_buffers` leaves out.
        self._places: dict[str, tuple[dict[str, Any], str]] = {
            f"{prefix}.{name}".removeprefix("."): (layer._buffers, name)
            for prefix, layer in network.named_modules()
            for name in layer._buffers
            if layers(prefix)
        }
        for name, value in network._own_attributes().items() if isinstance(network, ModuleBase) else ():
            if isinstance(value, Tensor) and not value.requires_grad:
                self._places[name] = (vars(network), name)
        self._constants = {
            key: (place, write_mark(tensor))
            for key, place in self._places.items()
            if spares_constants and is_large(tensor := place[0][place[1]])
        }
        self._places = {key: place for key, place in self._places.items() if key not in self._constants}
        self._metrics = list(metrics)
        self._buffers: dict[str, Any] = {}
        self._layout: list[tuple[int, torch.Size]] = []
        self._metric_states: list[dict[str, Any]] = []
        self._tensors: tuple[list[Tensor], list[Tensor]] = ([], [])
        self.copies: dict[str, Tensor] = {}

    def _written_constants(self) -> list[str]:
        return [key for key, ((table, name), mark) in self._constants.items() if write_mark(table.get(name)) != mark]

    def remember(self) -> None:
        self._values = [table.get(name) for table, name in self._numbers.values()]
        if not (self._places or self._metrics or self._constants):
            return
        for key in self._written_constants():
            self._places[key] = self._constants.pop(key)[0]
        self._buffers = {key: table.get(name) for key, (table, name) in self._places.items()}
        tensors = {key: value for key, value in self._buffers.items() if isinstance(value, Tensor)}
        layout = [(id(tensor), tensor.shape) for tensor in tensors.values()]
        if layout != self._layout:  # Forward may assign new ones.
            self._layout, self.copies = layout, {key: tensor.detach().clone() for key, tensor in tensors.items()}
            self._tensors = (list(self.copies.values()), list(tensors.values()))  # Alive, so their ids stay theirs.
        elif tensors:
            with torch.no_grad():
                torch._foreach_copy_(*self._tensors)
        self._metric_states = [metric_state(metric) for metric in self._metrics]

    def changed(self) -> list[str]:
        now = self.live()
        differing = [
            key for key, value in now.items() if isinstance(value, Tensor) and not is_same(value, self.copies.get(key))
        ]
        return differing + self._written_constants()

    def stop_sparing(self) -> None:
        """The large tensors are remembered as they are now, and from now on."""
        for key, (place, _) in self._constants.items():
            self._places[key], self._buffers[key] = place, place[0][place[1]]
            self.copies[key], self._layout = self._buffers[key].detach().clone(), []
        self._constants = {}

    def load(self, copies: Mapping[str, Tensor]) -> None:
        """Remember these values in place of the present ones."""
        for key, saved in copies.items():
            if key in self.copies and self.copies[key].shape == saved.shape:
                self.copies[key].copy_(saved)

    def changed_numbers(self) -> dict[str, Any]:
        """Their new values, of which a tensor may be one."""
        pairs = zip(self._numbers.items(), self._values, strict=False)
        now = {
            key: (table.get(name), before) for (key, (table, name)), before in pairs if table.get(name) is not before
        }
        return {key: value for key, (value, before) in now.items() if isinstance(value, Tensor) or value != before}

    def put_numbers(self, changes: Mapping[str, Any]) -> None:
        """The remembered ones, but for these."""
        for (key, (table, name)), value in zip(self._numbers.items(), self._values, strict=False):
            table[name] = changes.get(key, value)

    def live(self) -> dict[str, Any]:
        return {key: table.get(name) for key, (table, name) in self._places.items()}

    def put(self, values: Mapping[str, Any]) -> None:
        """Tensors that fit are written in place, as something else may hold them too."""
        writable = self.tensors()
        for key, value in values.items():
            if key in writable and isinstance(value, Tensor) and value.shape == writable[key].shape:
                writable[key].data.copy_(value)
            else:
                table, name = self._places.get(key) or self._constants[key][0]
                table[name] = value

    def tensors(self) -> dict[str, Tensor]:
        """The live ones that it follows and that can be written to."""
        return {key: value for key, value in self.live().items() if _is_writable(value)}

    def is_resized(self, key: str) -> bool:
        table, name = self._places.get(key) or self._constants[key][0]
        return key not in self.copies or getattr(table.get(name), "shape", None) != self.copies[key].shape

    def restore(self, *, only_metrics: bool = False) -> None:
        if self._numbers and not only_metrics:
            self.put_numbers({})
        for key, (table, name) in () if only_metrics else self._places.items():
            buffer = table[name] = self._buffers.get(key)
            if not isinstance(buffer, Tensor):
                continue
            copy = self.copies[key]
            if buffer.shape != copy.shape or buffer.layout != torch.strided:
                table[name] = copy.clone()
            # A constant may be an expanded view, which cannot be written to. Asking would wait for the device.
            elif (buffer.is_contiguous() and not buffer.is_inference()) or not torch.equal(buffer, copy):
                buffer.data.copy_(copy)  # Unseen by autograd, as a graph that is still needed may have saved it.
        for metric, state in zip(self._metrics, self._metric_states, strict=True):
            set_metric_state(metric, state)


def _is_writable(value: object) -> bool:
    if not isinstance(value, Tensor) or is_sharded(value) or value.layout != torch.strided or value.is_inference():
        return False
    return value.numel() > 0 and (value.is_contiguous() or 0 not in value.stride())
