"""This file finds the largest batch that a real training step has room for, and leaves no trace of the search."""

import contextlib
import copy
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins import Precision
from lightning.pytorch.utilities import move_data_to_device
from prettytable import PrettyTable
from torch.optim import Optimizer
from torch.utils.data import IterableDataset, default_collate
from torchmetrics import Metric

from fulmen._support import memory, messages, rng
from fulmen._support.batch import duplicate
from fulmen.data.datamodule import DataModule
from fulmen.data.datasets import sample_at
from fulmen.engine.batch import Pass
from fulmen.engine.engine import Engine
from fulmen.engine.forward.output import StepOutput
from fulmen.engine.forward.runner import ForwardRunner, Learner
from fulmen.engine.forward.snapshot import Snapshot
from fulmen.engine.global_loss.arguments import losses_of
from fulmen.engine.logging.user_log import UserLog
from fulmen.engine.module_state import UnsavedState
from fulmen.engine.parallel.base import has_collective_layers
from fulmen.optim.optimizers import has_modes

_HEADROOM = 0.8
_PRECISION = 0.05  # With the headroom, the result is at least three quarters of the largest that fits.


def search_batch_size(engine: Engine, data: DataModule, trainer: Trainer | None, device: torch.device) -> int:
    """Return the batch size that this rank has room for, less some headroom.

    The size doubles until a step does not fit, and a bisection follows.
    """
    if engine.adapter.is_manual:
        raise ValueError("batch_size: 'auto' cannot try a step under manual optimization. Give a number.")
    if has_collective_layers(engine.module):
        raise ValueError("batch_size: 'auto' cannot work where layers talk across ranks (FSDP2, SyncBatchNorm).")
    is_training = trainer is None or trainer.state.fn in (None, "fit")
    most = _largest_allowed(data, trainer, is_training)
    table = PrettyTable(["batch size", "result"], align="r")
    with _trial(engine, data, trainer, device, is_training) as step:
        ranks_here = trainer.num_devices if trainer else 1
        judge = _HostJudge(step, ranks_here) if device.type == "cpu" else _judge_by_trying(step)

        def fits(size: int) -> bool:
            verdict = judge(size)
            table.add_row([size, verdict])
            return verdict == "fits"

        good = bad = 0  # The largest size that has fitted, and the smallest that has not. 0 stands for none yet.
        while good < most and not (bad and bad - good <= max(1, good * _PRECISION)):
            size = (good + bad) // 2 if bad else min(most, max(2, 2 * good))  # BatchNorm refuses 1.
            if most == 1 or fits(size):
                good = size
            else:
                bad = size
    if not good:
        raise torch.OutOfMemoryError(f"batch_size: not even one sample fits. Try bf16, or a smaller model.\n{table}")
    found = max(round(good * _HEADROOM), math.ceil((bad - 1) * 0.75)) if bad else good
    messages.info(f"batch_size: {found}, of at most {most}\n{table}")
    return found


def _largest_allowed(data: DataModule, trainer: Trainer | None, is_training: bool) -> int:
    """Return the search's upper limit: `max_batch_size`, and in training what leaves 100 updates in an epoch."""
    dataset, limits = data.first_dataset(), []
    if data.max_batch_size:
        limits.append(data.max_batch_size)
    if size := sized_len(dataset):
        batches_per_update = trainer.world_size * trainer.accumulate_grad_batches if trainer else 1
        limits.append(size // (100 * batches_per_update) if is_training else size)
    if not limits:
        raise ValueError("batch_size: 'auto' on a stream of unknown length needs max_batch_size.")
    return max(1, min(limits))


def _judge_by_trying(step: Callable[[int], None]) -> Callable[[int], str]:
    """Return a function that runs `step` at a size, and answers "fits" or "out of memory"."""

    def judge(size: int) -> str:
        try:
            step(size)
            return "fits"
        except (RuntimeError, MemoryError) as error:
            if not memory.is_out_of_memory(error):
                raise
        memory.release_memory()
        return "out of memory"

    return judge


class _HostJudge:
    """`_HostJudge` judges sizes on the CPU.

    Exhausting host memory kills a process, so it tries only those predicted to fit.
    """

    def __init__(self, step: Callable[[int], None], ranks_here: int) -> None:
        self._attempt = _judge_by_trying(step)
        self._ranks_here = ranks_here
        self._peaks: list[tuple[int, int]] = []

    def __call__(self, size: int) -> str:
        if self._predict_peak(size) > memory.free_host_bytes() / self._ranks_here * _HEADROOM:
            return "above the free memory"
        with memory.PeakTracker() as tracker:
            verdict = self._attempt(size)
        if verdict == "fits":
            self._peaks.append((size, tracker.peak))
        return verdict

    def _predict_peak(self, size: int) -> float:
        """Predict a size's peak bytes, as if all of the last peak grew with the batch, as fast as it has so far."""
        if not self._peaks:
            return 0
        (earlier, earlier_peak), (last, last_peak) = self._peaks[-2:][0], self._peaks[-1]
        is_superlinear = last_peak * earlier > earlier_peak * last
        return last_peak * (size / last) ** (2 if is_superlinear else 1)


@contextlib.contextmanager
def _trial(
    engine: Engine, data: DataModule, trainer: Trainer | None, device: torch.device, is_training: bool
) -> Iterator[Callable[[int], None]]:
    """Yield a function that runs one step at a batch size. Afterwards the module is as it was."""
    precision = trainer.precision_plugin if trainer else Precision()
    module, setting = engine.module, None if engine.run.micro_batch_size == "auto" else engine.run.micro_batch_size
    runner = ForwardRunner(engine.adapter, "fit" if is_training else "predict", setting, UserLog())

    def backward(_: object, output: StepOutput) -> None:
        found = losses_of(output)
        if losses := [loss for loss in found if loss.requires_grad]:
            torch.autograd.backward(losses)

    with _left_as_found(module, data.first_dataset(), device), torch.set_grad_enabled(is_training):
        optimizers = _spare_optimizers(engine) if is_training else {}
        learner = Learner(backward, []) if optimizers else None
        if not is_training:
            module.eval()

        def step(size: int) -> None:
            batch = (data.collate_fn or default_collate)(_samples(data.first_dataset(), size))
            batch = move_data_to_device(precision.convert_input(batch), device)
            # The first step makes the optimizer's state, and every later one has to fit beside it.
            for _ in range(1 if all(optimizer.state for optimizer in optimizers) else 2):
                for phase in engine.adapter.phases or (None,):
                    with (
                        precision.forward_context(),
                        engine.run.user_log.discarding(),
                        runner.in_phase(phase),
                    ):
                        runner.run(Pass(0, duplicate(batch) if phase else batch, 0), learner)
                for optimizer, takes_closure in optimizers.items():
                    if takes_closure:
                        optimizer.step(lambda: 0.0)
                    else:
                        optimizer.step()

        yield step
    memory.release_memory()


def _samples(dataset: Any, count: int) -> list[Any]:
    if isinstance(dataset, IterableDataset):
        return list(itertools.islice(itertools.cycle(itertools.islice(dataset, count)), count))
    return [sample_at(dataset, index * len(dataset) // count) for index in range(count)]


def _spare_optimizers(engine: Engine) -> dict[Optimizer, bool]:
    """Return throwaway optimizers at a learning rate of 0, each with whether it takes a closure.

    They are copies of the run's own if those exist by now, and are otherwise built anew.
    """
    module, setup = engine.module, engine.setup
    if setup is not None and setup.trainer.state.status == "running":
        shared = {id(parameter): parameter for parameter in module.parameters()}
        optimizers = {copy.deepcopy(m.optimizer, dict(shared)): m.takes_closure for m in setup.optimizers}
    else:
        optimizers = {m.optimizer: m.takes_closure for m in engine.adapter.spare_optimizers()}
    for optimizer in filter(has_modes, optimizers):
        optimizer.train()  # type: ignore[attr-defined]
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        group["lr"] = group.get("lr") and group["lr"] * 0
        if "line_search_fn" in group:
            group["line_search_fn"] = None  # A line search divides by the step's length, which is 0.
    return optimizers


@contextlib.contextmanager
def _left_as_found(module: LightningModule, dataset: Any, device: torch.device) -> Iterator[None]:
    """Restore the module's weights, buffers, metrics and modes, the generators and a stream after this context."""
    parameters = [(p, p.detach().to("cpu", copy=True), p.grad) for p in module.parameters() if p.requires_grad]
    modes = {child: child.training for child in module.modules()}
    stream_state = copy.deepcopy(dataset.state_dict()) if hasattr(dataset, "state_dict") else None
    snapshot = Snapshot(module, (child for child in module.modules() if isinstance(child, Metric)))
    snapshot.take()
    for parameter, _, _ in parameters:
        parameter.grad = None
    try:
        with rng.set_aside(device), UnsavedState(module).kept(removes_new=True):
            yield
    finally:
        snapshot.restore()
        for parameter, value, gradient in parameters:
            parameter.detach().copy_(value)
            parameter.grad = gradient
        for child, mode in modes.items():
            child.training = mode
        if stream_state is not None:
            dataset.load_state_dict(stream_state)
