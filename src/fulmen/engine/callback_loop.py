"""This file trains a network that a callback owns: on the model's windows, and apart in everything else.

It is outside DDP's reducer, FSDP2's units and the fp16 scaler, so nothing that happens to it reaches the model.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch import Tensor, nn

from fulmen._support import messages
from fulmen._support.metrics import StageMetrics
from fulmen.engine.engine import engine_of, loop_of
from fulmen.engine.forward.output import StepOutput, without_graph
from fulmen.engine.forward.pass_buffers import PassBuffers
from fulmen.engine.logging.train_log import TrainLog
from fulmen.engine.optimization.accumulator import Accumulator
from fulmen.engine.optimization.assembly import build_optimizers
from fulmen.engine.optimization.guard import CallbackGuard
from fulmen.engine.optimization.lr_schedules import LRSchedules
from fulmen.engine.optimization.optimizer import ManagedOptimizer
from fulmen.engine.optimization.timing import UpdateSchedule
from fulmen.engine.optimization.updater import Updater
from fulmen.engine.parallel.base import Reducer
from fulmen.engine.parallel.strategies import with_fixed_order
from fulmen.engine.training import CallbackNetwork
from fulmen.optim.optimizers import has_modes
from fulmen.optim.spec import Entry

Forward = Callable[[], StepOutput | None]  # It returns the output with its graph, or None to pass over the samples.


class CallbackLoop:
    """`CallbackLoop` trains a callback's network beside the model.

    Building one adds it to the run, which restores it, and from then on saves it and steps its schedule.
    """

    def __init__(self, module: LightningModule, network: nn.Module, entry: Entry, metrics: StageMetrics | None) -> None:
        loop = loop_of(module)
        training = self._training = loop.training
        ranks, plan, configs = training.ranks, training.setup.plan, list[LRSchedulerConfig]()
        optimizers = build_optimizers(network, [entry])
        (managed,) = optimizers
        if managed.takes_closure or has_modes(managed.optimizer):
            raise ValueError(
                f"{entry.optimizer.path}: a callback's optimizer cannot take a closure, or have train() and eval(), "
                f"as {type(managed.optimizer).__name__} here does. Use one such as AdamW or SGD."
            )
        reducer = with_fixed_order(Reducer(network, ranks), optimizers, plan, training.trainer)
        self._updater = Updater(
            training.trainer,
            Accumulator(optimizers, reducer, normalizes=False),
            CallbackGuard(entry.name, network),
            LRSchedules(module, optimizers, training.run_length, lambda: configs),
            TrainLog(training.trainer, ranks, metrics, prefix=f"train_{entry.name}"),
            skips_on_device=can_skip_on_device(managed),
        )
        if not self._updater.skips_on_device and module.device.type != "cpu":
            messages.info(
                f"{entry.name}: each of its updates waits for the device. With fused Adam or AdamW, none does."
            )
        self._buffers = plan and PassBuffers(network, ranks, plan.passes)
        training.callback_networks[entry.name] = CallbackNetwork(network, self._updater)
        loop.state.restore_callback(entry.name, self._updater)

    def unread_count(self, returned: object) -> Tensor | None:
        """Return forward's `num_items` if it can stay on the device. Fractions would add up by the ranks' order."""
        count = returned.get("num_items") if self._updater.skips_on_device and isinstance(returned, Mapping) else None
        if not isinstance(count, Tensor) or count.is_cpu:
            return None
        return None if count.is_floating_point() and self._updater.reducer.has_fixed_order else count.reshape(())

    def train_on(self, forwards: Sequence[tuple[int | None, Forward]]) -> None:
        """Train on the model's current batch. `forwards` has a number and a function for each of `parts_of_batch`."""
        training, updater, batch = self._training, self._updater, self._training.run.batch
        assert batch is not None
        updater.begin_batch()
        has_samples = any(number is not None for number, _ in forwards)
        in_turn = self._buffers.around(forwards, has_samples=has_samples) if self._buffers else forwards
        for number, forward in in_turn:
            updater.reducer.begin_pass(number)
            if (output := forward()) is not None:
                updater.accumulator.backward(output, is_last=False)
                updater.record(without_graph(output))
        # The end of each window is checked and logged, also where the optimizer's frequency makes it wait.
        schedule = UpdateSchedule.of(training.trainer, updater.optimizers)._replace(always_updates=True)
        if (due := schedule.due(batch.count, batch.ends_epoch)) is not None:
            stepped = updater.step([updater.optimizers[index] for index in due], training.moment)
            updater.end_update([stepped], training.moment)
        if batch.ends_epoch:
            updater.schedules.after_epoch(training.progress.epoch + 1)
        if self._buffers:
            self._buffers.broadcast()


def can_skip_on_device(managed: ManagedOptimizer) -> bool:
    """Say whether the optimizer is fused Adam on an accelerator, which takes a flag to skip its step."""
    optimizer = managed.optimizer
    is_fused = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW) and optimizer.defaults["fused"]
    return bool(is_fused) and not any(parameter.is_cpu for parameter in managed.parameters)


def parts_of_batch(module: LightningModule, state: object, data: object) -> list[tuple[int | None, object, object]]:
    """Return a number, a state and the data for each pass, or else for this rank's batch. A filler's number is None."""
    batch = engine_of(module).run.batch
    if batch is not None and batch.is_in_passes and batch.passes:
        return [(None if one.is_filler else one.number, one.state, one.data) for one in batch.passes]
    is_filler = data is None or (batch is not None and batch.is_filler)
    return [(None if is_filler else module.global_rank, state, data)]
