"""A source decides which samples come next, and its fetcher reads them.

A source gives *items*. A stream's item is the sample itself. A dataset's item is only an index and its place, so
taking it costs nothing: a rank can pass over the other ranks' items, and workers can fetch side by side.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from fulmen.data.batching import Batching, Place
from fulmen.data.loader import Position
from fulmen.data.origins import Name, Origins, note_unreadable

Item = Any


class Fetcher:
    """A fetcher turns items into samples and batches. This one serves streams, whose items are samples already."""

    def __init__(self, batching: Batching) -> None:
        self.batching = batching
        self._of_collate = batching.own_generators(batching.collate_fn)

    def inspect_dataset(self) -> None:
        """Look at the data again, since a hook may change it between epochs."""
        self._of_collate = self.batching.own_generators(self.batching.collate_fn)

    def samples(self, items: list[Item]) -> list[Any]:
        """Read the items' samples."""
        return items

    def batch(self, items: list[Item], place: Place) -> Any:
        """Read the items' samples and collate them under the seed of `place`."""
        samples = self.samples(items)
        if not self._of_collate:
            return self.batching.collate(samples, place)
        with self._of_collate.set_aside():
            self._of_collate.seed(self.batching.seed, "collate", *place)
            return self.batching.collate(samples, place)

    def one_by_one(self, items: Sequence[Item]) -> Sequence[Item]:
        """Return an item for each sample of a batch."""
        return items

    def named_batch(self, items: list[Item], place: Place, origins: Origins) -> Any:
        """Make a batch as `batch` does, and name its samples in any error."""
        try:
            return self.batch(items, place)
        except Exception as error:
            note_unreadable(error, origins, lambda row: self.samples([self.one_by_one(items)[row]]))
            raise


class Source(ABC):
    """A source is a sequence of items that can say where it stands."""

    fetcher: Fetcher
    names: Sequence[Name] = ()  # Those of the items that the latest `take` gave.
    gave_other_samples = False  # Whether going to a position has met other samples than the first reading did.

    @abstractmethod
    def take(self, count: int) -> list[Item]:
        """Return the next `count` items, or fewer if the source ends."""

    @abstractmethod
    def state(self) -> Any:
        """Return plain values from which the source can go on after the items taken so far."""


class SharedSource(Source):
    """All ranks go through a shared source alike, and each keeps its rows of every batch.

    It ends with the epoch. Under `steps_per_epoch` it never ends, and begins a new pass when the data is used up.
    """

    kind: str  # See `Loader.kind`.
    unit = "samples"  # What `length` counts.
    reads_when_taking = False  # Whether it has a stream, which only one process can go through.

    @abstractmethod
    def length(self) -> int | None:
        """Count the items of one pass as the data is now. None means that it is unknown."""

    @abstractmethod
    def seek(self, epoch: int, after: Position | None, is_mid_epoch: bool) -> None:
        """Get ready for an epoch. The arguments are those of `Loader.read`."""

    @abstractmethod
    def place_of(self, row: int) -> Place:
        """Return the place of one of the items that the latest `take` gave."""

    @abstractmethod
    def left_after(self, position: Position) -> int | None:
        """Count the epoch's items that follow a position. None means that it is unknown."""


def samples_before(position: Position, length: int) -> int:
    """Return a position's count of samples, as if all earlier passes had had the data's present length."""
    passes, within = divmod(position["samples"], position["sample_count"] or length)
    return passes * length + min(within, length - 1)
