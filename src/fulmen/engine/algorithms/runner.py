"""One window of the model's training, whatever the algorithm.

The first phase runs as its batches arrive. When the window ends, each phase in turn finishes its `GlobalLoss` and
steps, and the next one runs on the held batches. A run with one forward, no closure and no `GlobalLoss` holds nothing.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from fulmen._support import rng
from fulmen._support.batch import duplicate, size_of
from fulmen._support.memory import is_out_of_memory, release_memory
from fulmen.engine.algorithms.closure import Closures
from fulmen.engine.algorithms.gradient_cache import GradientCache
from fulmen.engine.algorithms.whole_batch import require_switch_on_all
from fulmen.engine.algorithms.window import HeldBatch, Piece, Window
from fulmen.engine.forward.micro_batches import Learner, MicroBatcher, gradients_apart
from fulmen.engine.forward.output import StepOutput, with_result
from fulmen.engine.forward.phases import merged, watching_handovers
from fulmen.engine.optimization.loop import OptimizationLoop
from fulmen.engine.optimization.optimizer import ManagedOptimizer
from fulmen.engine.optimization.timing import BatchInfo
from fulmen.engine.optimization.updater import UpdateResult
from fulmen.engine.passes.buffers import PassBuffers
from fulmen.engine.passes.delivery import Pass
from fulmen.engine.passes.runner import PassRunner

_NO_CONTEXT = contextlib.nullcontext()


class WindowRunner:
    def __init__(
        self,
        loop: OptimizationLoop,
        batcher: MicroBatcher,
        before_step: Callable[[], None],
        buffers: PassBuffers | None,
    ) -> None:
        self.loop, self.batcher, self.module, self.ranks = loop, batcher, batcher.module, loop.reducer.ranks
        self.phases: Sequence[str | None] = self.module._phases or (None,)
        self.window = Window(batcher)
        self._cache = GradientCache(self.window, loop)
        self.closures = Closures(self.window, self._cache, loop)
        self._before_step, self._buffers = before_step, buffers
        names = [managed.name for managed in loop.optimizers if managed.takes_closure]
        self._closure_phases = {name if self.module._phases else None for name in names}
        self._unseen = set(self.phases)  # Whether they return a GlobalLoss is not known yet.
        self._kinds_seen: dict[str | None, set[bool]] = {}  # For those that have run: True is a GlobalLoss.
        learner = Learner([managed.name for managed in loop.optimizers], self._backward, loop.parameters)
        self._learner = learner._replace(before=self._before_forward, restart=self._restart)
        self._held = HeldBatch(0, None, False)
        self._ends_window = self._is_recorded = self._has_switched = False
        self._outputs: list[StepOutput] = []  # Of the window's latest batch, by phase.

    @property
    def holds_batches(self) -> bool:
        return bool(self.module._phases or self._closure_phases or self.batcher.global_phases)

    def run_batch(self, batch: Any, index: int, is_filler: bool, *, ends_window: bool) -> StepOutput:
        """The first phase's forward and backward."""
        held = HeldBatch(index, batch, is_filler, self.module._transfer_random)
        if self.module._phases:
            self.window.hold(held)
        with self.batcher.in_phase(self.phases[0]):
            self._outputs = [self._run(held, batch, ends_window)]
        if not ends_window and self.window.batches:
            self._cache.drop_graphs()
            self.window.end_batch()
        return self._outputs[0]

    def run_passes(self, passes: PassRunner) -> None:
        """The same for a whole window, whose batches are this rank's passes."""
        self.window.passes, held = passes, [HeldBatch(*one) for one in passes.passes]
        for one in held if self.module._phases else ():
            self.window.hold(one)
        with self.batcher.in_phase(self.phases[0]):
            self._outputs = [self._run_passes(passes, held, is_first_phase=True)]
        self.window.set_by_hooks.clear()  # None ran between the passes.

    def _run_passes(self, passes: PassRunner, held: Sequence[HeldBatch], *, is_first_phase: bool) -> StepOutput:
        def run(place: int, one: Pass) -> StepOutput:
            self.loop.reducer.begin_pass(held[place].pass_number)
            batch = one.batch if is_first_phase else duplicate(held[place].batch)
            return self._run(held[place], batch, ends_window=place + 1 == len(held))

        # Otherwise DDP may be in the middle of averaging.
        return passes.run(run, self._buffers, shares_log=self.loop.reducer.has_fixed_order)

    def _run(self, held: HeldBatch, batch: Any, ends_window: bool) -> StepOutput:
        self._held, self._ends_window, log = held, ends_window, self.loop.log
        with watching_handovers(self.module, self._is_split) if self.module._phases else _NO_CONTEXT:
            output = self.loop.run_batch(
                lambda _: self.batcher.run(batch, self._learner, is_filler=held.is_filler),
                update_follows=ends_window,
                updates_metrics=not self.module._phases,
            )
        assert output is not None
        if self.module._phases:
            held.metric_inputs |= log.metric_inputs(output)
        self._held = HeldBatch(0, None, False)
        return output

    def _is_split(self) -> bool:
        return len(self.window.batches) > 1 or (size_of(self._held.batch) or 0) > (self.batcher.size or math.inf)

    # Around each micro-batch's forward

    def _before_forward(self, is_final: bool) -> None:
        phase = self.module._phase
        may_be_global = phase in self.batcher.global_phases or phase in self._unseen
        # The window's last piece keeps its graph for a GlobalLoss, and only a closure runs it again.
        self._is_recorded = phase in self._closure_phases or (may_be_global and not (is_final and self._ends_window))
        if self.window.pieces:
            self._cache.drop_graphs()
        if self._is_recorded:
            self._hold()
            is_a_guess = phase in self._unseen and phase not in self._closure_phases
            self.window.record(self._held, self.batcher.current, is_a_guess=is_a_guess)

    def _hold(self) -> None:
        if not self.module._phases and self._held not in self.window.batches:
            self.window.hold(self._held)

    def _backward(self, output: StepOutput, micro_batches: int, is_final: bool) -> None:
        phase, is_global = self.module._phase, output.global_loss is not None
        if phase in self._unseen:
            is_first = phase not in self._kinds_seen
            self._kinds_seen.setdefault(phase, set()).update([is_global] * bool(is_global or output.losses))
            if is_first:
                self._settle_kind(phase)
        if is_global and not self._is_recorded:
            self.window.pieces.append(Piece(self._held, self.batcher.current._replace(batch=None)))
        if is_global:
            self._has_switched |= phase not in self._unseen and phase not in self.batcher.global_phases
            self.batcher.global_phases.add(phase)
            self._cache.note(self.window.pieces[-1], output)
        # DDP may begin to average only if no other collective comes before the update.
        is_next = self.ranks.size == 1 or (phase is None and not (self.batcher.global_phases or self._unseen))
        self.loop.backward(output, micro_batches, is_final and is_next)

    def _settle_kind(self, phase: str | None) -> None:
        """A collective, after a phase's first forward, and then at each update until some rank has had a loss."""
        kinds = set[bool]().union(*self.ranks.exchange(self._kinds_seen.get(phase, set())))
        if not kinds:
            return
        self._unseen.discard(phase)
        if True in kinds:
            self.batcher.global_phases.add(phase)
        if phase in self.batcher.global_phases or phase in self._closure_phases:
            if self.window.start:
                self.window.start.stop_sparing()
            return
        self.window.forget_pieces()
        self.window.start, self._is_recorded = None, False
        if not self.holds_batches:
            self.window.clear()

    def _restart(self, batch: Any) -> Any:
        """Memory ran out, and the batch begins again."""
        self.window.pieces = [piece for piece in self.window.pieces if piece.held is not self._held]
        return duplicate(self._held.batch) if self._held in self.window.batches else batch

    # The window's end

    def finish(self, due: Sequence[ManagedOptimizer], batch: BatchInfo, payload: object = None) -> UpdateResult:
        if None in self._unseen:
            self._settle_kind(None)
        if not self.holds_batches:
            self.window.clear()
            self._before_step()
            return self.loop.finish_window(due, batch, payload)
        results: list[UpdateResult] = []
        for phase in self.phases:
            mine = [managed for managed in due if phase in (None, managed.name)]
            if results and results[-1].update.status != "applied":
                for managed in mine:
                    managed.count_due()
                continue
            with self.batcher.in_phase(phase):
                if results:
                    self._run_held_batches()
                results.append(self._step(phase, mine, batch, payload))
            self.window.forget_pieces()
        if self.module._phases:
            for held in self.window.batches:
                self.loop.log.update_metrics(held.metric_inputs, is_whole=len(results) == len(self.phases))
        self.window.clear()
        return self.loop.end_update(results, batch)

    def _run_held_batches(self) -> None:
        with self.window.as_in_forward():
            if self.window.passes:
                self._outputs.append(self._run_passes(self.window.passes, self.window.batches, is_first_phase=False))
                return
            for held in self.window.batches:
                self.window.repeat_hooks(held)
                output = self._run(held, duplicate(held.batch), held is self.window.batches[-1])
                self._outputs += [output] * (held is self.window.batches[-1])

    def _step(self, phase: str | None, due: Sequence[ManagedOptimizer], batch: BatchInfo, payload: object) -> Any:
        if self._has_switched:
            self._has_switched = False
            require_switch_on_all(self.ranks, f"at step {batch.step}")
        if phase is not None and phase in self._unseen:
            self._settle_kind(phase)
        if self._buffers and (phase is not None or phase in self.batcher.global_phases):
            self._buffers.share()  # The function and later phases read them.
        if phase in self.batcher.global_phases and (result := self._global_backward()):
            self.loop.add_term(result)
            self._outputs[-1:] = [with_result(output, result) for output in self._outputs[-1:]]
        self._before_step()
        closure = self.closures.step if phase in self._closure_phases else None
        # A phase that sat the window out on every rank has nothing to exchange.
        is_idle = phase is not None and not any(self.ranks.exchange(self.loop.accumulator.pending_items[phase]))
        return self.loop.step(due, batch, payload, closure, is_idle)

    def last_output(self) -> StepOutput:
        """That of the latest batch, with all that is known of it by now."""
        outputs, self._outputs, self.window.passes = self._outputs, [], None
        output = merged(outputs)
        if self.module._phases:
            output.state["loss"] = {phase: output.losses.get(phase) for phase in self.phases}
        return output

    def _global_backward(self) -> StepOutput | None:
        self.loop.reducer.begin_pass(None)
        if not self.batcher.recovers:
            return self._cache.backward(is_last=self.module._phase is None)
        attempt = functools.partial(self._cache.backward, is_last=False)
        with gradients_apart(self.loop.parameters()) as drop_gradients:
            while True:
                result, failure = None, None
                try:
                    result = attempt()
                except (RuntimeError, MemoryError) as error:
                    if not is_out_of_memory(error):
                        raise
                    failure = error.with_traceback(None)
                if not any(self.ranks.exchange(failure is not None)):
                    return result
                drop_gradients()
                self._cache.drop_graphs()
                release_memory()
                if failure is not None:
                    batches = [held.batch for held in self.window.batches]
                    self.batcher.halve(max(batches, key=lambda batch: size_of(batch) or 0), failure)
                    self.batcher.tell_size()
                attempt = self._start_over  # type: ignore[assignment]

    def _start_over(self) -> StepOutput | None:
        """Both passes and the function, in smaller micro-batches. These draw otherwise, so all ranks do it."""
        window, learner = self.window, self._learner._replace(backward=self._note_only, parameters=list)
        first = next((piece for piece in window.pieces if piece.random), None)
        with window.again(keeps_buffers=True):
            if first and first.random:
                vars(self.module).update(first.numbers)
                rng.restore(first.random, self.module.device)
            window.forget_pieces()
            if self._buffers:
                self._buffers.is_shared = False
            for self._held in window.batches:
                self.batcher.run(duplicate(self._held.batch), learner, is_filler=self._held.is_filler)
            return self._cache.backward(is_last=False)

    def _note_only(self, output: StepOutput, *_: object) -> None:
        """Ordinary losses of the window have their gradients already."""
        self._cache.note(self.window.pieces[-1], output)
