"""This file compares a call's data with a run's, by a few samples of each dataset and a corpus's file sizes."""

import time
import weakref
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.utilities import CombinedLoader
from torch.utils._pytree import tree_map

from fulmen._support import lightning
from fulmen._support.compare import digest
from fulmen._support.names import listing
from fulmen._support.values import ATOMS
from fulmen.data.datamodule import DataModule
from fulmen.data.datasets import can_seek
from fulmen.data.fingerprints import warn_of_unrepeatable
from fulmen.data.rounds import RoundLoader
from fulmen.engine.training import Training
from fulmen.run.evidence.samples import Source, source_of_loader, sources_of_datamodule
from fulmen.run.evidence.sketch import Difference, are_close

_WORDS = {"train": "training", "val": "validation"}
# Data that training in this process has moved on or changed no longer shows how it began. This has its attributes as
# training left them, by its id.
_used: dict[int, object] = {}


class DataEvidence:
    """`DataEvidence` reads the samples when it is made.

    That must come before a hook or a checkpoint changes the data.
    """

    def __init__(self, training: Training) -> None:
        self._training = training
        self._sources = {split: _sources_of(training, split) for split in _WORDS}
        self._readings = {split: [one.read() for one in sources] for split, sources in self._sources.items()}
        self._files = {name: size for one in self._sources["train"] for name, size in one.file_sizes().items()}

    def describe(self) -> dict[str, Any]:
        sketches = {split: [one and one.sketch for one in readings] for split, readings in self._readings.items()}
        return {**sketches, "files": self._files, "loaders": [one.settings for one in self._sources["train"]]}

    def batch(self, split: str) -> Any:
        """Return a small batch that has the form of the loaders' own, or None if there is none."""
        if split == "train" and isinstance(loader := self._training.data.loader, RoundLoader):
            return loader.example(self._training.progress.data)
        batches = [reading and reading.batch for reading in self._readings[split]]
        if not batches or any(batch is None for batch in batches):
            return None
        combined = lightning.training_loaders(self._training.trainer)
        if split == "val" or combined is None or len(combined.flattened) != len(batches):
            return batches[0]
        by_loader = dict(zip(map(id, combined.flattened), batches, strict=True))
        return tree_map(
            lambda loader: by_loader[id(loader)], combined.iterables, is_leaf=lambda one: id(one) in by_loader
        )

    def require_same_on_all_ranks(self) -> None:
        """Refuse a dataset that the ranks share out by its indices, if it is not the same one. All must call this."""
        for split, sources in self._sources.items():
            pairs = zip(sources, self._readings[split], strict=True)
            mine = [reading.sketch if reading and source.is_shared_out else None for source, reading in pairs]
            for number, sketches in enumerate(zip(*self._training.ranks.exchange(mine), strict=False)):
                if None in sketches or all(are_close(sketch, sketches[0]) for sketch in sketches):
                    continue
                if all(self._training.ranks.exchange(_is_steady(sources[number], mine[number] or []))):
                    raise ValueError(
                        f"{split}: the ranks hold different samples, and each is given only its share of them. Seed "
                        "whatever makes or splits the data, before it is made: lightning.seed_everything(0)."
                    )

    def differences(self, saved: dict[str, Any], *, has_same_ranks: bool) -> list[Difference]:
        found = []
        for source, settings in zip(self._sources["train"], saved["loaders"] if has_same_ranks else (), strict=False):
            for name, now in source.settings.items():
                if settings.get(name, now) != now:
                    text = f"{name} in the training loader was {settings[name]} and is now {now}"
                    found.append(Difference(text, f"{name} {now}", []))
        if changed := sorted(name for name, size in saved["files"].items() if self._files.get(name, size) != size):
            sizes = [float(self._files[name]) for name in changed]
            found.append(Difference(f"these files have another size: {listing(changed)}", digest(changed), sizes))
        for split, word in _WORDS.items():
            for number, before in enumerate(saved[split][: len(self._sources[split])]):
                if before and (now := self._other_sketch(split, number, before)):
                    cause = "is a random split or a random transform unseeded, or seeded by the clock?"
                    found.append(Difference(f"the {word} samples differ ({cause})", f"{split} {number}", now))
                    break
        return found

    def _other_sketch(self, split: str, number: int, before: list[float]) -> list[float] | None:
        source, reading = self._sources[split][number], self._readings[split][number]
        if reading is None or are_close(reading.sketch, before) or _used.get(id(source.data)) == _mark_of(source):
            return None
        if _is_steady(source, reading.sketch):
            return reading.sketch
        warn_of_unrepeatable(f"{_WORDS[split]} data")
        return None

    def note_end_of_training(self) -> None:
        has_changes = bool(self._training.data.changes.state_dict())
        for source in self._sources["train"]:
            if (has_changes or can_seek(source.data) or not source.is_indexed) and type(source.data).__weakrefoffset__:
                _used[id(source.data)] = _mark_of(source)
                weakref.finalize(source.data, _used.pop, id(source.data), None)


def _mark_of(source: Source) -> object:
    attributes = getattr(source.data, "__dict__", {}).items()
    return {name: value for name, value in attributes if type(value) in ATOMS and name[0] != "_" and name != "epoch"}


def _is_steady(source: Source, first: list[float]) -> bool:
    """Say whether a second read gives the same. A stream is read in another second, as a clock may seed it."""
    if not source.is_indexed:
        time.sleep(1 - time.time() % 1)
    again = source.read()
    return again is not None and are_close(again.sketch, first)


def _sources_of(training: Training, split: str) -> list[Source]:
    trainer = training.trainer
    if split == "train" and (training.progress.data_reads_model or isinstance(training.data.loader, RoundLoader)):
        return []  # These samples follow from the weights.
    given = lightning.given_data(trainer)[split == "val"]
    if isinstance(given, DataModule):
        return sources_of_datamodule(given, split)
    is_reloaded = (
        lightning.epochs_between_reloads(trainer) and training.progress.epoch > training.run_length.first_epoch
    )
    if is_reloaded and isinstance(given, LightningModule | LightningDataModule):
        return []  # These are a later epoch's loaders.
    loaders = training.data.parts if split == "train" else trainer.val_dataloaders
    if loaders is not None and split == "val":
        loaders = (loaders if isinstance(loaders, CombinedLoader) else CombinedLoader(loaders)).flattened
    return [source_of_loader(loader) for loader in loaders or ()]
