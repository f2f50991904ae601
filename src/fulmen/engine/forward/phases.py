"""A forward that is a dict of functions, one for each optimizer."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from fulmen._support import messages
from fulmen._support.batch import duplicate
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
