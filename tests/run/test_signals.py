import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import lightning
import pytest
from lightning.pytorch.plugins.environments import SLURMEnvironment
from safetensors.torch import load_file

import fulmen
from tests import processes
from tests.helpers import ROOT, assert_same
from tests.run.stops import Augmented, fit_in
from tests.stress import stress


class Send(lightning.Callback):
    """Signals one rank in the first batch of the second window."""

    def __init__(self, numbers, rank, pid=None):
        self.numbers, self.rank, self.pid = numbers, rank, pid

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        for number in self.numbers if (trainer.fit_loop.total_batch_idx, trainer.global_rank) == (2, self.rank) else ():
            os.kill(self.pid or os.getpid(), number)
            time.sleep(1 if self.pid else 0)  # For it to be passed on.


def train(run_dir, send=None, flags=None):
    data = fulmen.DataModule(Augmented(48), Augmented(6), batch_size=4)
    fit_in(run_dir, lambda: [data], max_epochs=2, accumulate_grad_batches=2, callbacks=send, **flags or {})


def exit_codes(function, *args, ranks=1):
    with tempfile.TemporaryDirectory() as folder:
        return processes.wait(processes.start(function, *args, ranks=ranks, folder=folder), folder)


def saved():
    return [path.name for path in Path("run/checkpoints").glob("*.ckpt")]


@pytest.mark.parametrize(
    ("number", "ranks"), [(signal.SIGTERM, 1), (signal.SIGINT, 1), (signal.SIGUSR1, 1), (signal.SIGTERM, 2)]
)
def test_a_signal_to_one_rank_saves_at_the_windows_end_and_loses_no_step(number, ranks):
    flags = processes.flags_for("ddp") if ranks > 1 else {}
    assert exit_codes(train, "run", Send([number], ranks - 1), flags, ranks=ranks)[0] == 128 + number
    assert saved() == ["epoch=0-step=2.ckpt"]
    for run_dir in ("run", "whole"):
        processes.on_ranks(train, run_dir, None, flags, ranks=ranks)
    assert_same(load_file("run/model.safetensors"), load_file("whole/model.safetensors"), exactly=True)


def train_and_signal_the_group():
    os.setpgid(0, 0)
    data = fulmen.DataModule(Augmented(48), batch_size=4, num_workers=1)
    fit_in("run", lambda: [data], max_epochs=2, callbacks=Send([signal.SIGTERM], 0, pid=-os.getpid()))


def test_a_signal_to_the_whole_group_spares_the_workers():
    assert exit_codes(train_and_signal_the_group) == [128 + signal.SIGTERM]
    assert saved() == ["epoch=0-step=3.ckpt"]


def test_a_second_sigint_stops_at_once():
    assert exit_codes(train, "run", Send([signal.SIGINT] * 2, 0)) == [130]
    assert not Path("run/checkpoints").exists()


def train_forked():
    train("run", Send([signal.SIGUSR1], 1, pid=os.getpid()), {"strategy": "ddp_fork", "devices": 2})


def test_the_waiting_parent_of_forked_ranks_passes_a_signal_on():
    command = [sys.executable, "-c", f"from {__name__} import train_forked; train_forked()"]
    code = subprocess.run(command, env={**os.environ, "PYTHONPATH": str(ROOT)}, timeout=120, check=False).returncode
    assert (code, len(saved())) == (128 + signal.SIGUSR1, 1)


def train_under_slurm():
    os.environ.update(SLURM_JOB_ID="77", SLURM_NTASKS="1", PATH=f"{Path.cwd()}:{os.environ['PATH']}")
    os.environ.update(SLURM_PROCID="0", SLURM_LOCALID="0", SLURM_NODEID="0")
    train("run", Send([signal.SIGHUP], 0), {"plugins": [SLURMEnvironment(requeue_signal=signal.SIGHUP)]})


def test_slurm_requeues_after_the_save():
    Path("scontrol").write_text('#!/bin/sh\necho "$@" run/checkpoints/*.ckpt > called\n')
    Path("scontrol").chmod(0o755)
    assert exit_codes(train_under_slurm) == [128 + signal.SIGHUP]
    assert Path("called").read_text() == "requeue 77 run/checkpoints/epoch=0-step=2.ckpt\n"


def test_sigkill_at_random_moments():
    stress(kills=4)  # It holds the assertions.
