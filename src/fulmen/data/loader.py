"""The training loop reads every kind of data through the interface in this file."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from fulmen._support.compare import digest
from fulmen.data.origins import Origins

Position = dict[str, Any]  # A place in the data. It loads with `weights_only`, and nobody changes it once it is made.


class LoadedBatch(NamedTuple):
    """`LoadedBatch` holds one batch of one rank."""

    data: Any  # `Passes` under `global_batch_size`. None if the `collate_fn` gave None.
    is_filler: bool  # This rank has no samples, and runs the batch only to keep in step with the others.
    position: Position  # The place after this batch.
    digest: str | None = None  # A stream's first batch has one, so that the ranks can compare their samples.
    is_after_other_samples: bool = False  # On the way to its place, the data gave other samples than it had before.
    origins: Mapping[int | None, Origins] | None = None  # By the number of each pass. None stands for the only one.
    ends_window: bool | None = None  # Whether no update may span it and the next. None if the data has no such ends.


class Loader(ABC):
    """A loader gives an epoch's batches from any position on. Its caller keeps the position.

    Example:
        position = None
        for epoch in range(3):
            for batch in loader.read(epoch, position, is_mid_epoch=False):
                position = batch.position
    """

    kind = "a loader"  # Loaders of one kind understand each other's positions. A plain loader's do not name it.
    unit = "samples"  # What `sample_count` counts.
    seeks_by_sample = False  # Whether a position means the same sample on other ranks and at another batch size.
    may_misstate_length = False  # Whether the data may end before or after `len` batches.
    never_ends = False  # Whether it is known to go on for ever, so that nobody need read ahead to find its end.
    name: str | None = None  # The name of a validation or test set.

    @abstractmethod
    def read(self, epoch: int, after: Position | None, *, is_mid_epoch: bool) -> Iterator[LoadedBatch]:
        """Give the epoch's batches. Reading may seed the global generators, and does not put them back.

        Args:
            epoch: The epoch's number.
            after: The position of the last batch that was trained on, or None at the start of a run.
            is_mid_epoch: Whether that batch belongs to this epoch.
        """

    @abstractmethod
    def batches_behind(self, position: Position) -> int:
        """Count the epoch's batches that lie before a position in mid-epoch, at the present batch size."""

    @abstractmethod
    def __len__(self) -> int:
        """Count an epoch's batches as the data is now, or raise `TypeError` if that is unknown."""

    @property
    @abstractmethod
    def global_size(self) -> int:
        """The number of samples in a batch over all ranks, or 0 if that is unknown."""

    @property
    @abstractmethod
    def sample_count(self) -> int | None:
        """The size of the data as it is now, or None if that is unknown."""

    def changes_since(self, position: Position) -> list[str]:
        """Describe how the data differs from a checkpoint's. Each phrase follows the words "The run had"."""
        if not self.understands(position):
            return []
        changes = []
        if position["global_size"] != self.global_size:
            changes.append(f"batches of {position['global_size']} over all ranks and now has {self.global_size}")
        if position["sample_count"] != self.sample_count:
            changes.append(f"{position['sample_count']} {self.unit} and now has {self.sample_count}")
        return changes

    def understands(self, position: Position) -> bool:
        """Say whether a loader of this kind gave the position. Any other means nothing to it."""
        return kind_of(position) == self.kind

    def to_save(self, position: Position | None) -> Position | None:
        """Return a position as a checkpoint is to hold it."""
        return position

    def read_alone(self, items: Any, row: int) -> Any:
        """Read one sample of a batch again, and collate it alone. `items` are those of the batch's `Origins`."""
        raise NotImplementedError

    def set_epoch(self, epoch: int) -> None:  # noqa: B027
        """Tell the user's loaders which epoch begins. `DataModule`'s loaders do that while they read."""

    def close(self) -> None:  # noqa: B027
        """End any workers. The loader can still be read afterwards."""


def kind_of(position: Position) -> str:
    return position.get("kind", Loader.kind)


def is_same_position(first: Position | None, second: Position | None) -> bool:
    """Compare two positions by value. They may hold tensors, which `==` cannot compare."""
    return first is second or digest(first) == digest(second)
