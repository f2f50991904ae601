"""`IndexFetcher` reads a dataset's samples quickly, and as if every generator were seeded before each one.

Seeding costs more than many a sample. So the fetcher seeds only the generators that it has seen the dataset use, and
checks once in each batch that it used no other. If it did, that batch is fetched again with all of them seeded.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from fulmen._support import rng
from fulmen._support.compare import digest
from fulmen.data import hugging_face
from fulmen.data.batching import Batching, Place
from fulmen.data.contents import generators_in
from fulmen.data.datasets import has_getitem, sample_at
from fulmen.data.draws import CloseDrawWatch, Draws, DrawWatch
from fulmen.data.fingerprints import warn_of_unrepeatable
from fulmen.data.source import Fetcher

Pick = tuple[Any, int]  # The item of a dataset with indices: an index, and the place in the run that seeds it.

_SAMPLES_TO_WATCH = 32  # The first ones are checked singly, so that a dataset that draws is seldom read twice.


class IndexFetcher(Fetcher):
    """This fetcher serves any dataset with indices."""

    def __init__(self, dataset: Any, batching: Batching) -> None:
        super().__init__(batching)
        self.dataset = dataset
        self._left_to_watch = _SAMPLES_TO_WATCH
        # Fetching a batch again would move the dataset's own generators twice.
        self._draws = Draws.ALL if generators_in(dataset) or not has_getitem(dataset) else Draws.NOTHING
        self.inspect_dataset()

    def inspect_dataset(self) -> None:
        """Decide whether the dataset can give many rows at once. A hook may change that between epochs."""
        super().inspect_dataset()
        self._own = self.batching.own_generators(self.dataset)
        self._table, self._subsets = self.dataset, []
        while type(self._table) is Subset:
            self._subsets.append(self._table.indices)
            self._table = self._table.dataset
        self._is_tensors = getattr(type(self._table), "__getitem__", None) is TensorDataset.__getitem__
        self._is_tensors = self._is_tensors and not hasattr(self._table, "__getitems__")
        self._is_arrow = hugging_face.is_alike_in_batches(self._table)
        if self._is_arrow and hugging_face.TensorColumns.suits(self._table):
            self._table = hugging_face.TensorColumns(self._table)

    @property
    def forgoes_batches(self) -> bool:
        """Whether the dataset could give a batch at once, and only seeding each sample prevents it."""
        return self.batching.seed_samples and not self._is_arrow and bool(getattr(self._table, "__getitems__", None))

    def batch(self, items: list[Pick], place: Place) -> Any:
        if self.batching.collate_fn is None and self._is_tensors:
            rows = torch.tensor(self._rows_of(items))
            return [_select(tensor, rows) for tensor in self._table.tensors]
        if self.batching.collate_fn is None and self._is_arrow:
            columns = self._table[self._rows_of(items)]
            if all(isinstance(column, Tensor) for column in columns.values()):
                return columns
            return self.batching.collate(hugging_face.rows_of(columns), place)
        return super().batch(items, place)

    def samples(self, items: list[Pick]) -> list[Any]:
        if self._is_arrow and not isinstance(items[0][0], list):  # A sampler may ask for whole batches.
            return hugging_face.rows_of(self._table[self._rows_of(items)])
        if self._own:
            with self._own.set_aside():
                return self._with_own_seeded(items)
        if not self.batching.seed_samples:
            return self._unseeded([index for index, _ in items])
        if self._draws is Draws.ALL:
            return list(map(self._seeded, items))
        watched, rest = items[: self._left_to_watch], items[self._left_to_watch :]
        if watched:
            self._left_to_watch -= len(watched)
            return list(map(self._watched, watched)) + (self.samples(rest) if rest else [])
        return self._checked_once(items)

    def _rows_of(self, items: list[Pick]) -> list[Any]:
        """Translate the items' indices through any subsets, into rows of the table beneath."""
        rows = [index for index, _ in items]
        for subset in self._subsets:
            rows = [int(subset[row]) for row in rows]
        return rows

    def _unseeded(self, indices: Sequence[Any]) -> list[Any]:
        if getattr(self.dataset, "__getitems__", None):
            return self.dataset.__getitems__(indices)
        return [self.dataset[index] for index in indices]

    def _seeded(self, item: Pick) -> Any:
        index, place = item
        self.batching.seed_for(place)
        return sample_at(self.dataset, index)

    def _with_own_seeded(self, items: list[Pick]) -> list[Any]:
        """Seed the dataset's own generators for each sample, or without `seed_samples` once for the batch."""
        if not self.batching.seed_samples:
            self._own.seed(self.batching.seed, items[0][1])
            return self._unseeded([index for index, _ in items])
        samples = []
        for item in items:
            self._own.seed(self.batching.seed, item[1])
            samples.append(self._seeded(item))
        return samples

    def _watched(self, item: Pick) -> Any:
        """Fetch one sample with all generators seeded, and note which of them it uses."""
        index, place = item
        seed = rng.derive_seed(self.batching.seed, place)
        with CloseDrawWatch(seed) as watch:
            sample = self.dataset[index]
        self._draws = max(self._draws, watch.seen)
        return sample

    def _checked_once(self, items: list[Pick]) -> list[Any]:
        """Fetch with only the generators seeded that are known to matter, and again if another one was used."""
        dataset, seed = self.dataset, self.batching.seed
        with DrawWatch(seed) as watch:
            if self._draws is Draws.NOTHING:
                samples = [dataset[index] for index, _ in items]
            else:
                samples = self._with_torch_seeded(items)
        if watch.seen <= self._draws:
            return samples
        self._draws = watch.seen
        again = list(map(self._seeded, items))
        if digest(again[0]) != digest(self._seeded(items[0])):
            warn_of_unrepeatable("training data" if self.batching.is_training else "validation data")
        return again

    def _with_torch_seeded(self, items: list[Pick]) -> list[Any]:
        seeds, samples = rng.derive_seeds(self.batching.seed, [place for _, place in items]), []
        for (index, _), seed in zip(items, seeds, strict=True):
            torch.default_generator.manual_seed(seed)
            samples.append(self.dataset[index])
        return samples


def _select(column: Tensor, rows: Tensor) -> Tensor:
    """Return `column[rows]`. Where `index_select` can do that, it is several times faster."""
    is_plain = type(column) is Tensor and column.is_cpu and rows.ndim == 1 and rows.min() >= 0
    return (column.index_select(0, rows) if is_plain else column[rows]).contiguous()
