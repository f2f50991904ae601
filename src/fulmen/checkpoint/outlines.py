"""This file sets a checkpoint's sharded tensors apart, for the strategy to write as shards.

Lightning writes the weights and the optimizers' states that way, and the rest as one file from rank 0. So each sharded
tensor moves to an entry among the optimizers' states, and a text in its place names a weight that is sharded alike.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from fulmen._support.sharding import is_sharded
from fulmen.checkpoint import format as checkpoint_format
from fulmen.checkpoint.snapshot import map_leaves

_IN_SHARDS = "in shards, laid out like "
_KEY = "in shards as "


class Place(NamedTuple):
    """`Place` says where a tensor is among the shards, and which weight it is sharded like."""

    key: str
    layout: str


def set_optimizers_apart(checkpoint: dict[str, Any], names: list[list[str]]) -> None:
    """Move the optimizers' sharded tensors out of their states.

    `names` are those of each optimizer's parameters, in order.
    """
    outlines, all_shards = [], []
    for state, own_names in zip(checkpoint["optimizer_states"], names, strict=True):
        outlined, shards = {}, dict[str, Tensor]()
        for parameter, values in state["state"].items():
            sharded = {key: value for key, value in values.items() if is_sharded(value)}
            shards |= {f"{parameter}.{key}": value for key, value in sharded.items()}
            outlined[parameter] = values | dict.fromkeys(sharded, _IN_SHARDS + own_names[parameter])
        outlines.append({**state, "state": outlined})
        all_shards.append(shards)
    checkpoint[checkpoint_format.KEY]["optimizer_outlines"], checkpoint["optimizer_states"] = outlines, all_shards


def set_callbacks_apart(checkpoint: dict[str, Any], weights: Mapping[str, Any]) -> None:
    """Do the same for the copies of weights that callbacks keep. `weights` are the module's."""
    layouts = {(one.shape, one.placements): name for name, one in weights.items() if is_sharded(one)}
    shards: dict[str, Tensor] = {}
    numbers: dict[int, str] = {}  # By id, since a tensor may stand in several places.

    def set_apart(tensor: Any) -> Any:
        if not is_sharded(tensor):
            return tensor
        number = numbers.setdefault(id(tensor), str(len(numbers)))
        shards[number] = tensor
        layout = layouts.get((tensor.shape, tensor.placements), "")
        return f"{_KEY}optimizer_{len(checkpoint['optimizer_states'])}.{number} {layout}"

    for holder, key in states_of_callbacks(checkpoint):
        holder[key] = map_leaves(holder[key], Tensor, set_apart)
    if shards:
        checkpoint["optimizer_states"].append(shards)


def states_of_callbacks(checkpoint: dict[str, Any]) -> list[tuple[dict[str, Any], str]]:
    """Return each dict that holds the state of callbacks, with its key there."""
    places = [(checkpoint, "callbacks"), (checkpoint_format.own_part(checkpoint), "restore_best")]
    return [(holder, key) for holder, key in places if key in holder]


def with_places(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Undo both functions above, with a `Place` in the stead of each tensor."""
    if (states := checkpoint_format.own_part(checkpoint).pop("optimizer_outlines", None)) is not None:
        checkpoint["optimizer_states"] = states
        for index, state in enumerate(states):
            for parameter, values in state["state"].items():
                for key, value in values.items():
                    if isinstance(value, str) and value.startswith(_IN_SHARDS):
                        values[key] = Place(f"optimizer_{index}.{parameter}.{key}", value.removeprefix(_IN_SHARDS))

    def as_place(text: str) -> Place | str:
        return Place(*text.removeprefix(_KEY).split(" ", 1)) if text.startswith(_KEY) else text

    for holder, key in states_of_callbacks(checkpoint):
        holder[key] = map_leaves(holder[key], str, as_place)
    return checkpoint
