"""Each rank has a flat state. A checkpoint has what all share once, and the rest in a list under "ranks"."""

from collections.abc import Mapping, Sequence
from typing import Any

from fulmen._support.ranks import Ranks
from fulmen._support.sharding import is_sharded
from fulmen.checkpoint.snapshot import on_cpu
from fulmen.engine.optimization.optimizer import ManagedOptimizer
from fulmen.engine.recording.means import Means

_PER_RANK = (
    *("random", "data", "items", "window_items", "gradients"),
    *("log", "metrics", "micro_batch_sizes", "extra", "window"),
)


def gather(state: Mapping[str, Any], ranks: Ranks) -> dict[str, Any]:
    """A collective. Only rank 0's result has every rank's part."""
    mine = {key: value for key, value in state.items() if key in _PER_RANK}
    shared = {key: value for key, value in state.items() if key not in _PER_RANK}
    return {**shared, "ranks": ranks.gather(on_cpu(mine) if ranks.size > 1 else mine)}


def scatter(saved: Mapping[str, Any], rank: int, count: int, optimizers: Sequence[ManagedOptimizer]) -> dict[str, Any]:
    """The state of one of `count` ranks."""
    first = saved["ranks"][0]
    parts = [
        {**part, "gradients": first["gradients"]} if part["gradients"] is None else part for part in saved["ranks"]
    ]
    return {**saved, **(parts[rank] if len(parts) == count else _equal_share(parts, rank, count, optimizers))}


def _equal_share(
    parts: Sequence[Mapping[str, Any]], rank: int, count: int, optimizers: Sequence[ManagedOptimizer]
) -> dict[str, Any]:
    """For another number of ranks: shares that add up to the same sums. Random state starts afresh."""
    first = parts[0]
    items = {name: sum(part["items"][name] for part in parts) / count for name in first["items"]}
    gradients, metrics = {}, {name for part in parts if not rank for name in part["metrics"]}
    for managed in optimizers:
        lists = [part["gradients"][managed.name] for part in parts if managed.name in part["gradients"]]
        columns = [[g for g in column if g is not None] for column in zip(*lists, strict=True)]
        pairs = zip(managed.parameters, columns, strict=False)
        if any(is_sharded(parameter) or g.shape != parameter.shape for parameter, column in pairs for g in column):
            items[managed.name] = 0  # Shards of another layout.
        else:
            gradients[managed.name] = [sum(column) / count if column else None for column in columns]
    return {
        **first,
        "random": None,
        "items": items,
        "window_items": sum(part.get("window_items", 0) for part in parts) / count,
        "gradients": gradients,
        "log": {name: Means.joined(p["log"][name] for p in parts if not rank).totals for name in first["log"]},
        "metrics": {name: [p["metrics"][name] for p in parts if name in p["metrics"]] for name in metrics},
    }
