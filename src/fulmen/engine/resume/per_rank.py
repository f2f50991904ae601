"""Each rank has a flat state. A checkpoint has what all share once, and the rest in a list under "ranks"."""

from collections.abc import Mapping, Sequence
from typing import Any

from fulmen._support.ranks import Ranks
from fulmen._support.sharding import is_sharded
from fulmen.checkpoint.snapshot import on_cpu
from fulmen.engine.optimization.accumulator import Accumulator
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


def scatter(saved: Mapping[str, Any], accumulator: Accumulator) -> dict[str, Any]:
    """This rank's state."""
    first, reducer, was_summed = saved["ranks"][0], accumulator.reducer, saved.get("is_summed", False)
    parts = [
        {**part, "gradients": first["gradients"]} if part["gradients"] is None else part for part in saved["ranks"]
    ]
    is_alike = (len(parts), was_summed) == (reducer.ranks.size, reducer.has_fixed_order)
    return {**saved, **(parts[reducer.ranks.own] if is_alike else _new_share(parts, was_summed, accumulator))}


def _new_share(parts: Sequence[Mapping[str, Any]], was_summed: bool, accumulator: Accumulator) -> dict[str, Any]:
    """For another number of ranks: shares that add up to the same sums.

    `was_summed`: each rank had the whole gradient and the same random state. Otherwise that starts afresh.
    """
    first, rank, count = parts[0], accumulator.reducer.ranks.own, accumulator.reducer.divisor
    items = {name: sum(part["items"][name] for part in parts if not rank) for name in first["items"]}
    gradients, metrics = {}, {name for part in parts if not rank for name in part.get("metrics", ())}
    for managed in accumulator.optimizers:
        lists = [part["gradients"][managed.name] for part in parts if managed.name in part["gradients"]]
        lists = lists[:1] if was_summed else lists
        columns = [[g for g in column if g is not None] for column in zip(*lists, strict=True)]
        pairs = zip(managed.parameters, columns, strict=False)
        if any(is_sharded(parameter) or g.shape != parameter.shape for parameter, column in pairs for g in column):
            items[managed.name] = 0  # Shards of another layout.
        else:
            gradients[managed.name] = [sum(column[1:], column[0]) / count if column else None for column in columns]
    return {
        **first,
        "random": first.get("random") if was_summed else None,
        "items": items,
        "window_items": sum(part.get("window_items", 0) for part in parts if not rank),
        "gradients": gradients,
        "log": {name: Means.joined(p["log"][name] for p in parts if not rank).totals for name in first["log"]},
        "metrics": {name: [p["metrics"][name] for p in parts if name in p["metrics"]] for name in metrics},
    }
