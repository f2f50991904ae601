"""This file reads a few samples of the data under a fixed seed, and leaves no trace in what training will read."""

import contextlib
import functools
import io
import itertools
import socket
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning.fabric.utilities.data import sized_len
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
    default_collate,
    default_convert,
)

from fulmen._support import rng, values
from fulmen._support.batch import deep_copy, duplicate
from fulmen._support.compare import digest
from fulmen.data import hugging_face
from fulmen.data.contents import GENERATORS, contents_of, generators_in, seed_generator
from fulmen.data.datamodule import DataModule
from fulmen.data.datasets import datasets_in
from fulmen.data.mixture import Mixture
from fulmen.data.shards import Shards
from fulmen.run.evidence.sketch import sketch, spaced

_COUNT = 8
_SECONDS = 30  # Data that takes longer over its first samples gives no evidence.
_SHARED_WITH_A_FORK = (io.IOBase, socket.socket, Connection)  # Reading these there would take samples from the run.


class Reading(NamedTuple):
    """`Reading` holds what a few samples of a source have given."""

    sketch: list[float]
    batch: Any  # A small one of those samples, or None if they cannot be collated.


def _unchanged(batch: Any) -> Any:
    return batch


@dataclass(frozen=True)
class Source:
    """`Source` holds a dataset, or any other iterable of batches, with what it takes to read it as its loader would."""

    data: Any
    collate: Callable[[Any], Any] | None = None  # None: its items are batches.
    batch_size: int = 1
    has_workers: bool = False
    start_worker: Callable[[int], None] | None = None
    is_indexed: bool = False
    is_shared_out: bool = False  # Whether each rank takes a part of its indices.
    convert: Callable[[Any], Any] = _unchanged  # For an item that is a batch.
    settings: dict[str, Any] = field(default_factory=dict)  # Those of a plain loader that decide its batches.

    def read(self) -> Reading | None:
        """Return None if the data cannot be read like this."""
        with contextlib.suppress(Exception), warnings.catch_warnings(), rng.set_aside():
            warnings.simplefilter("ignore")
            if self.is_indexed and not self.has_workers:
                with _generators_kept(self):
                    _seed(self)
                    return next(iter(self._loader(generator=torch.Generator())))
            # A stream may remember what it has given, and a dataset may open a file that its workers must not share.
            if self.is_indexed or not any(isinstance(one, _SHARED_WITH_A_FORK) for one in contents_of(self.data)):
                options = {"num_workers": 1, "prefetch_factor": 1, "multiprocessing_context": "fork"}
                start = functools.partial(_start_worker, self)
                return next(iter(self._loader(worker_init_fn=start, timeout=_SECONDS, **options)))
        return None

    def _loader(self, **options: Any) -> DataLoader[Any]:
        count = _COUNT if self.collate else 1
        if not self.is_indexed:
            return DataLoader(_Start(self.data, count), count, collate_fn=self._reading_of, **options)
        size = len(self.data)
        indices = sorted({(size - 1) * number // (_COUNT - 1) for number in range(_COUNT if self.collate else 2)})
        return DataLoader(self.data, batch_sampler=[indices], collate_fn=self._reading_of, **options)

    def _reading_of(self, samples: Any) -> Reading:
        if self.collate is None:
            batches = [self.convert(item) for item in samples]
            return Reading(sketch(batches), duplicate(batches[0]))
        try:
            few = deep_copy(samples[: self.batch_size]) if isinstance(samples, list) else samples
            return Reading(sketch(self.collate(samples)), self.collate(few))
        except Exception:  # noqa: BLE001  # It may need samples that a batch sampler has matched.
            return Reading(sketch(samples), None)

    def file_sizes(self) -> dict[str, int]:
        """Return the size of each local file behind a corpus, by its name."""
        items = self.data.items if isinstance(self.data, Shards) else []
        if hugging_face.is_stream(self.data):
            items = list(hugging_face.files_of(self.data))
        sizes: dict[str, int] = {}
        for path in (Path(item) for item in items if isinstance(item, str | Path)):
            with contextlib.suppress(OSError, ValueError):
                sizes[path.name] = sizes.get(path.name, 0) + (path.stat().st_size if path.is_file() else 0)
        return sizes


class _Start(IterableDataset[Any]):
    """`_Start` gives only the first items of a stream."""

    def __init__(self, items: Any, count: int) -> None:
        self._items, self._count = items, count

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._items, self._count)

    def __getattr__(self, name: str) -> Any:
        """Let a `worker_init_fn` read the stream's attributes."""
        return getattr(vars(self)["_items"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        """Let it set them too."""
        if name in ("_items", "_count"):
            vars(self)[name] = value
        else:
            setattr(self._items, name, value)


def sources_of_datamodule(data: DataModule, split: str) -> list[Source]:
    collate = data.collate_fn if split == "train" else data.eval_collate_fn or data.collate_fn
    collate = None if data.batch_size is None else collate or default_collate
    size = data.batch_size if isinstance(data.batch_size, int) else 2
    datasets = [one for dataset in datasets_in(data.datasets[split], split).values() for one in _unmixed(dataset)]
    indexed = [not isinstance(dataset, IterableDataset) for dataset in datasets]
    convert = data.collate_fn or default_convert
    return [
        Source(dataset, collate, size, bool(data.num_workers), None, is_indexed, is_indexed, convert)
        for dataset, is_indexed in zip(datasets, indexed, strict=True)
    ]


def _unmixed(dataset: Any) -> list[Any]:
    if isinstance(dataset, Mixture):
        return [one for source in dataset.sources.values() for one in _unmixed(source)]
    return [dataset]


def source_of_loader(loader: Any) -> Source:
    if not isinstance(loader, DataLoader):
        return Source(loader)
    batcher, dataset = loader.batch_sampler, loader.dataset
    collate, convert = (None, loader.collate_fn) if batcher is None else (loader.collate_fn, default_convert)
    if batcher is None and not isinstance(dataset, IterableDataset) and not _gives_indices(loader.sampler):
        return Source(()) if loader.num_workers else Source(loader)  # Only its sampler knows what to ask for.
    is_indexed = not isinstance(dataset, IterableDataset) and sized_len(dataset) is not None
    if not (is_indexed or isinstance(dataset, IterableDataset)):
        return Source(())
    size = getattr(batcher, "batch_size", None) or 2
    is_shared_out = any(isinstance(one, DistributedSampler) and one.num_replicas > 1 for one in rng.samplers_of(loader))
    workers = loader.num_workers > 0, loader.worker_init_fn
    return Source(dataset, collate, size, *workers, is_indexed, is_shared_out, convert, _settings_of(loader))


def _settings_of(loader: DataLoader[Any]) -> dict[str, Any]:
    found = {name: getattr(loader.batch_sampler, name, None) for name in ("batch_size", "drop_last")}
    for sampler in rng.samplers_of(loader):
        if isinstance(sampler, WeightedRandomSampler):
            found["the hash of the weights"] = digest(spaced(sampler.weights / sampler.weights.max(), 4096).half())[:6]
        elif _gives_indices(sampler):
            found["shuffle"] = getattr(sampler, "shuffle", isinstance(sampler, RandomSampler))
    return {name: value for name, value in found.items() if isinstance(value, int | str)}


def _gives_indices(sampler: object) -> bool:
    return type(sampler) in (SequentialSampler, RandomSampler, DistributedSampler, WeightedRandomSampler)


def _start_worker(source: Source, worker: int) -> None:
    if source.start_worker:
        source.start_worker(worker)
    _seed(source)


def _seed(source: Source) -> None:
    for holder in (source.data, *rng.samplers_of(source.data)):
        if callable(set_epoch := getattr(holder, "set_epoch", None)):  # The loop sets the right one before it reads.
            set_epoch(0)
    rng.seed_host(0)
    for generator in generators_in(source.data, source.collate):
        seed_generator(generator, 0)


@contextlib.contextmanager
def _generators_kept(source: Source) -> Iterator[None]:
    generators = [one for one in generators_in(source.data, source.collate) if type(one) in GENERATORS]
    states = [values.to_saved(generator) for generator in generators]
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            values.from_saved(state, generator, torch.device("cpu"))
