"""This file joins the outputs of a batch's parts, as if forward had run on all of it."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fulmen._support import batch as batches
from fulmen.engine.forward.output import StepOutput


def join_outputs(outputs: Sequence[StepOutput], sizes: Sequence[int]) -> StepOutput:
    """Concatenate rows, and average floats by their items.

    A whole number may be a count, a maximum or a constant, so no one rule joins it. The state gets a list of the
    parts' values instead.
    """
    weights, states = [output.weight for output in outputs], [output.state for output in outputs]
    if len(outputs) == 1:
        state, losses = batches.detached(states[0]), outputs[0].losses
    else:
        state = batches.join(states, weights, sizes)
        losses = batches.join([output.losses for output in outputs], weights, sizes)
    _list_whole_numbers(state, states)
    total = sum(weights)
    if "num_items" in state:
        state["num_items"] = total
    on_host, on_device = sum(output.num_items for output in outputs), total if isinstance(total, Tensor) else None
    return StepOutput(state, losses, on_host, tuple(outputs), items_on_device=on_device, phase=outputs[0].phase)


def _list_whole_numbers(joined: dict[str, Any], states: Sequence[Mapping[str, Any]]) -> None:
    """Replace each whole number in `joined` by the list of its values in the parts' `states`."""
    for key, value in joined.items():
        values = [state[key] for state in states if state.get(key) is not None]
        if type(value) is dict:
            _list_whole_numbers(value, values)
        elif values and all(map(_is_whole_number, values)):
            joined[key] = values


def with_lists_in_log_reduced(output: StepOutput) -> StepOutput:
    """Replace each list of whole numbers under "log" by their sum, minimum and maximum, each under its own name."""
    if "log" not in output.state:
        return output
    reduced: dict[str, Any] = {}
    for name, value in output.state["log"].items():
        if isinstance(value, list):
            stacked = torch.stack([torch.as_tensor(part) for part in value])
            reduced |= {f"{name}_sum": stacked.sum(), f"{name}_min": stacked.min(), f"{name}_max": stacked.max()}
        else:
            reduced[name] = value
    return output._replace(state=output.state | {"log": reduced})


def _is_whole_number(value: object) -> bool:
    if isinstance(value, Tensor):
        return not (value.ndim or value.is_floating_point() or value.is_complex() or value.dtype == torch.bool)
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)
