"""This file decides which samples are remembered. The policies choose indices, so only what is kept is ever held."""

import random
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from fulmen._support import rng
from fulmen.continual.samples import Packed, Packer, Unpacked

POLICIES = ("reservoir", "sliding_window", "class_balanced")
_LABEL_KEYS = ("label", "labels", "target")

Choice = tuple[list[int], list[int]]  # Indices in the old memory, and in the new data.


@dataclass(frozen=True)
class Memory:
    """`Memory` holds the remembered samples, and counts all that it has been offered."""

    samples: list[Packed] = field(default_factory=list)
    seen: int = 0
    seen_by_class: dict[str, int] = field(default_factory=dict)  # Only while the policy is "class_balanced".

    def after(
        self, dataset: Any, packer: Packer, *, size: int, policy: str, seed: int, label_of: Callable[[Any], Any] | None
    ) -> "Memory":
        """Return the memory as it is once it has been offered every sample of `dataset`."""
        chance, count, by_class = random.Random(rng.derive_seed(seed, "memory", self.seen)), len(dataset), {}
        held = len(self.samples)
        if policy == "reservoir":
            old, new = _uniform(range(held), self.seen, range(count), size, chance)
        elif policy == "sliding_window":
            old, new = list(range(held))[max(0, held + count - size) :], list(range(max(0, count - size), count))
        else:
            before, offered = (_by_class(data, label_of) for data in (Unpacked(self.samples, packer), dataset))
            seen = {label: max(len(before[label]), self.seen_by_class.get(label, 0)) for label in [*before, *offered]}
            old, new = _balanced(before, seen, offered, size, chance)
            by_class = self.seen_by_class | {label: seen[label] + len(offered[label]) for label in seen}
        samples = [*(self.samples[index] for index in sorted(old)), *packer.read(dataset, sorted(new))]
        return Memory(samples, self.seen + count, by_class)


def _uniform(held: Sequence[int], seen: int, offered: Sequence[int], size: int, chance: random.Random) -> Choice:
    """Draw uniformly from all data so far, given that `held` is such a draw from the `seen` earlier samples."""
    size = min(size, len(held) + len(offered))
    from_old = sum(place < seen for place in chance.sample(range(seen + len(offered)), size))
    from_old = min(from_old, len(held))  # Fewer are held if the size was raised.
    return chance.sample(held, from_old), chance.sample(offered, size - from_old)


def _balanced(
    held: Mapping[str, list[int]],
    seen: Mapping[str, int],
    offered: Mapping[str, list[int]],
    size: int,
    chance: random.Random,
) -> Choice:
    """Give each class equal room. What a rare one cannot fill goes to the others."""
    labels = sorted(chance.sample(sorted(seen), len(seen)), key=lambda label: len(held[label]) + len(offered[label]))
    old: list[int] = []
    new: list[int] = []
    for done, label in enumerate(labels):
        room = (size - len(old) - len(new)) // (len(labels) - done)
        kept, taken = _uniform(held[label], seen[label], offered[label], room, chance)
        old += kept
        new += taken
    return old, new


def _by_class(dataset: Any, label_of: Callable[[Any], Any] | None) -> defaultdict[str, list[int]]:
    indices = defaultdict(list)
    with rng.set_aside():
        for index in range(len(dataset)):
            label = (label_of or _usual_label)(dataset[index])
            if isinstance(label, torch.Tensor | np.ndarray | np.generic) and label.reshape(-1).shape == (1,):
                label = label.item()
            if not isinstance(label, int | str) and not (isinstance(label, float) and label.is_integer()):
                raise ValueError(
                    "memory: 'class_balanced' needs a class per sample, as its second item or under 'label', and got "
                    f"{type(label).__name__}. Pass label_of=, a function from a sample to an int or a string."
                )
            indices[label if isinstance(label, str) else str(int(label))].append(index)
    return indices


def _usual_label(sample: Any) -> Any:
    if isinstance(sample, Mapping):
        return next((sample[key] for key in _LABEL_KEYS if key in sample), None)
    return sample[1] if isinstance(sample, list | tuple) and len(sample) > 1 else None
