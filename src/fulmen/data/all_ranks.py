"""This file gives one process the batches of all the ranks that a run had, each as one pass.

`fulmen.explain` reads these.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from fulmen._support import lightning
from fulmen.data.batch_loader import BatchLoader
from fulmen.data.lanes import LaneLoader
from fulmen.data.loader import LoadedBatch, Loader, Position
from fulmen.data.loaders import loader_for
from fulmen.data.passes import Passes
from fulmen.data.replayed import ReplayedLoader
from fulmen.data.rounds import RoundLoader


def for_all_ranks(loader: Any, ranks: int, seed: int) -> Loader:
    """Return a loader that gives what this training loader gave on that many ranks, in the run with this seed."""
    if isinstance(loader, _PlainLoaders) or (isinstance(loader, BatchLoader) and loader.batching.global_batch_size):
        return loader
    if isinstance(loader, RoundLoader):
        raise ValueError(f"explain: each of the run's {ranks} ranks had its own Rollouts, and one process has one.")
    if isinstance(loader, BatchLoader):
        batching = dataclasses.replace(loader.batching, global_batch_size=ranks * loader.batching.batch_size)
        sampler = getattr(getattr(loader, "source", None), "passes", None)
        joint = loader_for(loader.whole_dataset, batching, sampler)
        if isinstance(joint, LaneLoader):
            joint.stands_for_ranks = ranks
        return joint
    is_plain = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
    if not is_plain or isinstance(loader.sampler, DistributedSampler):
        raise ValueError(
            f"explain: the run had {ranks} ranks, and this loader shared the data out itself, so one process cannot "
            "tell what each rank got. It can for a fulmen.DataModule, and for a DataLoader of a dataset with indices."
        )
    return _PlainLoaders([lightning.loader_of_rank(loader, rank, ranks) for rank in range(ranks)], seed)


class _PlainLoaders(Loader):
    """`_PlainLoaders` reads each rank's plain loader side by side.

    They have one length, so rank 0's position serves for all.
    """

    def __init__(self, loaders: list[DataLoader[Any]], seed: int) -> None:
        self.dataset, self.collate_fn = loaders[0].dataset, loaders[0].collate_fn
        self._loaders = [
            ReplayedLoader(CombinedLoader(loader, "max_size_cycle"), seed, rank, len(loaders), first_epoch=0)
            for rank, loader in enumerate(loaders)
        ]

    def read(self, epoch: int, after: Position | None, *, is_mid_epoch: bool) -> Iterator[LoadedBatch]:
        readings = [loader.read(epoch, after, is_mid_epoch=is_mid_epoch) for loader in self._loaders]
        for by_rank in zip(*readings, strict=True):
            data = Passes(list(range(len(by_rank))), [loaded.data for loaded in by_rank])
            origins: dict[Any, Any] = {rank: one.origins[None] for rank, one in enumerate(by_rank) if one.origins}
            yield LoadedBatch(data, False, by_rank[0].position, origins=origins)

    def read_alone(self, items: Any, row: int) -> Any:
        return self._loaders[0].read_alone(items, row)

    def batches_behind(self, position: Position) -> int:
        return position["batches"]

    def __len__(self) -> int:
        return len(self._loaders[0])

    def __iter__(self) -> Iterator[Any]:
        """Give the first epoch. Lightning takes only a loader that can be iterated."""
        return (loaded.data for loaded in self.read(0, None, is_mid_epoch=False))

    @property
    def global_size(self) -> int:
        return self._loaders[0].global_size

    @property
    def sample_count(self) -> int | None:
        return self._loaders[0].sample_count

    def close(self) -> None:
        for loader in self._loaders:
            loader.close()
