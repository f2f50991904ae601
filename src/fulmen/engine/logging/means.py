"""This file takes weighted means, whose terms stay on the device until someone needs them."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fulmen.engine.forward.output import StepOutput


class Term(NamedTuple):
    """`Term` holds one pass's share of a mean. Either field may be a tensor on the device."""

    value: float | Tensor
    weight: float | Tensor


class Total(NamedTuple):
    """`Total` holds the weighted sum of some terms, on the host."""

    sum: float = 0.0
    weight: float = 0

    @property
    def mean(self) -> float:
        return self.sum / self.weight if self.weight else math.nan


Terms = dict[str, list[Term]]  # By the name that is logged.
_PHASE = "\0"  # It parts a name from the phase that has logged it, until `with_final_names`.


def add_terms(terms: Terms, output: StepOutput, prefix: str) -> None:
    """Add a pass's losses and `log` entries, under names that begin with `prefix`."""
    for part in output.terms:
        add_terms(terms, part, prefix)
    if output.terms or not output.num_items:
        return
    values = {loss_name(prefix, name): loss for name, loss in output.losses.items()}
    if logged := output.state.get("log"):
        suffix = f"{_PHASE}{output.phase}" if output.phase else ""
        values |= {f"{prefix}_{name}{suffix}": value for name, value in logged.items() if value is not None}
    weight = output.weight
    for name, value in values.items():
        if isinstance(value, Tensor) and not value.is_cpu:
            term = Term(value.reshape(()).to(widest_float(value), copy=True), weight)  # It may be a weight's alias.
        else:
            term = Term(float(value), weight)
        terms.setdefault(name, []).append(term)


def fetch(groups: Iterable[Terms], also: Sequence[Tensor] = ()) -> list[float]:
    """Bring these terms to the host in place, and return the values of `also`, all in one wait for the device."""
    lists = [own for terms in groups for own in terms.values()]
    waiting = [*also, *[field for own in lists for term in own for field in term if isinstance(field, Tensor)]]
    if on_device := [tensor for tensor in waiting if not tensor.is_cpu]:
        device, dtype = on_device[0].device, widest_float(on_device[0])
        values = torch.stack([tensor.to(device, dtype) for tensor in waiting]).tolist()
    else:
        values = list(map(Tensor.item, waiting))
    if len(waiting) > len(also):
        fetched = iter(values[len(also) :])
        for own in lists:
            own[:] = [Term(*(next(fetched) if isinstance(field, Tensor) else field for field in term)) for term in own]
    return values[: len(also)]


def total_of(terms: Iterable[Term]) -> Total:
    """Add terms up. Sorting them first makes the sum the same however the ranks have shared them."""
    products, weights = [], []
    for value, weight in terms:
        if weight:  # A mean of nothing may be NaN.
            products.append(float(value) * float(weight))
            weights.append(float(weight))
    return Total(sum(sorted(products)), sum(sorted(weights)))


def joined(per_rank: Iterable[Terms]) -> Terms:
    """Put the ranks' terms together, name by name."""
    found: Terms = {}
    for terms in per_rank:
        for name, own in terms.items():
            found.setdefault(name, []).extend(own)
    return found


def with_final_names(values: dict[str, float], known: Iterable[str]) -> dict[str, float]:
    """Add the phase to each name that several phases log, going by all `known` names, and drop it from the others."""
    counts = Counter(name.partition(_PHASE)[0] for name in {*values, *known} if _PHASE in name)
    parts = {name: name.partition(_PHASE) for name in values}
    return {f"{own}_{phase}" if counts[own] > 1 else own: values[name] for name, (own, _, phase) in parts.items()}


def loss_name(prefix: str, optimizer: str | None) -> str:
    return f"{prefix}_loss" if optimizer is None else f"{prefix}_loss_{optimizer}"


def widest_float(tensor: Tensor) -> torch.dtype:
    return torch.float32 if tensor.is_mps else torch.float64
