"""This file loads a state's weights, which must be those of this very architecture."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from fulmen._support.names import listing, uncompiled
from fulmen.checkpoint.weights import is_callback_owned, load_weights


def load_all(module: nn.Module, given: Mapping[str, Any]) -> None:
    """Load all of the weights, or none."""
    saved, live = (
        {
            uncompiled(name): t.shape
            for name, t in weights.items()
            if isinstance(t, Tensor) and not is_callback_owned(name)
        }
        for weights in (given, module.state_dict())
    )
    if misfits := [
        f"{name} is {_shape(saved, name)} there and {_shape(live, name)} here"
        for name in saved | live
        if saved.get(name) != live.get(name)
    ]:
        raise ValueError(
            f"The state is of another architecture: {listing(misfits)}. A module that grows rebuilds its heads in "
            "on_history_load(history)."
        )
    first_names: dict[Tensor, str] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        name, first = uncompiled(name), first_names.setdefault(parameter, uncompiled(name))
        if name != first and name in saved and not given[name].equal(given[first]):
            raise ValueError(f"The state is of another architecture: {name} is tied to {first} here, and not there.")
    load_weights(module, given, strict=False)


def require_only_tensors(module: nn.Module) -> None:
    state = module.state_dict()
    if others := [name for name in state if not isinstance(state[name], Tensor | None) and not is_callback_owned(name)]:
        raise ValueError(f"A state folder holds only tensors, and would lose {listing(others)}. Keep it in a buffer.")


def _shape(shapes: dict[str, Any], name: str) -> object:
    return list(shapes[name]) if name in shapes else "absent"
