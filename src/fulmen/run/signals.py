"""Signals that ask a run to save and leave."""

import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import NoReturn

from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment

from fulmen._support import lightning, messages
from fulmen._support.ranks import Ranks

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)


@contextlib.contextmanager
def handling(numbers: Iterable[int], handler: Callable[[int, object], None]) -> Iterator[None]:
    """Only the main thread can."""
    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in numbers if is_main}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier or signal.SIG_DFL)


class StopRequest:
    """The handler only takes a note. Saving inside it would catch an update half done, and on one rank alone."""

    def __init__(self) -> None:
        self.number = 0
        self.leaves_at_once = False  # While there is nothing to save and no other rank to tell.

    @contextlib.contextmanager
    def listening(self, trainer: Trainer) -> Iterator[None]:
        requeue = _requeue_signal(trainer)

        def note(number: int, _frame: object) -> None:
            is_urgent = self.leaves_at_once and number != requeue
            if os.getpid() == process and (is_urgent or number == self.number == signal.SIGINT):
                raise SystemExit(128 + number)
            self.number = number if number == requeue else self.number or number

        process, self.number, self.leaves_at_once = os.getpid(), 0, trainer.world_size == 1
        with handling({*STOP_SIGNALS, requeue or signal.SIGUSR1}, note), lightning.without_signal_handlers(trainer):
            yield


def leave(trainer: Trainer, number: int, ranks: Ranks, *, has_saved: bool) -> NoReturn:
    """Called on every rank, once any checkpoint is on the disk."""
    done = f"saved at step {trainer.global_step}" if has_saved else "stopped before training began"
    messages.info(f"{signal.Signals(number).name}: {done}. Run it again to go on.")
    if trainer.is_global_zero and number == _requeue_signal(trainer):
        _requeue()
    # Where Lightning itself started this rank, any other code would have it kill rank 0 before that has exited.
    is_child = os.getppid() in ranks.exchange(os.getpid()) or hasattr(trainer.strategy.launcher, "get_extra_results")
    raise SystemExit(0 if is_child and trainer.local_rank > 0 else 128 + number)


def _requeue() -> None:
    array = os.environ.get("SLURM_ARRAY_JOB_ID")
    job = f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}" if array else os.environ["SLURM_JOB_ID"]
    try:
        subprocess.run(["scontrol", "requeue", job], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        messages.warn(f"scontrol could not requeue job {job} ({error}). Submit it again to go on.")


def _requeue_signal(trainer: Trainer) -> int | None:
    environment = lightning.cluster_environment(trainer)
    is_requeued = isinstance(environment, SLURMEnvironment) and environment.auto_requeue
    return environment.requeue_signal if is_requeued else None  # type: ignore[attr-defined]
