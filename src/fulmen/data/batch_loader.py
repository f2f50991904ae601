"""`BatchLoader` is what `DataModule`'s two loaders have in common: counting, positions and direct iteration."""

import contextlib
import itertools
import math
import weakref
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any

from fulmen._support import rng
from fulmen._support.ranks import Ranks
from fulmen.data.batching import Batching, ReadyBatch
from fulmen.data.contents import Snapshot
from fulmen.data.datasets import ADVICE
from fulmen.data.fingerprints import warn_of_unrepeatable
from fulmen.data.loader import LoadedBatch, Loader, Position, is_same_position


@dataclass
class Bookmark:
    """A bookmark says how far a training loader has been iterated directly. `read` does not use it."""

    position: Position | None = None
    epochs: int = 0  # How often the loader was iterated to its end.


@dataclass
class OpenBatches:
    """These batches run on into the next epoch. They stay open, because finding a place in a stream is slow."""

    batches: Iterator[LoadedBatch]
    snapshot: Snapshot  # The data, as it was when they were last read.
    position: Position | None = None


class BatchLoader(Loader):
    """`DataModule` builds these loaders. The training loop calls `read`; evaluation loops and users iterate them.

    Example:
        for batch in fulmen.DataModule(range(10), batch_size=4).train_dataloader():
            print(batch)
    """

    seeks_by_sample = True
    first_filler = math.inf  # From this batch of the current iteration on, this rank has only fillers.

    def __init__(self, dataset: Any, batching: Batching) -> None:
        self._dataset = dataset
        self.batching = batching
        # `DataModule` sets these three, for `__iter__`.
        self.current_epoch: Callable[[], int | None] | None = None
        self.has_module: Callable[[], bool] | None = None
        self.bookmark = Bookmark()
        self._apart = rng.HostApart()
        self._still_open: OpenBatches | None = None
        self._readings: weakref.WeakSet[Generator[LoadedBatch, None, None]] = weakref.WeakSet()

    @property
    def whole_dataset(self) -> Any:
        """The data as it was given. Lightning would warn of a `dataset` that is a stream with a length."""
        return self._dataset

    @property
    def collate_fn(self) -> Callable[[list[Any]], Any] | None:
        return self.batching.collate_fn

    @property
    def batch_size(self) -> int | None:
        return None if isinstance(self.batching.collate_fn, ReadyBatch) else self.batching.batch_size

    @property
    def num_workers(self) -> int:
        return self.batching.num_workers

    @property
    def global_size(self) -> int:
        return self.batching.global_size

    def __len__(self) -> int:
        if self.batching.steps_per_epoch:
            return self.batching.steps_per_epoch
        count = self.sample_count
        if count is None:
            raise TypeError("The data has no length.")
        return self.batching.batches_in(count)

    def check_for_training(self) -> None:
        """Refuse training data that gives no batch, and say if it could be read faster."""

    def batches_behind(self, position: Position) -> int:
        is_resized = (position["global_size"], position["sample_count"]) != (self.global_size, self.sample_count)
        if is_resized and self.understands(position) and not self.batching.steps_per_epoch:
            return max(1, self._batches_behind_at_new_size(position))
        return position["batches"]

    def read(self, epoch: int, after: Position | None, *, is_mid_epoch: bool) -> Generator[LoadedBatch, None, None]:
        done = self.batches_behind(after) if after and is_mid_epoch else 0
        reading = self._read(epoch, after if after and self.understands(after) else None, is_mid_epoch, done)
        self._readings.add(reading)
        return reading

    def _read(
        self, epoch: int, after: Position | None, is_mid_epoch: bool, done: int
    ) -> Generator[LoadedBatch, None, None]:
        total = self._batches_per_epoch()
        left = None if total is None else max(0, total - done)
        kept, self._still_open = self._still_open, None
        if kept and is_same_position(kept.position, after) and self._is_unchanged(kept):
            batches = kept.batches
        else:
            kept = None  # Its workers end before the new ones start.
            batches = self._open(epoch, after, is_mid_epoch, left)
            if self._can_stay_open():
                kept = OpenBatches(batches, self._snapshot())
        sizes = {"global_size": self.global_size, "sample_count": self.sample_count}
        for number, loaded in enumerate(itertools.islice(batches, left), done + 1):
            if loaded.digest and len(set(Ranks.joined().exchange(loaded.digest))) > 1:
                raise ValueError(
                    "A stream gives each rank other samples: it splits itself among the ranks, or shuffles by the "
                    f"clock. For a WebDataset, pass nodesplitter=None and seed its shuffles. {ADVICE}"
                )
            if loaded.is_after_other_samples:
                warn_of_unrepeatable()
            position = {"kind": self.kind, **loaded.position, "batches": number, **sizes}
            if kept:
                kept.position, self._still_open = position, kept
                if number == total:  # What reading itself has changed in the data is no reason to open it again.
                    kept.snapshot = self._snapshot()
            yield LoadedBatch(loaded.data, loaded.is_filler, position, None, False, loaded.origins, loaded.ends_window)

    def __iter__(self) -> Iterator[Any]:
        """Give an epoch's batches, and leave the global generators as they were.

        This must be a generator, because Lightning calls `iter` before it has set the epoch.
        """
        self.first_filler = math.inf
        bookmark = self.bookmark if self.batching.is_training else Bookmark()
        epoch = self.current_epoch() if self.current_epoch else None
        batches = self.read(bookmark.epochs if epoch is None else epoch, bookmark.position, is_mid_epoch=False)
        apart = self._apart if self._seeds_generators() else contextlib.nullcontext()
        for index in itertools.count():
            with apart:
                loaded = next(batches, None)
            if loaded is None:
                break
            if loaded.is_filler:
                self.first_filler = min(index, self.first_filler)
            bookmark.position = loaded.position
            if self.batching.global_batch_size and not (self.has_module and self.has_module()):
                yield loaded.data.joined()
            else:
                yield loaded.data
        bookmark.epochs += 1

    def close(self) -> None:
        for reading in list(self._readings):
            reading.close()
        self._still_open = None

    def state_dict(self) -> dict[str, Any]:
        """Return nothing, as the loop saves the position. Without this, Lightning warns that it cannot resume."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Do nothing; see `state_dict`."""

    def _seeds_generators(self) -> bool:
        return self.batching.seed_samples

    def _batches_per_epoch(self) -> int | None:
        """Return the number of batches after which an epoch is cut off, or None if it ends with the data."""
        return self.batching.steps_per_epoch

    def _snapshot(self) -> Snapshot:
        return Snapshot(self._dataset, self.batching.collate_fn)

    def _is_unchanged(self, kept: OpenBatches) -> bool:
        """Say whether the open batches are still those that opening the data anew would give."""
        return kept.snapshot.is_current()

    @abstractmethod
    def _can_stay_open(self) -> bool:
        """Say whether what `_open` gives runs on into the next epoch."""

    @abstractmethod
    def _open(self, epoch: int, after: Position | None, is_mid_epoch: bool, count: int | None) -> Iterator[LoadedBatch]:
        """Give the batches from a position on, with their source's state. The epoch needs at most `count`."""

    @abstractmethod
    def _batches_behind_at_new_size(self, position: Position) -> int:
        """Do what `batches_behind` does, for a position from another batch size or size of the data."""
