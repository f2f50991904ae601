"""This file divides one optimizer's parameters by `groups`, `layer_decay` and `exclude_bias_norm`."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from fulmen._support.names import listing
from fulmen.optim.selection import assign
from fulmen.optim.selector import Candidate
from fulmen.optim.spec import Entry, GroupSpec, LayerDecay


@dataclass
class Group:
    """`Group` holds the parameters that share all their settings."""

    name: str
    spec: GroupSpec | None = None
    lr_scale: float = 1.0
    is_bias_or_norm: bool = False
    parameters: list[Tensor] = field(default_factory=list)


def divide(entry: Entry, candidates: Sequence[Candidate]) -> list[Group]:
    """Return the groups, with the one that has the optimizer's own settings first."""
    shares, _ = assign([spec.selector for spec in entry.groups], candidates, first_wins=True)
    spec_index = {id(candidate): index for index, share in enumerate(shares) for candidate in share}
    notches = _notches(entry.layer_decay, candidates) if entry.layer_decay else [0] * len(candidates)
    groups: dict[tuple[int, int, bool], Group] = {}
    for candidate, notch in zip(candidates, notches, strict=True):
        index = spec_index.get(id(candidate), -1)
        excluded = entry.optimizer.own["exclude_bias_norm"] and is_bias_or_norm(candidate)
        key = (index, notch, excluded)
        if key not in groups:
            spec = entry.groups[index] if index >= 0 else None
            scale = (spec.lr_scale if spec else 1) * (entry.layer_decay.rate**notch if entry.layer_decay else 1)
            labels = [spec and spec.name, notch and f"depth{notch}", excluded and "no_decay"]
            groups[key] = Group("_".join(str(label) for label in labels if label) or "base", spec, scale, excluded)
        groups[key].parameters.append(candidate.parameter)
    return [groups[key] for key in sorted(groups)]


def is_bias_or_norm(candidate: Candidate) -> bool:
    return candidate.parameter.ndim <= 1 or candidate.in_norm_layer or candidate.names[0].endswith("bias")


def _notches(decay: LayerDecay, candidates: Sequence[Candidate]) -> list[int]:
    """Count how many times each parameter's rate is decayed. Parameters stand in the order of their registration."""
    layers = [_layer_number(decay, candidate) for candidate in candidates]
    numbers = sorted({layer for layer in layers if layer is not None}, reverse=True)
    if not numbers:
        raise ValueError(
            f"{decay.path}.layers: {decay.layers.pattern!r} matches no parameter. "
            f"Parameters here: {listing(candidate.names[0] for candidate in candidates)}"
        )
    notch_of = {number: notch for notch, number in enumerate(numbers)}
    last_in_a_layer = max(index for index, layer in enumerate(layers) if layer is not None)
    notches, notch = [], len(numbers)
    for index, layer in enumerate(layers):
        if layer is not None:
            notch = notch_of[layer]
        notches.append(notch if index <= last_in_a_layer else 0)
    return notches


def _layer_number(decay: LayerDecay, candidate: Candidate) -> int | None:
    match = decay.layers.search(candidate.names[0])
    if match and not (match[1] or "").isdecimal():
        raise ValueError(f"{decay.path}.layers: its group caught {match[1]!r} in {match.string}, not a number.")
    return int(match[1]) if match else None
