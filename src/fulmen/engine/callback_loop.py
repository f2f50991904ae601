"""The loop of a network that a callback trains: on the model's windows, and apart in everything else.

It is outside DDP's reducer, FSDP2's units and the fp16 scaler, so nothing that happens to it reaches the model.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch import Tensor, nn

from fulmen._support import messages
from fulmen._support.metrics import StageMetrics
from fulmen.checkpoint.snapshot import loadable_settings
from fulmen.engine.engine import engine_of, training_of
from fulmen.engine.optimization.accumulator import Accumulator
from fulmen.engine.optimization.assembly import build_optimizers
from fulmen.engine.optimization.guard import CallbackGuard
from fulmen.engine.optimization.hooks import LoopHooks
from fulmen.engine.optimization.loop import Forward, OptimizationLoop
from fulmen.engine.optimization.lr_schedules import LRSchedules
from fulmen.engine.optimization.unwaiting import UnwaitingUpdater, can_skip_on_device
from fulmen.engine.optimization.updater import Updater
from fulmen.engine.parallel.base import Reducer
from fulmen.engine.parallel.strategies import in_order
from fulmen.engine.passes.buffers import PassBuffers
from fulmen.engine.recording.train_log import TrainLog
from fulmen.engine.resume import per_rank
from fulmen.engine.resume.optimizer_states import match_states
from fulmen.optim.optimizers import has_modes
from fulmen.optim.spec import Entry


class CallbackLoop:
    def __init__(self, module: LightningModule, network: nn.Module, entry: Entry, metrics: StageMetrics | None) -> None:
        training = training_of(module)
        trainer, ranks, configs = training.trainer, training.ranks, list[LRSchedulerConfig]()
        optimizers, plan = build_optimizers(network, [entry]), training.plan
        if optimizers[0].takes_closure or has_modes(optimizers[0].optimizer):
            raise ValueError(
                f"{entry.optimizer.path}: a callback's optimizer cannot take a closure, or have train() and eval(), "
                f"as {type(optimizers[0].optimizer).__name__} here does. Use one such as AdamW or SGD."
            )
        accumulator = Accumulator(optimizers, in_order(Reducer(network, ranks), optimizers, plan), normalizes=False)
        schedules = LRSchedules(module, optimizers, training.run_length, lambda: configs)
        self._avoids_waits = can_skip_on_device(optimizers[0])
        if not self._avoids_waits and module.device.type != "cpu":
            messages.info(
                f"{entry.name}: each of its updates waits for the device. With fused Adam or AdamW, none does."
            )
        updater = (UnwaitingUpdater if self._avoids_waits else Updater)(
            trainer, accumulator, CallbackGuard(entry.name, network), schedules, LoopHooks(), None
        )
        log = TrainLog(trainer, ranks, metrics, prefix=f"train_{entry.name}", in_passes=bool(plan))
        self._loop, self._buffers = OptimizationLoop(updater, log), plan and PassBuffers(network, ranks, plan.passes)
        self._training, self._name = training, entry.name
        training.add_loop(self._loop)

    def start(self) -> None:
        self._loop.schedules.start(self._training.position)

    def unread_count(self, returned: object) -> Tensor | None:
        """Forward's `num_items`, if it can stay on the device. Fractions would add up by the order of the ranks."""
        count = returned.get("num_items") if self._avoids_waits and isinstance(returned, Mapping) else None
        if not isinstance(count, Tensor) or count.is_cpu:
            return None
        return None if count.is_floating_point() and self._loop.reducer.has_fixed_order else count.reshape(())

    def train_on(self, forwards: Sequence[tuple[int | None, Forward]]) -> None:
        """Called at the end of each of the model's batches, with what `parts_of_batch` has."""
        self._training.train_beside(self._loop, self._in_turn(forwards))
        if self._buffers:
            self._buffers.share()

    def _in_turn(self, forwards: Sequence[tuple[int | None, Forward]]) -> Iterator[Forward]:
        has_samples = forwards[0][0] is not None
        for place in self._buffers.around(len(forwards), has_samples=has_samples) if self._buffers else [0]:
            number, forward = forwards[place]
            self._loop.reducer.begin_pass(number)
            yield forward

    def state_dict(self) -> dict[str, Any]:
        """A collective. As there is one optimizer, its entries are stored without its name."""
        state, (managed,) = self._loop.state_dict(), self._loop.optimizers
        state["record"], state["items"] = state.pop("optimizers")[0], state["items"][self._name]
        state["gradients"] = (state["gradients"] or {}).get(self._name, [None] * len(managed.parameters))
        return loadable_settings(
            per_rank.gather(state | {"optimizer": managed.optimizer.state_dict()}, self._training.ranks)
        )

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        loop, training, states = self._loop, self._training, [saved["optimizer"]]
        match_states(loop.optimizers, [saved["record"]], states, training.settings.keep_config)
        loop.optimizers[0].optimizer.load_state_dict(states[0])
        ranks = [part | {key: {self._name: part[key]} for key in ("items", "gradients")} for part in saved["ranks"]]
        # Older checkpoints lack some keys, which then keep their first values.
        whole = loop.state_dict() | saved | {"optimizers": [saved["record"]], "ranks": ranks}
        state = per_rank.scatter(whole | {"is_summed": saved.get("is_summed", False)}, loop.accumulator)
        training.load_loop(loop, state)


def parts_of_batch(module: LightningModule, state: object, batch: object) -> list[tuple[int | None, object, object]]:
    """(number, state, batch) for each pass, or else for this rank's batch. The number is None for a filler."""
    engine = engine_of(module)
    if engine.passes is None:
        return [(None if batch is None or engine.is_filler else module.global_rank, state, batch)]
    return [(None if one.is_filler else one.number, own, one.batch) for one, own in engine.passes.with_states()]
