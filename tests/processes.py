"""Real ranks over gloo on loopback, forked from a server that has the imports ready."""

import atexit
import logging
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import pickle
import socket
import tempfile
import time
import traceback
from pathlib import Path
from unittest import mock

import torch

from fulmen._support import messages
from tests.helpers import PYTHONPATH, loader_classes_put_back

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.rank_server"])
_kept = {}
"""The processes of `on_kept_ranks` and their pipes, by number of ranks and backend."""


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def _become_a_rank(environment):
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)  # Else a rank's workers would import everything again.
    torch.set_num_threads(1)
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)


def _run(environment, function, args, folder, result):
    _become_a_rank(environment)
    os.chdir(folder)
    try:
        torch.save(function(*args), result)
    except BaseException as error:
        if not isinstance(error, SystemExit):
            Path(result).with_suffix(".error").write_text(traceback.format_exc(limit=-12))
        raise


def _backend():
    return os.environ.get("TEST_BACKEND", "gloo")


def _fork(target, args_by_rank):
    """Starts `target(environment, *args)` once for each rank."""
    with mock.patch.dict(os.environ, PYTHONPATH=PYTHONPATH):  # The server does not get our sys.path.
        multiprocessing.forkserver.ensure_running()
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": _loopback()}
    shared |= {"TEST_BACKEND": _backend()}
    processes = []
    for rank, args in enumerate(args_by_rank):
        environment = {**shared, "LOCAL_RANK": str(rank)} if len(args_by_rank) > 1 else {}
        processes.append(CONTEXT.Process(target=target, args=(environment, *args)))
        processes[-1].start()
    return processes


def start(function, *args, ranks, folder):
    return _fork(_run, [(function, args, Path.cwd(), Path(folder) / f"{rank}.pt") for rank in range(ranks)])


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
    """What `function(*args)` returns on each rank, in new processes."""
    with tempfile.TemporaryDirectory() as folder:
        codes = wait(start(function, *args, ranks=ranks, folder=folder), folder, timeout)
        assert codes == [0] * ranks, codes
        return [torch.load(Path(folder) / f"{rank}.pt", weights_only=False) for rank in range(ranks)]


def _serve(environment, pipe):
    """Runs one function after another, each in the folder of its test and with the environment put back."""
    _become_a_rank(environment)
    while True:
        try:
            task = pipe.recv_bytes()
        except EOFError:
            return
        try:
            function, args, folder = pickle.loads(task)
            os.chdir(folder)
            torch.seed()  # As in a new process, ranks draw alike only if the test seeds them.
            torch.use_deterministic_algorithms(False)
            messages.begin_run()
            with mock.patch.dict(os.environ), loader_classes_put_back():
                answer = pickle.dumps((function(*args), None))
        except BaseException:  # noqa: BLE001
            answer = pickle.dumps((None, traceback.format_exc(limit=-12)))
        pipe.send_bytes(answer)


def on_kept_ranks(function, *args, ranks=2, timeout=120):
    """Like `on_ranks`, but the processes and their process group stay for the next call, unless this one fails.

    New ranks spend most of a small test on their first Trainer. A function that ends its process, needs a process
    group of its own or leaves something patched must use `on_ranks`.
    """
    key = ranks, _backend()
    if key not in _kept:
        ours, theirs = zip(*(CONTEXT.Pipe() for _ in range(ranks)), strict=True)
        _kept[key] = _fork(_serve, [(pipe,) for pipe in theirs]), ours
        for pipe in theirs:
            pipe.close()
    _, pipes = _kept[key]
    try:
        return _ask(pipes, pickle.dumps((function, args, Path.cwd())), timeout)
    except BaseException:
        end_kept_ranks()
        raise


def _ask(pipes, task, timeout):
    for pipe in pipes:
        pipe.send_bytes(task)
    results, deadline = {}, time.monotonic() + timeout
    while waiting := [pipe for pipe in pipes if pipe not in results]:
        ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
        assert ready, "the ranks hang"
        for pipe in ready:
            results[pipe], error = pickle.loads(pipe.recv_bytes())
            assert error is None, error
    return [results[pipe] for pipe in pipes]


@atexit.register
def end_kept_ranks():
    while _kept:
        _, (processes, _) = _kept.popitem()
        for process in processes:
            process.kill()


def rank():
    return int(os.environ.get("LOCAL_RANK", 0))


def flags_for(strategy):
    """Trainer flags for two ranks that are each given their own batches."""
    from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy

    backend = {"process_group_backend": _backend()}
    if strategy == "ddp":
        strategy = DDPStrategy(**backend)
    elif strategy.startswith("fsdp"):
        sharded = strategy == "fsdp_sharded"
        strategy = ModelParallelStrategy(2, tensor_parallel_size=1, save_distributed_checkpoint=sharded, **backend)
    return {"strategy": strategy, "devices": 2, "use_distributed_sampler": False}


def whole_weights(module):
    return {k: v.full_tensor() if hasattr(v, "full_tensor") else v.clone() for k, v in module.state_dict().items()}
