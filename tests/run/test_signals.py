import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import lightning
import psutil
import pytest
import torch
from lightning.pytorch.plugins.environments import SLURMEnvironment
from safetensors.torch import load_file

import fulmen
from tests import processes
from tests.helpers import PYTHONPATH, assert_same, classifier, slow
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


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("number", "ranks"), [(signal.SIGTERM, 1), (signal.SIGINT, 1), (signal.SIGUSR1, 1), (signal.SIGTERM, 2)]
)
def test_a_signal_to_one_rank_saves_at_the_windows_end_and_loses_no_step(number, ranks):
    flags = processes.flags_for("ddp") if ranks > 1 else {}
    assert exit_codes(train, "run", Send([number], ranks - 1), flags, ranks=ranks)[0] == 128 + number
    assert saved() == ["epoch=0-step=2.ckpt"]
    for run_dir in ("run", "whole"):
        processes.on_kept_ranks(train, run_dir, None, flags, ranks=ranks)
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


@pytest.mark.slow
def test_the_waiting_parent_of_forked_ranks_passes_a_signal_on():
    command = [sys.executable, "-c", f"from {__name__} import train_forked; train_forked()"]
    code = subprocess.run(command, env={**os.environ, "PYTHONPATH": PYTHONPATH}, timeout=120, check=False).returncode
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


@pytest.mark.parametrize("kills", [1, slow(4)])
def test_sigkill_at_random_moments(kills):
    stress(kills)  # It holds the assertions.


class SendIn(lightning.Callback):
    """Signals the last rank, at the first call of a hook in or outside the sanity check."""

    def __init__(self, hook, in_sanity_check=False, number=signal.SIGTERM):
        self.in_sanity_check, self.number, self.has_sent = in_sanity_check, number, False
        setattr(self, hook, self.send)

    def send(self, trainer, *_, **__):
        if trainer.sanity_checking == self.in_sanity_check and trainer.global_rank == trainer.world_size - 1:
            if not self.has_sent:
                self.has_sent = True
                os.kill(os.getpid(), self.number)
            else:
                Path("went on").touch()


def train_and_send(run_dir, ranks, *send):
    flags = processes.flags_for("ddp") if ranks > 1 else {}
    data = fulmen.DataModule(Augmented(16), Augmented(40), batch_size=4)
    callbacks = [SendIn(*send)] if send else []
    fit_in(
        run_dir, lambda: [data], max_epochs=2, callbacks=[*callbacks, fulmen.callbacks.EMA("net", decay=0.5)], **flags
    )


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_signal_in_validation_saves_within_a_batch(ranks):
    assert exit_codes(train_and_send, "run", ranks, "on_validation_batch_start", ranks=ranks) == [143] * ranks
    assert (saved(), Path("went on").exists()) == ([f"epoch=0-step={4 // ranks}.ckpt"], False)
    for run_dir in ("run", "whole"):
        processes.on_kept_ranks(train_and_send, run_dir, ranks, ranks=ranks)
    assert_same(load_file("run/model.safetensors"), load_file("whole/model.safetensors"), exactly=True)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    "when", [("on_validation_batch_start", True), ("on_fit_start", False)], ids=["sanity", "start"]
)
def test_a_signal_during_start_up_ends_all_ranks(ranks, when):
    assert exit_codes(train_and_send, "run", ranks, *when, ranks=ranks) == [143] * ranks
    assert list(Path("run").rglob("*.ckpt")) == []


def under_slurm(train, *args):
    os.environ.update(SLURM_JOB_ID="77", SLURM_NTASKS="1", SLURM_PROCID="0", SLURM_LOCALID="0", SLURM_NODEID="0")
    os.environ["PATH"] = str(Path.cwd())
    train(*args)


def test_slurms_signal_during_start_up_leaves_no_file_also_without_scontrol():
    assert exit_codes(under_slurm, train_and_send, "run", 1, "on_validation_batch_start", True, signal.SIGUSR1) == [138]
    assert list(Path().rglob("*.ckpt")) == []


class SendToEach(lightning.Callback):
    def __init__(self, number):
        self.number = number

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 1:
            pids = [os.getpid(), *(child.pid for child in psutil.Process().children())]
            assert len(pids) > 1
            subprocess.run(["/bin/sh", "-c", f"kill -{int(self.number)} {' '.join(map(str, pids))}"], check=True)
            time.sleep(0.5)


def train_with_workers(number, is_plain):
    data = (
        torch.utils.data.DataLoader(Augmented(48), 4, num_workers=1)
        if is_plain
        else fulmen.DataModule(Augmented(48), batch_size=4, num_workers=1)
    )
    fit_in("run", lambda: [data], classifier(), max_epochs=2, accumulate_grad_batches=5, callbacks=SendToEach(number))


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("is_plain", [True, False])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_to_every_process_saves_and_requeues_once(number, is_plain):
    Path("scontrol").write_text('#!/bin/sh\necho "$@" >> called\n')
    Path("scontrol").chmod(0o755)
    assert exit_codes(under_slurm, train_with_workers, number, is_plain) == [128 + number]
    assert saved() == ["epoch=0-step=2.ckpt"]
    assert [path.read_text() for path in Path().glob("called")] == ["requeue 77\n"] * (number == signal.SIGUSR1)


def train_with_a_fork_server(is_plain):
    multiprocessing.set_start_method("forkserver", force=True)
    os.environ["PYTHONPATH"] = PYTHONPATH
    train_with_workers(signal.SIGTERM, is_plain)


@pytest.mark.slow
@pytest.mark.parametrize("is_plain", [True, False])
def test_a_signal_to_every_process_saves_where_workers_would_come_from_a_fork_server(is_plain):
    assert exit_codes(train_with_a_fork_server, is_plain) == [143]
    assert saved() == ["epoch=0-step=2.ckpt"]


class CrashInValidation(lightning.Callback):
    def __init__(self, hard):
        self.hard = hard

    def on_validation_batch_start(self, trainer, *_):
        if not trainer.sanity_checking:
            trainer.strategy.checkpoint_io.wait()
            os._exit(9) if self.hard else 1 / 0


def test_steps_are_safe_from_a_crash_in_validation():
    assert exit_codes(train, "run", CrashInValidation(hard=True), {"save_every": 3, "val_check_interval": 6}) == [9]
    assert saved() == ["epoch=0-step=3.ckpt"]
    with pytest.raises(ZeroDivisionError):
        train("raised", CrashInValidation(hard=False))
    assert len(list(Path("raised").rglob("epoch=0-step=6.ckpt"))) == 1
    for run_dir in ("raised", "whole"):
        train(run_dir)
    assert_same(load_file("raised/model.safetensors"), load_file("whole/model.safetensors"), exactly=True)


def train_forked_in_a_thread():
    (thread := threading.Thread(target=train, args=("run", None, {"strategy": "ddp_fork", "devices": 2}))).start()
    thread.join()


@pytest.mark.slow
def test_forking_from_a_thread():
    command = [sys.executable, "-c", f"from {__name__} import train_forked_in_a_thread as run; run()"]
    subprocess.run(command, env={**os.environ, "PYTHONPATH": PYTHONPATH}, timeout=120, check=False)
    assert Path("run/model.safetensors").exists()
