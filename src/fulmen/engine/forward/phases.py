"""A forward that is a dict of functions, one for each optimizer."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any

from torch import Tensor

from fulmen._support import messages
from fulmen._support.batch import duplicate
from fulmen._support.compare import write_mark
from fulmen._support.names import did_you_mean, listing
from fulmen.engine.base import ModuleBase
from fulmen.engine.forward.output import StepOutput


def check_names(phases: Collection[str], optimizers: Collection[str]) -> None:
    for name in phases if optimizers else ():
        if name not in optimizers:
            raise ValueError(
                f"forward.{name}: no optimizer has this name.{did_you_mean(name, optimizers)} Optimizers: "
                f"{listing(optimizers)}. Give optim an entry for each phase: {{{name!r}: {{'modules': ...}}, ...}}."
            )
    for name in optimizers if phases else ():
        if name not in phases:
            raise ValueError(
                f"optim.{name}: no phase has this name, so it would never step. Phases: {listing(phases)}. Add one "
                "to forward, or join its parameters to another entry as 'groups'."
            )


def call_phases(functions: Mapping[str, Callable[..., Any]], module: ModuleBase, batch: Any, stage: str) -> Any:
    """The phase that the engine is running. For anyone else, all of them."""
    if module._phase is not None:
        return functions[module._phase](module, batch, stage)
    states = {name: dict(function(module, duplicate(batch), stage)) for name, function in functions.items()}
    losses = {name: state["loss"] for name, state in states.items() if "loss" in state}
    return _merged_states(list(states.values())) | ({"loss": losses} if losses else {})


def code_of(function: object) -> CodeType | None:
    return getattr(getattr(function, "func", function), "__code__", None)


@contextlib.contextmanager
def watching_handovers(module: ModuleBase, is_split: Callable[[], bool]) -> Iterator[None]:
    """Around a phase's forward. A tensor that it leaves on the module for a later phase is only its last part's."""
    later = module._phases[module._phases.index(module._phase or "") + 1 :]
    names = {name for phase in later if (code := code_of(module._forward_function[phase])) for name in code.co_names}

    def marks() -> dict[str, tuple[int, int]]:
        found = {name: vars(module).get(name, module._buffers.get(name)) for name in names}
        return {name: write_mark(value) for name, value in found.items() if isinstance(value, Tensor) and value.ndim}

    before = marks()
    yield
    if (written := sorted(name for name, mark in marks().items() if mark != before.get(name))) and is_split():
        messages.warn_once(
            f"Phase {module._phase} sets self.{written[0]}, and a later phase uses it. With accumulation or "
            "micro-batches that phase finds only the last part's value, for every part. Compute it there again."
        )


def merged(outputs: Sequence[StepOutput]) -> StepOutput:
    """One batch's output from those of its phases. Later ones win a key, and each loss keeps its own count."""
    if len(outputs) == 1:
        return outputs[0]
    losses = {name: loss for output in outputs for name, loss in output.losses.items()}
    state = _merged_states([output.state for output in outputs])
    if losses:
        state["loss"] = dict(losses)
    terms = tuple(term for output in outputs for term in output.terms or (output,))
    return StepOutput(state, losses, max(output.num_items for output in outputs), terms=terms)


def _merged_states(states: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    state = {key: value for one in states for key, value in one.items()}
    if logs := [one["log"] for one in states if "log" in one]:
        state["log"] = {name: value for log in logs for name, value in log.items()}
        if shared := [name for name in state["log"] if sum(name in log for log in logs) > 1]:
            messages.warn_once(f"Several phases log {listing(shared)}, so their values are averaged. Name them apart.")
    return state
