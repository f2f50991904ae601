"""Which loader a dataset gets."""

from collections.abc import Callable
from typing import Any

from torch.utils.data import IterableDataset

from fulmen.data.batching import Batching, BatchLoader
from fulmen.data.indexed import IndexedLoader
from fulmen.data.lanes import LaneLoader, shards_in
from fulmen.data.mixed import MixedLoader
from fulmen.data.mixture import Mixture
from fulmen.data.streamed import StreamLoader


def loader_for(dataset: Any, batching: Batching, current_epoch: Callable[[], int]) -> BatchLoader:
    if shards_in(dataset):
        return LaneLoader(dataset, batching, current_epoch)
    if isinstance(dataset, Mixture):
        return MixedLoader(dataset, batching, current_epoch)
    return (StreamLoader if isinstance(dataset, IterableDataset) else IndexedLoader)(dataset, batching, current_epoch)


def has_one_reader(dataset: Any) -> bool:
    """Whether it is a stream that cannot be shared among workers, or has one and no `Shards`."""
    sources = dataset.sources.values() if isinstance(dataset, Mixture) else [dataset]
    return not shards_in(dataset) and any(isinstance(source, IterableDataset) for source in sources)
