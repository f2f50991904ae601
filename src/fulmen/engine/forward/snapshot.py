"""This file undoes what forward has left in buffers, attributes and metrics."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torchmetrics import Metric

from fulmen._support.compare import is_large, is_same, write_mark
from fulmen._support.metric_states import metric_state, set_metric_state
from fulmen._support.metrics import Metrics
from fulmen._support.sharding import is_sharded
from fulmen.checkpoint.weights import is_callback_owned
from fulmen.engine.attributes import loose_attributes, own_attributes

Place = tuple[dict[str, Any], str]  # The dict that holds a value, and its key there.


def metrics_in_use(module: nn.Module, stage: str) -> dict[str, Metric]:
    """Return every metric that forward could update in this stage, declared or not."""
    found = {name: metric for name, metric in module.named_modules() if isinstance(metric, Metric)}
    if not isinstance(getattr(module, "metrics", None), Metrics):
        return found
    return {name: one for name, one in found.items() if name.startswith(f"metrics.{stage}.") or name[:8] != "metrics."}


def layers_of(network: nn.Module, *, with_callbacks: bool) -> Iterator[tuple[str, nn.Module]]:
    """Yield a network's layers by name, also those of frozen networks that a Module keeps in plain containers."""
    roots = {"": network} | {name: one for name, one in loose_attributes(network).items() if isinstance(one, nn.Module)}
    for prefix, root in roots.items():
        for name, layer in root.named_modules(prefix=prefix):
            if with_callbacks or not is_callback_owned(name):
                yield name, layer


class Snapshot:
    """`Snapshot` keeps a copy of a network's buffers and of a Module's tensor attributes. Taking it again is cheap.

    Args:
        network: Its layers are listed once, here.
        metrics: Their states are copied too.
        with_callbacks: Whether the networks that callbacks own count.
        spares_constants: A large tensor is copied only once it has been seen to change.
        with_numbers: The layers' attributes that are numbers count too, such as the length of a cache.
        with_attributes: Whether a LightningModule's tensor attributes count.
    """

    def __init__(
        self,
        network: nn.Module,
        metrics: Iterable[Metric] = (),
        *,
        with_callbacks: bool = True,
        spares_constants: bool = False,
        with_numbers: bool = False,
        with_attributes: bool = True,
    ) -> None:
        self._places: dict[str, Place] = {}
        self._number_places: dict[str, Place] = {}
        for prefix, layer in layers_of(network, with_callbacks=with_callbacks):
            # `_buffers` also has those that are None so far, which `named_buffers` leaves out.
            self._places |= {_qualified_name(prefix, key): (layer._buffers, key) for key in layer._buffers}
            if with_numbers and not isinstance(layer, Metric):
                self._number_places |= {_qualified_name(prefix, key): (vars(layer), key) for key in _numbers_of(layer)}
        if with_attributes and isinstance(network, LightningModule):
            for name, value in own_attributes(network).items():
                if isinstance(value, Tensor) and not value.requires_grad:
                    self._places[name] = (vars(network), name)
        self._constants: dict[str, tuple[Place, object]] = {}
        for name, tensor in self.live().items():
            if spares_constants and is_large(tensor):
                self._constants[name] = (self._places.pop(name), write_mark(tensor))
        self._metrics = list(metrics)
        self._metric_states: list[dict[str, Any]] = []
        self._numbers: list[object] = []
        self._originals: dict[str, Any] = {}  # The tensor objects themselves, since forward may assign new ones.
        self._layout: list[tuple[int, torch.Size]] = []
        self._pairs: tuple[list[Tensor], list[Tensor]] = ([], [])  # The copies, and the tensors that they are of.
        self.copies: dict[str, Tensor] = {}

    def take(self) -> None:
        """Copy the present values, into the memory of the previous copies where they fit."""
        if self._number_places or self._metrics:
            self._numbers = [table.get(key) for table, key in self._number_places.values()]
            self._metric_states = [metric_state(metric) for metric in self._metrics]
        if not (self._places or self._constants):
            return
        for name in self._written_constants():
            self._places[name] = self._constants.pop(name)[0]
        self._originals = self.live()
        tensors = {name: value for name, value in self._originals.items() if isinstance(value, Tensor)}
        layout = [(id(tensor), tensor.shape) for tensor in tensors.values()]
        if layout != self._layout:
            self._layout, self.copies = layout, {name: tensor.detach().clone() for name, tensor in tensors.items()}
            self._pairs = (list(self.copies.values()), list(tensors.values()))
        elif tensors:
            with torch.no_grad():
                torch._foreach_copy_(*self._pairs)

    def names(self) -> set[str]:
        return {*self._places, *self._constants}

    def restore(self, names: Collection[str] | None = None) -> None:
        """Put the tensors, numbers and metrics back as they were when the snapshot was taken: all, or these tensors."""
        self.restore_numbers({})
        for name, (table, key) in self._places.items():
            if names is not None and name not in names:
                continue
            tensor = table[key] = self._originals.get(name)
            if not isinstance(tensor, Tensor):
                continue
            copy = self.copies[name]
            if tensor.shape != copy.shape or tensor.layout != torch.strided:
                table[key] = copy.clone()
            # A constant may be an expanded view, which cannot be written to. Comparing would wait for the device.
            elif (tensor.is_contiguous() and not tensor.is_inference()) or not torch.equal(tensor, copy):
                # Autograd must not see the write, as a graph that is still needed may hold the tensor.
                tensor.data.copy_(copy)
        self.restore_metrics()

    def restore_metrics(self) -> None:
        for metric, state in zip(self._metrics, self._metric_states, strict=True):
            set_metric_state(metric, state)

    def restore_numbers(self, overrides: Mapping[str, Any]) -> None:
        """Reset the numeric attributes to the snapshot, then apply `overrides`."""
        for (name, (table, key)), value in zip(self._number_places.items(), self._numbers, strict=False):
            table[key] = overrides.get(name, value)

    def stop_sparing(self) -> None:
        """Copy the large tensors as they are now, and from now on."""
        for name, ((table, key), _) in self._constants.items():
            self._places[name], self._originals[name] = (table, key), table[key]
            self.copies[name], self._layout = table[key].detach().clone(), []
        self._constants = {}

    def values(self) -> dict[str, Tensor | None]:
        """Return the copies by name, with None for a buffer that was None."""
        return {name: self.copies.get(name) for name in self._originals}

    def live(self) -> dict[str, Any]:
        """Return the present values of what it copies."""
        return {name: table.get(key) for name, (table, key) in self._places.items()}

    def writable(self) -> dict[str, Tensor]:
        """Return those of the live tensors that can be written to in place."""
        return {name: value for name, value in self.live().items() if _is_writable(value)}

    def write(self, values: Mapping[str, Any]) -> None:
        """Give the module these values. Tensors that fit are written in place, as something else may hold them too."""
        writable = self.writable()
        for name, value in values.items():
            if name in writable and isinstance(value, Tensor) and value.shape == writable[name].shape:
                writable[name].data.copy_(value)
            else:
                table, key = self._place_of(name)
                table[key] = value

    def changed(self) -> list[str]:
        """Name the tensors that differ from the snapshot. It waits for the device."""
        tensors = {name: value for name, value in self.live().items() if isinstance(value, Tensor)}
        differing = [name for name, tensor in tensors.items() if not is_same(tensor, self.copies.get(name))]
        return differing + self._written_constants()

    def changed_numbers(self) -> dict[str, Any]:
        """Return the numeric attributes that differ from the snapshot. One may have become a tensor."""
        changed = {}
        for (name, (table, key)), before in zip(self._number_places.items(), self._numbers, strict=False):
            value = table.get(key)
            if value is not before and (isinstance(value, Tensor) or value != before):
                changed[name] = value
        return changed

    def is_resized(self, name: str) -> bool:
        table, key = self._place_of(name)
        return name not in self.copies or getattr(table.get(key), "shape", None) != self.copies[name].shape

    def _place_of(self, name: str) -> Place:
        return self._places.get(name) or self._constants[name][0]

    def _written_constants(self) -> list[str]:
        return [name for name, ((table, key), mark) in self._constants.items() if write_mark(table.get(key)) != mark]


def _qualified_name(prefix: str, key: str) -> str:
    return f"{prefix}.{key}".removeprefix(".")


def _numbers_of(layer: nn.Module) -> list[str]:
    attributes = own_attributes(layer) if isinstance(layer, LightningModule) else vars(layer)
    return [name for name, value in attributes.items() if type(value) in (int, float, bool) and name != "training"]


def _is_writable(value: object) -> bool:
    if not isinstance(value, Tensor) or is_sharded(value) or value.layout != torch.strided or value.is_inference():
        return False
    return value.numel() > 0 and (value.is_contiguous() or 0 not in value.stride())
