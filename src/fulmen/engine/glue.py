# ruff: noqa
# type: ignore
"""Throwaway: the old engine on the new loaders."""
import math
from collections import deque

from lightning.pytorch.utilities import CombinedLoader
from fulmen._support import rng
from fulmen.data.batch_loader import BatchLoader
from fulmen.data.loader import Loader
from fulmen.data.passes import Passes
from fulmen.data.replayed import as_loader

ResumableLoader = Loader
Loader.first_filler = math.inf
SEED, AWAITS = [0], [False]
Passes.seed = property(lambda self: SEED[0])
direct = BatchLoader.__iter__


def store(self):
    holder = self.bookmark if isinstance(self, BatchLoader) else self
    return vars(holder).setdefault("_positions", deque(maxlen=2))


def old_iter(self, inner, epoch):
    sought = vars(self).pop("_sought", None)
    if sought is None and AWAITS[0]:
        return
    positions = store(self)
    index, after = sought or (0, positions[-1][1] if positions else None)
    self.first_filler, epoch = math.inf, epoch()
    batches = inner.read(epoch, after, is_mid_epoch=index > 0)
    apart = rng.HostApart() if inner is self else __import__("contextlib").nullcontext()
    while True:
        with apart:
            loaded = next(batches, None)
        if loaded is None:
            return
        if loaded.is_filler:
            self.first_filler = min(index, self.first_filler)
        index += 1
        positions.append((index, loaded.position))
        SEED[0] = rng.derive_seed(epoch, index)
        yield loaded.data


def batch_iter(self):
    if self.batching.is_training and self.has_module and self.has_module():
        return old_iter(self, self, self.current_epoch)
    return direct(self)


def position_after(self, done):
    return dict(store(self)).get(done, store(self)[-1][1])


def seek(self, position, *, is_mid_epoch):
    if "kind" not in position and "loader" not in position:
        position = {**position, "kind": "a stream" if "state" in position else "indexed data"}
    done = self.batches_behind(position) if is_mid_epoch else 0
    self._sought = (done, position)
    store(self).append((done if is_mid_epoch else position["batches"], position))
    return done


BatchLoader.__iter__, Loader.position_after, Loader.seek = batch_iter, position_after, seek


class ReplayedLoader(Loader):
    def __init__(self, loader, seed, rank, replicas, epoch):
        combined = loader if isinstance(loader, CombinedLoader) else CombinedLoader(loader)
        self.inner, self.epoch, self.loader = as_loader(combined, seed=seed, rank=rank, replicas=replicas), epoch, combined.iterables
        self.parts = self.inner.parts

    global_size = property(lambda self: self.inner.global_size)
    sample_count = property(lambda self: self.inner.sample_count)
    def __getattr__(self, name): return getattr(object.__getattribute__(self, "loader"), name)
    def __getitem__(self, key): return self.loader[key]
    def read(self): ...
    def batches_behind(self, position): return self.inner.batches_behind(position)
    def __len__(self): return len(self.inner)
    def close(self): self.inner.close()
    def __iter__(self): return old_iter(self, self.inner, self.epoch)
    def state_dict(self): return {}
    def load_state_dict(self, state): ...
