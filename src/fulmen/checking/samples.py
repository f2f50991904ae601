"""These functions read a few batches of the user's data, without moving it on."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.utils.data import IterableDataset

from fulmen._support import lightning, rng
from fulmen._support.batch import deep_copy
from fulmen._support.compare import digest
from fulmen.data.datamodule import DataModule
from fulmen.data.datasets import can_seek, datasets_in
from fulmen.data.loader import Loader
from fulmen.data.mixture import Mixture
from fulmen.data.rollouts import Rollouts
from fulmen.data.rounds import Round, RoundLoader
from fulmen.data.shards import Shards

_BATCHES = 3
_READ_BEFORE, _READ_AFTER = 5, 60


class NotChecked(Exception):
    """A probe does not apply to this module or data."""


class Batches(NamedTuple):
    """`Batches` holds the few batches that all probes use."""

    train: list[Any]
    val: list[Any]
    datamodule: LightningDataModule | None  # A copy.


def first_batches(data: Any, copy_module: Callable[[], LightningModule]) -> Batches:
    train, val, own = _loaders(data)
    if isinstance(train, RoundLoader):
        train.collect = functools.partial(_collect, train.rollouts, copy_module())
    return Batches(_read(train, "max_size_cycle"), [] if val is None else _read(val, "sequential"), own)


def _collect(rollouts: Rollouts, module: LightningModule, number: int) -> Round:
    with torch.no_grad(), lightning.overriding(module, log=lambda *_, **__: None):
        samples = rollouts.samples_in(rollouts.collect(module, number), number)
    if not len(samples):
        raise ValueError(f"Rollouts: collect returned no sample in round {number}.")
    return Round(number, samples, [len(samples)])


def _loaders(data: Any) -> tuple[Any, Any, LightningDataModule | None]:
    if isinstance(data, DataModule):
        own = copy.copy(data)
        own.datasets = {split: _spares(datasets_in(given, split)) for split, given in data.datasets.items()}
        shared = {id(data.datasets["train"]): data.datasets["train"]}
        own.sampler, own.batch_sampler = copy.deepcopy((data.sampler, data.batch_sampler), shared)
        own.trainer, own.num_workers, own.batch_size = None, 0, 8 if data.batch_size == "auto" else data.batch_size
        own.global_batch_size = None  # Forward gets one pass at a time.
        return own.train_dataloader(), None if data.datasets["val"] is None else own.val_dataloader(), own
    if isinstance(data, LightningDataModule):
        own = copy.deepcopy(data)  # type: ignore[assignment]
        vars(own)["prepare_data"] = lambda: None  # It would write to the disk.
        own.setup("fit")
        return own.train_dataloader(), own.val_dataloader() if is_overridden("val_dataloader", own) else None, own
    if isinstance(data, LightningModule):
        module = copy.deepcopy(data)
        module.setup("fit")
        return (
            module.train_dataloader(),
            module.val_dataloader() if is_overridden("val_dataloader", module) else None,
            None,
        )
    return data, None, None


def _read(loaders: Any, mode: Any) -> list[Any]:
    combined = CombinedLoader(loaders.iterables if isinstance(loaders, CombinedLoader) else loaders, mode)
    generators = {generator: generator.get_state() for generator in rng.generators_of(*combined.flattened)}
    combined.flattened = list(map(_spare, combined.flattened))
    try:
        return [deep_copy(batch) for batch, _, _ in itertools.islice(combined, _BATCHES)]
    finally:
        for generator, state in generators.items():
            generator.set_state(state)


def _spares(datasets: dict[str | int | None, Any]) -> Any:
    """Return spares of a split's datasets, in the form that they were given in."""
    spares = {key: _spare(dataset) for key, dataset in datasets.items()}
    return list(spares.values()) if 0 in spares else spares.get(None, spares or None)


def _spare(source: Any) -> Any:
    """Copy what reading would move on. Data with indices is not copied, as it may be large."""
    is_stream = isinstance(getattr(source, "dataset", source), IterableDataset | Iterator)
    if isinstance(source, Loader | Mixture | Shards) or not (is_stream or hasattr(source, "state_dict")):
        return copy.copy(source) if getattr(source, "persistent_workers", False) else source
    try:
        return copy.deepcopy(source)
    except TypeError as error:
        raise NotChecked(f"reading the data would use it up, and it cannot be copied ({error})") from error


def collector_resumes(rollouts: Rollouts, copy_module: Callable[[], LightningModule]) -> Iterator[str]:
    """Check that the same weights, seed and `state_dict` give the same round, whatever has been collected before."""

    def collected(source: Rollouts, number: int) -> str:
        module = copy_module()
        rng.seed_host(number)
        found = _collect(source, module, number)
        return digest(found.first(len(found.samples)))

    original, resumed = _spare(rollouts), _spare(rollouts)
    collected(original, 0)
    state = copy.deepcopy(original.collector.state_dict()) if original.collector else None
    expected = collected(original, 1)
    if resumed.collector:
        resumed.collector.load_state_dict(state)
    if collected(resumed, 1) != expected:
        yield (
            "Rollouts: collect has state that no checkpoint holds, so a resumed run would get other samples. Make it "
            "an object whose state_dict has its buffer, its counters and the state of its environment."
        )


def resumes(data: Any, copy_module: Callable[[], LightningModule]) -> Iterator[str]:
    """Check that a copy which loads the state after some samples goes on as the original does."""
    source = data.datasets["train"] if isinstance(data, DataModule) else _loaders(data)[0]
    if isinstance(source, Rollouts):
        yield from collector_resumes(source, copy_module)
    if not can_seek(source) or (isinstance(data, DataModule) and not isinstance(source, IterableDataset)):
        return  # A resume reads it again from the epoch's start, or by index.
    first, second = _spare(source), _spare(source)
    items = iter(first)
    before = _digests(items, 0, min(_READ_BEFORE, (sized_len(source) or 2 * _READ_BEFORE) // 2))
    state = copy.deepcopy(first.state_dict())
    expected = _digests(items, len(before), _READ_AFTER)
    second.load_state_dict(state)
    if _digests(iter(second), len(before), _READ_AFTER) != expected:
        yield (
            f"{type(source).__name__}.state_dict() does not resume it: after {len(before)} items, a copy that loads "
            "the state goes on with other ones. Save its buffer and generator too; or remove the two methods, and "
            "fulmen reads it again up to its position."
        )


def _digests(items: Iterator[Any], start: int, count: int) -> list[str]:
    """Digest the next items. The generators are seeded for each one, as in a run."""
    found: list[str] = []
    for place in range(start, start + count):
        rng.seed_host(place)
        found += map(digest, itertools.islice(items, 1))
    return found
