"""A `DrawWatch` observes which of the global generators some code uses."""

import enum
import functools
import random
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import torch

from fulmen._support import rng


class Draws(enum.IntEnum):
    """The generators that must be seeded for each sample. Each value includes those before it."""

    NOTHING = 0
    TORCH = 1
    ALL = 2  # Also Python's and NumPy's, which take much longer to seed.


# With these, code can depend on a generator and still leave it as it was. `torch.random.fork_rng` does so.
_STATE_READERS: list[tuple[ModuleType, str, Draws]] = [
    (torch, "get_rng_state", Draws.TORCH),
    (torch, "initial_seed", Draws.TORCH),
    (torch.random, "get_rng_state", Draws.TORCH),
    (torch.random, "initial_seed", Draws.TORCH),
    (random, "getstate", Draws.ALL),
    (np.random, "get_state", Draws.ALL),
]


class DrawWatch:
    """This context seeds the generators, and afterwards `seen` says which of them the code inside has used.

    Example:
        with DrawWatch(seed=0, torch_seed=0) as watch:
            torch.rand(3)
        assert watch.seen is Draws.TORCH
    """

    def __init__(self, seed: int, torch_seed: int) -> None:
        """`seed` is for Python's and NumPy's generators. Watching is faster if it is the same as last time."""
        self._seed, self._torch_seed = seed, torch_seed
        self.seen = Draws.NOTHING

    def __enter__(self) -> "DrawWatch":
        self._expected = _first_draws(self._seed)
        rng.seed_host(self._seed)
        torch.default_generator.manual_seed(self._torch_seed)
        self._torch_state = _torch_state()
        self._originals = [getattr(module, name) for module, name, _ in _STATE_READERS]
        for (module, name, draws), original in zip(_STATE_READERS, self._originals, strict=True):
            setattr(module, name, self._noting(original, draws))
        return self

    def __exit__(self, *_: object) -> None:
        for (module, name, _draws), original in zip(_STATE_READERS, self._originals, strict=True):
            setattr(module, name, original)
        if _next_draws() != self._expected:
            self.seen = Draws.ALL
        elif _torch_state() != self._torch_state:
            self.seen = max(self.seen, Draws.TORCH)

    def _noting(self, function: Callable[..., Any], draws: Draws) -> Callable[..., Any]:
        def noted(*args: Any, **kwargs: Any) -> Any:
            self.seen = max(self.seen, draws)
            return function(*args, **kwargs)

        return noted


@functools.lru_cache(maxsize=64)
def _first_draws(seed: int) -> tuple[float, float]:
    rng.seed_host(seed)
    return _next_draws()


def _next_draws() -> tuple[float, float]:
    """Drawing once is faster than copying these two generators' states."""
    return random.random(), np.random.random()


def _torch_state() -> bytes:
    return torch.default_generator.get_state().numpy().tobytes()
