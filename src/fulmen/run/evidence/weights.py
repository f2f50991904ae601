"""Compares the weights that a call has built with those that a run began with.

An unseeded script draws other ones at each start, and is the same experiment all the same. So a difference counts only
if fresh draws cannot explain it.
"""

import math
import uuid
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from fulmen._support.compare import digest
from fulmen._support.names import listing, uncompiled
from fulmen._support.sharding import is_sharded
from fulmen.checkpoint.weights import is_callback_owned
from fulmen.engine.attributes import keywords_of
from fulmen.run.evidence.sketch import Difference, are_close, sketch, spaced

_MOST_TENSORS = 48  # Of a larger model, evenly spaced ones stand for all.
_ELEMENTS = 4096  # The same within a tensor.
_MOST_DRAWS_TO_COUNT = 2**22
_PROCESS = uuid.uuid4().hex


class Draws(NamedTuple):
    """Holds the state of torch's generator when the script called `fit`."""

    initial_seed: int
    state: Tensor

    @classmethod
    def now(cls) -> "Draws":
        return cls(torch.initial_seed(), torch.get_rng_state())

    @property
    def seed(self) -> int | None:
        """The script's seed. Where it has set none, torch takes 64 random bits."""
        return self.initial_seed if self.initial_seed < 2**32 else None

    def counted(self, most: int) -> float:
        """Count the numbers that the generator has given since it was seeded. Above `most`, the result is infinite."""

        def numbers(generator: torch.Generator, size: int) -> bytes:
            return torch.empty(size, dtype=torch.int32, device="cpu").random_(generator=generator).numpy().tobytes()

        from_the_start = numbers(torch.Generator().manual_seed(self.initial_seed), min(most, _MOST_DRAWS_TO_COUNT) + 3)
        place = from_the_start.find(numbers(torch.Generator().set_state(self.state), 3))
        return math.inf if place < 0 else place // 4


class _Seen(NamedTuple):
    numbers: list[float]  # Its sketch, and then its mean and its standard deviation.
    size: int
    is_frozen: bool
    is_rewritten: bool  # Something has written to it after its layer's own initialization, as loading does.
    is_on_cpu: bool


class WeightEvidence:
    """Looks at the module's parameters and tensor keywords before any checkpoint is loaded."""

    def __init__(self, draws: Draws) -> None:
        self._draws = draws
        self._seen: dict[str, _Seen] = {}
        self._keywords: dict[str, list[float]] | None = None
        self._pretrained: tuple[str, ...] = ()  # The prefixes of networks that say where they were loaded from.

    def look_at(self, module: LightningModule) -> None:
        """Add the parameters that are new since the last look. They may be sharded or loaded by the next."""
        named = [(uncompiled(name), one) for name, one in module.named_parameters() if _has_values(name, one)]
        for name, parameter in named[:: math.ceil(len(named) / _MOST_TENSORS) or 1]:
            if name not in self._seen:
                elements = spaced(parameter, _ELEMENTS)
                numbers = [*sketch(elements), float(elements.mean()), float(elements.std(correction=0))]
                flags = not parameter.requires_grad, parameter._version > 1, parameter.is_cpu
                self._seen[name] = _Seen(numbers, parameter.numel(), *flags)
        if self._keywords is None:
            given = {name: vars(module).get(name) for name in keywords_of(module)}
            self._keywords = {name: sketch(one) for name, one in given.items() if isinstance(one, Tensor | np.ndarray)}
        layers = module.named_modules()
        self._pretrained = tuple(f"{uncompiled(name)}." for name, layer in layers if vars(layer).get("name_or_path"))

    def describe(self) -> dict[str, Any]:
        return {
            "seed": self._draws.seed,
            "generator": digest(self._draws.state),
            "draws": self._draws.counted(self._most_draws()) if self._draws.seed is not None else math.inf,
            "process": _PROCESS,
            "parameters": {name: [float(f"{n:.7g}") for n in seen.numbers] for name, seen in self._seen.items()},
            "keywords": self._keywords or {},
        }

    def differences(
        self, saved: Mapping[str, Any], *, is_loaded: bool, has_own_seed: bool, saves_frozen: bool
    ) -> list[Difference]:
        """Compare the parameters and the script's seed.

        Args:
            saved: What `describe` gave in the run.
            is_loaded: Whether the whole module is known to have been loaded or trained.
            has_own_seed: Whether `fit` was given a seed, so that the script's decides only the weights.
            saves_frozen: Whether the checkpoints have the frozen parameters.
        """
        before, seed = saved["parameters"], self._draws.seed
        other = {
            n: one for n, one in self._seen.items() if n in before and not are_close(one.numbers[:4], before[n][:4])
        }
        if None not in (seed, saved["seed"]) and seed != saved["seed"] and (other or not has_own_seed):
            return [Difference(f"the script's seed was {saved['seed']} and is now {seed}", "seed", [float(seed or 0)])]
        has_same_draws = seed is not None and seed == saved["seed"] and not self._has_drawn_on(saved, other)
        names = [
            name
            for name, seen in other.items()
            if (seen.is_rewritten and (has_same_draws or seen.is_frozen))
            or (seen.is_frozen and not saves_frozen)
            or _has_other_distribution(seen, before[name])
        ]
        if other and not names and self._are_not_drawn(other, is_loaded):
            names = list(other)
        if not names:
            return []
        text = f"the initial weights differ ({listing(names[:3])}{', ...' if len(names) > 3 else ''})"
        return [Difference(text, names[0], other[names[0]].numbers[:4])]

    def _most_draws(self) -> int:
        return 10_000 + 8 * sum(one.size for one in self._seen.values())

    def _has_drawn_on(self, saved: Mapping[str, Any], other: Mapping[str, _Seen]) -> bool:
        """Say whether the module may have been built again with no new seeding, as when a notebook's cell is rerun."""
        if saved["process"] != _PROCESS or digest(self._draws.state) == saved["generator"]:
            return False
        more = self._draws.counted(self._most_draws()) - saved["draws"]
        return not more < 2 * sum(one.size for one in other.values() if one.is_rewritten)

    def _are_not_drawn(self, other: Mapping[str, _Seen], is_loaded: bool) -> bool:
        """A new head on a loaded network is drawn, but it is neither most of the model nor larger than all draws."""
        if is_loaded and 2 * sum(one.size for one in other.values()) > sum(one.size for one in self._seen.values()):
            return True
        name, largest = max(other.items(), key=lambda item: item[1].size)
        may_be_seeded_late = self._draws.seed is not None and not name.startswith(self._pretrained)
        return largest.is_on_cpu and not may_be_seeded_late and math.isfinite(self._draws.counted(largest.size // 2))

    def keyword_differences(self, saved: Mapping[str, Any], restored: Collection[str]) -> list[Difference]:
        """Compare the tensors that were given by keyword, but for those that a checkpoint has `restored`."""
        return [
            Difference(f"the tensor {name} differs (is it drawn without a seed?)", name, now)
            for name, now in (self._keywords or {}).items()
            if name not in restored and not are_close(now, saved["keywords"].get(name, now))
        ]


def _has_values(name: str, parameter: nn.Parameter) -> bool:
    if nn.parameter.is_lazy(parameter) or is_sharded(parameter) or is_callback_owned(name):
        return False
    return type(parameter.data) is Tensor and not parameter.is_meta and parameter.numel() > 0


def _has_other_distribution(seen: _Seen, before: list[float]) -> bool:
    """Say whether two tensors are too unlike to be two draws of one initialization."""
    (mean, deviation), (mean_before, deviation_before) = seen.numbers[4:], before[4:]
    smaller, larger = sorted((deviation, deviation_before))
    return seen.size >= 256 and (larger > 1.5 * smaller + 1e-6 or abs(mean - mean_before) > 0.75 * larger + 1e-6)
