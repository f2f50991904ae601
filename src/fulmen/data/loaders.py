"""`loader_for` chooses the loader and the source that suit a dataset."""

import dataclasses
from typing import Any

from torch.utils.data import IterableDataset

from fulmen.data.batch_loader import BatchLoader
from fulmen.data.batching import Batching
from fulmen.data.indexed import IndexedSource
from fulmen.data.lanes import LaneLoader, shards_in
from fulmen.data.mixture import Mixture, MixtureSource
from fulmen.data.rollouts import Rollouts
from fulmen.data.rounds import RoundLoader
from fulmen.data.sampled import SampledSource
from fulmen.data.sampler_passes import SamplerPasses
from fulmen.data.shared import SharedLoader
from fulmen.data.streamed import StreamSource


def loader_for(dataset: Any, batching: Batching, sampler: SamplerPasses | None = None) -> BatchLoader:
    """Return a loader by rounds for `Rollouts`, one by lanes if the dataset has `Shards`, or else a shared one."""
    if isinstance(dataset, Rollouts):
        return RoundLoader(dataset, batching)
    if shards_in(dataset):
        return LaneLoader(dataset, batching)
    if isinstance(dataset, Mixture):
        return SharedLoader(dataset, batching, MixtureSource(dataset, batching))
    if isinstance(dataset, IterableDataset):
        return SharedLoader(dataset, batching, StreamSource(dataset, batching))
    if sampler is None:
        return SharedLoader(dataset, batching, IndexedSource(dataset, batching))
    if sampler.gives_batches:
        batching = dataclasses.replace(batching, batch_size=1)
    return SharedLoader(dataset, batching, SampledSource(dataset, batching, sampler))


def has_one_reader(dataset: object) -> bool:
    """Say whether the dataset is a stream that workers cannot share, or a mixture that has one and no `Shards`."""
    has_stream = dataset.has_stream if isinstance(dataset, Mixture) else isinstance(dataset, IterableDataset)
    return has_stream and not shards_in(dataset)
