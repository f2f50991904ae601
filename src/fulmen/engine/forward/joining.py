"""The outputs of a batch's parts, as if forward had run on all of it."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fulmen._support import batch as batches
from fulmen._support import messages
from fulmen.engine.forward.output import StepOutput


def join_outputs(outputs: Sequence[StepOutput], sizes: Sequence[int]) -> StepOutput:
    weights = [output.num_items for output in outputs]
    state = batches.join([output.state for output in outputs], weights, sizes)
    _join_counts(state, [output.state for output in outputs], sizes)
    if "num_items" in state:
        state["num_items"] = sum(weights)
    losses = batches.join([output.losses for output in outputs], weights, sizes)
    return StepOutput(state, losses, sum(weights), tuple(outputs))


def _join_counts(
    joined: dict[str, Any], states: Sequence[Mapping[str, Any]], sizes: Sequence[int], path: str = ""
) -> None:
    """A whole number is probably a count, which must be added up; but it may be a constant."""
    for key, first in states[0].items():
        values = [state[key] for state in states if state.get(key) is not None]
        if type(first) is dict:
            _join_counts(joined[key], values, sizes, f"{path}{key}.")
        elif key != "num_items" and values and all(map(_is_whole_number, values)):
            is_count = len(set(map(int, values))) > 1 or list(map(int, values)) == list(sizes)
            joined[key] = sum(values) if is_count else values[0]
            messages.warn_once(
                f"forward returns a whole number as {path + str(key)!r}. Where micro-batches or passes give different "
                "ones they are added up, and otherwise it is kept. Return a float to have it averaged, or a tensor "
                "with one row per sample."
            )


def _is_whole_number(value: object) -> bool:
    is_scalar_tensor = isinstance(value, Tensor) and not value.ndim and value.dtype in (torch.long, torch.int)
    return is_scalar_tensor or (isinstance(value, numbers.Integral) and not isinstance(value, bool))
