"""Every pass starts from the same buffers, and those that the update's first pass leaves are kept."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from fulmen._support import messages
from fulmen._support.compare import digest
from fulmen._support.names import listing
from fulmen._support.ranks import Ranks
from fulmen.checkpoint.weights import is_callback_owned
from fulmen.engine.base import ModuleBase
from fulmen.engine.forward.rollback import Rollback


class PassBuffers:
    """Numbers and tensors that are attributes of the module count as buffers."""

    def __init__(self, network: nn.Module, ranks: Ranks, passes: int) -> None:
        """`passes`: of an update, over all ranks."""
        self.network, self.ranks = network, ranks
        self._start, self._first = (
            Rollback(network, layers=lambda name: not is_callback_owned(name), spares_constants=True) for _ in range(2)
        )
        self._is_watching = passes > 1
        self._updates = 0
        self._new_numbers: dict[str, Any] = {}
        self._has_samples = False
        self.is_shared = True

    def around(self, count: int, *, has_samples: bool) -> Iterator[int]:
        """Counts this rank's passes, and sets the buffers before each one and after the last."""
        self._start.remember()
        numbers = self._numbers()
        yield 0
        self._new_numbers = {n: v for n, v in self._numbers().items() if repr(v) != repr(numbers.get(n))}
        self._watch()
        if count > 1:
            self._first.remember()
            for number in range(1, count):
                self._start.restore(keeps_resized=True)
                vars(self.network).update(numbers)
                yield number
            self._first.restore(keeps_resized=True)
            vars(self.network).update(numbers | self._new_numbers)
        self._has_samples, self.is_shared = has_samples, self.ranks.size == 1

    def share(self) -> None:
        """Give all ranks those of the first one that had a pass. A collective."""
        tensors, was_shared, self.is_shared = self._start.tensors(), self.is_shared, True
        if was_shared or not (self._start.has_places() or self._numbers()):
            return
        layout = [(name, *tensor.shape) for name, tensor in tensors.items()]
        mine = (self._has_samples, digest(repr(layout)), self._new_numbers)
        have_samples, layouts, numbers = zip(*self.ranks.exchange(mine), strict=True)
        if len(set(layouts)) > 1:  # A cache has grown with one rank's samples.
            common = set(layout).intersection(*self.ranks.all_gather(layout))
            layout = [entry for entry in layout if entry in common]
        source = have_samples.index(max(have_samples))
        self.ranks.copy_together([tensors[name] for name, *_ in layout], source)
        vars(self.network).update(numbers[source])

    def _numbers(self) -> dict[str, Any]:
        return self.network._own_numbers() if isinstance(self.network, ModuleBase) else {}

    def _watch(self) -> None:
        """At updates 1, 2, 4, 8 and so on, because comparing waits for the device."""
        self._updates += 1
        if not self._is_watching or self._updates.bit_count() > 1:
            return
        if names := [*filter(self._counts_samples, self._start.changed()), *self._new_numbers]:
            self._is_watching = False
            messages.warn_once(
                f"global_batch_size: forward changes {listing(names)}, and only the change of each update's first "
                "pass is kept. To have it see all samples, change it in the function of a fulmen.GlobalLoss."
            )

    def _counts_samples(self, name: str) -> bool:
        """Not a norm layer's statistics, nor a cache, which is no part of the state dict and changes its shape."""
        path, _, key = name.rpartition(".")
        layer = self.network.get_submodule(path)
        is_cache = key in layer._non_persistent_buffers_set and self._start.is_resized(name)
        is_norm = any("Norm" in kind.__name__ for kind in type(layer).__mro__) or key in ("weight_u", "weight_v")
        return not (is_cache or is_norm)
