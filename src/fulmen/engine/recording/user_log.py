"""Calls of `self.log`: which names they take, and joining those from micro-batches into one."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import move_data_to_device
from torchmetrics import Metric

from fulmen._support.batch import detached, join
from fulmen._support.ranks import Ranks

Calls = dict[str, tuple[Any, tuple[Any, ...], dict[str, Any]]]  # Name: (value, args, kwargs).
_REDUCTIONS = {"sum": sum, "max": max, "min": min, torch.sum: sum, torch.max: max, torch.min: min}


class UserLog:
    def __init__(self) -> None:
        self.names: set[str] = set()
        self.held: Calls | None = None
        self.batch_size: int | None = None  # While forward runs.
        self.is_in_forward = False
        self.is_epoch_partial = False  # From a resume within an epoch to its end.

    def weighed(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Lightning averages the ranks' sample counts as integers, and so rounds them down."""
        size = kwargs.get("batch_size", self.batch_size)
        return {**kwargs, "batch_size": float(size)} if kwargs.get("sync_dist") and size is not None else kwargs

    def hold(self, name: str, value: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Note the call, and say whether it is held back."""
        self.names.add(name)
        if self.held is not None:
            self.held[name] = (detached(value), args, kwargs)
        return self.held is not None

    @contextlib.contextmanager
    def held_back(self) -> Iterator[Calls]:
        outer, self.held = self.held, {}
        try:
            yield self.held
        finally:
            self.held = outer

    def release(self, module: LightningModule, parts: Sequence[tuple[Calls, int]]) -> None:
        """Log once per name. `parts` has each micro-batch's calls and its size."""
        for name in dict.fromkeys(name for calls, _ in parts for name in calls):
            found = [(calls[name], size) for calls, size in parts if name in calls]
            value, args, kwargs = found[-1][0]
            if not isinstance(value, Metric):
                values = [call[0] for call, _ in found]
                weights = [size and (call[2].get("batch_size") or size) for call, size in found]
                reduce = _REDUCTIONS.get(kwargs.get("reduce_fx"))
                value = reduce(values) if reduce else join(values, weights, [1] * len(values))  # type: ignore[operator]
                if reduce is sum and not any(weights):
                    value = value * 0
                kwargs = {**kwargs, "batch_size": sum(weights)}
            module.log(name, value, *args, **kwargs)

    def release_on_all_ranks(self, module: LightningModule, parts: Sequence[tuple[Calls, int]], ranks: Ranks) -> None:
        """The same, with every rank's `parts` in rank order, so that all log one value. A collective."""
        if ranks.size == 1:
            return self.release(module, [part for part in parts if part[1]] or parts)
        own = [(dict(item for item in calls.items() if isinstance(item[1][0], Metric)), size) for calls, size in parts]
        mine = [
            ({n: _portable(call) for n, call in calls.items() if n not in metrics}, size)
            for (calls, size), (metrics, _) in zip(parts, own, strict=True)
            if size
        ]
        everyone = [part for theirs in ranks.exchange(mine) for part in theirs]
        options = {name: call[2] for calls, _ in parts for name, call in calls.items()}
        for calls, _ in everyone:
            for name, (_, _, kwargs) in calls.items():
                # Lightning must not average them again, and would warn if it were not asked to.
                kwargs |= {"sync_dist": True, "sync_dist_group": ranks.alone}
                kwargs |= {key: value for key, value in options.get(name, {}).items() if callable(value)}
        self.release(module, [*everyone, *own])
        return None


def _portable(call: tuple[Any, tuple[Any, ...], dict[str, Any]]) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    value, args, kwargs = call
    plain = {key: one for key, one in kwargs.items() if not callable(one) and key != "sync_dist_group"}
    return move_data_to_device(value, "cpu"), args, plain
