"""How samples become this rank's batches. The same for a dataset and a stream."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from lightning.fabric.utilities.data import sized_len
from torch.utils.data import DataLoader, default_collate

from fulmen._support import messages, rng
from fulmen._support.ranks import Ranks
from fulmen.data.agreement import ADVICE
from fulmen.data.resumable import ResumableLoader
from fulmen.data.worker_signals import outlast_signals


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

    @property
    def global_size(self) -> int:
        return self.batch_size * self.replicas

    def batches_in(self, samples: int) -> int:
        return samples // self.global_size if self.drop_last else -(-samples // self.global_size)

    def share_of(self, count: int) -> range:
        """This rank's rows of a batch of `count` over all ranks. Empty only in a last batch."""
        least, extra = divmod(count, self.replicas)
        start = self.rank * least + min(self.rank, extra)
        return range(start, start + least + (self.rank < extra))

    def seed_for(self, *place: object) -> None:
        if self.seed_samples:
            rng.seed_host(rng.derive_seed(self.seed, *place))

    def collate(self, samples: list[Any], *place: object) -> Any:
        self.seed_for("collate", *place)
        return (self.collate_fn or default_collate)(samples)


class LoadedBatch(NamedTuple):
    batch: Any
    is_filler: bool
    position: dict[str, Any]  # After this batch.
    digest: str | None = None  # Of a stream's first samples, for the ranks to compare.


class BatchLoader(ResumableLoader):
    """What `fulmen.DataModule` gives to Lightning."""

    seeks_by_sample = True

    def __init__(self, dataset: Any, batching: Batching, current_epoch: Callable[[], int]) -> None:
        self.dataset = dataset
        self.batching = batching
        self.global_size = batching.global_size
        self.sample_count = sized_len(dataset)
        self.current_epoch = current_epoch
        self._randomness = rng.HostApart() if batching.seed_samples else contextlib.nullcontext()
        self.positions: deque[tuple[int, dict[str, Any]]] = deque(maxlen=2)  # Lightning reads one ahead at most.
        self._sought: tuple[int, dict[str, Any]] | None = None

    @property
    def batch_size(self) -> int:
        return self.batching.batch_size

    @property
    def num_workers(self) -> int:
        return self.batching.num_workers

    def _open(self, epoch: int, after: dict[str, Any] | None, is_mid_epoch: bool) -> Iterator[LoadedBatch]:
        """The batches from a position on; or, without one, from the epoch's start."""
        raise NotImplementedError

    def _batches_behind(self, position: dict[str, Any]) -> int:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        sought, self._sought = self._sought, None
        index, after = sought or (0, self.positions[-1][1] if self.positions else None)
        self.filler_index = None
        with self._randomness:
            source = self._open(self.current_epoch(), after, is_mid_epoch=index > 0)
        while index != self.batching.steps_per_epoch:
            with self._randomness:
                loaded = next(source, None)
            if loaded is None:
                return
            if loaded.digest and len(set(Ranks.joined().exchange(loaded.digest))) > 1:
                messages.warn_once(f"A stream gives each rank other samples. {ADVICE}", topic=ADVICE)
            if loaded.is_filler:
                self.filler_index = index
            index += 1
            self.positions.append((index, loaded.position))
            yield loaded.batch

    def position_after(self, batches_done: int) -> dict[str, Any]:
        position = dict(self.positions).get(batches_done, self.positions[-1][1])
        return {**position, "batches": batches_done, "global_size": self.global_size, "sample_count": self.sample_count}

    def seek(self, position: dict[str, Any], *, is_mid_epoch: bool) -> int:
        done = position["batches"] if is_mid_epoch else 0
        is_changed = (position["global_size"], position["sample_count"]) != (self.global_size, self.sample_count)
        if is_mid_epoch and is_changed and not self.batching.steps_per_epoch:
            done = max(1, self._batches_behind(position))
        self._sought = (done, position)
        self.positions.append((done if is_mid_epoch else position["batches"], position))
        return done

    def _in_workers(self, source: Any, workers: int, sampler: Iterable[Any] | None = None) -> DataLoader:
        """`source` gives whole batches. Its own generator keeps the loader from drawing on training's."""
        return DataLoader(
            source,
            batch_size=None,
            sampler=sampler,
            collate_fn=_unchanged,
            num_workers=workers,
            persistent_workers=sampler is not None,
            pin_memory=self.batching.pin_memory,
            worker_init_fn=outlast_signals,
            generator=torch.Generator().manual_seed(rng.derive_seed(self.batching.seed, self.batching.rank)),
        )


def _unchanged(loaded: Any) -> Any:
    return loaded
