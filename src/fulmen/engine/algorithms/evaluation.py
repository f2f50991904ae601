"""A batch that nothing learns from. Each phase runs once, and a `GlobalLoss` spans this batch on all ranks."""

from collections.abc import Callable
from typing import Any

from fulmen._support.batch import duplicate
from fulmen._support.ranks import Ranks
from fulmen.engine.algorithms.arguments import Arguments, read_arguments
from fulmen.engine.algorithms.whole_batch import WholeBatch, require_switch_on_all
from fulmen.engine.forward.global_loss import GlobalLoss
from fulmen.engine.forward.micro_batches import Learner, MicroBatcher
from fulmen.engine.forward.output import StepOutput, with_result, without_graph
from fulmen.engine.forward.phases import merged
from fulmen.engine.passes.buffers import PassBuffers
from fulmen.engine.passes.delivery import Pass
from fulmen.engine.passes.runner import PassRunner

Record = Callable[[Callable[[], StepOutput]], StepOutput]  # It calls forward, and records and returns the output.


def evaluate(batcher: MicroBatcher, ranks: Ranks, batch: Any, index: int, is_filler: bool) -> StepOutput:
    outputs = []
    for phase in _phases_of(batcher):
        output = phase.run(batch, 0, is_filler)
        result = phase.finish(ranks, index, None)
        outputs.append(with_result(output, result) if result else output)
    return merged(outputs)


def evaluate_passes(
    batcher: MicroBatcher,
    passes: PassRunner,
    record: Record,
    record_result: Callable[[StepOutput], None],
    buffers: PassBuffers | None = None,
) -> StepOutput:
    """Each pass is recorded as soon as it has run, and then the result of each `GlobalLoss`."""
    phases = _phases_of(batcher)

    def run(_: int, one: Pass) -> StepOutput:
        return record(lambda: merged([phase.run(one.batch, one.number, one.is_filler) for phase in phases]))

    output = passes.run(run, buffers, shares_log=True)
    if buffers:
        buffers.share()
    for result in filter(None, (phase.finish(passes.ranks, 0, passes.seed) for phase in phases)):
        record_result(result)
        output = merged([output, result]) if batcher.module._phases else with_result(output, result)
    return output


def _phases_of(batcher: MicroBatcher) -> "list[_Phase]":
    return [_Phase(batcher, name) for name in batcher.module._phases or (None,)]


class _Phase:
    """One phase's part in one batch."""

    def __init__(self, batcher: MicroBatcher, name: str | None) -> None:
        self.batcher, self.name = batcher, name
        self._parts: list[Arguments] = []
        self._loss: GlobalLoss | None = None
        self._has_loss = False

    def run(self, batch: Any, number: int, is_filler: bool) -> StepOutput:
        batcher, done = self.batcher, len(self._parts)

        def note(output: StepOutput, *_: object) -> None:
            if output.global_loss is not None:
                self._loss, part = output.global_loss, batcher.current
                details = (number, part.size, output.num_items, part.is_weightless)
                self._parts.append(read_arguments(self._loss, part.batch, *details))

        def restart(batch: Any) -> Any:
            del self._parts[done:]
            return batch

        learner = None if batcher.stage == "predict" else Learner(None, note, list, restart=restart)
        with batcher.in_phase(self.name):
            output = batcher.run(duplicate(batch) if self.name else batch, learner, is_filler=is_filler)
        self._has_loss |= bool(output.losses or self._parts)
        return output

    def finish(self, ranks: Ranks, place: int, seed: int | None) -> StepOutput | None:
        """What the function of its `GlobalLoss` returns, if it has one. A collective."""
        batcher, is_global = self.batcher, bool(self._parts)
        if batcher.ranks_are_in_step and self.name not in batcher.phases_with_loss:  # One rank's may give None.
            are_global, have_loss = zip(*ranks.exchange((is_global, self._has_loss)), strict=True)
            batcher.phases_with_loss.update([self.name] * any(have_loss))
            is_global = any(are_global)
        elif is_global and batcher.ranks_are_in_step and self.name not in batcher.global_phases:
            require_switch_on_all(ranks, f"in batch {place} of stage {batcher.stage!r}")
        if not (is_global or self.name in batcher.global_phases):
            return None
        batcher.global_phases.add(self.name)
        whole = WholeBatch(self._parts, batcher.module, ranks, seed)
        with batcher.in_phase(self.name):
            return without_graph(batcher.named(whole.evaluate(self._loss, place))) if whole.num_items else None
