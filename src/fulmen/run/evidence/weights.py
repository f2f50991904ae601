"""This file compares the weights that a call has built with those that a run began with.

An unseeded script draws other ones at each start, and is the same experiment all the same. So a difference counts only
if fresh draws cannot explain it.
"""

import math
import uuid
import weakref
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from fulmen._support.compare import digest
from fulmen._support.names import listing, uncompiled
from fulmen._support.sharding import is_sharded, local_part
from fulmen.checkpoint.weights import is_callback_owned
from fulmen.engine.attributes import keywords_of
from fulmen.run.evidence.sketch import Difference, are_close, is_typed, sketch, spaced

_MOST_TENSORS = 48  # Of a larger model, evenly spaced ones stand for all: this many small ones, and as many others.
_ELEMENTS = 4096  # The same within a tensor.
_SMALL = 16  # With fewer elements, a tensor's spread says little about how it was made.
_MOST_DRAWS_TO_COUNT = 2**22
_PROCESS = uuid.uuid4().hex
# For each module, the runs that have trained or loaded it in this process, and a sketch of how the last one left it.
_runs: weakref.WeakKeyDictionary[LightningModule, tuple[set[str | None], list[float]]] = weakref.WeakKeyDictionary()


def runs_behind(module: LightningModule) -> set[str | None]:
    """Return the ids of the runs that have made a module's weights. There are none once it has been given others."""
    runs, left = _runs.get(module, (set(), []))
    return runs if runs and are_close(left, sketch_of(module), 0.01) else set()


def note_runs_behind(module: LightningModule, runs: set[str | None]) -> None:
    _runs[module] = (runs, sketch_of(module))


def sketch_of(module: LightningModule) -> list[float]:
    """Return a few numbers by which these trainable weights can be told from others."""
    found = [local_part(one) for one in module.parameters() if one.requires_grad and not nn.parameter.is_lazy(one)]
    return sketch([spaced(one, 256) for one in _spaced_out(found, 8) if one.numel() and not one.is_meta])


def _spaced_out(items: list[Any], most: int) -> list[Any]:
    return items[:: math.ceil(len(items) / most) or 1]


class Draws(NamedTuple):
    """`Draws` holds the state of torch's generator when the script called `fit`."""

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
    """`_Seen` describes one tensor. A run stores the first four fields."""

    sketch: list[float]
    mean: float
    deviation: float
    is_typed: bool  # It is short, and has only numbers that a person would type.
    size: int = 0
    is_frozen: bool = False
    is_rewritten: bool = False  # Something has written to it after its layer's own initialization, as loading does.
    is_on_cpu: bool = True

    @classmethod
    def of(cls, tensor: Tensor) -> "_Seen":
        elements, is_parameter = spaced(tensor, _ELEMENTS), isinstance(tensor, nn.Parameter)
        numbers = elements.tolist() if tensor.numel() <= 256 and tensor.is_floating_point() else [math.pi]
        is_mask = len(numbers) > 1 and set(numbers) <= {-1, 0, 1}  # That may well be drawn.
        return cls(
            sketch(elements),
            float(f"{elements.mean():.7g}"),
            float(f"{elements.std(correction=0):.7g}"),
            not is_mask and all(map(is_typed, numbers)),
            tensor.numel(),
            is_parameter and not tensor.requires_grad,
            is_parameter and tensor._version > 1,
            tensor.is_cpu,
        )

    def is_too_unlike(self, before: "_Seen") -> bool:
        """Say whether the two are too unlike to be two draws of one initialization."""
        if self.is_typed and before.is_typed:
            return True
        smaller, larger = sorted((self.deviation, before.deviation))
        chance = 12 / math.sqrt(min(self.size, _ELEMENTS))  # A wide bound on how far two draws' statistics differ.
        has_other_spread = larger > max(1.5, math.exp(chance)) * smaller + 1e-6
        has_other_mean = abs(self.mean - before.mean) > max(0.75, chance) * larger + 1e-6
        return self.size >= _SMALL and (has_other_spread or has_other_mean)


class WeightEvidence:
    """`WeightEvidence` looks at the module's parameters, buffers and tensor keywords before a checkpoint is loaded."""

    def __init__(self, draws: Draws) -> None:
        self._draws = draws
        self._seen: dict[str, _Seen] = {}
        self._keywords: dict[str, list[float]] | None = None
        self._first_values: dict[str, tuple[list[float], int | None]] = {}  # Of tensors that were built on meta.
        self._pretrained: tuple[str, ...] = ()  # The prefixes of networks that say where they were loaded from.

    def look_at(self, module: LightningModule) -> None:
        """Add the tensors that are new since the last look. They may be sharded or loaded by the next."""
        named = [(uncompiled(name), one) for name, one in _saved_tensors(module) if _has_values(name, one)]
        for is_small in (False, True):
            alike = [(name, one) for name, one in named if (one.numel() < _SMALL) == is_small]
            self._seen |= {
                name: _Seen.of(one) for name, one in _spaced_out(alike, _MOST_TENSORS) if name not in self._seen
            }
        if self._keywords is None:
            given = {name: vars(module).get(name) for name in keywords_of(module)}
            self._keywords = {name: sketch(one) for name, one in given.items() if isinstance(one, Tensor | np.ndarray)}
        layers = module.named_modules()
        self._pretrained = tuple(f"{uncompiled(name)}." for name, layer in layers if vars(layer).get("name_or_path"))

    def note_first_values(self, name: str, values: Tensor, seed: int | None) -> None:
        """Add a tensor that has left the meta device. Only its beginning counts, as the rest may still be on disk."""
        if values.numel():
            self._first_values[name] = (sketch(values.flatten()[:_ELEMENTS]), seed)

    def first_values(self) -> dict[str, Any]:
        return dict(_spaced_out(list(self._first_values.items()), 2 * _MOST_TENSORS))

    def first_value_differences(self, saved: Mapping[str, Any]) -> list[Difference]:
        """Compare the tensors that have left the meta device, unless they were drawn from two different seeds."""
        for name, (before, earlier_seed) in saved.items():
            now, seed = self._first_values.get(name, (before, None))
            if (seed == earlier_seed or None in (seed, earlier_seed)) and not are_close(now, before):
                return [Difference(f"the initial weights differ ({name})", name, now)]
        return []

    def describe(self) -> dict[str, Any]:
        return {
            "seed": self._draws.seed,
            "generator": digest(self._draws.state),
            "draws": self._draws.counted(self._most_draws()) if self._draws.seed is not None else math.inf,
            "process": _PROCESS,
            "tensors": {name: seen[:4] for name, seen in self._seen.items()},
            "keywords": self._keywords or {},
        }

    def differences(
        self, saved: Mapping[str, Any], *, is_loaded: bool, has_own_seed: bool, saves_frozen: bool
    ) -> list[Difference]:
        """Compare the tensors and the script's seed.

        Args:
            saved: What `describe` gave in the run.
            is_loaded: Whether the whole module is known to have been loaded or trained.
            has_own_seed: Whether `fit` was given a seed, so that the script's decides only the weights.
            saves_frozen: Whether the checkpoints have the frozen parameters.
        """
        before, seed = {name: _Seen(*one) for name, one in saved["tensors"].items()}, self._draws.seed
        shared = {name: one for name, one in self._seen.items() if name in before}
        other = {name: one for name, one in shared.items() if not are_close(one.sketch, before[name].sketch)}
        if None not in (seed, saved["seed"]) and seed != saved["seed"] and (other or not has_own_seed):
            return [Difference(f"the script's seed was {saved['seed']} and is now {seed}", "seed", [float(seed or 0)])]
        has_same_draws = seed is not None and seed == saved["seed"] and not self._has_drawn_on(saved, other)
        names = [
            name
            for name, seen in other.items()
            if (seen.is_rewritten and (has_same_draws or seen.is_frozen))
            or (seen.is_frozen and not saves_frozen)
            or seen.is_too_unlike(before[name])
        ]
        if other and not names:
            repeats_its_draws = any(name not in other and one.deviation for name, one in shared.items())
            are_all_small = all(one.size < _SMALL for one in other.values())
            if (has_same_draws and repeats_its_draws and are_all_small) or self._are_loaded(other, is_loaded):
                names = list(other)
        if not names:
            return []
        text = f"the initial weights differ ({listing(names[:3])}{', ...' if len(names) > 3 else ''})"
        return [Difference(text, names[0], other[names[0]].sketch)]

    def _most_draws(self) -> int:
        return 10_000 + 8 * sum(one.size for one in self._seen.values())

    def _has_drawn_on(self, saved: Mapping[str, Any], other: Mapping[str, _Seen]) -> bool:
        """Say whether the module may have been built again with no new seeding, as when a notebook's cell is rerun."""
        if saved["process"] != _PROCESS or digest(self._draws.state) == saved["generator"]:
            return False
        more = self._draws.counted(self._most_draws()) - saved["draws"]
        return not more < 2 * sum(one.size for one in other.values() if one.is_rewritten)

    def _are_loaded(self, other: Mapping[str, _Seen], is_loaded: bool) -> bool:
        """Say whether the tensors that differ must have come from a file.

        That is so if they are most of a module that is known to be loaded, or if torch's generator has not given
        enough numbers to fill the largest one. A new head on a loaded network is neither.
        """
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


def _saved_tensors(module: LightningModule) -> Iterator[tuple[str, Tensor]]:
    """Yield the parameters and buffers that a checkpoint will replace, which hides them from the witness."""
    yield from module.named_parameters()
    for prefix, layer in module.named_modules():
        for name, buffer in layer.named_buffers(prefix, recurse=False):
            if buffer.is_floating_point() and name.rpartition(".")[2] not in layer._non_persistent_buffers_set:
                yield name, buffer


def _has_values(name: str, tensor: Tensor) -> bool:
    if nn.parameter.is_lazy(tensor) or is_sharded(tensor) or is_callback_owned(name):
        return False
    return type(tensor.data) is Tensor and not tensor.is_meta and tensor.numel() > 0
