"""This file runs a window again, as later phases, closures and a `GlobalLoss` need."""

import contextlib
import dataclasses
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fulmen._support.batch import copied, duplicate
from fulmen._support.compare import write_mark
from fulmen.engine.attributes import own_numbers, own_scalars
from fulmen.engine.batch import Batch, MicroBatch, Pass
from fulmen.engine.forward.output import StepOutput
from fulmen.engine.forward.runner import Backward, ForwardRunner, Learner
from fulmen.engine.forward.snapshot import Snapshot, metrics_in_use
from fulmen.engine.window import Window


class Replay:
    """`Replay` keeps what a window's micro-batches began with, so that forward can repeat them with the same values.

    Their random draws need no keeping, as they follow from the seeds.
    """

    def __init__(self, runner: ForwardRunner, *, is_in_passes: bool) -> None:
        self.runner = runner
        self.is_in_passes = is_in_passes  # Every pass then starts from the same buffers.
        self._module = runner.module
        self._numbers: dict[MicroBatch, dict[str, Any]] = {}  # The module's own, before each recorded forward.
        self._scalars: dict[Pass, dict[str, Any]] = {}  # The same with one-element tensors, before each kept batch.
        self._marks: dict[str, object] = {}  # Of those scalars, after the latest batch.
        self._set_by_hooks: set[str] = set()  # The scalars that have changed between two batches.
        self._latest_recorded: weakref.ref[MicroBatch] | None = None
        self._start: Snapshot | None = None  # The buffers before the phase's first recorded forward.
        self._spare_snapshots: list[Snapshot] = []  # Building one walks all layers.

    def keep(self, window: Window, batch: Batch) -> None:
        """Copy a batch before forward can write to it."""
        if window.batches:
            before = self._marks
            self.end_batch()
            self._set_by_hooks |= {name for name, mark in self._marks.items() if mark != before.get(name)}
        scalars = copied(own_scalars(self._module))
        for one in batch.passes:
            one.kept, self._scalars[one] = duplicate(one.data), scalars
        window.batches.append(batch)

    def end_batch(self) -> None:
        """Note the module's scalars. What differs at the next batch is a hook's work, such as a loss's weight."""
        scalars = own_scalars(self._module)
        self._marks = {name: write_mark(one) if isinstance(one, Tensor) else one for name, one in scalars.items()}

    def record(self, window: Window, micro_batch: MicroBatch, *, is_a_guess: bool) -> None:
        """Add a micro-batch to the window before its forward. For a mere guess, large buffers are not copied."""
        if not self._numbers:
            self._start = self._start or Snapshot(self._module, spares_constants=is_a_guess, with_numbers=True)
            self._start.take()
        recorded = dataclasses.replace(micro_batch, data=None)
        self._numbers[recorded] = own_numbers(self._module)
        window.micro_batches.append(recorded)
        self._latest_recorded = weakref.ref(micro_batch)

    def entry_of(self, window: Window, micro_batch: MicroBatch) -> MicroBatch:
        """Return the window's entry for the running micro-batch. One that was not recorded is added now."""
        if self._latest_recorded is None or self._latest_recorded() is not micro_batch:
            window.micro_batches.append(dataclasses.replace(micro_batch, data=None))
        self._latest_recorded = None
        return window.micro_batches[-1]

    def confirm_guess(self) -> None:
        """Copy the large buffers too from now on, as forward does have to run again."""
        if self._start:
            self._start.stop_sparing()

    def can_repeat(self, micro_batch: MicroBatch) -> bool:
        return micro_batch in self._numbers

    def end_phase(self, window: Window) -> None:
        window.micro_batches, self._numbers, self._latest_recorded = [], {}, None

    def release(self, window: Window) -> None:
        """Let go of all that was kept for this window."""
        self.end_phase(window)
        for one in self._scalars:
            one.kept = None
        window.batches, self._scalars, self._set_by_hooks = [], {}, set()

    def renew(self, one: Pass) -> None:
        """Make a kept pass, and the scalars that hooks set, as they were before its first forward."""
        one.data = duplicate(one.kept)
        self._repeat_hooks(one)

    def _repeat_hooks(self, one: Pass) -> None:
        scalars = self._scalars[one]
        for name in self._set_by_hooks & scalars.keys():
            if isinstance(live := getattr(self._module, name), Tensor):
                live.data.copy_(scalars[name])
            else:
                vars(self._module)[name] = scalars[name]

    @contextlib.contextmanager
    def rewound(self, *, keeps_buffers: bool = False) -> Iterator[None]:
        """Put the module back as the first recorded forward found it.

        Buffers, metrics and logs keep no trace of the block.
        """
        module = self._module
        if self._spare_snapshots:
            end = self._spare_snapshots.pop()
        else:
            end = Snapshot(module, metrics_in_use(module, "fit").values(), with_numbers=True)
        numbers = {name: vars(module)[name] for recorded in self._numbers.values() for name in recorded}
        end.take()
        if self._start and self._numbers:
            self._start.restore()
            vars(module).update(next(iter(self._numbers.values())))
        try:
            with self.runner.user_log.discarding():
                yield
        finally:
            end.restore_metrics()
            if not keeps_buffers:
                end.restore()
                vars(module).update(numbers)
            self._spare_snapshots.append(end)

    def repeat(self, micro_batch: MicroBatch, backward: Backward) -> StepOutput:
        """Run a recorded micro-batch again, inside `rewound`. `backward` gets its output with the graph."""
        if not micro_batch.first_row:
            self._repeat_hooks(micro_batch.source)
            if self.is_in_passes and self._start:
                self._start.restore()
        vars(self._module).update(self._numbers[micro_batch])
        kept, rows = micro_batch.source.kept, micro_batch.rows
        data = duplicate(kept if rows is None else self.runner.splitter.rows_of(kept, rows))
        with torch.enable_grad():  # An optimizer's step, which calls a closure, has turned it off.
            return self.runner.run_micro_batch(dataclasses.replace(micro_batch, data=data), Learner(backward))
