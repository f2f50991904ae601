"""An `Order` lists a dataset's indices, one pass after another, and shuffles each pass anew."""

import math
from collections.abc import Sequence

import numpy as np

from fulmen._support import rng

_ROUNDS = 8


class Order:
    """If `is_computed`, each index is worked out when it is needed, in constant memory. That gives another order."""

    def __init__(self, size: int, seed: int, *, shuffle: bool, is_computed: bool) -> None:
        self.size = size
        self.seed = seed
        self.shuffle = shuffle
        self.is_computed = is_computed
        self._stored: tuple[int, np.ndarray] | None = None

    def at(self, places: range) -> list[int]:
        """Return the indices at these places. Places count from the run's start, as if every pass were whole."""
        found: list[int] = []
        while places:
            number, start = divmod(places.start, self.size)
            within = range(start, self.size, places.step)[: len(places)]
            found += self._shuffled(number, within) if self.shuffle else within
            places = places[len(within) :]
        return found

    def _shuffled(self, number: int, within: range) -> list[int]:
        if self.is_computed:
            return permuted(within, self.size, rng.derive_seed(self.seed, "order", number))
        if self._stored is None or self._stored[0] != number:
            self._stored = (number, rng.permutation(self.size, self.seed, "order", number).numpy())
        return self._stored[1][within.start : within.stop : within.step].tolist()


def permuted(places: Sequence[int], size: int, seed: int) -> list[int]:
    """Return the values at these places of a random permutation of `range(size)`.

    It is a Feistel network on the smallest square that holds `size`. What lands outside goes through it again.
    """
    side, keys = np.uint64(math.isqrt(size - 1) + 1), np.random.SeedSequence(seed).generate_state(_ROUNDS, np.uint64)
    values, waiting = np.array(places, dtype=np.uint64), np.ones(len(places), dtype=bool)
    while waiting.any():
        left, right = np.divmod(values[waiting], side)
        for key in keys:
            left, right = right, (left + _scrambled(right + key) % side) % side
        values[waiting] = left * side + right
        waiting = values >= size
    return values.tolist()


def _scrambled(values: np.ndarray) -> np.ndarray:
    """Mix the bits with SplitMix64's finalizer."""
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)
