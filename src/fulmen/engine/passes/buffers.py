"""Every pass starts from the same buffers, and those that the update's first pass leaves are kept."""

from collections.abc import Iterator

import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import nn

from fulmen._support import messages
from fulmen._support.compare import digest
from fulmen._support.names import listing
from fulmen._support.ranks import Ranks
from fulmen.checkpoint.weights import is_callback_owned
from fulmen.engine.forward.rollback import Rollback


class PassBuffers:
    """Numbers that are attributes of a layer count as buffers."""

    def __init__(self, network: nn.Module, ranks: Ranks, passes: int, *, keeps_changes: bool = True) -> None:
        """`passes`: of an update, over all ranks. Without `keeps_changes`, not even the first one's stay."""
        self.network, self.ranks = network, ranks
        self._start, self._first = (
            Rollback(network, layers=lambda name: not is_callback_owned(name), spares_constants=True, with_numbers=True)
            for _ in range(2)
        )
        self._keeps_changes, self._is_watching = keeps_changes, keeps_changes and passes > 1
        self._updates = 0
        self._has_samples = False
        self.is_shared = True

    def around(self, count: int, *, has_samples: bool) -> Iterator[int]:
        """Counts this rank's passes, and sets the buffers before each one and after the last."""
        self._updates, has_samples = self._updates + 1, has_samples and self._keeps_changes
        is_watched = self._is_watching and self._updates.bit_count() == 1  # Comparing waits for the device.
        versions = self._versions() if is_watched else {}
        self._start.remember()
        yield 0
        if is_watched:
            self._warn_of([name for name, now in self._versions().items() if now != versions.get(name, now)])
        if count > 1:
            self._first.remember()
            for number in range(1, count):
                self._start.restore()
                yield number
        if count > 1 or not has_samples:
            (self._first if has_samples else self._start).restore()
        self._has_samples, self.is_shared = has_samples, self.ranks.size == 1 or not self._keeps_changes

    def share(self) -> None:
        """Give all ranks those of the first one that had a pass. A collective."""
        was_shared, self.is_shared = self.is_shared, True
        if was_shared:
            return
        tensors, numbers = self._start.tensors(), move_data_to_device(self._start.changed_numbers(), "cpu")
        layout = digest(repr([(name, *tensor.shape) for name, tensor in tensors.items()]))
        have_samples, layouts, all_numbers = zip(
            *self.ranks.exchange((self._has_samples, layout, numbers)), strict=True
        )
        source, device = have_samples.index(max(have_samples)), next(self.network.parameters(), torch.empty(0)).device
        if len(set(layouts)) == 1:
            self.ranks.copy_together(list(tensors.values()), source)
        else:  # One is a cache, which has grown with a rank's samples.
            theirs = self.ranks.broadcast(move_data_to_device(self._start.live(), "cpu"), source)
            self._start.put(move_data_to_device(theirs, device))
        self._start.put_numbers(move_data_to_device(all_numbers[source], device))

    def _versions(self) -> dict[str, int]:
        return {name: parameter._version for name, parameter in self.network.named_parameters()}

    def _warn_of(self, parameters: list[str]) -> None:
        changed = [*self._start.changed(), *self._start.changed_numbers()]
        caches = {name.rpartition(".")[0] for name in changed if self._is_cache(name)}
        if names := [n for n in changed if n.rpartition(".")[0] not in caches - {""} and not self._is_harmless(n)]:
            messages.warn_once(
                f"global_batch_size: forward changes {listing(names)}. Every pass starts from the same values, and "
                "only the first one's change is kept. To have it see all samples, change it in the function of a "
                "fulmen.GlobalLoss; initialise a layer from data before fit."
            )
        if parameters:
            messages.warn_once(
                f"global_batch_size: forward writes to the parameters {listing(parameters)}, so they depend on how "
                "many passes a rank runs, and may differ between ranks. Do it in a callback's on_after_update."
            )
        self._is_watching = not (names or parameters)

    def _is_cache(self, name: str) -> bool:
        """It is no part of the state dict, and changes its shape."""
        path, _, key = name.rpartition(".")
        return key in self.network.get_submodule(path)._non_persistent_buffers_set and self._start.is_resized(name)

    def _is_harmless(self, name: str) -> bool:
        """A cache, a norm layer's statistics, or the vectors of a spectral norm."""
        path, _, key = name.rpartition(".")
        has_statistics = "running" in key or key == "num_batches_tracked"
        is_norm = any("Norm" in kind.__name__ for kind in type(self.network.get_submodule(path)).__mro__)
        return (is_norm and has_statistics) or key in ("_u", "_v", "weight_u", "weight_v") or self._is_cache(name)
