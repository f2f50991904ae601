"""A `DrawWatch` observes which of the global generators some code uses."""

import enum
import functools
import random
import sys
from typing import Any

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from fulmen._support import rng


class Draws(enum.IntEnum):
    """`Draws` names the generators that must be seeded for each sample. Each value includes those before it."""

    NOTHING = 0
    TORCH = 1
    ALL = 2  # Also Python's and NumPy's, which take much longer to seed.


class DrawWatch:
    """This context seeds the generators, and afterwards `seen` says which of them the code inside has moved.

    Example:
        with DrawWatch(seed=0) as watch:
            torch.rand(3)
        assert watch.seen is Draws.TORCH
    """

    def __init__(self, seed: int) -> None:
        """Watching is faster if `seed` is the same as last time."""
        self._seed = seed
        self.seen = Draws.NOTHING

    def __enter__(self) -> "DrawWatch":
        self._torch_state, self._expected = _after_seeding(self._seed)
        rng.seed_host(self._seed)
        return self

    def __exit__(self, *_: object) -> None:
        if _next_draws() != self._expected:
            self.seen = Draws.ALL
        elif _torch_state() != self._torch_state:
            self.seen = max(self.seen, Draws.TORCH)


class CloseDrawWatch(DrawWatch):
    """This slower watch also notices code that reads a generator and leaves it as it was, as `fork_rng` does.

    It follows the calls of this thread with Python's profiling hook. If a profiler has that hook, it reports `ALL`.
    """

    def __enter__(self) -> "DrawWatch":
        self._bit_generator = get_bit_generator()
        _WATCHED.was_read = False
        set_bit_generator(_WATCHED)
        super().__enter__()
        if sys.getprofile() is None:
            sys.setprofile(self._note_call)
        else:
            self.seen = Draws.ALL
        return self

    def __exit__(self, *_: object) -> None:
        if sys.getprofile() == self._note_call:
            sys.setprofile(None)
        super().__exit__()
        if getattr(get_bit_generator(), "was_read", True):
            self.seen = Draws.ALL
        set_bit_generator(self._bit_generator)

    def _note_call(self, _frame: object, event: str, function: object) -> None:
        if event != "c_call":
            return
        owner = getattr(function, "__self__", None)
        if owner is torch.default_generator:
            self.seen = max(self.seen, Draws.TORCH)
        elif owner is _PYTHON_GENERATOR:
            self.seen = Draws.ALL


_PYTHON_GENERATOR = random.getstate.__self__  # type: ignore[attr-defined]


class MT19937(np.random.MT19937):
    """NumPy's calls do not reach the profiling hook, so this generator notes a read itself. NumPy checks its name."""

    was_read = False

    @property
    def state(self) -> Any:
        self.was_read = True
        return super().state

    @state.setter
    def state(self, value: Any) -> None:
        np.random.MT19937.state.__set__(self, value)  # type: ignore[attr-defined]


_WATCHED = MT19937(0)  # Making one takes longer than reading most samples.


@functools.lru_cache(maxsize=64)
def _after_seeding(seed: int) -> tuple[bytes, tuple[float, float]]:
    rng.seed_host(seed)
    return _torch_state(), _next_draws()


def _next_draws() -> tuple[float, float]:
    """Drawing once is faster than copying these two generators' states."""
    return random.random(), np.random.random()


def _torch_state() -> bytes:
    return torch.default_generator.get_state().numpy().tobytes()
