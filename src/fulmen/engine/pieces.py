"""Running forward on a batch: whole, or in micro-batches that shrink when memory runs out."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from fulmen._support import batch as batches
from fulmen._support import messages
from fulmen._support.memory import is_out_of_memory, release_memory
from fulmen._support.ranks import Ranks
from fulmen.engine.recording.user_log import UserLog
from fulmen.engine.rollback import Rollback, metrics_in_use
from fulmen.engine.state import Outcome, read_state, without_graph


class Learner(NamedTuple):
    """What training adds to a forward pass."""

    optimizers: Collection[str]
    backward: Callable[[Outcome, int, bool], None]  # (outcome, pieces in the batch, nothing can follow it)
    parameters: Callable[[], list[Tensor]]


class _Piece(NamedTuple):
    batch: Any
    size: int | None
    is_weightless: bool


class Pieces:
    def __init__(
        self,
        module: LightningModule,
        stage: str,
        setting: int | str | None,
        user_log: UserLog,
        lockstep: Ranks | None,
    ) -> None:
        """`lockstep`: the ranks, if layers talk across them so that all must run as many pieces."""
        self.module = module
        self.stage = stage
        self.recovers = setting == "auto"
        self.size = setting if isinstance(setting, int) else None
        self.user_log = user_log
        self.lockstep = lockstep
        self._rollback: Rollback | None = None

    def run(self, batch: Any, learner: Learner | None = None, *, is_filler: bool = False) -> Outcome:
        """The batch's outcome, without a graph. A filler keeps a rank in step, and counts for nothing."""
        if self.recovers:
            return self._run_until_it_fits(batch, learner, is_filler)
        return self._run_split(batch, learner, is_filler)

    def _run_split(self, batch: Any, learner: Learner | None, is_filler: bool) -> Outcome:
        pieces = [_Piece(part, size, is_filler) for part, size in self._split(batch)]
        if self.lockstep and self.size:
            pieces += [pieces[-1]._replace(is_weightless=True)] * (
                max(self.lockstep.exchange(len(pieces))) - len(pieces)
            )
        if len(pieces) == 1 and not (self.recovers or is_filler):
            return self._run_piece(pieces[0], learner, 1, True)
        outcomes, calls = [], []
        for number, piece in enumerate(pieces, start=1):
            with self.user_log.held_back() as logged:
                outcome = self._run_piece(piece, learner, len(pieces), number == len(pieces) and not self.recovers)
            if not piece.is_weightless or number == 1:
                outcomes.append(outcome)
                calls.append((logged, 0 if piece.is_weightless else piece.size or 1))
        joined = outcomes[0] if len(outcomes) == 1 else _join(outcomes, [size for _, size in calls])
        self.user_log.release(self.module, calls)
        return joined

    def _split(self, batch: Any) -> list[tuple[Any, int | None]]:
        if self.size is None:
            return [(batch, batches.size_of(batch))]
        size = batches.splittable_size(batch)
        if size <= self.size:
            return [(batch, size)]
        spans = [slice(start, min(size, start + self.size)) for start in range(0, size, self.size)]
        return [(batches.slice_batch(batch, size, rows), rows.stop - rows.start) for rows in spans]

    def _run_piece(self, piece: _Piece, learner: Learner | None, count: int, is_final: bool) -> Outcome:
        batch, size, is_weightless = piece
        if is_weightless:
            self.rollback.remember()
        self.user_log.batch_size = size
        outcome = read_state(self.module(batch, self.stage), size, optimizers=learner and learner.optimizers)
        self.user_log.batch_size = None
        if is_weightless:
            outcome = Outcome({**outcome.state, "num_items": 0}, outcome.losses, 0)
        if learner:
            learner.backward(outcome, count, is_final)
        if is_weightless:
            self.rollback.restore()
        return without_graph(outcome)

    @property
    def rollback(self) -> Rollback:
        if self._rollback is None:
            self._rollback = Rollback(self.module, metrics_in_use(self.module, self.stage).values())
        return self._rollback

    def _run_until_it_fits(self, batch: Any, learner: Learner | None, is_filler: bool) -> Outcome:
        # A failed backward leaves partial sums, so earlier gradients wait elsewhere until this batch is done.
        parameters = learner.parameters() if learner else []
        earlier = [(parameter, parameter.grad) for parameter in parameters if parameter.grad is not None]
        size_before = self.size
        self.rollback.remember()
        try:
            while True:
                for parameter, _ in earlier:
                    parameter.grad = None
                try:
                    outcome = self._run_split(batch, learner, is_filler)
                    break
                except (RuntimeError, MemoryError) as error:
                    if not is_out_of_memory(error):
                        raise
                    for parameter in parameters:
                        parameter.grad = None
                    self.rollback.restore()
                    self._halve(batch, error)
                release_memory()
        finally:
            _add_back(earlier)
        if self.size != size_before:
            messages.info_from_this_rank(
                f"Memory ran out in stage {self.stage!r} on rank {self.module.global_rank}; "
                f"it goes on with micro-batches of {self.size}."
            )
        return outcome

    def _halve(self, batch: Any, error: BaseException) -> None:
        failed = min(batches.splittable_size(batch), self.size or float("inf"))
        if failed <= 1:
            error.add_note(
                "micro_batch_size='auto' is down to one sample, and that does not fit. Try shorter samples, "
                "precision='bf16-mixed', activation checkpointing, or sharding with FSDP2."
            )
            raise error
        self.size = (int(failed) + 1) // 2


def _add_back(earlier: Sequence[tuple[Tensor, Tensor]]) -> None:
    both = [(old, parameter.grad) for parameter, old in earlier if parameter.grad is not None]
    if both:
        torch._foreach_add_([old for old, _ in both], [new for _, new in both])
    for parameter, old in earlier:
        parameter.grad = old


def _join(outcomes: Sequence[Outcome], sizes: Sequence[int]) -> Outcome:
    weights = [outcome.num_items for outcome in outcomes]
    state = batches.join([outcome.state for outcome in outcomes], weights, sizes)
    if "num_items" in state:
        state["num_items"] = sum(weights)
    losses = batches.join([outcome.losses for outcome in outcomes], weights, sizes)
    return Outcome(state, losses, sum(weights), tuple(outcomes))
