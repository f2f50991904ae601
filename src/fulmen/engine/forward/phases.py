"""This file serves a forward that is a dict of functions, one for each optimizer."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor

from fulmen._support.batch import duplicate
from fulmen._support.compare import write_mark
from fulmen._support.names import did_you_mean, listing
from fulmen.engine.forward.output import StepOutput
from fulmen.engine.forward.reads import ReadWatcher


def check_names(phases: Collection[str], optimizers: Collection[str]) -> None:
    """Refuse phases and optimizers that do not pair up by name."""
    if not (phases and optimizers):
        return
    for name in phases:
        if name not in optimizers:
            raise ValueError(
                f"forward.{name}: no optimizer has this name.{did_you_mean(name, optimizers)} Optimizers: "
                f"{listing(optimizers)}. Give optim an entry for each phase: {{{name!r}: {{'modules': ...}}, ...}}."
            )
    for name in optimizers:
        if name not in phases:
            raise ValueError(
                f"optim.{name}: no phase has this name, so it would never step. Phases: {listing(phases)}. Add one "
                "to forward, or join its parameters to another entry as 'groups'."
            )


def call_phases(functions: Mapping[str, Callable[..., Any]], module: Any, batch: Any, stage: str) -> Any:
    """Call the phase that the engine is running. For any other caller, call all of them and merge their states."""
    if (phase := module._engine.adapter.phase) is not None:
        return functions[phase](module, batch, stage)
    states = {name: dict(function(module, duplicate(batch), stage)) for name, function in functions.items()}
    losses = {name: state["loss"] for name, state in states.items() if "loss" in state}
    state = _merged_states(list(states.values()))
    if losses:
        state["loss"] = losses
    return state


class Handovers:
    """`Handovers` raises if a phase reads a tensor that an earlier one has left on the module for only one part."""

    def __init__(self, module: LightningModule, phases: Sequence[str]) -> None:
        self._phases = phases
        self._module = module
        self._writers: dict[str, str] = {}  # The phase that has last written each tensor in this window.
        self._cleared: set[str] = set()  # Phases that have been watched while they computed a loss.

    def _tensors(self) -> dict[str, Tensor]:
        found = vars(self._module) | self._module._buffers
        return {name: value for name, value in found.items() if isinstance(value, Tensor) and value.ndim}

    def watch(self, phase: str, run: Callable[[], StepOutput], *, is_split: bool) -> StepOutput:
        """Call `run`, which runs the phase on one pass. `is_split` says that the window has several micro-batches."""
        if phase == self._phases[0]:
            self._writers = {name: writer for name, writer in self._writers.items() if writer == phase}
        before = self._tensors()
        marks = {name: write_mark(tensor) for name, tensor in before.items()}
        handed = {name: tensor for name, tensor in before.items() if self._writers.get(name, phase) != phase}
        if handed and is_split and phase not in self._cleared:
            with ReadWatcher(handed) as watcher:
                output = run()
            if output.losses:
                self._cleared.add(phase)
            # A buffer that this phase updates as well is a running statistic, and no value that is handed over.
            buffers = self._module._buffers
            running = {name for name in handed.keys() & buffers.keys() if write_mark(buffers[name]) != marks[name]}
            if names := watcher.names - running:
                name = min(names)
                raise ValueError(
                    f"Phase {self._writers[name]} sets self.{name}, and phase {phase} uses it. With accumulation or "
                    "micro-batches it would find only the last part's value. Compute it there again."
                )
        else:
            output = run()
        self._writers |= {
            name: phase for name, tensor in self._tensors().items() if write_mark(tensor) != marks.get(name)
        }
        return output


def merged(outputs: Sequence[StepOutput]) -> StepOutput:
    """Make one output of those of a batch's phases. Later ones win a key, and each loss keeps its own count."""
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
    return state
