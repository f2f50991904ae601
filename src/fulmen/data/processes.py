"""These functions make batches in worker processes, through torch's `DataLoader`, which also pins them.

Workers are started when a loader is opened, so they see the dataset as the epoch's hooks have left it.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from fulmen._support import rng
from fulmen._support.batch import fields_of
from fulmen.data.batching import Batching, Place
from fulmen.data.loader import LoadedBatch
from fulmen.data.pickled_batch import PickledBatch
from fulmen.data.worker_signals import context_for_workers, outlast_signals


def read_in_one_worker(reader: IterableDataset, batching: Batching, place: Place) -> Iterator[LoadedBatch]:
    """Iterate a reader of whole batches in one worker, or in this process if there are no workers."""
    if not (batching.num_workers or batching.pin_memory):
        return iter(reader)
    return _start(reader, batching, place, num_workers=min(1, batching.num_workers))


def map_in_workers(
    load: Callable[[Any], LoadedBatch], requests: Iterable[Any], batching: Batching, place: Place
) -> Iterator[LoadedBatch]:
    """Call `load` for each request, in all workers side by side. The batches come in the requests' order."""
    if not (batching.num_workers or batching.pin_memory):
        return map(load, requests)
    options = {"num_workers": batching.num_workers, "sampler": requests}
    return _start(_Calls(load), batching, place, **options)


class _Calls(Dataset):
    """`_Calls` lets a `DataLoader` call a function, with what its sampler gives in place of an index."""

    def __init__(self, load: Callable[[Any], LoadedBatch]) -> None:
        self.load = load

    def __getitem__(self, request: object) -> LoadedBatch:
        return self.load(request)


def _start(batches: Dataset, batching: Batching, place: Place, **options: Any) -> Iterator[LoadedBatch]:
    """Start a `DataLoader`. It seeds its workers from `place`, and does not draw on the global generator."""
    generator = torch.Generator().manual_seed(rng.derive_seed(batching.seed, batching.rank, *place))
    if options["num_workers"]:
        options["multiprocessing_context"] = context_for_workers(None)
        options["worker_init_fn"] = functools.partial(outlast_signals, then=batching.in_new_worker)
    finish = functools.partial(_finish, pins=batching.pin_memory, is_in_worker=bool(options["num_workers"]))
    loader = DataLoader(
        batches, batch_size=None, collate_fn=finish, pin_memory=batching.pin_memory, generator=generator, **options
    )
    return _ending_workers(iter(loader))


def _ending_workers(batches: Iterator[LoadedBatch]) -> Iterator[LoadedBatch]:
    """End the workers as soon as reading stops or fails. Left to the garbage collector, each would take seconds."""
    try:
        for loaded in batches:
            yield loaded.batch if isinstance(loaded, _OnDevice) else loaded
    finally:
        if shut_down := getattr(batches, "_shutdown_workers", None):
            shut_down()


class _OnDevice:
    """`_OnDevice` hides a batch from torch's pinning, which fails on a tensor that is on a device already."""

    def __init__(self, batch: LoadedBatch) -> None:
        self.batch = batch


def _finish(loaded: Any, *, pins: bool, is_in_worker: bool) -> Any:
    """Make a batch ready for its way through the `DataLoader`."""
    if pins and _has_device_tensor(loaded):
        loaded = _OnDevice(loaded)
    return PickledBatch(loaded) if is_in_worker else loaded


def _has_device_tensor(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return not value.is_cpu
    return any(_has_device_tensor(field) for _, field in fields_of(value))
