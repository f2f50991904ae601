"""The loop of a network that a callback trains: on the model's windows, and apart in everything else.

It is outside DDP's reducer, FSDP2's units and the fp16 scaler, so nothing that happens to it reaches the model.
"""

from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch import nn

from fulmen._support.metrics import StageMetrics
from fulmen.checkpoint.snapshot import loadable_settings
from fulmen.engine.engine import training_of
from fulmen.engine.optimization.accumulator import Accumulator
from fulmen.engine.optimization.assembly import build_optimizers
from fulmen.engine.optimization.guard import CallbackGuard
from fulmen.engine.optimization.hooks import LoopHooks
from fulmen.engine.optimization.loop import Forward, OptimizationLoop
from fulmen.engine.optimization.lr_schedules import LRSchedules
from fulmen.engine.optimization.updater import Updater
from fulmen.engine.parallel.base import Reducer
from fulmen.engine.recording.train_log import TrainLog
from fulmen.engine.resume import per_rank
from fulmen.engine.resume.optimizer_states import match_states
from fulmen.optim.optimizers import has_modes
from fulmen.optim.spec import Entry


class CallbackLoop:
    def __init__(self, module: LightningModule, network: nn.Module, entry: Entry, metrics: StageMetrics | None) -> None:
        training = training_of(module)
        trainer, ranks, configs = training.trainer, training.ranks, list[LRSchedulerConfig]()
        optimizers = build_optimizers(network, [entry])
        if optimizers[0].takes_closure or has_modes(optimizers[0].optimizer):
            raise ValueError(
                f"{entry.optimizer.path}: a callback's optimizer cannot take a closure, or have train() and eval(), "
                f"as {type(optimizers[0].optimizer).__name__} here does. Use one such as AdamW or SGD."
            )
        accumulator = Accumulator(optimizers, Reducer(network, ranks), normalizes=False)
        schedules = LRSchedules(module, optimizers, training.run_length, lambda: configs)
        updater = Updater(trainer, accumulator, CallbackGuard(entry.name, network), schedules, LoopHooks(), None)
        self._loop = OptimizationLoop(updater, TrainLog(trainer, ranks, metrics, prefix=f"train_{entry.name}"))
        self._training, self._name = training, entry.name
        training.add_loop(self._loop)

    def start(self) -> None:
        self._loop.schedules.start(self._training.position)

    def train_on(self, forward: Forward) -> None:
        """Called at the end of each of the model's batches."""
        self._training.train_beside(self._loop, forward)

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
        state = per_rank.scatter(whole, training.trainer.global_rank, training.ranks.size, loop.optimizers)
        training.load_loop(loop, state)
