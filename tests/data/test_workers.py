"""What a dataset does inside a worker."""

import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import fulmen


def ended_by_subprocess():
    with subprocess.Popen(["sleep", "5"]) as child:
        child.terminate()
        return child.wait()


def ended_by_fork():
    ready, tell = os.pipe()
    child = os.fork()
    if not child:
        os.write(tell, b"!")
        time.sleep(5)
        os._exit(0)
    os.read(ready, 1)
    os.kill(child, signal.SIGTERM)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def signalled_itself():
    os.kill(os.getpid(), signal.SIGTERM)
    return 0


@pytest.mark.skipif(sys.platform != "linux", reason="workers block signals only on Linux")
def test_a_workers_child_processes_can_be_terminated_and_the_worker_cannot():
    jobs = [ended_by_subprocess, ended_by_fork, signalled_itself, ended_by_subprocess]
    data = fulmen.DataModule(val=jobs, batch_size=None, collate_fn=lambda job: job(), num_workers=1)
    assert list(data.val_dataloader()) == [-signal.SIGTERM, -signal.SIGTERM, 0, -signal.SIGTERM]


def test_a_datasets_own_generator_draws_anew_in_each_worker_and_epoch():
    class Drawing(list):
        def __getitem__(self, index):
            return self.chance.random()

    dataset = Drawing(range(4))
    dataset.chance = np.random.default_rng(0)
    loader = fulmen.DataModule(dataset, batch_size=1, num_workers=2).train_dataloader()
    assert len({batch.item() for _ in range(2) for batch in loader}) == 8
