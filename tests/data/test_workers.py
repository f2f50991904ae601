"""What a dataset does inside a worker."""

import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch

import fulmen
from tests.processes import CONTEXT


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


def tensors_of_every_kind(_):
    grid = torch.arange(12.0).view(3, 4)
    kinds = {"grid": grid, "column": grid[:, 1], "transposed": grid.T, "empty": grid[:0].clone(), "flags": grid > 5}
    return kinds | {"half": grid.bfloat16(), "scalar": torch.tensor(3), "large": torch.arange(2.0**18)}


def through_a_worker(collate):
    return next(iter(fulmen.DataModule(range(2), batch_size=2, num_workers=1, collate_fn=collate).train_dataloader()))


def test_tensors_arrive_from_a_worker_as_they_were_made():
    arrived = through_a_worker(tensors_of_every_kind)
    torch.testing.assert_close(arrived, tensors_of_every_kind(None), rtol=0, atol=0, check_stride=True)
    assert arrived["grid"].data_ptr() % 64 == 0
    assert arrived["large"].is_shared()
    arrived["grid"].zero_()
    assert not arrived["column"].any()


def test_a_batch_may_have_more_small_tensors_than_the_process_may_open_files():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (512, limits[1]))
    try:
        arrived = through_a_worker(lambda _: [torch.tensor(number) for number in range(1000)])
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert list(map(int, arrived)) == list(range(1000))


def test_a_batch_that_cannot_leave_its_worker_raises_and_does_not_hang():
    with pytest.raises(TypeError, match=r"cannot send its batch.*cannot pickle 'generator'.*num_workers=0"):
        through_a_worker(lambda samples: (sample for sample in samples))


def die_with_unread_batches(pipe):
    """Each batch is larger than a pipe holds. The workers inherit `pipe`, and hold it open for as long as they live."""
    multiprocessing.set_start_method("fork", force=True)
    batches = iter(fulmen.DataModule(torch.zeros(64, 2**15), batch_size=2, num_workers=2).train_dataloader())
    next(batches)
    pipe.send([worker.pid for worker in multiprocessing.active_children()])
    time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGKILL)


def test_workers_end_when_the_training_process_is_killed():
    mine, theirs = CONTEXT.Pipe(duplex=False)
    CONTEXT.Process(target=die_with_unread_batches, args=(theirs,)).start()
    theirs.close()
    workers = mine.recv()
    have_ended = mine.poll(20)
    if not have_ended:
        for worker in workers:
            os.kill(worker, signal.SIGKILL)
    assert len(workers) == 2
    assert have_ended
