import os
import subprocess
import sys

import pytest
import torch

from tests.helpers import PYTHONPATH, ROOT, assert_same, batches, mlp, slow, train_by_hand
from tests.processes import free_port

SCRIPT = str(ROOT / "tests/launched.py")


def torchrun(node, port):
    where = ["--master-addr=127.0.0.1", f"--master-port={port}", f"--node-rank={node}"]
    return ["-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1", *where, SCRIPT, "ddp", "1", "2"]


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [slow("ddp"), slow("ddp_spawn"), "ddp_fork", slow("two nodes")])
def test_each_launcher_gives_one_large_batch(launcher):
    port = free_port()
    commands = [torchrun(node, port) for node in (0, 1)] if launcher == "two nodes" else [[SCRIPT, launcher, "2", "1"]]
    environment = {**os.environ, "PYTHONPATH": PYTHONPATH, "OMP_NUM_THREADS": "1"}
    processes = [subprocess.Popen([sys.executable, *command], env=environment) for command in commands]
    try:
        assert [process.wait(timeout=200) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.terminate()
    assert_same(torch.load("weights.pt"), train_by_hand(mlp(), batches([16]) * 2))
