"""Fetching a dataset's samples quickly, and exactly as if every generator were seeded before each one.

Seeding Python's and NumPy's generators costs more than many a sample. So once a dataset has left them alone for a
while, they are seeded once per batch. If it then draws after all, that batch is fetched again, sample by sample.
"""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from fulmen._support import messages, rng
from fulmen._support.compare import digest
from fulmen.data import hugging_face, row_lookup
from fulmen.data.batching import Batching
from fulmen.data.datasets import sample_at
from fulmen.data.hidden_draws import may_hide_draws

_SAMPLES_TO_WATCH = 128


class Fetcher:
    def __init__(self, dataset: Any, batching: Batching) -> None:
        self.dataset = dataset
        self.batching = batching
        self._table, self._subsets = dataset, []
        while type(self._table) is Subset:
            self._subsets.append(self._table.indices)
            self._table = self._table.dataset
        self._is_arrow = hugging_face.is_alike_in_batches(self._table)
        if self._is_arrow and hugging_face.TensorColumns.suits(self._table):
            self._table = hugging_face.TensorColumns(self._table)
        self._is_tensors = type(self._table) is TensorDataset
        self._layout = None if hasattr(self._table, "__getitems__") else row_lookup.layout_of(self._table)
        self._may_skip_seeding = batching.seed_samples and not (self._is_arrow or may_hide_draws(dataset))
        self._to_watch = _SAMPLES_TO_WATCH

    @property
    def forgoes_batches(self) -> bool:
        """Whether the dataset could give a batch at once, and seeding each sample prevents it."""
        return self.batching.seed_samples and not self._is_arrow and bool(getattr(self._table, "__getitems__", None))

    def batch(self, indices: list[Any], first: int) -> Any:
        """`first` is the first sample's place in the run."""
        if self.batching.collate_fn is None and self._is_tensors:
            rows = torch.tensor(self._in_table(indices))
            return [row_lookup.rows_in(tensor, rows) for tensor in self._table.tensors]
        if self.batching.collate_fn is None and self._layout and type(indices[0]) is int:
            try:
                return row_lookup.look_up(self._table, self._layout, torch.tensor(self._in_table(indices)))
            except KeyError:
                self._layout = None
        if self.batching.collate_fn is None and self._is_arrow:
            columns = self._table[self._in_table(indices)]
            is_collated = all(isinstance(column, torch.Tensor) for column in columns.values())
            return columns if is_collated else self.batching.collate(hugging_face.rows_of(columns), first)
        return self.batching.collate(self.samples(indices, range(first, first + len(indices))), first)

    def samples(self, indices: list[Any], places: Sequence[int]) -> list[Any]:
        if self._is_arrow and not isinstance(indices[0], list):  # A sampler may ask for whole batches.
            return hugging_face.rows_of(self._table[self._in_table(indices)])
        if not self.batching.seed_samples and getattr(self.dataset, "__getitems__", None):
            return self.dataset.__getitems__(indices)
        if not self._may_skip_seeding:
            return list(map(self._seeded, indices, places))
        if self._to_watch > 0:
            return list(map(self._watched, indices, places))
        return self._with_torch_seeded(indices, places)

    def _in_table(self, indices: list[Any]) -> list[Any]:
        for subset in self._subsets:
            indices = [int(subset[index]) for index in indices]
        return indices

    def _seeded(self, index: Any, place: int) -> Any:
        self.batching.seed_for(place)
        return sample_at(self.dataset, index)

    def _watched(self, index: Any, place: int) -> Any:
        if not self._may_skip_seeding:
            return self._seeded(index, place)
        expected, sample = self._first_draws(place), self._seeded(index, place)
        self._may_skip_seeding, self._to_watch = _draws() == expected, self._to_watch - 1
        return sample

    def _first_draws(self, place: int) -> tuple[float, float]:
        self.batching.seed_for(place)
        return _draws()

    def _with_torch_seeded(self, indices: list[Any], places: Sequence[int]) -> list[Any]:
        seed_torch, dataset, samples = torch.default_generator.manual_seed, self.dataset, []
        expected = self._first_draws(places[0])
        self.batching.seed_for(places[0])
        for index, seed in zip(indices, rng.derive_seeds(self.batching.seed, places), strict=True):
            seed_torch(seed)
            samples.append(dataset[index])
        if _draws() == expected:
            return samples
        again = list(map(self._seeded, indices, places))
        self._may_skip_seeding = False
        if digest(again[0]) != digest(samples[0]):  # That one had its own seed both times.
            messages.warn_once(
                f"{type(dataset).__name__} gives another sample for the same index and seed, so it has state that no "
                "checkpoint holds. Draw only from torch's, Python's and NumPy's global generators."
            )
        return again


def _draws() -> tuple[float, float]:
    return random.random(), np.random.random()
