"""This file runs forward on a pass: whole, or in micro-batches that shrink when memory runs out."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from fulmen._support import lightning, messages, rng
from fulmen._support.batch import duplicate
from fulmen._support.memory import is_out_of_memory, release_memory
from fulmen._support.names import listing
from fulmen._support.ranks import Ranks
from fulmen.engine.adapters.base import Adapter, TrainingStep
from fulmen.engine.attributes import loose_attributes
from fulmen.engine.batch import MicroBatch, Pass
from fulmen.engine.counting.counter import ItemCounter
from fulmen.engine.forward.joining import join_outputs, with_lists_in_log_reduced
from fulmen.engine.forward.output import StepOutput, without_graph
from fulmen.engine.forward.snapshot import Snapshot, metrics_in_use
from fulmen.engine.forward.splitter import Splitter
from fulmen.engine.logging.user_log import UserLog

Backward = Callable[[MicroBatch, StepOutput], None]


class Learner(NamedTuple):
    """`Learner` holds what training adds to forward."""

    backward: Backward  # It gets each micro-batch's output while the graph is alive.
    optimizers: Collection[str] | None = None  # The names that a loss may have. None: no loss is needed.
    before_forward: Callable[[MicroBatch], None] | None = None
    parameters: Callable[[], list[Tensor]] = list  # Those whose gradients a failed try must not spoil.
    before_retry: Callable[[Pass], None] | None = None  # Memory has run out, and the pass begins again.


class ForwardRunner:
    """`ForwardRunner` calls forward for one stage, and reads what it returns."""

    def __init__(
        self,
        adapter: Adapter,
        stage: str,
        setting: int | str | None,
        user_log: UserLog,
        lockstep: Ranks | None = None,
        of_training: ItemCounter | None = None,
    ) -> None:
        """`setting` is a `micro_batch_size`. `lockstep` has the ranks if layers communicate, as FSDP2's do."""
        self.adapter, self.module = adapter, adapter.module
        self.stage = stage
        self.user_log = user_log
        self.recovers = setting == "auto"  # Whether it halves the micro-batches when memory runs out.
        self.splitter = Splitter(setting if isinstance(setting, int) else None, lockstep)
        self.counter = ItemCounter(self.module, self.splitter, of_training)
        self.batch_index = 0
        self.training_step: TrainingStep | None = None  # In the fit loop, the strategy's way to forward.
        self.before_second_try: Callable[[], bool] | None = None  # If the first forward fails, this may mend it.
        self._has_tried_splitting = False

    def in_phase(self, phase: str | None) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if phase is None else lightning.overriding(self.adapter, phase=phase)

    def as_in_forward(self) -> contextlib.AbstractContextManager[None]:
        """Return the context that Lightning gives a step, such as autocast."""
        return self.module.trainer.precision_plugin.forward_context()

    def run(self, one: Pass, learner: Learner | None = None, *, is_a_try: bool = False) -> StepOutput:
        """Run a pass's micro-batches, and return their outputs joined and without a graph.

        `is_a_try` says that the caller handles running out of memory.
        """
        if self.recovers and not is_a_try:
            return self._run_until_it_fits(one, learner)
        micro_batches = self.splitter.split(one)
        if len(micro_batches) == 1 and not (is_a_try or one.is_filler or self.user_log.is_holding):
            return self._joined([self.run_micro_batch(micro_batches[0], learner)], [1])
        outputs: list[StepOutput] = []
        sizes: list[int] = []
        with self.user_log.holding(self.module):
            for micro_batch in micro_batches:
                size = micro_batch.weight * (micro_batch.size or 1)
                self.user_log.begin_micro_batch(size)
                output = self.run_micro_batch(micro_batch, learner)
                if micro_batch.weight or not outputs:
                    outputs.append(output)
                    sizes.append(size)
        return self._joined(outputs, sizes)

    def _joined(self, outputs: list[StepOutput], sizes: list[int]) -> StepOutput:
        """Join the outputs. If any batch may be split, a single one takes that form too, to keep the names."""
        if len(outputs) == 1 and not (self.recovers or self.splitter.size):
            return outputs[0]
        return with_lists_in_log_reduced(join_outputs(outputs, sizes))

    def run_micro_batch(self, micro_batch: MicroBatch, learner: Learner | None) -> StepOutput:
        """Call forward once, with the generators seeded from the micro-batch and the phase."""
        if learner and learner.before_forward:
            learner.before_forward(micro_batch)
        if not micro_batch.weight:
            self._filler_snapshot.take()
        output = self._read(self._call_forward(micro_batch), micro_batch, learner)
        if learner:
            learner.backward(micro_batch, output)
        if not micro_batch.weight:
            self._filler_snapshot.restore()
        return without_graph(output)

    def _call_forward(self, micro_batch: MicroBatch) -> Any:
        module, user_log, phase = self.module, self.user_log, self.adapter.phase
        mend, self.before_second_try = self.before_second_try, None
        rng.seed_on(module.device, rng.derive_seed(micro_batch.seed, phase))
        user_log.batch_size, user_log.is_in_forward, user_log.counter = micro_batch.size, True, self.counter
        try:
            with contextlib.nullcontext() if self.stage == "predict" else self.counter.watching(phase):
                if self.training_step:
                    return self.training_step(micro_batch.data, self.batch_index)
                return self.adapter.call(self.stage, micro_batch.data)
        except Exception as error:
            if not isinstance(error, RuntimeError | TypeError) or is_out_of_memory(error) or not (mend and mend()):
                _name_moved_keywords(error, module)
                self._name_place(error, micro_batch.source)
                raise
        finally:
            user_log.batch_size, user_log.is_in_forward, user_log.counter = None, False, None
        return self._call_forward(micro_batch)

    def _name_place(self, error: Exception, one: Pass) -> None:
        if self.training_step:
            batch = f"the batch of {one.origins}" if one.origins else f"batch {self.batch_index} of the epoch"
            error.add_note(f"The run was at step {self.module.global_step}, on {batch}.")

    def _read(self, returned: Any, micro_batch: MicroBatch, learner: Learner | None) -> StepOutput:
        """Check what forward has returned, and count its items if forward has not."""
        output = self.adapter.read(returned, self.stage, micro_batch.size, learner.optimizers if learner else None)
        if self.stage != "predict":
            is_uncounted = output.state.get("num_items") is None
            count = self.counter.count(
                self.adapter.phase, [*output.losses.values()] if is_uncounted else None, micro_batch.data
            )
            if isinstance(count, Tensor):
                output = output._replace(items_on_device=count if micro_batch.weight else None)
            elif count is not None and count != output.num_items:
                state = output.state if self.adapter.is_plain else {**output.state, "num_items": count}
                output = StepOutput(state, output.losses, count)
        if not micro_batch.weight:
            output = output._replace(state={**output.state, "num_items": 0}, num_items=0)
        return self.named_by_phase(output)

    def named_by_phase(self, output: StepOutput) -> StepOutput:
        """Give the loss the name of the current phase, if there is one."""
        if (phase := self.adapter.phase) is None:
            return output
        if output.losses.keys() - {None}:
            raise ValueError(f"forward.{phase}: a phase has one loss. To record its parts, return them under 'log'.")
        losses: dict[str | None, Tensor] = {phase: output.losses[None]} if output.losses else {}
        state = output.state | {"loss": {phase: losses.get(phase)}} if "loss" in output.state else output.state
        return output._replace(state=state, losses=losses, phase=phase)

    # Running out of memory

    def _new_snapshot(self) -> Snapshot:
        return Snapshot(self.module, metrics_in_use(self.module, self.stage).values())

    @functools.cached_property
    def _filler_snapshot(self) -> Snapshot:
        return self._new_snapshot()

    @functools.cached_property
    def _retry_snapshot(self) -> Snapshot:
        return self._new_snapshot()

    def _run_until_it_fits(self, one: Pass, learner: Learner | None) -> StepOutput:
        """Run a pass, and start it again in micro-batches of half the size whenever memory runs out."""
        size_before = self.splitter.size
        if not self._has_tried_splitting:  # Memory may run out only hours later.
            self._has_tried_splitting = True
            self.splitter.warn_unless_splittable(one.data)
        self._retry_snapshot.take()
        with gradients_apart(learner.parameters() if learner else []) as drop_gradients:
            while True:
                try:
                    output = self.run(one, learner, is_a_try=True)
                    break
                except (RuntimeError, MemoryError) as error:
                    if not is_out_of_memory(error):
                        raise
                    drop_gradients()
                    self._retry_snapshot.restore()
                    self.splitter.halve(one.data, error)
                if one.kept is not None:
                    one.data = duplicate(one.kept)
                if learner and learner.before_retry:
                    learner.before_retry(one)
                release_memory()
        if self.splitter.size != size_before:
            self.announce_size()
        return output

    def announce_size(self) -> None:
        messages.info_from_this_rank(
            f"Memory ran out in stage {self.stage!r} on rank {self.module.global_rank}; "
            f"it goes on with micro-batches of {self.splitter.size}."
        )


@contextlib.contextmanager
def gradients_apart(parameters: Sequence[Tensor]) -> Iterator[Callable[[], None]]:
    """Set the earlier gradients aside, as a failed backward leaves partial sums. It yields a way to drop new ones."""
    earlier = [(parameter, parameter.grad) for parameter in parameters if parameter.grad is not None]

    def drop() -> None:
        for parameter in parameters:
            parameter.grad = None

    for parameter, _ in earlier:
        parameter.grad = None
    try:
        yield drop
    finally:
        if both := [(old, parameter.grad) for parameter, old in earlier if parameter.grad is not None]:
            torch._foreach_add_([old for old, _ in both], [new for _, new in both])
        for parameter, old in earlier:
            parameter.grad = old


def _name_moved_keywords(error: Exception, module: LightningModule) -> None:
    """Add a note to forward's error that names the Module's keywords that have moved to the device."""
    may_be_of_devices = isinstance(error, RuntimeError | TypeError) and not is_out_of_memory(error)
    if module.device.type != "cpu" and may_be_of_devices and (moved := loose_attributes(module)):
        error.add_note(
            f"These keywords of the Module have moved to {module.device} with it: {listing(moved)}. If forward needs "
            "one on the CPU, call .cpu() on it there, or pass it as a NumPy array."
        )
