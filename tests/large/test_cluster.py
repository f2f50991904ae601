"""Slurm, NFS, S3's policies and several machines. All are stand-ins that behave as their documentation says."""

import errno
import fcntl
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import fsspec
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import TensorDataset

import fulmen
from fulmen._support import files, ranks
from fulmen._support.locks import LOCK
from fulmen.data import workers
from fulmen.engine.parallel import fixed_order
from fulmen.run import mirror, uploads
from fulmen.run_folder import status
from tests import processes
from tests.helpers import PYTHONPATH, ROOT, assert_same, batches, classifier, slow, trainer
from tests.processes import on_ranks, rank
from tests.run.sweeps import At, fit
from tests.run.test_mirror import Store, bucket, flaky, server, wait_for  # noqa: F401
from tests.run.test_signals import exit_codes


def as_slurm_task(count):
    os.environ.update(SLURM_JOB_ID="77", SLURM_NTASKS=str(count), SLURM_NTASKS_PER_NODE=str(count), SLURM_NODEID="0")
    os.environ.update(SLURM_PROCID=str(rank()), SLURM_LOCALID=str(rank()), PATH=f"{Path.cwd()}:{os.environ['PATH']}")


def slow_mirror(seconds):
    fsspec.register_implementation("flaky", Store, clobber=True)
    Store.before = lambda: time.sleep(seconds)
    return f"flaky://{Path('store').resolve()}"


def preempted(count):
    as_slurm_task(count)
    Path(f"pid{rank()}").write_text(str(os.getpid()))
    flags = {"strategy": "ddp", "devices": count} if count > 1 else {}
    try:
        fit(mirror=slow_mirror(0.1), callbacks=At(2, lambda: signal.raise_signal(signal.SIGUSR1)), **flags)
    finally:
        assert "step=3" in str(fulmen.Run("store").checkpoints)  # A launcher ends the job when any rank has exited.


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("count", [1, 2])
def test_the_last_checkpoint_reaches_the_mirror_before_the_requeue_kills_the_job(count):
    Path("scontrol").write_text("#!/bin/sh\nkill -9 $(cat pid0)\n")
    Path("scontrol").chmod(0o755)
    assert exit_codes(preempted, count, ranks=count)[0] == -signal.SIGKILL
    assert fulmen.Run("store").status == "stopped" and "step=3" in str(fulmen.Run("store").checkpoints)


def with_a_long_last_copy():
    finish = mirror._MirrorThread.finish
    mirror._MirrorThread.finish = lambda thread: (time.sleep(7), finish(thread))
    return fit(mirror="store", strategy=DDPStrategy(timeout=timedelta(seconds=5)), devices=2).stop_reason


@pytest.mark.slow
def test_the_ranks_outwait_a_last_copy_that_takes_longer_than_their_timeout():
    assert on_ranks(with_a_long_last_copy) == ["max_epochs"] * 2


def on_a_client_that_caches_absence():
    """For its first seconds, the other node sees nothing that is in the run's folder."""
    flags, exists = {"strategy": "ddp", "devices": 2}, Path.exists
    fit(max_epochs=1, **flags)
    until = time.monotonic() + 6 * rank()
    with mock.patch.object(
        Path, "exists", lambda path: exists(path) and (path.name != LOCK or time.monotonic() > until)
    ):
        return fit(**flags).trainer.global_step


@pytest.mark.slow
def test_a_node_waits_for_files_that_its_client_believes_absent():
    assert on_ranks(on_a_client_that_caches_absence) == [6, 6]


def test_a_stale_handle_is_tried_again(monkeypatch):
    errors, flock = [OSError(errno.ESTALE, "Stale file handle")] * 2, fcntl.flock

    def stale_at_first(*args):
        if errors:
            raise errors.pop()
        flock(*args)

    monkeypatch.setattr(fcntl, "flock", stale_at_first)
    with files.FolderLock(Path("run")), pytest.raises(files.InUseError):
        files.FolderLock(Path("run"))


@pytest.mark.parametrize("is_alive", [False, True])
def test_another_nodes_lock_is_waited_for_unless_its_run_shows_life(is_alive, said):
    with Path(LOCK).open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.write("node-7")
        file.flush()
        (later := threading.Timer(1, Path("fulmen.json").touch if is_alive else file.close)).start()
        if is_alive:
            with pytest.raises(files.InUseError):
                files.FolderLock(Path())
        else:
            with files.FolderLock(Path()):
                assert Path(LOCK).read_text() == socket.gethostname()
        later.join()
    assert "locked by node-7" in said["INFO"][0]


def test_without_hard_links_a_checkpoint_is_copied_only_to_be_sent(monkeypatch):
    monkeypatch.setattr(mirror, "_POLL", 0.01)
    monkeypatch.setattr(uploads, "HEARTBEAT", 0.02)
    monkeypatch.setattr(os, "link", link := mock.Mock(side_effect=OSError(errno.EPERM, "no hard links")))
    fit(mirror="store", max_epochs=2, callbacks=At(7, lambda: (wait_for("store", 5), time.sleep(0.5))))
    assert [Path(call.args[0]).name for call in link.call_args_list].count("epoch=0-step=5.ckpt") == 1


def test_a_long_upload_keeps_the_mirror_alive(flaky, monkeypatch):  # noqa: F811
    times, put = set(), Store.put_file

    def put_slowly(store, source, target, **options):
        for _ in range(20 if source.endswith("step=5.ckpt") else 0):
            times.add(json.loads(Path("store/a/fulmen.json").read_text())["mirror"]["time"])
            time.sleep(0.03)
        put(store, source, target, **options)

    monkeypatch.setattr(status, "HEARTBEAT", 0.05)
    monkeypatch.setattr(Store, "put_file", put_slowly)
    fit(mirror=flaky, max_epochs=1)
    assert len(times) > 2 and fulmen.Run(flaky).status == "finished"


def test_a_policy_for_one_prefix_is_enough(bucket, monkeypatch, said):  # noqa: F811
    s3 = fsspec.get_filesystem_class("s3")
    call, listing = s3._call_s3, s3._iterdir

    async def call_under_policy(store, method, *args, **options):
        if not options.get("Key", options.get("Prefix", "")).startswith("mine/"):
            raise PermissionError("Access Denied")
        try:
            return await call(store, method, *args, **options)
        except FileNotFoundError:
            if method != "get_object":
                raise
            raise PermissionError("Access Denied") from None

    async def list_under_policy(store, *args, prefix="", **options):
        if not prefix.startswith("mine/"):
            raise PermissionError("Access Denied")
        async for entry in listing(store, *args, prefix=prefix, **options):
            yield entry

    monkeypatch.setattr(s3, "_call_s3", call_under_policy)
    monkeypatch.setattr(s3, "_iterdir", list_under_policy)
    first = fit(mirror=f"s3://{bucket}/mine/a")
    assert fit("elsewhere", mirror=f"s3://{bucket}/mine/a").metrics == first.metrics
    assert any("Fetched the run" in text for text in said["INFO"]) and not said["WARNING"]


def sharing_cores(are_bound):
    dist.init_process_group("gloo", rank=rank(), world_size=2)
    with mock.patch.object(os, "sched_getaffinity", lambda _: {rank()} if are_bound else {0, 1}):
        return workers.count_ranks_on_own_cores(ranks.Ranks(2))


def test_cores_that_slurm_has_divided_are_not_divided_again():
    assert (on_ranks(sharing_cores, True), on_ranks(sharing_cores, False)) == ([1, 1], [2, 2])


def on_a_wrong_interface():
    dist.init_process_group("gloo", rank=rank(), world_size=2)
    os.environ["GLOO_SOCKET_IFNAME"] = "nowhere0"
    with mock.patch.object(dist, "get_backend", return_value="nccl"), pytest.raises(RuntimeError) as error:
        ranks.Ranks(2)
    return str(error.value)


def test_gloos_failure_names_its_variable():
    assert re.search(r"Set GLOO_SOCKET_IFNAME .*it is nowhere0 now", on_ranks(on_a_wrong_interface)[0])


def on_machines(machines, devices, passes):
    """Returns the weights, and the number of elements that this rank has sent to another machine."""
    own, sent, send = rank(), [], dist.all_to_all_single
    if machines > 1:
        os.environ.update(NODE_RANK=str(own // devices), LOCAL_RANK=str(own % devices))

    def counting(output, tensor, *sizes, group=None):
        team = dist.get_process_group_ranks(group or dist.group.WORLD)
        sent.append(tensor.numel() / len(team) * sum(other // devices != own // devices for other in team))
        return send(output, tensor, *sizes, group=group)

    data = fulmen.DataModule(TensorDataset(*batches([50])[0]), batch_size=2, global_batch_size=2 * passes, seed=0)
    module = classifier()
    with (
        mock.patch.object(dist, "all_to_all_single", counting),
        mock.patch.object(fixed_order, "_ELEMENTS_IN_A_CHUNK", 30),
    ):
        trainer(max_epochs=1, devices=devices, num_nodes=machines, deterministic=True).fit(module, data)
    return module.state_dict(), sum(sent) / module.trainer.global_step


@pytest.mark.parametrize("passes", [8, slow(7), slow(3)])
def test_fixed_order_sums_are_made_within_each_machine_first_and_keep_their_bits(passes):
    expected, found = on_machines(1, 1, passes)[0], on_ranks(on_machines, 2, 2, passes, ranks=4)
    for weights, _ in found:
        assert_same(weights, expected, exactly=True)
    size = sum(one.numel() for one in expected.values())
    assert passes != 8 or sum(sent for _, sent in found) <= 1.15 * size  # In one stage it would be twice the size.


SRUN = """#!{python}
import os, subprocess, sys
command = [word for word in sys.argv[1:] if not word.startswith("--")]
tasks = [subprocess.Popen(command, env=os.environ | {{"SLURM_PROCID": n, "SLURM_LOCALID": n}}) for n in "01"]
open("tasks", "w").write(" ".join(str(task.pid) for task in tasks))
sys.exit([task.wait() for task in tasks][0])
"""


@pytest.mark.slow
def test_the_guides_job_is_preempted_requeued_and_ends_with_the_same_bits():
    guide = (ROOT / "docs/guides/cluster.md").read_text()
    job = re.search(r"```sh\n(#!/bin/bash.*?)```", guide, re.S)[1]
    assert {"--requeue", "--signal=SIGUSR1@300", "--cpus-per-task=8"} <= set(job.split())
    script = re.search(r"```python\n(.*?)```", guide, re.S)[1]
    pause = """
def forward(self, batch, stage, forward=forward):
    import os, pathlib, time
    if self.global_step == 3 and pathlib.Path("pause").exists():
        pathlib.Path("paused").touch()
        time.sleep(0.3)
    return forward(self, batch, stage)
"""
    Path("train.py").write_text(script.replace("\ntorch.manual_seed", f"{pause}\ntorch.manual_seed"))
    programs = {"job": job.replace("ib0", processes._loopback()), "srun": SRUN.format(python=sys.executable)}
    for name, text in (programs | {"scontrol": '#!/bin/sh\necho "$@" > called\n'}).items():
        Path(name).write_text(text)
        Path(name).chmod(0o755)
    environment = os.environ | {"PATH": f"{Path.cwd()}:{Path(sys.executable).parent}:{os.environ['PATH']}"}
    environment |= {"PYTHONPATH": PYTHONPATH, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(processes.free_port())}
    slurm = {"JOB_ID": "77", "NTASKS": "2", "NTASKS_PER_NODE": "2", "NNODES": "1", "NODEID": "0", "CPUS_PER_TASK": "8"}
    in_job = environment | {f"SLURM_{name}": value for name, value in slurm.items()}
    Path("pause").touch()
    running = subprocess.Popen(["./job"], env=in_job)
    while not Path("paused").exists():
        assert running.poll() is None
        time.sleep(0.02)
    for task in Path("tasks").read_text().split():
        os.kill(int(task), signal.SIGUSR1)
    assert (running.wait(120), Path("called").read_text()) == (138, "requeue 77\n")
    Path("pause").unlink()
    files.remove(Path("runs"))  # The mirror has it.
    subprocess.run(["./job"], env=in_job, check=True, timeout=120)
    Path("whole").mkdir()
    subprocess.run([sys.executable, "../train.py"], cwd="whole", env=environment, check=True)
    found, expected = (Path(root, "runs/cluster/model.safetensors").read_bytes() for root in (".", "whole"))
    assert found == expected and fulmen.Run("runs/cluster").config["fulmen"]["stretches"][0]["devices"] == 2


def test_other_arithmetic_and_lenient_determinism_are_named(said):
    def data():
        return fulmen.DataModule(TensorDataset(*batches([8])[0]), batch_size=2, global_batch_size=4)

    fit(on=data(), max_epochs=1, deterministic=True)
    assert not said["WARNING"]
    torch.set_float32_matmul_precision("high")
    try:
        fit(on=data(), deterministic=True)
    finally:
        torch.set_float32_matmul_precision("highest")
    fit("lenient", on=data(), deterministic="warn")
    assert "float32 products: ieee and tf32" in said["WARNING"][0] and "deterministic='warn'" in said["WARNING"][1]
