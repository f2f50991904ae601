"""Running forward on a batch: whole, or in micro-batches that shrink when memory runs out."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from lightning.fabric.utilities.data import sized_len
from torch import Tensor

from fulmen._support import batch as batches
from fulmen._support import lightning, messages, rng
from fulmen._support.memory import is_out_of_memory, release_memory
from fulmen._support.names import listing
from fulmen._support.ranks import Ranks
from fulmen.engine.base import ModuleBase
from fulmen.engine.forward.item_count import ItemCounter
from fulmen.engine.forward.joining import join_outputs
from fulmen.engine.forward.output import StepOutput, read_output, without_graph
from fulmen.engine.forward.rollback import Rollback, metrics_in_use
from fulmen.engine.parallel.base import has_collective_layers
from fulmen.engine.recording.user_log import UserLog


class Learner(NamedTuple):
    """What training adds to a forward pass."""

    optimizers: Collection[str] | None  # None: no loss is needed.
    backward: Callable[[StepOutput, int, bool], None]  # (output, micro-batches in the batch, is the final one)
    parameters: Callable[[], list[Tensor]]
    before: Callable[[bool], None] | None = None  # Before each forward: (is the final one)
    restart: Callable[[Any], Any] | None = None  # When memory has run out: gives the batch to try again.


class MicroBatch(NamedTuple):
    batch: Any
    size: int | None
    is_weightless: bool  # Run only to keep this rank in step with the others.
    rows: tuple[int, int] | None = None  # Of its batch. None: all.


def rows_of(batch: Any, rows: tuple[int, int] | None) -> Any:
    return batch if rows is None else batches.slice_batch(batch, batches.splittable_size(batch), slice(*rows))


_NO_MICRO_BATCH = MicroBatch(None, None, False)


class MicroBatcher:
    """Runs one stage's batches."""

    def __init__(
        self,
        module: ModuleBase,
        stage: str,
        setting: int | str | None,
        user_log: UserLog,
        lockstep: Ranks | None,
    ) -> None:
        """`lockstep`: the ranks, if layers communicate, so that all must run as many micro-batches."""
        self.module = module
        self.stage = stage
        self.recovers = setting == "auto"
        self.size = setting if isinstance(setting, int) else None
        self.user_log = user_log
        self.lockstep = lockstep
        self.has_several_loaders = False  # Each field of a batch is then one loader's batch.
        self.global_phases: set[str | None] = set()  # Those that have returned a GlobalLoss. None is the only one.
        self.phases_with_loss: set[str | None] = set()  # In evaluation, on any rank.
        self.ranks_are_in_step = False  # In evaluation: there are several, with as many batches each.
        self.current = _NO_MICRO_BATCH  # While a learner is called.
        self._counter = ItemCounter(lambda: self.has_several_loaders)
        self._has_tried_splitting = False
        self._rollback: Rollback | None = None

    def begin_loader(self, first_batch: Any, loader: object, ranks: Ranks) -> None:
        """A loader's first batch is a full one, unless it is the only one."""
        is_only = sized_len(loader) == 1
        self._counter.matters = not is_only or ranks.size > 1
        samples = getattr(loader, "batch_size", None)
        self._counter.is_time_major = not is_only and samples != 1 and batches.is_time_major(first_batch, samples)

    def in_phase(self, phase: str | None) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if phase is None else lightning.overriding(self.module, _phase=phase)

    def named(self, output: StepOutput) -> StepOutput:
        """A phase's loss goes by the phase's name."""
        if (phase := self.module._phase) is None:
            return output
        if output.losses.keys() - {None}:
            raise ValueError(f"forward.{phase}: a phase has one loss. To record its parts, return them under 'log'.")
        losses: dict[str | None, Tensor] = {phase: output.losses[None]} if output.losses else {}
        state = output.state | {"loss": {phase: losses.get(phase)}} if "loss" in output.state else output.state
        return output._replace(state=state, losses=losses)

    def run(self, batch: Any, learner: Learner | None = None, *, is_filler: bool = False) -> StepOutput:
        """The batch's output, without a graph. A filler keeps a rank in step, and counts for nothing."""
        if self.size is None and not (self.recovers or is_filler):
            return self.run_one(MicroBatch(batch, batches.size_of(batch), False), learner, 1, True)
        if self.recovers:
            return self._run_until_it_fits(batch, learner, is_filler)
        return self._run_split(batch, learner, is_filler)

    def _run_split(self, batch: Any, learner: Learner | None, is_filler: bool) -> StepOutput:
        parts = self._split(batch, is_filler)
        if self.lockstep and self.size:
            parts += [parts[-1]._replace(is_weightless=True)] * (max(self.lockstep.exchange(len(parts))) - len(parts))
        if len(parts) == 1 and not (self.recovers or is_filler):
            return self.run_one(parts[0], learner, 1, True)
        outputs, calls = [], []
        for number, part in enumerate(parts, start=1):
            with self.user_log.held_back() as logged:
                output = self.run_one(part, learner, len(parts), number == len(parts) and not self.recovers)
            if not part.is_weightless or number == 1:
                outputs.append(output)
                calls.append((logged, 0 if part.is_weightless else part.size or 1))
        joined = outputs[0] if len(outputs) == 1 else join_outputs(outputs, [size for _, size in calls])
        self.user_log.release(self.module, calls)
        return joined

    def _split(self, batch: Any, is_filler: bool) -> list[MicroBatch]:
        if self.size is None:
            return [MicroBatch(batch, batches.size_of(batch), is_filler)]
        size = self._splittable_size(batch)
        if size <= self.size:
            return [MicroBatch(batch, size, is_filler)]
        spans = [(start, min(size, start + self.size)) for start in range(0, size, self.size)]
        return [MicroBatch(batches.slice_batch(batch, size, slice(a, b)), b - a, is_filler, (a, b)) for a, b in spans]

    def _splittable_size(self, batch: Any) -> int:
        if self._counter.is_time_major:
            raise ValueError(
                "micro_batch_size: the batch has its samples on the second axis, so splitting the first would cut "
                "the sequences. Use batch_first=True, or a smaller batch_size with accumulate_grad_batches."
            )
        sizes = {batches.size_of(field) for _, field in batches.fields_of(batch)} if self.has_several_loaders else ()
        if len(sizes) > 1 and max(size or 0 for size in sizes) > (self.size or 1):
            counts = listing(sorted(size or 0 for size in sizes))
            raise ValueError(
                f"micro_batch_size: the training loaders give batches of {counts} samples, which cannot be "
                "split alike. Give them one batch size, or use smaller batches with accumulate_grad_batches."
            )
        return batches.splittable_size(batch)

    def _try_splitting(self, batch: Any) -> None:
        """At the first batch, as memory may run out only hours later."""
        self._has_tried_splitting = True
        try:
            batches.slice_batch(batch, self._splittable_size(batch), slice(0, 1))
        except ValueError as error:
            messages.warn_once(f"micro_batch_size='auto' will not help if memory runs out. {error}", topic="auto")

    @functools.cached_property
    def _draws_unseen(self) -> bool:
        return any(map(rng.has_hidden_generator, self.module.modules()))

    def run_one(self, part: MicroBatch, learner: Learner | None, count: int, is_final: bool) -> StepOutput:
        batch, size, is_weightless, _ = self.current = part
        if learner and learner.before:
            learner.before(is_final)
        if is_weightless:
            self.rollback.remember()
        if self._draws_unseen:  # At every forward, so that a resume, a validation or a second run changes no draw.
            rng.reseed_hidden_generator(self.module.device)
        self.user_log.batch_size = size
        self.user_log.is_in_forward = True
        try:
            returned = self.module(batch, self.stage)
        finally:
            self.user_log.batch_size, self.user_log.is_in_forward = None, False
        output = read_output(returned, size, optimizers=learner and learner.optimizers)
        is_uncounted = output.losses and output.state.get("num_items") is None and self.stage != "predict"
        if is_uncounted and (found := self._counter.count(returned, batch, size)) is not None:
            output = StepOutput({**output.state, "num_items": int(found)}, output.losses, int(found))
        if is_weightless:
            output = output._replace(state={**output.state, "num_items": 0}, num_items=0)
        output = self.named(output)
        if learner:
            learner.backward(output, count, is_final)
        self.current = _NO_MICRO_BATCH
        if is_weightless:
            self.rollback.restore()
        return without_graph(output)

    @property
    def rollback(self) -> Rollback:
        if self._rollback is None:
            self._rollback = Rollback(self.module, metrics_in_use(self.module, self.stage).values())
        return self._rollback

    def _run_until_it_fits(self, batch: Any, learner: Learner | None, is_filler: bool) -> StepOutput:
        size_before = self.size
        if not self._has_tried_splitting:
            self._try_splitting(batch)
        self.rollback.remember()
        with gradients_apart(learner.parameters() if learner else []) as drop_gradients:
            while True:
                try:
                    output = self._run_split(batch, learner, is_filler)
                    break
                except (RuntimeError, MemoryError) as error:
                    if not is_out_of_memory(error):
                        raise
                    drop_gradients()
                    self.rollback.restore()
                    self.halve(batch, error)
                batch = learner.restart(batch) if learner and learner.restart else batch
                release_memory()
        if self.size != size_before:
            self.tell_size()
        return output

    def tell_size(self) -> None:
        messages.info_from_this_rank(
            f"Memory ran out in stage {self.stage!r} on rank {self.module.global_rank}; "
            f"it goes on with micro-batches of {self.size}."
        )

    def halve(self, batch: Any, error: BaseException) -> None:
        failed = min(self._splittable_size(batch), self.size or float("inf"))
        if failed <= 1:
            error.add_note(
                "micro_batch_size='auto' is down to one sample, and that does not fit. Try shorter samples, "
                "precision='bf16-mixed', activation checkpointing, or sharding with FSDP2."
            )
            raise error
        self.size = (int(failed) + 1) // 2


class MicroBatchers(dict[str, MicroBatcher]):
    """One for each stage, made when it is first needed."""

    def __init__(self, module: ModuleBase, user_log: UserLog, ranks: Ranks) -> None:
        self.module = module
        self.user_log = user_log
        self.ranks = ranks

    def __missing__(self, stage: str) -> MicroBatcher:
        setting = self.module.micro_batch_size
        in_lockstep = setting is not None and self.ranks.size > 1 and has_collective_layers(self.module)
        if in_lockstep and setting == "auto":
            raise ValueError(
                "micro_batch_size: 'auto' cannot work where layers talk across ranks (FSDP2, SyncBatchNorm): "
                "one rank would start again while the others wait for it. Give an int."
            )
        self[stage] = MicroBatcher(self.module, stage, setting, self.user_log, self.ranks if in_lockstep else None)
        return self[stage]

    def state_dict(self) -> dict[str, Any]:
        return {"micro_batch_sizes": {stage: batcher.size for stage, batcher in self.items() if batcher.recovers}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for stage, size in state["micro_batch_sizes"].items():
            if self[stage].recovers:
                self[stage].size = size


@contextlib.contextmanager
def gradients_apart(parameters: Sequence[Tensor]) -> Iterator[Callable[[], None]]:
    """A failed backward leaves partial sums, so earlier gradients wait elsewhere. It gives a way to drop new ones."""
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
