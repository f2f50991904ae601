"""This file handles the signals that ask a run to save and leave."""

import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment
from torch.multiprocessing import ProcessExitedException

from fulmen._support import lightning, messages
from fulmen._support.ranks import Ranks
from fulmen.run import first_rank

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)


@contextlib.contextmanager
def handling(numbers: Iterable[int], handler: Callable[[int, object], None]) -> Iterator[None]:
    """Install a handler during the block. Outside the main thread Python allows none, and this does nothing."""
    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in numbers if is_main}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier or signal.SIG_DFL)


class Leaving(SystemExit):
    """`Leaving` ends a run that has had a signal. `requeues` says that this rank is to ask Slurm for another start."""

    def __init__(self, code: int, *, requeues: bool) -> None:
        super().__init__(code)
        self.requeues = requeues


class StopRequest:
    """`StopRequest` notes a signal for the loop to act on.

    A save inside the handler would catch one rank in mid-update.
    """

    def __init__(self) -> None:
        self.number = 0
        self.leaves_at_once = False  # It is set while there is nothing to save and no other rank to tell.

    @contextlib.contextmanager
    def listening(self, trainer: Trainer) -> Iterator[None]:
        """Note signals during the block, in place of Lightning's handlers. A second SIGINT exits at once."""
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
    """Exit with 128 plus the signal, through `leaving_last`. All ranks call this after any save."""
    done = f"saved at step {trainer.global_step}" if has_saved else "stopped before training began"
    messages.info(f"{signal.Signals(number).name}: {done}. Run it again to go on.")
    # Where Lightning itself started this rank, any other code would have it kill rank 0 before that has exited.
    is_child = os.getppid() in ranks.exchange(os.getpid()) or has_spawned_ranks(trainer)
    code = 0 if is_child and trainer.local_rank > 0 else 128 + number
    raise Leaving(code, requeues=trainer.is_global_zero and number == _requeue_signal(trainer))


@contextlib.contextmanager
def leaving_last(trainer: Trainer) -> Iterator[None]:
    """Hold an exit back until the block has ended on rank 0, whose mirror then has the last checkpoint.

    A requeue kills the job at once, and so does a launcher when any rank has exited.
    """
    try:
        yield
    except Leaving as leaving:
        first_rank.wait_for(trainer)
        if leaving.requeues:
            _requeue()
        raise SystemExit(leaving.code) from None


def has_spawned_ranks(trainer: Trainer) -> bool:
    """Say whether the ranks are children of the script's process, as under `ddp_spawn`, which only waits for them."""
    return hasattr(trainer.strategy.launcher, "get_extra_results")


@contextlib.contextmanager
def passed_on_to_ranks(trainer: Trainer) -> Iterator[None]:
    """Pass signals on to spawned ranks, and exit as they do. Under `ddp_spawn` and `ddp_fork` this process waits."""
    launcher: Any = trainer.strategy.launcher
    if not has_spawned_ranks(trainer):
        yield
        return
    parent = os.getpid()

    def pass_on(number: int, _frame: object) -> None:
        if os.getpid() != parent or not launcher.procs:
            raise SystemExit(128 + number)
        # As SIGTERM, since a terminal's SIGINT has reached the ranks too, and a second one would stop them unsaved.
        received.append(number)
        os.kill(launcher.procs[0].pid, signal.SIGTERM)

    received: list[int] = []
    try:
        with handling(STOP_SIGNALS, pass_on):
            yield
    except ProcessExitedException as error:
        if error.exit_code - 128 not in STOP_SIGNALS:
            raise
        raise SystemExit(128 + received[0] if received else error.exit_code) from None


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
