"""Every pass starts from the same buffers, and those that the update's first pass leaves are kept."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn

from fulmen._support.compare import digest, is_large
from fulmen._support.ranks import Ranks
from fulmen.engine.forward.snapshot import Snapshot, layers_of

T = TypeVar("T")
_OF_SPECTRAL_NORMS = ("_u", "_v", "weight_u", "weight_v")


class PassBuffers:
    """`PassBuffers` sets a network's buffers around each pass.

    Numbers that are attributes of a layer count as buffers.
    """

    def __init__(self, network: nn.Module, ranks: Ranks, passes: int, *, keeps_changes: bool = True) -> None:
        """An update has this many `passes` over all ranks. With `keeps_changes=False`, no pass's changes stay."""
        self.network, self.ranks = network, ranks
        self._start, self._first = (
            Snapshot(network, with_callbacks=False, spares_constants=True, with_numbers=True) for _ in range(2)
        )
        self._keeps_changes, self._is_watching = keeps_changes, keeps_changes and passes > 1
        self._layers = dict(layers_of(network, with_callbacks=False))
        self._updates = 0
        self._suspects: set[str] = set()  # What a watched pass has changed.
        self._reported: set[str] = set()
        self._has_samples = False
        self.is_shared = True  # Whether all ranks have the same buffers.

    def around(self, passes: Sequence[T], *, has_samples: bool) -> Iterator[T]:
        """Yield this rank's passes, and set the buffers before each one and after the last."""
        self._updates += 1
        has_samples = has_samples and self._keeps_changes
        is_watched = self._is_watching and self._updates.bit_count() == 1  # At 1, 2, 4, ...: comparing waits.
        versions = self._versions() if is_watched else {}
        self._start.take()
        yield from passes[:1]
        if is_watched:
            self._suspects = self._changes_since(versions)
        if len(passes) > 1:
            self._first.take()
            for one in passes[1:]:
                self._start.restore()
                yield one
        if not has_samples:
            self._start.restore()
        elif len(passes) > 1:
            self._first.restore()
        self._has_samples = has_samples
        self.is_shared = self.ranks.size == 1 or not self._keeps_changes

    def broadcast(self) -> None:
        """Copy the buffers from the lowest rank that had data. All ranks must call this."""
        if self.is_shared:
            return
        self.is_shared = True
        tensors, numbers = self._start.writable(), move_data_to_device(self._start.changed_numbers(), "cpu")
        layout = digest(repr([(name, *tensor.shape) for name, tensor in tensors.items()]))
        everyone = self.ranks.exchange((self._has_samples, layout, numbers))
        have_samples, layouts, all_numbers = zip(*everyone, strict=True)
        source = have_samples.index(max(have_samples))
        device = next(self.network.parameters(), torch.empty(0)).device
        if len(set(layouts)) == 1:
            self.ranks.copy_together(list(tensors.values()), source)
        else:  # One of them is a cache, which has grown with a rank's samples.
            theirs = self.ranks.broadcast(move_data_to_device(self._start.live(), "cpu"), source)
            self._start.write(move_data_to_device(theirs, device))
        self._start.restore_numbers(move_data_to_device(all_numbers[source], device))

    def _versions(self) -> dict[str, int]:
        return {name: parameter._version for name, parameter in self.network.named_parameters()}

    def has_suspects(self, *, is_new_run: bool) -> bool:
        """Say whether forward may make changes that nobody has looked into. All ranks must call this."""
        if self._is_watching and is_new_run:  # A layer may initialize itself, and never change again.
            return True
        if not self._is_watching or self._updates.bit_count() > 1:
            return False
        new = set().union(*self.ranks.exchange(self._suspects)) - self._reported
        self._reported |= new
        return bool(new)

    @contextlib.contextmanager
    def noting_changes(self) -> Iterator[dict[str, Any]]:
        """Yield a dict, which afterwards has the new values of what was changed inside, but for harmless buffers."""
        changed, versions = dict[str, Any](), self._versions()
        small = {
            name: one for name, one in self.network.named_parameters() if type(one.data) is Tensor and not is_large(one)
        }
        before = {name: digest(one) for name, one in small.items()}  # A write through `.data` leaves the version.
        self._start.take()
        yield changed
        changed |= {name: one for name, one in small.items() if digest(one) != before[name]}
        live = self._start.live() | self._start.changed_numbers() | dict(self.network.named_parameters())
        changed |= {name: live.get(name) for name in self._changes_since(versions)}

    def _changes_since(self, versions: dict[str, int]) -> set[str]:
        changed = [*self._start.changed(), *self._start.changed_numbers()]
        layers_with_cache = {name.rpartition(".")[0] for name in changed if self._is_cache(name)}
        layers_with_cache.discard("")  # A layer's other changes go with its cache, but the root's do not.
        elsewhere = [name for name in changed if name.rpartition(".")[0] not in layers_with_cache]
        parameters = {name for name, now in self._versions().items() if now != versions.get(name, now)}
        return parameters | {name for name in elsewhere if not self._is_harmless(name)}

    def _is_cache(self, name: str) -> bool:
        """Say whether a buffer is no part of the state dict, and changes its shape."""
        path, _, key = name.rpartition(".")
        return key in self._layers[path]._non_persistent_buffers_set and self._start.is_resized(name)

    def _is_harmless(self, name: str) -> bool:
        """Say whether a buffer is a cache, a norm layer's statistics, or a vector of a spectral norm."""
        return is_statistic(self._layers[name.rpartition(".")[0]], name) or self._is_cache(name)


def is_statistic(layer: nn.Module, name: str) -> bool:
    """Say whether a buffer is a norm layer's running statistic or a vector of a spectral norm. Any one will do."""
    key = name.rpartition(".")[2]
    is_norm = any("Norm" in kind.__name__ for kind in type(layer).__mro__)
    return (is_norm and ("running" in key or key == "num_batches_tracked")) or key in _OF_SPECTRAL_NORMS
