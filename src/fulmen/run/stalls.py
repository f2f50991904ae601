"""This file reports a run that makes no progress: which ranks are behind, and the line that each is at.

A thread on each rank looks at the loop's counters and at the main thread's stack, so training itself does nothing for
it. The ranks tell each other through the key-value store that they met by, which needs no collective and no folder.
"""

import contextlib
import faulthandler
import functools
import json
import math
import multiprocessing
import os
import sys
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch.distributed as dist

from fulmen._support import messages
from fulmen.data.worker_signals import SHOW_STACK
from fulmen.engine.engine import Engine
from fulmen.run.whereabouts import READING, Whereabouts, position_of, whereabouts_of

_LEAST_BY_DEFAULT = 300  # Seconds.
_TIMES_THE_LONGEST = 10  # By default, a stall lasts this many times the longest pause so far.
_TIMES_AT_FIRST = 10  # The first update and the first validation batch may compile or tune kernels.
_LONGEST_TICK = 5
_TICKS_TO_ANSWER = 4


@contextlib.contextmanager
def reporting_stalls(engine: Engine, timeout: float | None) -> Iterator[None]:
    """Watch the fit from a thread. All ranks must enter this. None follows the run's pace."""
    if timeout == math.inf:
        yield
        return
    thread = _Watchdog(engine, timeout)
    thread.start()
    try:
        yield
    finally:
        thread.is_over.set()
        thread.join(1)
        _stack_dump.cancel()


class _Watchdog(threading.Thread):
    """`_Watchdog` looks at the run every few seconds, and reports each stall once."""

    def __init__(self, engine: Engine, timeout: float | None) -> None:
        super().__init__(name="fulmen-stalls", daemon=True)
        self._engine, self._timeout, self._main = engine, timeout, threading.get_ident()
        self._tick = min(_LONGEST_TICK, (timeout or math.inf) / 4)
        self._board = _Board(engine) if engine.run.ranks.size > 1 else None
        self.is_over = threading.Event()
        self._longest = 0.0  # The longest pause after which the run has gone on.

    def run(self) -> None:
        position, since, has_reported = None, time.monotonic(), False
        while not self.is_over.wait(self._tick):
            now, place = time.monotonic(), whereabouts_of(self._engine, self._main)
            if place is None or place.is_compiling or position_of(self._engine) != position:
                self._longest = max(self._longest, now - since)
                position, since, has_reported = position_of(self._engine), now, False
            limit = self._timeout or max(_LEAST_BY_DEFAULT, _TIMES_THE_LONGEST * self._longest)
            if place and place.is_warming_up:
                limit *= _TIMES_AT_FIRST
            _stack_dump.start(limit + _TICKS_TO_ANSWER * self._tick)
            stalled = place if now - since >= limit else None
            with contextlib.suppress(RuntimeError):  # The store is gone with its rank, and the job is about to fail.
                if self._board:
                    self._board.post(stalled)
                if stalled and not has_reported:
                    has_reported = self._report(stalled, round(now - since, 1))

    def _report(self, mine: Whereabouts, seconds: float) -> bool:
        """Report if no rank is at work any more, and say whether that is so. The lowest rank that answers speaks."""
        everyones = self._board.read() if self._board else [mine]
        if everyones is None:
            return False
        if next(rank for rank, theirs in enumerate(everyones) if theirs) == self._engine.run.ranks.own:
            messages.warn_from_this_rank(describe(everyones, seconds))
        if mine.doing == READING:
            for worker in multiprocessing.active_children():
                with contextlib.suppress(OSError):
                    os.kill(worker.pid or 0, SHOW_STACK)
        return True


class _Board:
    """`_Board` holds each rank's latest word in the store: a sign of life, and its place if it has stalled."""

    def __init__(self, engine: Engine) -> None:
        ranks = engine.run.ranks
        prefix = ranks.exchange(f"fulmen stalls {uuid.uuid4().hex}")[0]
        self._store = dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())  # It has no public name.
        self._own, self._size, self._count = ranks.own, ranks.size, 0
        self._heard: dict[int, tuple[int, int]] = {}  # By rank: its count, and this rank's when that was new.
        self.post(None)
        ranks.exchange(None)  # Reading a key that is missing would wait.

    def post(self, stalled: Whereabouts | None) -> None:
        self._count += 1
        self._store.set(str(self._own), json.dumps([self._count, stalled]))

    def read(self) -> list[Whereabouts | None] | None:
        """Return where each rank has stalled, with None for one that does not answer. It is None if any is at work."""
        found, is_any_at_work = list[Whereabouts | None](), False
        for rank, text in enumerate(self._store.multi_get([str(rank) for rank in range(self._size)])):
            count, place = json.loads(text)
            if self._heard.get(rank, (None,))[0] != count:
                self._heard[rank] = (count, self._count)
            is_silent = self._count - self._heard[rank][1] >= _TICKS_TO_ANSWER
            is_any_at_work |= not (place or is_silent)
            found.append(Whereabouts(*place) if place and not is_silent else None)
        return None if is_any_at_work else found


def describe(everyones: Sequence[Whereabouts | None], seconds: float) -> str:
    """Return the report: one line for each group of ranks at one place, those that are behind first."""
    groups = defaultdict[str, list[int]](list)
    by_progress = sorted(range(len(everyones)), key=lambda rank: theirs.order if (theirs := everyones[rank]) else [])
    for rank in by_progress:
        place = everyones[rank]
        silent = "no answer. It is frozen or gone, or C code holds Python's lock, and then its stderr has its stack"
        groups[f"at step {place.step}, {place.doing}, at {place.line}" if place else silent].append(rank)
    orders = [place.order if place else [] for place in everyones]
    behind = [rank for rank, order in enumerate(orders) if order == min(orders)]
    verdict = f"Behind: {_ranks(behind)}."
    if len(behind) == len(everyones):
        verdict = "All ranks are equally far." if len(everyones) > 1 else ""
    elif (first := everyones[behind[0]]) and first.is_waiting:
        verdict += f" It waits in a collective that {_ranks(sorted({*by_progress} - {*behind}))} left out."
    lines = [f"No progress for {seconds:.4g} seconds. {verdict}".strip()]
    lines += [f"  {_ranks(ranks)}: {text}" for text, ranks in groups.items()]
    return "\n".join([*lines, "The run keeps waiting. stall_timeout sets when this is reported."])


def _ranks(numbers: list[int]) -> str:
    """Return "rank 3", or "ranks 0-2, 5"."""
    spans: list[list[int]] = []
    for number in sorted(numbers):
        if spans and spans[-1][-1] == number - 1:
            spans[-1][1:] = [number]
        else:
            spans.append([number])
    return f"rank{'s' if len(numbers) > 1 else ''} {', '.join('-'.join(map(str, span)) for span in spans)}"


class _StackDump:
    """`_StackDump` prints all stacks to stderr unless it is started again in time.

    It works while C code holds Python's lock.
    """

    def __init__(self) -> None:
        self._lock, self._is_started = threading.RLock(), False

    def start(self, seconds: float) -> None:
        self._cancel_before_forks()
        with self._lock, contextlib.suppress(OSError, ValueError, RuntimeError, OverflowError):
            faulthandler.dump_traceback_later(seconds, file=sys.__stderr__ or 2)
            self._is_started = True

    def cancel(self) -> None:
        with self._lock:
            if self._is_started:
                faulthandler.cancel_dump_traceback_later()
            self._is_started = False

    @functools.cache  # noqa: B019  # There is one instance.
    def _cancel_before_forks(self) -> None:
        """Cancel the timer before a fork.

        A child would wait at its exit for the timer's thread, which it does not have.
        """

        def before() -> None:
            self._lock.acquire()
            self.cancel()

        os.register_at_fork(before=before, after_in_parent=lambda: self._lock.release(), after_in_child=self.__init__)  # type: ignore[misc]


_stack_dump = _StackDump()
