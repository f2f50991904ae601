"""This file reads and writes Lightning's counters, which its callbacks and `self.log` go by."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from lightning.pytorch import Trainer

from fulmen._support.lightning.overrides import overriding


def count_steps_both_ways(checkpoint: dict[str, Any]) -> None:
    """Put `global_step` in both of a checkpoint's counters. Automatic and manual optimization each have their own."""
    if loop := checkpoint.get("loops", {}).get("fit_loop"):
        steps = dict.fromkeys(("ready", "completed"), checkpoint["global_step"])
        loop["epoch_loop.manual_optimization.optim_step_progress"]["total"] = steps
        loop["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"]["total"] = steps


class Counters(NamedTuple):
    """`Counters` holds Lightning's counters as they stand."""

    epochs: int  # Finished ones.
    batches_of_open_epoch: int
    total_batches: int
    logger_step: int


def read_counters(trainer: Trainer) -> Counters:
    epochs: Any = trainer.fit_loop.epoch_progress.current
    loop, batches = trainer.fit_loop.epoch_loop, trainer.fit_loop.epoch_loop.batch_progress
    done = batches.current.processed if epochs.ready > epochs.processed else 0  # type: ignore[attr-defined]
    return Counters(epochs.processed, done, batches.total.ready, loop._batches_that_stepped)


@contextlib.contextmanager
def keeping_counters(trainer: Trainer) -> Iterator[None]:
    """Put Lightning's counters back after the block."""
    loop, step, logger_step = trainer.fit_loop, trainer.global_step, trainer.fit_loop.epoch_loop._batches_that_stepped
    states = [(progress, progress.state_dict()) for progress in (loop.epoch_progress, loop.epoch_loop.batch_progress)]
    try:
        yield
    finally:
        for progress, state in states:
            progress.load_state_dict(state)
        write_global_step(trainer, step)
        write_logger_step(trainer, logger_step)


@contextlib.contextmanager
def with_limits(trainer: Trainer, max_epochs: int | None, max_steps: int) -> Iterator[None]:
    loop = trainer.fit_loop
    with overriding(loop, max_epochs=max_epochs), overriding(loop.epoch_loop, max_steps=max_steps):
        yield


def write_epochs(trainer: Trainer, *, finished: int, is_open: bool) -> None:
    progress = trainer.fit_loop.epoch_progress
    for tracker in (progress.current, progress.total):
        vars(tracker).update(
            ready=finished + is_open, started=finished + is_open, processed=finished, completed=finished
        )


def write_batches(trainer: Trainer, in_epoch: int, total: int) -> None:
    progress = trainer.fit_loop.epoch_loop.batch_progress
    for tracker, count in ((progress.current, in_epoch), (progress.total, total)):
        vars(tracker).update(ready=count, started=count, processed=count, completed=count)


def write_is_last_batch(trainer: Trainer, is_last: bool) -> None:
    trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = is_last


def write_global_step(trainer: Trainer, step: int) -> None:
    """Set both counters of steps. Lightning reads one, by whether optimization is automatic at that moment."""
    loop = trainer.fit_loop.epoch_loop
    automatic, manual = (
        loop.automatic_optimization.optim_progress.optimizer.step,
        loop.manual_optimization.optim_step_progress,
    )
    automatic.total.ready = automatic.total.completed = manual.total.ready = manual.total.completed = step


def write_logger_step(trainer: Trainer, step: int) -> None:
    """Set the x of the rows that go to the loggers."""
    trainer.fit_loop.epoch_loop._batches_that_stepped = step
