"""This file notes the names that calls of `self.log` take, and joins the calls of a batch's micro-batches into one."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import move_data_to_device
from torchmetrics import Metric

from fulmen._support.batch import detached, join
from fulmen._support.ranks import Ranks
from fulmen.engine.counting.counter import ItemCounter

_REDUCTIONS = {"sum": sum, "max": max, "min": min, torch.sum: sum, torch.max: max, torch.min: min}


class _Call(NamedTuple):
    """`_Call` holds the arguments of one call of `self.log`, but for its name."""

    value: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _Held(NamedTuple):
    """`_Held` holds the calls that one micro-batch has made."""

    calls: dict[str, _Call]
    size: int  # 0 for a filler.


class UserLog:
    """`UserLog` stands between the Module's `log` and Lightning's, which expects one call for each name and batch."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        self.batch_size: int | None = None  # That of the micro-batch whose forward is running.
        self.is_in_forward = False
        self.counter: ItemCounter | None = None  # That of the running forward.
        self._held: list[_Held] | None = None

    @property
    def is_holding(self) -> bool:
        return self._held is not None

    def with_batch_size(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Make the batch size a float where ranks are averaged, because Lightning would round their mean down."""
        size = kwargs.get("batch_size", self.batch_size)
        return {**kwargs, "batch_size": float(size)} if kwargs.get("sync_dist") and size is not None else kwargs

    def hold(self, name: str, value: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Note a call, and say whether it is held back."""
        self.names.add(name)
        if self._held:
            self._held[-1].calls[name] = _Call(detached(value), args, kwargs)
        return bool(self._held)

    def begin_micro_batch(self, size: int) -> None:
        """Inside `holding`, give the calls from now on the weight of this many samples."""
        assert self._held is not None
        self._held.append(_Held({}, size))

    @contextlib.contextmanager
    def discarding(self) -> Iterator[dict[str, _Call]]:
        """Log nothing inside this context. It yields the calls, by name."""
        outer, self._held = self._held, [_Held({}, 0)]
        try:
            yield self._held[0].calls
        finally:
            self._held = outer

    @contextlib.contextmanager
    def holding(self, module: LightningModule, ranks: Ranks | None = None) -> Iterator[None]:
        """Hold the calls back until the outermost such context ends, and then log each name once.

        With `ranks`, all of them log one value for all their calls, which is a collective. An error drops the calls.
        """
        outer = self._held
        held = self._held = []
        try:
            yield
        finally:
            self._held = outer
        if outer is not None:
            outer += held
        else:
            _log_once(module, _of_all_ranks(held, ranks) if ranks and ranks.size > 1 else held)


def _log_once(module: LightningModule, held: Sequence[_Held]) -> None:
    """Log each name once, with its values reduced over the micro-batches."""
    counting = [one for one in held if one.size] or held[:1]
    for name in dict.fromkeys(name for one in counting for name in one.calls):
        found = [(one.calls[name], one.size) for one in counting if name in one.calls]
        value, args, kwargs = found[-1][0]
        if not isinstance(value, Metric):
            values = [call.value for call, _ in found]
            weights = [_weight_of(call, size) for call, size in found]
            reduce = _REDUCTIONS.get(kwargs.get("reduce_fx"))
            value = reduce(values) if reduce else join(values, weights, [1] * len(values))  # type: ignore[operator]
            if reduce is sum and not any(size for _, size in found):
                value = value * 0
            kwargs = {**kwargs, "batch_size": sum(weights)}
        module.log(name, value, *args, **kwargs)


def _weight_of(call: _Call, size: int) -> Any:
    given = call.kwargs.get("batch_size")
    return size if given is None or not size else given


def _of_all_ranks(held: Sequence[_Held], ranks: Ranks) -> list[_Held]:
    """Return every rank's calls in rank order. Metrics stay on their own rank, as they sync themselves."""
    own = {name: call for one in held for name, call in one.calls.items()}
    metrics = {name: call for name, call in own.items() if isinstance(call.value, Metric)}
    mine = [
        _Held({name: _portable(call) for name, call in one.calls.items() if name not in metrics}, one.size)
        for one in held
        if one.size
    ]
    everyone = [one for theirs in ranks.exchange(mine) for one in theirs]
    for one in everyone:
        for name, call in one.calls.items():
            # Lightning must not average them again, and would warn if it were not asked to.
            call.kwargs.update(sync_dist=True, sync_dist_group=ranks.alone)
            if name in own:
                call.kwargs.update({key: value for key, value in own[name].kwargs.items() if callable(value)})
    return [*everyone, _Held(metrics, 1)]


def _portable(call: _Call) -> _Call:
    """Return a call as it can be sent to other ranks: on the CPU, and without functions or a process group."""
    plain = {key: value for key, value in call.kwargs.items() if not callable(value) and key != "sync_dist_group"}
    return _Call(move_data_to_device(call.value, "cpu"), call.args, move_data_to_device(plain, "cpu"))
