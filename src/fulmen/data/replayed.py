"""Any loader made resumable: its randomness follows from the epoch and the batch, so it can be read again."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

from lightning.fabric.utilities.data import sized_len
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper

from fulmen._support import messages, rng
from fulmen.data.combined import JoinedLoaders
from fulmen.data.datasets import can_seek
from fulmen.data.resumable import ResumableLoader

_END = object()


class ReplayedLoader(ResumableLoader):
    """A loader with `state_dict` seeks by that. Any other reads the epoch's earlier batches and drops them."""

    def __init__(self, loader: Any, seed: int, rank: int, replicas: int, current_epoch: Callable[[], int]) -> None:
        self.loader = loader
        self.parts = loader.loaders if isinstance(loader, JoinedLoaders) else [loader]
        self._seed = (seed, rank)
        self.global_size = (getattr(loader, "batch_size", None) or 0) * replicas
        self.sample_count = sized_len(getattr(loader, "dataset", None))
        self._current_epoch = current_epoch
        self._is_stateful = can_seek(loader)
        self._is_read_ahead = sized_len(loader) is None
        self._state_before: tuple[int, Any] = (-1, None)  # Before the latest batch, if Lightning reads ahead.
        self._start = 0
        self._used_up = 0  # Batches that a one-shot iterator will not give again.
        self._generators = {generator: generator.initial_seed() for generator in rng.generators_of(*self.parts)}
        self._unshared_epoch: int | None = None
        for sampler in (sampler for part in self.parts for sampler in rng.samplers_of(part)):
            if isinstance(sampler, DistributedSamplerWrapper):
                sampler.dataset.reset = functools.partial(self._draw_shared_order, sampler.dataset)  # type: ignore[attr-defined]

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "loader"), name)

    def __len__(self) -> int:
        return len(self.loader)

    def __getitem__(self, key: Any) -> Any:
        return self.loader[key]

    def _draw_shared_order(self, indices: Any) -> None:
        """Lightning has each rank slice the whole order of the user's sampler, so all must draw the same one."""
        epoch = self._current_epoch()
        with contextlib.nullcontext() if epoch == self._unshared_epoch else rng.set_aside():
            if epoch != self._unshared_epoch:
                rng.seed_host(rng.derive_seed(self._seed[0], "sampler", epoch, self._draws))
            self._draws += 1
            type(indices).reset(indices)

    def __iter__(self) -> Iterator[Any]:
        epoch, start, self._start = self._current_epoch(), self._start, 0
        index = start if self._is_stateful else min(start, self._used_up)
        source, may_retry = self._open(epoch), self._is_stateful and not start
        seed = self._seed_of(epoch)
        while True:
            if self._is_stateful and self._is_read_ahead:
                self._state_before = (index, copy.deepcopy(self.loader.state_dict()))
            # The step draws on from here. Setting its state aside would cost a small model's step a twentieth.
            rng.seed_host(seed + index + 1)
            batch = next(source, _END)
            if batch is _END and not may_retry:
                return
            may_retry = False
            if batch is _END:  # Its state was that of the previous epoch's last batch.
                source = self._open(epoch)
                continue
            index += 1
            self._used_up += source is self.loader
            if index > start:
                yield batch

    def _open(self, epoch: int) -> Iterator[Any]:
        for generator, seed in () if self._is_stateful else self._generators.items():
            generator.manual_seed(rng.derive_seed(seed, epoch))
        rng.seed_host(self._seed_of(epoch))
        self._draws = 0
        return iter(self.loader)

    def _seed_of(self, epoch: int) -> int:
        return rng.derive_seed(*self._seed, epoch) >> 1  # With room to add a batch's index.

    def close(self) -> None:
        """Give the user's generators their own seeds back."""
        for generator, seed in self._generators.items():
            generator.manual_seed(seed)

    def position_after(self, batches_done: int) -> dict[str, Any]:
        state = None
        if self._is_stateful:
            state = self._state_before[1] if self._state_before[0] == batches_done else self.loader.state_dict()
        return {
            "batches": batches_done,
            "global_size": self.global_size,
            "sample_count": self.sample_count,
            "loader": state,
            "shares_order": self._current_epoch() != self._unshared_epoch,
        }

    def seek(self, position: dict[str, Any], *, is_mid_epoch: bool) -> int:
        self._start = position["batches"] if is_mid_epoch else 0
        if is_mid_epoch and not position.get("shares_order"):  # Begun at format 1, and ends in that order.
            self._unshared_epoch = self._current_epoch()
        if position["global_size"] and self.global_size not in (0, position["global_size"]):
            self._start = self._start and max(1, self._start * position["global_size"] // self.global_size)
        if self._is_stateful and position.get("loader") is not None:
            self.loader.load_state_dict(position["loader"])
            if not is_mid_epoch:
                self._open(self._current_epoch())  # Some apply a state to their next pass, which is to be a new one.
        elif any(getattr(part, "persistent_workers", False) for part in self.parts):
            messages.warn(
                "Persistent workers keep random state that no checkpoint holds, so random augmentation will differ "
                "from an unbroken run's. fulmen.DataModule has no such limit."
            )
        return self._start
