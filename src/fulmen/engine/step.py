"""This file leads from one window to one update, phase by phase.

The first phase runs as its batches arrive. At the window's end each phase in turn finishes its `GlobalLoss` and steps,
and the next one runs on the kept batches. A run with one forward, no closure and no `GlobalLoss` keeps nothing.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from fulmen._support import lightning, messages
from fulmen._support.batch import size_of
from fulmen._support.memory import is_out_of_memory, release_memory
from fulmen.engine.batch import Batch, MicroBatch, Pass
from fulmen.engine.counting.pass_check import check_changes
from fulmen.engine.counting.split_check import SplitCheck
from fulmen.engine.forward.output import StepOutput, with_result
from fulmen.engine.forward.passes import PassOutputs, around_passes, has_reader
from fulmen.engine.forward.phases import Handovers, merged
from fulmen.engine.forward.runner import Learner, gradients_apart
from fulmen.engine.forward_only import ForwardOnly
from fulmen.engine.global_loss.discovery import Discovery
from fulmen.engine.global_loss.gradient_cache import GradientCache
from fulmen.engine.optimization.closure import Closures
from fulmen.engine.optimization.optimizer import ManagedOptimizer
from fulmen.engine.optimization.update import Moment
from fulmen.engine.optimization.updater import UpdateResult
from fulmen.engine.parallel import passes
from fulmen.engine.replay import Replay
from fulmen.engine.teacher_check import find_teachers
from fulmen.engine.training import Training
from fulmen.engine.window import Window


class Step:
    """`run_batch` adds a batch's gradients and changes no weight. `finish` turns them into an update."""

    _window: Window  # The current one.

    def __init__(self, training: Training) -> None:
        self.training, self.module, self.ranks = training, training.module, training.ranks
        self.adapter = training.adapter
        self.runner, self.updater, self.hooks = training.runner, training.updater, training.hooks
        self.accumulator, self.reducer = self.updater.accumulator, self.updater.reducer
        self.buffers = training.pass_buffers
        self.phases: Sequence[str | None] = self.adapter.phases or (None,)
        self.replay = Replay(self.runner, is_in_passes=bool(training.setup.plan))
        self.discovery = Discovery(self.phases, training.global_phases, self.ranks)
        self.cache = GradientCache(self.replay, self.updater, self.hooks)
        self.closures = Closures(self.replay, self.cache, self.updater, training.global_phases)
        self._forward_only = ForwardOnly(self.runner, self.ranks, are_in_step=False)
        self._handovers = Handovers(self.module, self.adapter.phases)
        optimizers = self.updater.optimizers
        self._closure_phases = {one.name if self.adapter.phases else None for one in optimizers if one.takes_closure}
        names = [managed.name for managed in optimizers]
        self._learner = Learner(self._backward, names, self._before_forward, self.accumulator.parameters, self._retry)
        self._split_check, self._is_first_batch = SplitCheck(training), True
        self._ends_window = False  # Whether the current pass is the window's last.
        self._has_begun_gradients = False  # In the current phase of this window.
        self._has_warned_of_split = False
        self._outputs: list[StepOutput] = []  # Those of the latest batch, by phase.
        self._metric_inputs: dict[Pass, dict[str, Any]] = {}  # What the phases so far have given for the metrics.

    @property
    def learns(self) -> bool:
        return bool(self.updater.optimizers) and not lightning.skips_backward(self.training.trainer)

    @property
    def keeps_batches(self) -> bool:
        return bool(self.adapter.phases or self._closure_phases or self.training.global_phases)

    # Each batch

    def run_batch(self, window: Window, batch: Batch, phase_number: int = 0) -> None:
        """Run one phase's forward and backward on a batch. The loop calls this for the first phase."""
        runner, updater, phase, self._window = self.runner, self.updater, self.phases[phase_number], window
        if not phase_number:
            self._inspect(batch)
        updater.begin_batch(batch.index)
        # These two keep gradients apart during forward, where an overridden `optimizer_zero_grad` would miss them.
        if self.adapter.is_plain and (runner.recovers or self.reducer.has_fixed_order):
            self._begin_gradients(phase)
        if not phase_number:
            batch.passes = runner.splitter.pad_passes(batch.passes, self.module.device)
            if not self.learns:
                self._outputs = [self._run_without_learning(batch)]
                return
            if self.keeps_batches or self.discovery.may_be_global(phase):
                self.replay.keep(window, batch)
        outputs = PassOutputs(keeps_states=batch.is_in_passes and has_reader(self.training.trainer))
        # Only without DDP's own averaging, which may be under way by then, can the ranks share their `self.log` calls.
        log_ranks = self.ranks if self.reducer.has_fixed_order else None
        around = around_passes(batch, runner, self.buffers, log_ranks)
        with self.training.watching_attributes(batch), runner.in_phase(phase), around as batch_passes:
            for one in batch_passes:
                self._ends_window = batch.ends_window and one is batch.passes[-1]
                self.reducer.begin_pass(None if one.is_filler else one.number)
                if phase is None:
                    output = runner.run(one, self._learner)
                else:
                    output = self._run_phase(phase, one, is_first=not phase_number)
                updater.record(output, updates_metrics=phase is None)
                outputs.add(batch, one, output)
            self.accumulator.agree_on_normalizer(0)  # The others are asking, if this rank has had no pass.
        self._outputs[phase_number:] = [outputs.joined()]
        if window.batches and not batch.ends_window:
            self.cache.drop_graphs()
            self.replay.end_batch()
        self._warn_if_split_on_one_rank()

    def _inspect(self, batch: Batch) -> None:
        """Try forward apart from the run, where there is still something to find out about it."""
        training, counter = self.training, self.runner.counter
        is_split = training.is_split()
        counter.keeps_on_device = not self._closure_phases
        counter.may_wait = is_split or self.updater.guard.policy != "ignore"
        if self._is_first_batch and training.setup.woken:
            find_teachers(training, batch)
        if is_split and self._split_check.is_due() and self.learns:
            self._split_check.run(batch)
        if self.buffers and self.buffers.has_suspects(is_new_run=self._is_first_batch and not self._window.step):
            check_changes(training, self.buffers, batch)
        self._is_first_batch = False

    def _run_without_learning(self, batch: Batch) -> StepOutput:
        log_only = functools.partial(self.updater.log.record, updates_metrics=False)
        return self._forward_only.run(batch, self.updater.record, log_only, self.buffers)

    def _run_phase(self, phase: str, one: Pass, *, is_first: bool) -> StepOutput:
        if not is_first:
            self.replay.renew(one)
        size, batches = self.runner.splitter.size, self._window.batches
        is_split = len(batches) > 1 or len(batches[0].passes) > 1 or (size is not None and one.size > size)
        output = self._handovers.watch(phase, lambda: self.runner.run(one, self._learner), is_split=is_split)
        self._metric_inputs.setdefault(one, {}).update(self.updater.log.metric_inputs(output))
        return output

    def _warn_if_split_on_one_rank(self) -> None:
        size = self.runner.splitter.size
        if self.reducer.has_fixed_order and self.runner.recovers and size and not self._has_warned_of_split:
            self._has_warned_of_split = True
            cause = f"micro_batch_size='auto' has split the passes on one rank. Set it to {size} for all."
            messages.warn_from_this_rank(passes.broken(cause))

    def take_outputs(self, batch: Batch | None) -> dict[str, Any] | None:
        """Return the latest batch's state for its end hooks, with all that is known of it by now."""
        outputs, self._outputs = self._outputs, []
        if batch is None or batch.data is None:
            return None
        output = merged(outputs)
        if self.adapter.phases and self.learns:
            output.state["loss"] = {phase: output.losses.get(phase) for phase in self.phases}
        elif output.state.get("loss") is None and not self.keeps_batches:
            output.state.pop("loss", None)
        return self.adapter.for_hooks(output.state)

    def end_update(self) -> None:
        """Drop the gradients that a plain module's hooks could see until the end of the batch, as under Lightning."""
        self.accumulator.drop_spent()

    # Each micro-batch

    def _is_last(self, micro_batch: MicroBatch) -> bool:
        """Say whether it ends the window for certain. One that may run out of memory does not."""
        return self._ends_window and micro_batch.ends_pass and not self.runner.recovers

    def _before_forward(self, micro_batch: MicroBatch) -> None:
        if micro_batch.source.kept is None:
            return
        phase = self.adapter.phase
        self.cache.drop_graphs()
        # For a GlobalLoss, the window's last micro-batch keeps its graph. Only a closure runs that one again.
        is_needed = phase in self._closure_phases or phase in self.training.global_phases
        if phase in self._closure_phases or (self.discovery.may_be_global(phase) and not self._is_last(micro_batch)):
            self.replay.record(self._window, micro_batch, is_a_guess=not is_needed)

    def _backward(self, micro_batch: MicroBatch, output: StepOutput) -> None:
        window, phase = self._window, self.adapter.phase
        if self.discovery.note(phase, output):
            self._follow_discovery(phase)
        if output.global_loss is not None:
            self.cache.note(self.replay.entry_of(window, micro_batch), micro_batch.data, output)
        self._begin_gradients(phase)
        self.hooks.before_backward(*micro_batch.backward_of(window.seed, phase))
        batches = self.training.trainer.accumulate_grad_batches
        is_last = self._is_last(micro_batch)
        if is_last and self.ranks.size > 1:  # DDP may begin to average only if no other collective comes first.
            if self.accumulator.loss_normalizer is None:
                self.accumulator.agree_on_normalizer(float(output.weight) * micro_batch.siblings * batches)
            is_last = phase is None and not (self.reducer.has_fixed_order or self.discovery.agree(window, phase))
        self.accumulator.backward(output, micro_batches=micro_batch.siblings, batches=batches, is_last=is_last)

    def _begin_gradients(self, phase: str | None) -> None:
        """Once in a window, before its first backward, call the hooks with which Lightning clears the gradients."""
        if self._has_begun_gradients:
            return
        self._has_begun_gradients = True
        for managed in self._optimizers_of(phase, self.updater.optimizers):
            if not self.accumulator.pending_items[managed.name]:
                self.hooks.call("on_before_zero_grad", (self._window.seed, managed.name), managed.optimizer)
                if (plain := self.updater.plain_hooks) and plain.zeroes:
                    plain.zero_grad(managed.optimizer)

    def _follow_discovery(self, phase: str | None) -> None:
        """Keep what the phase's first loss has shown to be needed, and let go of the rest."""
        if phase in self.training.global_phases:
            self.replay.confirm_guess()
        elif not self.keeps_batches:
            self.replay.release(self._window)
        elif phase not in self._closure_phases:
            self.replay.end_phase(self._window)

    def _retry(self, one: Pass) -> None:
        """Forget the micro-batches of a pass that has run out of memory."""
        window = self._window
        window.micro_batches = [micro_batch for micro_batch in window.micro_batches if micro_batch.source is not one]

    # The window's end

    def finish(self, window: Window, moment: Moment, payload: object) -> UpdateResult:
        """Step the due optimizers, phase by phase. `payload` rides along to the other ranks."""
        self._window = window
        results: list[UpdateResult] = []
        due = [self.updater.optimizers[index] for index in window.due or ()]
        learns = self.learns
        phases = self.phases if learns else [None]
        for number, phase in enumerate(phases):
            if results and results[-1].update.status != "applied":  # A dropped phase takes the later ones with it.
                for managed in self._optimizers_of(phase, due):
                    managed.count_due()
                continue
            if number:
                for batch in window.batches:
                    self.run_batch(window, batch, number)
            with self.runner.in_phase(phase):
                results.append(self._finish_phase(phase, self._optimizers_of(phase, due), moment, payload, learns))
        for inputs in self._metric_inputs.values():
            self.updater.log.update_metrics(inputs, has_all_phases=len(results) == len(phases))
        self._metric_inputs = {}
        self.replay.release(window)
        result = self.updater.end_update(results, moment)
        self.ranks.count_update()
        for parameter in self.training.setup.unowned:
            parameter.grad = None
        if self.buffers:
            self.buffers.broadcast()
        else:
            self.training.inspector.after_update()
            self.reducer.share_buffers()
        return result

    def _optimizers_of(self, phase: str | None, optimizers: Sequence[ManagedOptimizer]) -> Sequence[ManagedOptimizer]:
        return optimizers if phase is None else [managed for managed in optimizers if managed.name == phase]

    def _finish_phase(
        self, phase: str | None, due: Sequence[ManagedOptimizer], moment: Moment, payload: object, learns: bool
    ) -> UpdateResult:
        window, updater = self._window, self.updater
        is_global = learns and self.discovery.agree(window, phase)
        self.discovery.check_switch(window.step)
        if self.buffers and (is_global or phase is not None):
            self.buffers.broadcast()  # The function and the later phases read them.
        if is_global and (result := self._global_backward()):
            updater.record(result, updates_metrics=False)
            self._outputs[-1:] = [with_result(output, result) for output in self._outputs[-1:]]
        self.training.inspector.after_backward()
        closure = functools.partial(self.closures.step, window) if learns and phase in self._closure_phases else None
        # A phase that has sat the window out on every rank has no gradients to average.
        is_idle = phase is not None and not any(self.ranks.exchange(self.accumulator.may_have_items(phase)))
        stepped = updater.step(due, moment, payload, closure, is_idle=is_idle)
        self.replay.end_phase(window)
        self.cache.clear()
        self._has_begun_gradients = False
        return stepped

    def _global_backward(self) -> StepOutput | None:
        """Add the gradient of the window's `GlobalLoss`, in smaller micro-batches if memory runs out."""
        window = self._window
        self.reducer.begin_pass(None)
        if not self.runner.recovers:
            return self.cache.backward(window, is_last=self.adapter.phase is None)
        attempt: Callable[[], StepOutput | None] = functools.partial(self.cache.backward, window, is_last=False)
        with gradients_apart(self.accumulator.parameters()) as drop_gradients:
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
                self.cache.drop_graphs()
                release_memory()
                if failure is not None:
                    kept = [one.kept for batch in window.batches for one in batch.passes]
                    self.runner.splitter.halve(max(kept, key=lambda data: size_of(data) or 0), failure)
                    self.runner.announce_size()
                attempt = self._retry_after_oom

    def _retry_after_oom(self) -> StepOutput | None:
        """Run the whole window again. Smaller micro-batches get other random numbers, so every rank does it."""
        window = self._window

        def note(micro_batch: MicroBatch, output: StepOutput) -> None:  # Ordinary losses have their gradients already.
            self.cache.note(self.replay.entry_of(window, micro_batch), micro_batch.data, output)

        learner = self._learner._replace(backward=note, parameters=list)
        with self.replay.rewound(keeps_buffers=True):
            self.replay.end_phase(window)
            self.cache.clear()
            for batch in window.batches:
                with around_passes(batch, self.runner, self.buffers, None) as batch_passes:
                    for one in batch_passes:
                        self.replay.renew(one)
                        self.runner.run(one, learner)
            if self.buffers:
                self.buffers.broadcast()
            return self.cache.backward(window, is_last=False)
