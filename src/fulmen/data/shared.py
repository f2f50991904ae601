"""In `SharedLoader` all ranks go through one source, and each keeps its rows of every batch."""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from lightning.fabric.utilities.data import sized_len
from torch.utils.data import IterableDataset

from fulmen._support import messages
from fulmen.data.batch_loader import BatchLoader, OpenBatches
from fulmen.data.batching import Batching, Place
from fulmen.data.fetching import IndexFetcher
from fulmen.data.fingerprints import fingerprint
from fulmen.data.lengths import holds_iterator, is_trusted
from fulmen.data.loader import LoadedBatch, Position
from fulmen.data.mixture import MixtureSource
from fulmen.data.origins import Name, Origins
from fulmen.data.passes import Passes
from fulmen.data.processes import map_in_workers, read_in_one_worker
from fulmen.data.sampled import SampledSource
from fulmen.data.source import Fetcher, Item, SharedSource
from fulmen.data.streamed import StreamSource


class _Request(NamedTuple):
    """A request holds all that a worker needs to make this rank's part of one batch."""

    items: list[Item]
    share: range  # Their rows in the batch over all ranks. It is empty for a filler.
    place: Place  # That of the first of them.
    state: Position
    digest: str | None
    names: Sequence[Name]
    has_indices: bool  # Whether the items are only indices, by which a sample can be read again.


def _requests(source: SharedSource, batching: Batching) -> Iterator[_Request]:
    """Take one batch after another from the source, until it ends."""
    is_seeded = isinstance(source, StreamSource) or batching.seed_samples
    is_compared = source.reads_when_taking and is_seeded and batching.replicas > 1
    while items := source.take(batching.global_size):
        if batching.drop_last and len(items) < batching.global_size:
            return
        share = batching.share_of(len(items))
        own = items[share.start : share.stop] or [items[0], items[-1]]  # A filler has two, as BatchNorm refuses one.
        begins_pass = is_compared and source.place_of(0)[-1] == 0
        names = source.names[share.start : share.stop] or [source.names[0], source.names[-1]]
        place, to_compare = source.place_of(share.start), fingerprint(items) if begins_pass else None
        yield _Request(own, share, place, source.state(), to_compare, names, not source.reads_when_taking)


def _load(fetcher: Fetcher, request: _Request) -> LoadedBatch:
    """Fetch and collate a request's items: as one batch, or under `global_batch_size` pass by pass."""
    batching, (items, share, place, state, to_compare, names, has_indices) = fetcher.batching, request
    if not batching.global_batch_size:
        own = Origins(names, items if has_indices else None)
        return LoadedBatch(fetcher.named_batch(items, place, own), not share, state, to_compare, False, {None: own})
    numbers, batches, origins = [], [], dict[int | None, Origins]()
    for start in range(0, len(share), batching.batch_size):
        number, rows = share[start] // batching.batch_size, slice(start, start + batching.batch_size)
        origins[number] = Origins(names[rows], items[rows] if has_indices else None)
        numbers.append(number)
        batches.append(fetcher.named_batch(items[rows], (*place[:-1], place[-1] + start), origins[number]))
    if not share:
        batches.append(fetcher.batch(items, place))
    return LoadedBatch(Passes(numbers, batches), not share, state, to_compare, origins=origins)


@dataclasses.dataclass
class _Reader(IterableDataset):
    """A reader both takes and fetches, in whichever process iterates it. A stream's items cannot be sent ahead."""

    source: SharedSource
    batching: Batching
    epoch: int
    after: Position | None
    is_mid_epoch: bool

    def __iter__(self) -> Iterator[LoadedBatch]:
        self.source.seek(self.epoch, self.after, self.is_mid_epoch)
        for request in _requests(self.source, self.batching):
            loaded = _load(self.source.fetcher, request)
            yield loaded._replace(is_after_other_samples=True) if self.source.gave_other_samples else loaded


class SharedLoader(BatchLoader):
    """This loader serves all data but `Shards`: a dataset with indices, a sampler, a stream or a mixture."""

    def __init__(self, dataset: Any, batching: Batching, source: SharedSource) -> None:
        super().__init__(dataset, batching)
        self.source = self._opened = source  # The second is the copy that was last read.
        self.kind, self.unit = source.kind, source.unit
        if not isinstance(source, MixtureSource):  # Lightning would warn about an iterable dataset with a length.
            self.dataset = dataset
        if isinstance(source, SampledSource):
            self.may_misstate_length = not (batching.steps_per_epoch or all(map(is_trusted, source.passes.parts)))
        elif isinstance(source, StreamSource):
            self.may_misstate_length = not (batching.steps_per_epoch or holds_iterator(dataset))

    @property
    def sample_count(self) -> int | None:
        return self.source.length()

    @property
    def batch_size(self) -> int | None:
        if isinstance(self.source, SampledSource) and self.source.passes.gives_batches:
            return None
        return super().batch_size

    def check_for_training(self) -> None:
        if sized_len(self) == 0 and not self.source.reads_when_taking:
            setting = "global_batch_size" if self.batching.global_batch_size else "batch_size"
            raise ValueError(
                f"train: its {self.sample_count} samples do not fill one batch of {self.global_size}, and drop_last "
                f"would drop them all. Lower {setting}, or set drop_last=False."
            )
        fetcher = getattr(self.source, "fetcher", None)
        if isinstance(fetcher, IndexFetcher) and fetcher.forgoes_batches:
            messages.info(
                "train: samples are fetched one by one, so that each has its own seed. If they draw no random numbers, "
                "DataModule(seed_samples=False) fetches a batch at once, which is faster."
            )

    def changes_since(self, position: Position) -> list[str]:
        if isinstance(self.source, SampledSource):  # A sampler of another length draws another order.
            self.seeks_by_sample = position["sample_count"] == self.sample_count
        return super().changes_since(position)

    def read_alone(self, items: Any, row: int) -> Any:
        fetcher = self._opened.fetcher
        return self.batching.collate(fetcher.samples([fetcher.one_by_one(items)[row]]), (0,))

    def _batches_behind_at_new_size(self, position: Position) -> int:
        left = self.source.left_after(position)
        if left is not None:
            return len(self) - self.batching.batches_in(left)
        scaled = position["batches"] * position["global_size"] // self.global_size
        return scaled if self.sample_count is None else min(scaled, len(self) - 1)

    def _seeds_generators(self) -> bool:
        return (
            self.source.batching.seed_samples if isinstance(self.source, StreamSource) else self.batching.seed_samples
        )

    def _batches_per_epoch(self) -> int | None:
        return len(self) if isinstance(self.source, MixtureSource) else super()._batches_per_epoch()

    def _can_stay_open(self) -> bool:
        return self.source.reads_when_taking and bool(self.batching.steps_per_epoch)

    def _is_unchanged(self, kept: OpenBatches) -> bool:
        reads_the_original = isinstance(self.source, StreamSource) and not self.num_workers
        return reads_the_original or super()._is_unchanged(kept)

    def _open(self, epoch: int, after: Position | None, is_mid_epoch: bool, count: int | None) -> Iterator[LoadedBatch]:
        # Each reading has its own source, because a hook may iterate this loader in the middle of an epoch.
        source, batching = copy.copy(self.source), self.batching
        place = (epoch, after["batches"] if after and is_mid_epoch else 0)
        if source.reads_when_taking:
            return read_in_one_worker(_Reader(source, batching, epoch, after, is_mid_epoch), batching, place)
        source.seek(epoch, after, is_mid_epoch)
        self._opened = source
        requests = itertools.islice(_requests(source, batching), count)
        return map_in_workers(functools.partial(_load, source.fetcher), requests, batching, place)
