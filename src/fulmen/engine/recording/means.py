"""Weighted means that stay on the device until someone needs them."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fulmen.engine.forward.output import StepOutput

Totals = dict[str, tuple[Any, Any]]  # Name: (weighted sum, weight).


class Means:
    def __init__(self, totals: Totals | None = None) -> None:
        self.totals: Totals = dict(totals or {})

    @classmethod
    def joined(cls, per_rank: Iterable[Totals]) -> "Means":
        means = cls()
        for totals in per_rank:
            means.merge(totals)
        return means

    def record(self, output: StepOutput, prefix: str) -> None:
        """A batch's losses and `log` entries, under names that begin with `prefix`."""
        for term in output.terms:
            self.record(term, prefix)
        if output.terms or not output.num_items:
            return
        values: dict[str, Any] = {loss_name(prefix, name): loss for name, loss in output.losses.items()}
        for name, value in output.state.get("log", {}).items():
            if value is not None:
                values[f"{prefix}_{name}"] = value
        for name, value in values.items():
            if not isinstance(value, Tensor) or value.is_cpu:
                value = float(value)
            else:
                value = value.reshape(()).to(widest_float(value))
            if (count := output.items_on_device) is None:
                self._add(name, value * output.num_items, output.num_items)
            else:  # The mean of no items may be NaN.
                self._add(name, torch.where(count > 0, value * count, 0), count)

    def merge(self, totals: Totals) -> None:
        for name, (total, weight) in totals.items():
            self._add(name, total, weight)

    def _add(self, name: str, total: Any, weight: Any) -> None:
        before = self.totals.get(name)
        self.totals[name] = (total, weight) if before is None else (before[0] + total, before[1] + weight)

    def fetch(self, also: Sequence[Tensor] = ()) -> list[float]:
        """Bring the sums to the host and return the values of `also`, all in one wait for the device."""
        places = [(name, at) for name, pair in self.totals.items() for at in (0, 1) if isinstance(pair[at], Tensor)]
        if not places and len(also) < 2:
            return [tensor.item() for tensor in also]
        tensors = [*also, *(self.totals[name][at] for name, at in places)]
        if all(tensor.is_cpu for tensor in tensors):
            values = [tensor.item() for tensor in tensors]
        else:
            last = next(tensor for tensor in tensors if not tensor.is_cpu)
            values = torch.stack([tensor.to(last.device, widest_float(last)) for tensor in tensors]).tolist()
        for (name, at), value in zip(places, values[len(also) :], strict=True):
            self.totals[name] = (self.totals[name][0], value) if at else (value, self.totals[name][1])
        return values[: len(also)]

    def on_host(self) -> Totals:
        self.fetch()
        return dict(self.totals)


class Terms(Means):
    """Keeps what it is given apart, so that `sum_of` is the same however the ranks have shared it."""

    def _add(self, name: str, total: Any, weight: Any) -> None:
        self.totals[f"{name}\0{len(self.totals)}"] = (total, weight)


def name_of(key: str) -> str:
    """Of a total of `Means` or of `Terms`."""
    return key.partition("\0")[0]


def sum_of(per_rank: Iterable[Totals]) -> Totals:
    """Of `Terms` on the host. Sorting gives them one order."""
    found: dict[str, list[tuple[float, float]]] = {}
    for key, term in (item for totals in per_rank for item in totals.items()):
        found.setdefault(name_of(key), []).append(term)
    return {name: (sum(sorted(t for t, _ in terms)), sum(sorted(w for _, w in terms))) for name, terms in found.items()}


def means_of(per_rank: Iterable[Totals]) -> dict[str, float]:
    joined = Means.joined(per_rank)
    return {name: total / weight if weight else float("nan") for name, (total, weight) in joined.totals.items()}


def loss_name(prefix: str, optimizer: str | None) -> str:
    return f"{prefix}_loss" if optimizer is None else f"{prefix}_loss_{optimizer}"


def widest_float(tensor: Tensor) -> torch.dtype:
    return torch.float32 if tensor.is_mps else torch.float64
