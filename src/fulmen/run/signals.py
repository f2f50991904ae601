"""Signals that ask a run to save and leave."""

import os
import signal
import subprocess
import threading
from typing import NoReturn

from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment, SLURMEnvironment

from fulmen._support import lightning, messages

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)


class StopRequest:
    """The handler only takes a note. Saving inside it would catch an update half done, and on one rank alone."""

    def __init__(self) -> None:
        self.number = 0

    def listen(self, trainer: Trainer) -> None:
        """After Lightning has set its own handlers. It puts the original ones back when the run ends."""
        self.number = 0
        if threading.current_thread() is threading.main_thread():
            for number in {*STOP_SIGNALS, _requeue_signal(trainer) or signal.SIGUSR1}:
                signal.signal(number, self._note)

    def _note(self, number: int, _frame: object) -> None:
        if number == self.number == signal.SIGINT:
            raise SystemExit(128 + number)
        self.number = self.number or number


def leave(trainer: Trainer, number: int) -> NoReturn:
    """Called on every rank, once the checkpoint is on the disk."""
    messages.info(f"{signal.Signals(number).name}: saved at step {trainer.global_step}. Run it again to go on.")
    if trainer.is_global_zero and number == _requeue_signal(trainer):
        array = os.environ.get("SLURM_ARRAY_JOB_ID")
        job = f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}" if array else os.environ["SLURM_JOB_ID"]
        if subprocess.run(["scontrol", "requeue", job], check=False).returncode:
            messages.warn(f"scontrol could not requeue job {job}. Submit it again to go on.")
    environment = lightning.cluster_environment(trainer)
    # Where Lightning itself started this rank, any other code would have it kill rank 0 before that has exited.
    is_lightnings_child = isinstance(environment, LightningEnvironment) and trainer.local_rank > 0
    raise SystemExit(0 if is_lightnings_child else 128 + number)


def _requeue_signal(trainer: Trainer) -> int | None:
    environment = lightning.cluster_environment(trainer)
    return (
        environment.requeue_signal if isinstance(environment, SLURMEnvironment) and environment.auto_requeue else None
    )
