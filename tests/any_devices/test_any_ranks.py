"""The same bits on any number of ranks."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import lightning
import psutil
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import fulmen
from tests.helpers import PYTHONPATH, ROOT, assert_same, batches, mlp, slow, trainer
from tests.processes import _loopback, free_port, on_kept_ranks


def plain(self, batch, stage):
    loss = F.cross_entropy(self.net(batch[0]), batch[1])
    self.log(f"{stage}_own", loss, on_step=False, on_epoch=True)
    return {"loss": loss}


def with_experts(self, batch, stage):
    """Some passes leave a parameter unused, and one is used by none."""
    return {"loss": F.cross_entropy(self.net["ab"[int(batch[1][0] == 0)]](batch[0]), batch[1])}


def with_sparse_rows(self, batch, stage):
    return {"loss": F.cross_entropy(self.net["mlp"](self.net["rows"]((5 * batch[0].abs()).long()).sum(1)), batch[1])}


def with_images(self, batch, stage):
    return {"loss": F.cross_entropy(self.net(batch[0].repeat(1, 16).view(-1, 4, 4, 4)), batch[1])}


def with_temperature(self, batch, stage):
    def loss(a, b, scale):
        logits = scale * F.dropout(a, 0.1) @ self.net["head"](b).T + (a @ self.queue.clone().T).mean()
        if stage == "fit":
            self.queue.copy_(torch.cat([self.queue[2:], b.detach()[-2:]]))
        return F.cross_entropy(logits, torch.arange(len(a)))

    a, b = (self.net["body"](batch[0] + torch.randn_like(batch[0])) for _ in range(2))
    return {"loss": fulmen.GlobalLoss(loss, a, b, self.scale.exp())}


class Augmenting(fulmen.Module):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] + torch.randn_like(batch[0]), batch[1]


class Counting(nn.Module):
    """It has a number that forward changes, and a cache that grows with the samples."""

    def __init__(self):
        super().__init__()
        self.net, self.scale, self.length = mlp(), 1.0, 0
        self.register_buffer("table", torch.zeros(0), persistent=False)

    def forward(self, x):
        if (length := 1 + int(x.abs().sum())) > self.length:
            self.length, self.table = length, torch.linspace(0, 1, length)
        self.scale *= 0.95 if self.training else 1
        return self.net(x) * self.scale * self.table[length - 1]


class Noisy(fulmen.Module):
    def on_train_batch_start(self, batch, index):
        self.net[0].bias.data += torch.rand(()) / 10


def contrastive():
    body = nn.Sequential(nn.BatchNorm1d(4), nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3)))
    net, scale = nn.ModuleDict({"body": body, "head": nn.Linear(3, 3)}), nn.Parameter(torch.zeros(()))
    module = fulmen.Module(forward=with_temperature, net=net, scale=scale, micro_batch_size=2)
    module.register_buffer("queue", torch.zeros(6, 3))
    return module


MODULES = {
    "unused parameters": lambda: fulmen.Module(forward=with_experts, net=nn.ModuleDict({n: mlp() for n in "abc"})),
    "sparse gradients": lambda: fulmen.Module(
        forward=with_sparse_rows,
        net=nn.ModuleDict({"rows": nn.Embedding(50, 4, sparse=True), "mlp": mlp()}),
        optim={"rows": {"modules": "net.rows", "optimizer": "SparseAdam"}, "rest": {}},
    ),
    "channels last": lambda: fulmen.Module(
        forward=with_images,
        net=nn.Sequential(nn.Conv2d(4, 9, 3), nn.Flatten(), nn.Linear(36, 3)).to(memory_format=torch.channels_last),
    ),
    "a line search": lambda: fulmen.Module(
        forward=plain, net=mlp(), optim={"type": "LBFGS", "max_iter": 3, "line_search_fn": "strong_wolfe"}
    ),
    "transfer hooks": lambda: Augmenting(forward=plain, net=mlp()),
    "attributes of a layer": lambda: fulmen.Module(forward=plain, net=Counting()),
    "hooks that draw": lambda: Noisy(forward=plain, net=mlp()),
    "a temperature and a queue": contrastive,
}


def under_the_stock_trainer(ranks):
    found = {}
    for name, build in MODULES.items():
        lightning.seed_everything(3, verbose=False)
        module, (train, val) = build(), (TensorDataset(*rows) for rows in batches([54, 26]))
        running = trainer(max_epochs=2, devices=ranks, deterministic=True, gradient_clip_val=0.1)
        running.fit(module, fulmen.DataModule(train, val, batch_size=4, global_batch_size=20))
        found[name] = {**module.state_dict(), **running.callback_metrics}
    return found


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, slow(3)])
def test_special_cases_end_alike_on_every_rank(ranks):
    expected = under_the_stock_trainer(1)
    assert {"fit_own", "validate_own"} <= expected["transfer hooks"].keys()
    for found in on_kept_ranks(under_the_stock_trainer, ranks, ranks=ranks):
        assert_same(found, expected, exactly=True)


def agent(port, is_host):
    meeting = f"is_host={int(is_host)},last_call_timeout=5,keep_alive_interval=1,keep_alive_max_attempt=5"
    flags = ["--nnodes=1:2", "--max-restarts=3", "--local-addr=127.0.0.1", "--rdzv-backend=c10d"]
    flags += [f"--rdzv-endpoint=127.0.0.1:{port}", f"--rdzv-conf={meeting}"]
    environment = {"PYTHONPATH": PYTHONPATH, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": _loopback()}
    environment |= {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    command = [sys.executable, "-m", "torch.distributed.run", *flags, ROOT / "tests/any_devices/elastic.py", "elastic"]
    return psutil.Popen(command, env=os.environ | environment)


def kill(process):
    """Its worker too, which would train on."""
    for one in [process, *process.children(recursive=True)] if process.poll() is None else ():
        one.send_signal(signal.SIGKILL)


@pytest.mark.slow
@pytest.mark.timeout(500)
def test_an_elastic_job_that_loses_a_node_ends_with_the_same_bits():
    port = free_port()
    survivor, victim = agent(port, is_host=True), agent(port, is_host=False)
    try:
        while not Path("waiting").exists():
            assert survivor.poll() is None
            time.sleep(0.1)
        kill(victim)
        assert survivor.wait(timeout=300) == 0
    finally:
        kill(survivor)
        kill(victim)
    assert re.findall(r"devices: (\d)", Path("elastic/config.yaml").read_text())[-2:] == ["2", "1"]
    environment = {**os.environ, "PYTHONPATH": PYTHONPATH, "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, ROOT / "tests/any_devices/elastic.py", "whole"], env=environment, check=True)
    assert Path("elastic/model.safetensors").read_bytes() == Path("whole/model.safetensors").read_bytes()
    lines = [
        re.search(r"hash of the weights.*", Path(run, "summary.md").read_text())[0] for run in ("elastic", "whole")
    ]
    assert lines[0] == lines[1] and "threads per process: 1" in lines[0]
