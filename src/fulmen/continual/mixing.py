"""An update's data has new and remembered samples in every batch, each with its own transforms."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.utils.data import Dataset

from fulmen.data.batch_loader import BatchLoader
from fulmen.data.datamodule import DataModule
from fulmen.data.mixture import Mixture

Transform = Callable[[Any], Any] | None


class Transforms(NamedTuple):
    """These two apply to a sample `(input, target, ...)`. Any other kind of sample goes to `input` whole."""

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
        """Return a dataset that gives the transformed samples."""
        return _Transformed(dataset, self) if self.input or self.target else dataset


class _Transformed(Dataset):
    """`_Transformed` applies `Transforms` to each sample of a dataset."""

    def __init__(self, dataset: Any, transforms: Transforms) -> None:
        self.dataset = dataset
        self.transforms = transforms

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return self.transforms(self.dataset[index])


class UpdateData(DataModule):
    """This trains on a `Mixture` of new and remembered samples. An epoch has the steps of the new data alone."""

    def __init__(
        self,
        new: Any,
        remembered: Any,
        val: Any,
        *,
        fraction: float,
        mixing_seed: int,
        collate_val: Callable[[list[Any]], Any] | None,
        **options: Any,
    ) -> None:
        super().__init__(new, val, eval_collate_fn=collate_val, **options)
        self._mixing_seed = mixing_seed
        self._mixture = None
        if fraction:
            self._mixture = Mixture({"new": new, "memory": remembered}, {"new": 1 - fraction, "memory": fraction})

    def _loader(self, dataset: Any, split: str) -> BatchLoader:
        batching = self._batching(split)
        if split == "train" and self._mixture is not None:
            steps = math.ceil(len(dataset) / batching.global_size)
            dataset = self._mixture
            batching = dataclasses.replace(batching, seed=self._mixing_seed, steps_per_epoch=steps)
        return self._loader_of(dataset, batching, split)
