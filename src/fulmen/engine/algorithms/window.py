"""The batches since the last update, held so that forward can run on them again."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fulmen._support import rng
from fulmen._support.batch import copied, duplicate
from fulmen._support.compare import write_mark
from fulmen.engine.algorithms.arguments import Arguments
from fulmen.engine.forward.global_loss import GlobalLoss
from fulmen.engine.forward.micro_batches import Learner, MicroBatch, MicroBatcher, rows_of
from fulmen.engine.forward.output import StepOutput
from fulmen.engine.forward.rollback import Rollback, metrics_in_use
from fulmen.engine.passes.runner import PassRunner


@dataclasses.dataclass(eq=False)
class HeldBatch:
    index: int  # In its epoch; for a pass, in its update.
    batch: Any
    is_filler: bool
    transfer_random: dict[str, Any] | None = None  # From before the user's transfer hooks, which may draw.
    metric_inputs: dict[str, Any] = dataclasses.field(default_factory=dict)  # Of the phases so far.
    scalars: dict[str, Any] = dataclasses.field(default_factory=dict)  # The module's, as the batch found them.

    @property
    def pass_number(self) -> int | None:
        return None if self.is_filler else self.index


@dataclasses.dataclass(eq=False)
class Piece:
    """One forward pass of the current phase, and what it began with."""

    held: HeldBatch
    part: MicroBatch  # Without its batch.
    random: dict[str, Any] | None = None  # None: it was not recorded, so it keeps its graph.
    numbers: dict[str, Any] = dataclasses.field(default_factory=dict)  # The module's attributes that are numbers.
    arguments: Arguments | None = None  # If it returned a GlobalLoss.
    loss: GlobalLoss | None = None  # While its graph is alive.


class Window:
    def __init__(self, batcher: MicroBatcher) -> None:
        self.batcher, self.module = batcher, batcher.module
        self.batches: list[HeldBatch] = []
        self.pieces: list[Piece] = []
        self.passes: PassRunner | None = None  # If the batches are the passes of one update.
        self.start: Rollback | None = None  # The buffers before the first recorded piece.
        self._has_start = False
        self.set_by_hooks: set[str] = set()  # The module's scalars that have changed between the window's batches.
        self._marks: dict[str, object] = {}
        self._ends: list[Rollback] = []  # Spare ones, as building them takes a while.

    def hold(self, held: HeldBatch) -> None:
        """Before forward, which may write to the batch."""
        if held not in self.batches[-1:]:
            held.batch = duplicate(held.batch)
            held.scalars = copied(self._scalars())
            self.note_hooks()
            self.batches.append(held)

    def _scalars(self) -> dict[str, Any]:
        found = (self.module._own_attributes() | self.module._buffers).items()
        return {n: v for n, v in found if type(v) in (int, float, bool) or (isinstance(v, Tensor) and v.numel() == 1)}

    def end_batch(self) -> None:
        self._marks = {n: write_mark(v) if isinstance(v, Tensor) else v for n, v in self._scalars().items()}

    def note_hooks(self) -> None:
        """Whatever has changed since `end_batch` is their work, such as a weight that ramps up."""
        if self.batches:
            before = self._marks
            self.end_batch()
            self.set_by_hooks |= {name for name, mark in self._marks.items() if mark != before.get(name)}

    def repeat_hooks(self, held: HeldBatch) -> None:
        for name in self.set_by_hooks & held.scalars.keys():
            if isinstance(now := getattr(self.module, name), Tensor):
                now.data.copy_(held.scalars[name])
            else:
                vars(self.module)[name] = held.scalars[name]

    def record(self, held: HeldBatch, part: MicroBatch, *, is_a_guess: bool = False) -> None:
        """Called before a forward pass that may have to be repeated. For a mere guess, large buffers are spared."""
        if not self._has_start:
            self.remember_start(spares_constants=is_a_guess)
        random, numbers = rng.capture(self.module.device), self.module._own_numbers()
        self.pieces.append(Piece(held, part._replace(batch=None), random, numbers))

    def remember_start(self, *, spares_constants: bool = False) -> Rollback:
        self.start = self.start or Rollback(self.module, spares_constants=spares_constants, with_numbers=True)
        self.start.remember()
        self._has_start = True
        return self.start

    def forget_pieces(self) -> None:
        self.pieces, self._has_start = [], False

    def clear(self) -> None:
        self.batches, self.set_by_hooks = [], set()
        self.forget_pieces()

    @contextlib.contextmanager
    def as_in_forward(self) -> Iterator[None]:
        torch.clear_autocast_cache()  # It may have casts of weights that have changed since.
        with torch.enable_grad(), self.module.trainer.precision_plugin.forward_context():
            yield

    @contextlib.contextmanager
    def again(self, *, keeps_buffers: bool = False) -> Iterator[None]:
        """Inside, the module is as the first piece found it. Buffers, metrics, logs and draws keep no trace."""
        module = self.module
        end = (
            self._ends.pop()
            if self._ends
            else Rollback(module, metrics_in_use(module, "fit").values(), with_numbers=True)
        )
        numbers = {name: vars(module)[name] for piece in self.pieces for name in piece.numbers}
        end.remember()
        if self.start and self._has_start:
            self.start.restore()
        try:
            with rng.set_aside(module.device), self.batcher.user_log.held_back(), self.as_in_forward():
                yield
        finally:
            end.restore(only_metrics=keeps_buffers)
            vars(module).update({} if keeps_buffers else numbers)
            self._ends.append(end)

    def replay(self, piece: Piece, backward: Callable[[StepOutput], None]) -> StepOutput:
        """One piece, inside `again`. `backward` gets its output with the graph."""
        assert piece.random is not None
        if not piece.part.rows or not piece.part.rows[0]:
            self.repeat_hooks(piece.held)
            if self.passes and self.start:
                self.start.restore()
        vars(self.module).update(piece.numbers)
        part = piece.part._replace(batch=duplicate(rows_of(piece.held.batch, piece.part.rows)))
        rng.restore(piece.random, self.module.device)
        return self.batcher.run_one(part, Learner(None, lambda output, *_: backward(output), list), 1, False)
