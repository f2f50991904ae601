"""This file runs a batch that nothing learns from.

Each phase runs once, and a `GlobalLoss` spans this batch on all ranks.
"""

from collections.abc import Callable

from fulmen._support import rng
from fulmen._support.batch import duplicate
from fulmen._support.ranks import Ranks
from fulmen.engine.batch import Batch, MicroBatch, Pass
from fulmen.engine.forward.output import StepOutput, with_result, without_graph
from fulmen.engine.forward.pass_buffers import PassBuffers
from fulmen.engine.forward.passes import PassOutputs, around_passes, has_reader
from fulmen.engine.forward.phases import merged
from fulmen.engine.forward.runner import ForwardRunner, Learner
from fulmen.engine.global_loss.arguments import ArgumentReader, Arguments
from fulmen.engine.global_loss.loss import GlobalLoss
from fulmen.engine.global_loss.whole_batch import WholeBatch, require_switch_on_all

Recorder = Callable[[StepOutput], None]


class _Phase:
    """`_Phase` collects what one phase has returned in the current batch."""

    def __init__(self, name: str | None) -> None:
        self.name = name
        self.parts: list[Arguments] = []  # Those of its GlobalLoss, by micro-batch.
        self.loss: GlobalLoss | None = None
        self.has_loss = False


class ForwardOnly:
    """`ForwardOnly` runs the batches of validation, testing and prediction, and of a `fit` that trains nothing."""

    def __init__(self, runner: ForwardRunner, ranks: Ranks, *, are_in_step: bool) -> None:
        self._runner, self._module, self._ranks = runner, runner.module, ranks
        self.are_in_step = are_in_step  # Whether there are several ranks, with as many batches each.
        self._reader = ArgumentReader(runner.module)
        self._global_phases: set[str | None] = set()
        self._phases_with_loss: set[str | None] = set()  # On any rank.

    def run(
        self, batch: Batch, record: Recorder, record_result: Recorder, buffers: PassBuffers | None = None
    ) -> StepOutput:
        """Run every phase on a batch, and return the joined output.

        `record` gets each pass's output as soon as it has run, and `record_result` that of each `GlobalLoss`.
        """
        phases = [_Phase(name) for name in self._runner.adapter.phases or (None,)]
        outputs = PassOutputs(keeps_states=batch.is_in_passes and has_reader(self._module.trainer))
        with around_passes(batch, self._runner, buffers, self._ranks) as passes:
            for one in passes:
                if self._runner.adapter.phases:
                    one.kept = one.data
                output = merged([self._run_phase(phase, one) for phase in phases])
                record(output)
                outputs.add(batch, one, output)
        if buffers:
            buffers.broadcast()
        output = outputs.joined()
        for phase in phases:
            if result := self._finish_phase(phase, batch):
                record_result(result)
                output = merged([output, result]) if self._runner.adapter.phases else with_result(output, result)
        return output

    def _run_phase(self, phase: _Phase, one: Pass) -> StepOutput:
        runner, done = self._runner, len(phase.parts)

        def note(micro_batch: MicroBatch, output: StepOutput) -> None:
            if output.global_loss is not None:
                phase.loss = output.global_loss
                phase.parts.append(self._reader.read(micro_batch, micro_batch.data, output))

        def forget_failed_try(_: Pass) -> None:
            del phase.parts[done:]

        if one.kept is not None:
            one.data = duplicate(one.kept)
        learner = None if runner.stage == "predict" else Learner(note, before_retry=forget_failed_try)
        with runner.in_phase(phase.name):
            output = runner.run(one, learner)
        phase.has_loss |= bool(output.losses or phase.parts)
        return output

    def _finish_phase(self, phase: _Phase, batch: Batch) -> StepOutput | None:
        """Return what the function of the phase's `GlobalLoss` gives, if it has one. All ranks must call this."""
        runner, name, is_global = self._runner, phase.name, bool(phase.parts)
        if self.are_in_step and name not in self._phases_with_loss:  # This rank's forward may have given None.
            are_global, have_loss = zip(*self._ranks.exchange((is_global, phase.has_loss)), strict=True)
            if any(have_loss):
                self._phases_with_loss.add(name)
            is_global = any(are_global)
        elif is_global and self.are_in_step and name not in self._global_phases:
            require_switch_on_all(self._ranks, f"in batch {batch.index} of stage {runner.stage!r}")
        if not (is_global or name in self._global_phases):
            return None
        self._global_phases.add(name)
        whole = WholeBatch(phase.parts, self._reader, self._module, self._ranks, is_in_passes=batch.is_in_passes)
        if not whole.num_items:
            return None
        with runner.in_phase(name), runner.as_in_forward():
            output = whole.evaluate(phase.loss, rng.derive_seed(batch.seed, name, "function"))
            return without_graph(runner.named_by_phase(output))
