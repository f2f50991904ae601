"""The data of one update: new and remembered samples in every batch, each with its own transforms."""

import dataclasses
import math
import sys
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch.utils.data import Dataset

from fulmen._support import rng
from fulmen.data.batching import BatchLoader
from fulmen.data.datamodule import DataModule

Transform = Callable[[Any], Any] | None


class Transforms(NamedTuple):
    """For a sample `(input, target, ...)`. Any other kind of sample goes to `input` whole."""

    input: Transform
    target: Transform

    def __call__(self, sample: Any) -> Any:
        if isinstance(sample, list | tuple) and len(sample) > 1:
            items = [change(item) if change else item for change, item in zip(self, sample, strict=False)]
            return getattr(sample, "_make", type(sample))([*items, *sample[2:]])
        if self.target:
            raise ValueError(f"A target transform needs samples (input, target), and got a {type(sample).__name__}.")
        return self.input(sample) if self.input else sample

    def over(self, dataset: Any) -> Any:
        return _Transformed(dataset, self) if self.input or self.target else dataset


class _Transformed(Dataset):
    def __init__(self, dataset: Any, transforms: Transforms) -> None:
        self.dataset = dataset
        self.transforms = transforms

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return self.transforms(self.dataset[index])


class _Mixture(Dataset):
    """An endless sequence. Remembered samples are spread evenly, and each source is reshuffled when it is used up."""

    def __init__(self, new: Any, remembered: Any, fraction: float, seed: int) -> None:
        self.sources = (new, remembered)
        self.fraction = Fraction(fraction).limit_denominator()
        self.seed = seed
        self._orders: dict[int, tuple[int, torch.Tensor]] = {}

    def __len__(self) -> int:
        return sys.maxsize

    def __getitem__(self, place: int) -> Any:
        share, whole = self.fraction.numerator, self.fraction.denominator
        replayed = place * share // whole
        source = (place + 1) * share // whole - replayed
        dataset = self.sources[source]
        number, position = divmod(replayed if source else place - replayed, len(dataset))
        if source not in self._orders or self._orders[source][0] != number:
            self._orders[source] = (number, rng.permutation(len(dataset), self.seed, source, number))
        return dataset[int(self._orders[source][1][position])]


class UpdateData(DataModule):
    """An epoch has as many steps as the new data alone would take."""

    def __init__(
        self,
        new: Any,
        remembered: Any,
        val: Any,
        *,
        fraction: float,
        mixing_seed: int,
        collate_val: Any,
        **options: Any,
    ) -> None:
        super().__init__(new, val, **options)
        self._collate = {"train": self.collate_fn, "val": collate_val}
        self._mixture = _Mixture(new, remembered, fraction, mixing_seed) if fraction else None

    def _loader(self, dataset: Any, split: str) -> BatchLoader:
        batching = dataclasses.replace(self._batching(split), collate_fn=self._collate[split])
        if split == "train" and self._mixture:
            steps = math.ceil(len(dataset) / batching.global_size)
            dataset, batching = self._mixture, dataclasses.replace(batching, shuffle=False, steps_per_epoch=steps)
        return self._loader_of(dataset, batching, split)
