"""How samples become this rank's batches. The same for a dataset and a stream."""

import contextlib
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from lightning.fabric.utilities.data import sized_len
from torch.utils.data import DataLoader, default_collate

from fulmen._support import messages, rng
from fulmen._support.ranks import Ranks
from fulmen.data.passes import Passes
from fulmen.data.resumable import ResumableLoader
from fulmen.data.worker_signals import outlast_signals

ADVICE = (
    "DataModule gives each rank its share, so ranks must hold the same data, or part of it is never seen. Leave out "
    "split_dataset_by_node and any other sharding, and seed whatever makes or splits the data."
)


@dataclass(frozen=True)
class Batching:
    batch_size: int
    seed: int
    shuffle: bool = False
    drop_last: bool = False
    collate_fn: Callable[[list[Any]], Any] | None = None
    seed_samples: bool = True
    steps_per_epoch: int | None = None
    num_workers: int = 0
    pin_memory: bool = False
    rank: int = 0
    replicas: int = 1
    is_training: bool = False
    global_batch_size: int | None = None
    pass_seed: int | None = None  # For forward's draws. None: no Module takes the passes, so they are joined.

    @property
    def global_size(self) -> int:
        return self.global_batch_size or self.batch_size * self.replicas

    @property
    def passes(self) -> int:
        """In a full batch, over all ranks. Without `global_batch_size` each rank has one."""
        return -(-self.global_size // self.batch_size)

    def batches_in(self, samples: int) -> int:
        return samples // self.global_size if self.drop_last else -(-samples // self.global_size)

    def share_of(self, count: int) -> range:
        """This rank's rows of a batch of `count` over all ranks. It may have none."""
        if not self.global_batch_size:
            return even_share(count, self.rank, self.replicas)
        own = even_share(self.passes, self.rank, self.replicas)
        return range(count)[own.start * self.batch_size : own.stop * self.batch_size]

    def batch_of(self, items: list[Any], share: range, make: Callable[[list[Any], int], Any]) -> Any:
        """This rank's batch, or its passes. `make` gets some of the `share`'s items, and how many came before them."""
        if not self.global_batch_size:
            return make(items, 0)
        if not share:
            return Passes([], [make(items, 0)])
        size, starts = self.batch_size, range(0, len(items), self.batch_size)
        batches = [make(items[start : start + size], start) for start in starts]
        return Passes([(share.start + start) // size for start in starts], batches)

    def collated(self, samples: list[Any], share: range, *place: Any) -> Any:
        """The last part of `place` is that of the share's first sample."""
        return self.batch_of(samples, share, lambda own, before: self.collate(own, *place[:-1], place[-1] + before))

    def seed_for(self, *place: object) -> None:
        if self.seed_samples:
            rng.seed_host(rng.derive_seed(self.seed, *place))

    def collate(self, samples: list[Any], *place: object) -> Any:
        self.seed_for("collate", *place)
        try:
            return (self.collate_fn or default_collate)(samples)
        except Exception as error:
            if self.collate_fn is None and len(forms := list(dict.fromkeys(map(_form, samples)))) > 1:
                error.add_note(
                    f"One sample of a batch is {forms[0]}, and another {forms[1]}. Make the dataset, or all sources "
                    "of a Mixture, give samples of one form, or give DataModule a collate_fn that pads or joins them."
                )
            raise


def _form(sample: Any) -> str:
    if isinstance(sample, Mapping):
        return "{" + ", ".join(f"{key}: {_form(value)}" for key, value in sample.items()) + "}"
    if isinstance(sample, tuple):
        return f"({', '.join(map(_form, sample))})"
    shape = [len(sample)] if isinstance(sample, list) else list(getattr(sample, "shape", ()))
    return f"{type(sample).__name__}{shape or ''}"


def even_share(count: int, rank: int, ranks: int) -> range:
    """Earlier ranks get what is left over."""
    least, extra = divmod(count, ranks)
    start = rank * least + min(rank, extra)
    return range(start, start + least + (rank < extra))


@dataclass(frozen=True)
class ReadyBatch:
    """The `collate_fn` of batches of one item, which is a batch already."""

    convert: Callable[[Any], Any]

    def __call__(self, items: list[Any]) -> Any:
        return self.convert(items[0])


class LoadedBatch(NamedTuple):
    batch: Any
    is_filler: bool
    position: dict[str, Any]  # After this batch.
    digest: str | None = None  # Of a stream's first samples, for the ranks to compare.


class BatchLoader(ResumableLoader):
    """What `fulmen.DataModule` gives to Lightning."""

    seeks_by_sample = True
    kind = "indexed data"  # Loaders of one kind understand each other's positions.

    def __init__(self, dataset: Any, batching: Batching, current_epoch: Callable[[], int]) -> None:
        self.dataset = dataset
        self.batching = batching
        self.global_size = batching.global_size
        self.sample_count = sized_len(dataset)
        self.current_epoch = current_epoch
        self._randomness = rng.HostApart() if batching.seed_samples else contextlib.nullcontext()
        self.positions: deque[tuple[int, dict[str, Any]]] = deque(maxlen=2)  # Lightning reads one ahead at most.
        self.awaits_position: Callable[[], bool] = bool  # Lightning reads ahead before a resumed run has sought.
        self._sought: tuple[int, dict[str, Any] | None] | None = None
        self._endless: Iterator[LoadedBatch] | None = None  # If it runs on from one epoch into the next.

    @property
    def batch_size(self) -> int | None:
        return None if isinstance(self.batching.collate_fn, ReadyBatch) else self.batching.batch_size

    @property
    def num_workers(self) -> int:
        return self.batching.num_workers

    def _open(self, epoch: int, after: dict[str, Any] | None, is_mid_epoch: bool) -> Iterator[LoadedBatch]:
        """The batches from a position on; or, without one, from the epoch's start."""
        raise NotImplementedError

    def _batches_behind(self, position: dict[str, Any]) -> int:
        raise NotImplementedError

    def _batches_per_epoch(self) -> int | None:
        """None: until the data ends."""
        return self.batching.steps_per_epoch

    def _adapted(self, position: dict[str, Any]) -> dict[str, Any]:
        """A checkpoint's position, for data that may have changed since."""
        return position

    def __iter__(self) -> Iterator[Any]:
        sought, self._sought = self._sought, None
        if sought is None and self.awaits_position():
            return
        index, after = sought or (0, self.positions[-1][1] if self.positions else None)
        self.first_filler, last, epoch = math.inf, self._batches_per_epoch(), self.current_epoch()
        with self._randomness:
            source = self._endless or self._open(epoch, after, is_mid_epoch=index > 0)
        while index != last:
            with self._randomness:
                loaded = next(source, None)
            if loaded is None:
                return
            if loaded.digest and len(set(Ranks.joined().exchange(loaded.digest))) > 1:
                messages.warn_once(f"A stream gives each rank other samples. {ADVICE}", topic=ADVICE)
            if loaded.is_filler:
                self.first_filler = min(index, self.first_filler)
            index += 1
            self.positions.append((index, loaded.position))
            yield self._finished(loaded.batch, epoch, index) if self.batching.global_batch_size else loaded.batch

    def _finished(self, passes: Passes, *place: int) -> Any:
        batching = self.batching
        if batching.pass_seed is None:
            return passes.joined()
        most = len(even_share(batching.passes, 0, batching.replicas))
        return passes._replace(most=most, seed=rng.derive_seed(batching.pass_seed, *place))

    def position_after(self, batches_done: int) -> dict[str, Any]:
        position = dict(self.positions).get(batches_done, self.positions[-1][1])
        sizes = {"batches": batches_done, "global_size": self.global_size, "sample_count": self.sample_count}
        return {"kind": self.kind, **position, **sizes}

    def seek(self, position: dict[str, Any], *, is_mid_epoch: bool) -> int:
        done, self._endless = position["batches"] if is_mid_epoch else 0, None
        if (kind := _kind_of(position)) != self.kind:
            messages.warn_once(f"The run had {kind} and now has {self.kind}, so its data starts from the beginning.")
            self._sought = (done, None)
            self.positions.append((done, {**position, "kind": kind}))
            return done
        position = self._adapted(position)
        is_changed = (position["global_size"], position["sample_count"]) != (self.global_size, self.sample_count)
        if is_mid_epoch and is_changed and not self.batching.steps_per_epoch:
            done = max(1, self._batches_behind(position))
        self._sought = (done, position)
        self.positions.append((done if is_mid_epoch else position["batches"], position))
        return done

    def close(self) -> None:
        self._endless = None

    def _in_one_worker(self, reader: Iterable[LoadedBatch]) -> Iterator[LoadedBatch]:
        """Or here, if there are no workers."""
        workers = min(1, self.num_workers)
        return iter(self._in_workers(reader, workers) if workers or self.batching.pin_memory else reader)

    def _in_workers(self, source: Any, workers: int, sampler: Iterable[Any] | None = None) -> DataLoader:
        """`source` gives whole batches. Its own generator keeps the loader from drawing on training's."""
        return DataLoader(
            source,
            batch_size=None,
            sampler=sampler,
            collate_fn=_unchanged,
            num_workers=workers,
            persistent_workers=workers > 0 and sampler is not None,
            pin_memory=self.batching.pin_memory,
            worker_init_fn=outlast_signals,
            generator=torch.Generator().manual_seed(rng.derive_seed(self.batching.seed, self.batching.rank)),
        )


def _kind_of(position: dict[str, Any]) -> str:
    """Format 1 does not say."""
    unsaid = "a stream" if "state" in position else "a loader" if "loader" in position else BatchLoader.kind
    return position.get("kind", unsaid)


def _unchanged(loaded: Any) -> Any:
    return loaded
