"""`as_loader` makes any loader resumable. Its randomness follows from the epoch and the batch, so it can be rerun."""

import collections
import contextlib
import copy
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from lightning.fabric.utilities.data import sized_len
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, DistributedSampler

from fulmen._support import lightning, messages, rng, values
from fulmen.data.contents import GENERATORS, generators_in
from fulmen.data.datasets import can_seek, sample_at
from fulmen.data.fingerprints import fingerprint, warn_of_unrepeatable
from fulmen.data.lengths import has_exact_length, holds_iterator, is_stream
from fulmen.data.loader import LoadedBatch, Loader, Position, is_same_position
from fulmen.data.origins import DrawnIndices, Origins, note_unreadable
from fulmen.data.own_generators import OwnGenerators, loaders_to_seed, seeding_workers

_END = object()
_NO_CONTEXT = contextlib.nullcontext()


def as_loader(combined: CombinedLoader, *, seed: int, rank: int, replicas: int, first_epoch: int = 0) -> Loader:
    """Return a `Loader` for the training data that Lightning has set up. One of `DataModule`'s is returned as it is.

    Example:
        loader = as_loader(CombinedLoader(DataLoader(dataset, 32, shuffle=True)), seed=0, rank=0, replicas=1)
    """
    if isinstance(combined.iterables, Loader):
        return combined.iterables
    return ReplayedLoader(combined, seed, rank, replicas, first_epoch)


@functools.lru_cache(maxsize=1)
def _seed_of_epoch(seed: int, rank: int, epoch: int) -> int:
    return rng.derive_seed(seed, rank, epoch) >> 1  # That leaves room to add a batch's index.


class ReplayedLoader(Loader):
    """`ReplayedLoader` resumes the user's own loaders.

    One with `state_dict` seeks by that; others read the epoch's earlier batches again.
    """

    def __init__(self, combined: CombinedLoader, seed: int, rank: int, replicas: int, first_epoch: int) -> None:
        """`first_epoch` is the one in which the run first got these loaders."""
        self.parts: list[Any] = list(combined.flattened)  # The user's loaders.
        self._iterables, self._mode = combined.iterables, lightning.mode_of(combined)
        self._only = self.parts[0] if self.parts[0] is combined.iterables else None
        self._seed, self._rank, self._replicas = seed, rank, replicas
        self._is_stateful = can_seek(self._only)
        self._latest: Position | None = None  # Where the loaders are known to stand.
        self._first_epoch = first_epoch
        holders = [part for part in self.parts if not isinstance(part, Loader)]
        self._goes_on = any(map(holds_iterator, self.parts))  # It does not start again in each epoch.
        self.may_misstate_length = not (self._goes_on or all(map(has_exact_length, self.parts)))
        self.has_stream = any(is_stream(part) and not has_exact_length(part) for part in holders)
        self._to_seed: list[DataLoader[Any]] = []  # The loaders whose workers copy a generator of the user's.
        self._first: str | None = None  # The fingerprint of the epoch's first batch.
        self._counts: dict[int, int] = {}  # By epoch, the batches of a loader that goes on.
        given = rng.generators_of(*self.parts)
        # The data's own generators go on from one epoch to the next too.
        self._generators = [one for one in generators_in(*holders) if type(one) in GENERATORS and one not in given]
        self._epoch = self._orders_drawn = 0
        self._indices: DrawnIndices | None = None  # Those of the open loader, if its sampler can be watched.
        self._origins: Origins | None = None  # Those of the latest batch.
        for part in self.parts:
            for sampler in rng.samplers_of(part):
                if isinstance(sampler, DistributedSamplerWrapper):
                    vars(sampler.dataset)["reset"] = functools.partial(self._draw_shared_order, sampler.dataset)

    @property
    def global_size(self) -> int:
        return (getattr(self._only, "batch_size", None) or 0) * self._replicas

    @property
    def sample_count(self) -> int | None:
        return sized_len(getattr(self._only, "dataset", None))

    def __len__(self) -> int:
        try:
            lengths = [len(part) for part in self.parts]
        except NotImplementedError as error:
            raise TypeError("A loader has no length.") from error
        return min(lengths) if self._mode == "min_size" else max(lengths)

    def start(self) -> Position:
        """Return the position of a rank that has not had a batch."""
        return {"batches": 0, "global_size": self.global_size, "sample_count": self.sample_count, "loader": None}

    def unshared_parts(self) -> list[int]:
        """List the loaders in `parts` that neither a `DistributedSampler` nor `DataModule` shares among the ranks."""
        return [
            number
            for number, part in enumerate(self.parts)
            if not (
                isinstance(part, Loader) or any(isinstance(one, DistributedSampler) for one in rng.samplers_of(part))
            )
        ]

    def by_part(self, batch: Any) -> list[Any]:
        """Split a batch into what each loader in `parts` has given."""

        def split(loaders: Any, data: Any) -> list[Any]:
            if any(loaders is part for part in self.parts):
                return [data]
            keys = loaders.keys() if isinstance(loaders, Mapping) else range(len(loaders))
            return [one for key in keys for one in split(loaders[key], data[key])]

        return split(self._iterables, batch)

    def set_epoch(self, epoch: int) -> None:
        """Call `set_epoch` on every loader, dataset and sampler that has it. Lightning tells only samplers."""
        self._epoch = epoch
        for part in self.parts:
            if isinstance(part, Loader):
                continue
            for holder in (part, getattr(part, "dataset", None), *rng.samplers_of(part)):
                if callable(set_epoch := getattr(holder, "set_epoch", None)):
                    set_epoch(epoch)

    def batches_behind(self, position: Position) -> int:
        before, now = position["global_size"], self.global_size
        if before and now and before != now:
            return max(1, position["batches"] * before // now)
        return position["batches"]

    def read(self, epoch: int, after: Position | None, *, is_mid_epoch: bool) -> Iterator[LoadedBatch]:
        done = self.batches_behind(after) if after and is_mid_epoch else 0
        self._epoch = epoch
        if self._is_stateful:
            self._load_state(after, is_mid_epoch)
        elif after is not None and after is not self._latest:
            self._catch_up(after, is_mid_epoch)
        self.set_epoch(epoch)  # This comes second, because a loader's state may hold another epoch.
        earlier = {"earlier_counts": dict(self._counts), "generators_at_start": self._generator_states()}
        batches = self._go_on(done) if self._is_stateful else self._replay_from(done, after)
        sizes = {"global_size": self.global_size, "sample_count": self.sample_count}
        for number, data in enumerate(batches, done + 1):
            state = copy.deepcopy(self.parts[0].state_dict()) if self._is_stateful else None
            self._latest = {"batches": number, **sizes, "loader": state, "first": self._first}
            if self._goes_on or self._generators:
                self._counts[epoch] = number
                self._latest |= {**earlier, "epoch": epoch, "generators": self._generator_states()}
            origins = self._origins or self._positions_of(number - 1)
            yield LoadedBatch(data, False, self._latest, origins={None: origins} if origins else None)

    def _positions_of(self, index: int) -> Origins | None:
        """Name the samples of a stream's batch by their positions, if one reader has given all of them in turn."""
        loader = self._only
        if not (isinstance(loader, DataLoader) and self.has_stream and self._replicas == 1 and loader.num_workers <= 1):
            return None
        size = loader.batch_size or 1
        return Origins(range(index * size, (index + 1) * size))

    def read_alone(self, items: Any, row: int) -> Any:
        dataset = self.parts[0].dataset
        with OwnGenerators(dataset).set_aside():
            return self.parts[0].collate_fn([sample_at(dataset, items[row])])

    def close(self) -> None:
        self._end_workers()
        for part in self.parts:
            if isinstance(part, Loader):
                part.close()

    def _generator_states(self) -> list[Any]:
        return [values.to_saved(generator) for generator in self._generators]

    def _catch_up(self, after: Position, is_mid_epoch: bool) -> None:
        """Bring what lasts from one epoch to the next to where it stood when this epoch began."""
        if "epoch" not in after:
            return
        self._counts = after["earlier_counts"] | ({} if is_mid_epoch else {after["epoch"]: after["batches"]})
        if self._goes_on and (counts := {e: count for e, count in self._counts.items() if e >= self._first_epoch}):
            messages.info(
                f"The loader goes on from one epoch to the next, so {sum(counts.values())} earlier batches are read "
                "again. One with state_dict and load_state_dict would not need that."
            )
            for epoch, count in counts.items():
                self.set_epoch(epoch)
                collections.deque(itertools.islice(self._replay(), count), maxlen=0)
        states = after["generators_at_start" if is_mid_epoch else "generators"]
        if len(states) == len(self._generators) and (is_mid_epoch or after["epoch"] >= self._first_epoch):
            for generator, state in zip(self._generators, states, strict=True):
                values.from_saved(state, generator, torch.device("cpu"))

    def _replay_from(self, done: int, after: Position | None) -> Iterator[Any]:
        """Give the epoch's batches after the first `done`, and say so if those are not what they were before."""
        batches = self._replay()
        if not (self.may_misstate_length or self._goes_on):  # Its order is torch's, and follows from the seed.
            return itertools.islice(batches, done, None)
        head = list(itertools.islice(batches, 1))
        setting = f"{self._replicas} {self.global_size} {self.sample_count}: "
        self._first, before = setting + fingerprint(head), after.get("first") if after and done else None
        if before and before.startswith(setting) and before != self._first:
            warn_of_unrepeatable()
        return itertools.islice(itertools.chain(iter(head), batches), done, None)

    def _replay(self) -> Iterator[Any]:
        """Give the whole epoch. The user's generators are seeded for it, and have their own states between batches."""
        generators = list(rng.generators_of(*self.parts))
        seeds = [rng.derive_seed(generator.initial_seed(), self._epoch) for generator in generators]
        states = [torch.Generator().manual_seed(seed).get_state() for seed in seeds]
        with rng.in_states(generators, states):
            batches = self._open()
        for index in itertools.count():
            with rng.in_states(generators, states) if generators else _NO_CONTEXT:
                data = self._next(batches, index)
            if data is _END:
                return
            yield data

    def _load_state(self, after: Position | None, is_mid_epoch: bool) -> None:
        """Put a stateful loader where the position says, unless it stands there."""
        if after is None or after.get("loader") is None or is_same_position(after, self._latest):
            return
        if not is_mid_epoch and after["sample_count"] != self.sample_count:  # The state belongs to other data.
            return
        self.parts[0].load_state_dict(copy.deepcopy(after["loader"]))
        if is_mid_epoch and getattr(self._only, "num_workers", 0) > 0:
            messages.info(
                f"The state of {type(self._only).__name__} lacks its workers' random generators, so any random "
                "augmentation differs for the rest of this epoch. With fulmen.DataModule it would not."
            )
        if not is_mid_epoch:
            self._open()  # Some loaders apply a state to their next pass, and the epoch's is to be a new one.

    def _go_on(self, done: int) -> Iterator[Any]:
        """Give a stateful loader's batches from where it stands, which is after `done` of the epoch's."""
        batches = self._open()
        for index in itertools.count(done):
            data = self._next(batches, index)
            if data is _END and index == 0:  # It stood after the previous epoch's last batch.
                batches = self._open()
                data = self._next(batches, index)
            if data is _END:
                return
            yield data

    def _open(self) -> Iterator[Any]:
        self._end_workers()
        self._orders_drawn = 0
        self._to_seed = loaders_to_seed([part for part in self.parts if not isinstance(part, Loader)])
        rng.seed_host(self._epoch_seed())
        self._indices = DrawnIndices(self.parts[0]) if DrawnIndices.suits(self._only) else None
        with self._seeding_workers(), self._indices.standing_in() if self._indices is not None else _NO_CONTEXT:
            if self._only is not None:
                return iter(self._only)
            return (data for data, _, _ in CombinedLoader(self._iterables, self._mode))

    def _next(self, batches: Iterator[Any], index: int) -> Any:
        rng.seed_host(self._epoch_seed() + index + 1)
        try:
            # A loader may start its workers at any batch, as one that is cycled does.
            with self._seeding_workers() if self._to_seed else _NO_CONTEXT:
                data = next(batches, _END)
        except Exception as error:
            if self._indices is not None and (origins := self._indices.take()):
                note_unreadable(error, origins, lambda row: sample_at(self.parts[0].dataset, origins.names[row]))
            raise
        self._origins = None if self._indices is None else self._indices.take()
        return data

    def _seeding_workers(self) -> contextlib.AbstractContextManager[None]:
        return seeding_workers(self._to_seed, self._rank, rng.derive_seed(self._seed, "streams", self._epoch))

    def _epoch_seed(self) -> int:
        return _seed_of_epoch(self._seed, self._rank, self._epoch)

    def _end_workers(self) -> None:
        """End persistent workers. They would carry random state and an old dataset into the next epoch."""
        for part in self.parts:
            if isinstance(part, DataLoader) and part.persistent_workers:
                part._iterator = None

    def _draw_shared_order(self, indices: Any) -> None:
        """Draw a sampler's order alike on all ranks, because Lightning has each of them take a slice of it."""
        with rng.set_aside():
            rng.seed_host(rng.derive_seed(self._seed, "sampler", self._epoch, self._orders_drawn))
            self._orders_drawn += 1
            type(indices).reset(indices)
