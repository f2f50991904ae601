"""Real ranks over gloo on loopback, forked from a server that has the imports ready."""

import logging
import multiprocessing
import os
import socket
import tempfile
import time
import traceback
from pathlib import Path

import torch

CONTEXT = multiprocessing.get_context("forkserver")
# Each rank would otherwise import these at their first use. Lightning imports s3fs whenever it saves.
_OF_TORCH = ("_dynamo", "distributed.fsdp", "distributed.checkpoint", "distributed.algorithms.ddp_comm_hooks")
_OTHERS = ("fulmen.run.fit", "fulmen.continual.updater", "omegaconf", "pytest", "s3fs", "wcwidth")
CONTEXT.set_forkserver_preload([*_OTHERS, *(f"torch.{name}" for name in _OF_TORCH)])


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def _run(function, args, environment, folder, result):
    os.environ.update(environment)
    os.chdir(folder)
    multiprocessing.set_start_method("fork", force=True)  # Else a rank's workers would import everything again.
    torch.set_num_threads(1)
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    try:
        torch.save(function(*args), result)
    except BaseException as error:
        if not isinstance(error, SystemExit):
            Path(result).with_suffix(".error").write_text(traceback.format_exc(limit=-6))
        raise


def start(function, *args, ranks, folder):
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": _loopback()}
    shared |= {"TEST_BACKEND": os.environ.get("TEST_BACKEND", "gloo")}
    processes = []
    for rank in range(ranks):
        environment = {**shared, "LOCAL_RANK": str(rank)} if ranks > 1 else {}
        result = Path(folder) / f"{rank}.pt"
        processes.append(CONTEXT.Process(target=_run, args=(function, args, environment, Path.cwd(), result)))
        processes[-1].start()
    return processes


def _loopback():
    return next(name for _, name in socket.if_nameindex() if name.startswith("lo"))


def wait(processes, folder, timeout=120):
    """The exit codes. An exception or a hang on any rank fails the test."""
    deadline = time.monotonic() + timeout
    try:
        while any(process.is_alive() for process in processes) and not list(Path(folder).glob("*.error")):
            assert time.monotonic() < deadline, "the ranks hang"
            time.sleep(0.02)
        time.sleep(0.02)
        errors = [path.read_text() for path in Path(folder).glob("*.error")]
        assert not errors, "\n".join(errors)
        return [process.exitcode for process in processes]
    finally:
        for process in processes:
            process.kill()


def on_ranks(function, *args, ranks=2, timeout=120):
    """What `function(*args)` returns on each rank."""
    with tempfile.TemporaryDirectory() as folder:
        codes = wait(start(function, *args, ranks=ranks, folder=folder), folder, timeout)
        assert codes == [0] * ranks, codes
        return [torch.load(Path(folder) / f"{rank}.pt", weights_only=False) for rank in range(ranks)]


def rank():
    return int(os.environ.get("LOCAL_RANK", 0))


def flags_for(strategy):
    """Trainer flags for two ranks that are each given their own batches."""
    from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy

    backend = {"process_group_backend": os.environ.get("TEST_BACKEND", "gloo")}
    if strategy == "ddp":
        strategy = DDPStrategy(**backend)
    elif strategy.startswith("fsdp"):
        sharded = strategy == "fsdp_sharded"
        strategy = ModelParallelStrategy(2, tensor_parallel_size=1, save_distributed_checkpoint=sharded, **backend)
    return {"strategy": strategy, "devices": 2, "use_distributed_sampler": False}


def whole_weights(module):
    return {k: v.full_tensor() if hasattr(v, "full_tensor") else v.clone() for k, v in module.state_dict().items()}
