"""This file copies the states of torchmetrics, and joins them over ranks. It has few public ways to do either."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat, dim_zero_sum
from torchmetrics.wrappers import Running

from fulmen._support.ranks import Ranks

_LARGEST_SUM = 4096  # Elements.


def parts_of(metric: Metric) -> list[Metric]:
    """Return a metric and all metrics inside it. A wrapper keeps its state and its count of updates in those."""
    return [part for part in metric.modules() if isinstance(part, Metric)]


def count_updates(metric: Metric) -> int:
    if isinstance(metric, Running):
        return metric._num_vals_seen
    return sum(part.update_count for part in parts_of(metric)) if metric._modules else metric.update_count


def metric_state(metric: Metric) -> dict[str, Any]:
    """Return a copy of a metric's state and count of updates. A list's items are shared, as metrics only append."""
    state = {
        name: value.clone() if isinstance(value, Tensor) else list(value) for name, value in metric.metric_state.items()
    }
    return {"state": state, "updates": metric._num_vals_seen if isinstance(metric, Running) else metric.update_count}


def set_metric_state(metric: Metric, saved: dict[str, Any]) -> None:
    for name, value in saved["state"].items():
        if isinstance(value, Tensor):
            setattr(metric, name, value.to(metric.device, copy=True))
        else:
            setattr(metric, name, [item.to(metric.device) if isinstance(item, Tensor) else item for item in value])
    metric._computed = None
    if isinstance(metric, Running):
        metric._num_vals_seen = saved["updates"]
    else:
        metric._update_count = saved["updates"]


def has_updates(metric: Metric) -> bool:
    """Say whether the metric itself, apart from any inside it, has been updated. `Running` keeps its own count."""
    return bool(metric._num_vals_seen if isinstance(metric, Running) else metric.update_count)


def cache_running_value(value: object) -> None:
    """Give a `Running` wrapper the cached value that Lightning logs for a step. Its `forward` leaves none."""
    if isinstance(value, Running) and value._num_vals_seen:
        syncs, value.base_metric._to_sync = value.base_metric._to_sync, False  # A step's value is this rank's.
        value._forward_cache = value.compute()
        value.base_metric._to_sync = syncs


def joined_states(metric: Metric, states: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Return the state that one process would hold if it had made all these states' updates."""
    used = [state for state in states if state["updates"]] or states[:1]
    updates = sum(state["updates"] for state in used)
    if len(used) == 1:
        return {"state": used[0]["state"], "updates": updates}
    joined: dict[str, Any] = {}
    for name, reduce in metric._reductions.items():
        values = [state["state"][name] for state in used]
        if isinstance(values[0], list):
            joined[name] = [item for value in values for item in value]
        elif reduce is dim_zero_cat:
            joined[name] = dim_zero_cat(values)
        else:
            joined[name] = torch.stack(values) if reduce is None else reduce(torch.stack(values))  # type: ignore[operator]
    return {"state": joined or used[0]["state"], "updates": updates}


class OrderFreeSums:
    """`OrderFreeSums` takes metrics' small floating-point sums after each update, and adds them in one fixed order."""

    def __init__(self) -> None:
        self._terms: dict[tuple[int, str], list[Tensor]] = {}

    def take(self, metrics: nn.Module) -> None:
        """Move the metrics' sums here as terms, and leave zeros in their place."""
        for key, part in _float_sums(metrics):
            self._terms.setdefault(key, []).append(getattr(part, key[1]))
            setattr(part, key[1], torch.zeros_like(self._terms[key][-1]))

    def put_back(self, metrics: nn.Module, ranks: Ranks) -> None:
        """Add up all ranks' terms, and give each total to the metric on one rank. All ranks must call this."""
        mine = {key: move_data_to_device(terms, "cpu") for key, terms in self._terms.items()}
        everyone = [{} if rank % ranks.copies else theirs for rank, theirs in enumerate(ranks.all_gather(mine))]
        for key, part in _float_sums(metrics):
            if next((rank for rank, theirs in enumerate(everyone) if key in theirs), None) == ranks.own:
                terms = torch.broadcast_tensors(*(term for theirs in everyone for term in theirs.get(key, ())))
                total = torch.stack(terms).double().sort(0).values.sum(0)
                setattr(part, key[1], total.to(getattr(part, key[1])))


def _float_sums(metrics: nn.Module) -> Iterator[tuple[tuple[int, str], Metric]]:
    """Yield the key and the metric of each small float state, in updated metrics whose states are all sums."""
    for number, part in enumerate(metrics.modules()):
        if not (isinstance(part, Metric) and part.update_count and part._to_sync):
            continue
        if set(part._reductions.values()) == {dim_zero_sum}:
            for name, value in part.metric_state.items():
                if isinstance(value, Tensor) and value.is_floating_point() and value.numel() <= _LARGEST_SUM:
                    yield (number, name), part


@contextlib.contextmanager
def over_ranks(metric: Metric, ranks: Ranks) -> Iterator[None]:
    """Give the metric all ranks' updates inside this context. All ranks must call this.

    torchmetrics' own sync aborts when a rank has had no update.
    """
    parts = [part for part in parts_of(metric) if part._to_sync] if ranks.size > 1 else []
    mine = [metric_state(part) for part in parts]
    everyone = ranks.all_gather(move_data_to_device(mine, "cpu"))[:: ranks.copies] if parts else []
    for part, *states in zip(parts, *everyone, strict=True):
        set_metric_state(part, joined_states(part, states))
        part._to_sync = False
    try:
        yield
    finally:
        for part, state in zip(parts, mine, strict=True):
            set_metric_state(part, state)
            part._to_sync = True
