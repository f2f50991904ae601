"""This file refuses ranks that take different paths through a sharded network.

FSDP2 would mix up their weights in silence.
"""

import functools
import zlib
from typing import Any

import torch
from torch import Tensor, nn

from fulmen._support.names import listing, uncompiled
from fulmen._support.ranks import Ranks

_FIX = "Under FSDP2 all ranks must use the same layers. Run both branches and weigh one by 0, or use DDP."


class SamePath:
    """`SamePath` notes which units each rank calls, and which of their parameters its loss reaches."""

    def __init__(self, module: nn.Module, ranks: Ranks) -> None:
        from torch.distributed.fsdp import FSDPModule  # Slow to import.

        self._ranks = ranks
        self._calls: list[str] = []  # The units since the latest comparison.
        self._names: dict[int, tuple[Tensor, str]] = {}  # The gathered parameters, which are those in the graph.
        self._listed: set[str] = set()
        self._handles = []
        for name, unit in module.named_modules():
            if issubclass(type(unit), FSDPModule):
                name = uncompiled(name) or "the module"
                before = functools.partial(self._before_gathering, name)
                self._handles.append(unit.register_forward_pre_hook(before, prepend=True))
                self._handles.append(unit.register_forward_pre_hook(functools.partial(self._after_gathering, name)))

    @torch.compiler.disable
    def _before_gathering(self, name: str, *_: object) -> None:
        self._calls.append(name)
        if self._ranks.is_wary:  # Units of other sizes would hang or crash before `compare` is reached.
            self._ranks.exchange(None, doing=f"calls {name}", fix=_FIX)

    @torch.compiler.disable
    def _after_gathering(self, name: str, unit: nn.Module, *_: object) -> None:
        if name not in self._listed:
            self._listed.add(name)
            self._names |= {id(one): (one, f"{name}.{uncompiled(key)}") for key, one in unit.named_parameters()}

    def compare(self, loss: Tensor | None) -> None:
        """Raise unless all ranks have called the same units, and their losses reach the same parameters."""
        calls, self._calls = self._calls, []
        mine = [*calls, *sorted(self._reached_by(loss))]
        if len(set(self._ranks.exchange(zlib.crc32(repr(mine).encode()), doing="runs backward", fix=_FIX))) == 1:
            return
        everyone = self._ranks.all_gather(mine)
        shared = set.intersection(*map(set, everyone))
        own = {
            rank: [one for one in dict.fromkeys(theirs) if one not in shared] for rank, theirs in enumerate(everyone)
        }
        found = [f"only rank {rank} uses {listing(names[:3])}" for rank, names in own.items() if names]
        raise ValueError(f"The ranks take different paths: {'; '.join(found[:4]) or 'in another order'}. {_FIX}")

    def _reached_by(self, loss: Tensor | None) -> list[str]:
        names, seen = [], set[Any]()
        waiting: list[Any] = [None if loss is None else loss.grad_fn]
        while waiting:
            if (node := waiting.pop()) is None or node in seen:
                continue
            seen.add(node)
            if known := self._names.get(id(getattr(node, "variable", None))):
                names.append(known[1])
            waiting.extend(following for following, _ in node.next_functions)
        return names

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
