"""A Module's way to the engine. It holds the parts of the current run, and passes checkpoints to and from them."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch.optim import Optimizer

from fulmen._support import lightning, messages, rng
from fulmen._support.ranks import Ranks
from fulmen.checkpoint import format as checkpoint_format
from fulmen.checkpoint import weights
from fulmen.engine.base import ModuleBase
from fulmen.engine.evaluator import Evaluator
from fulmen.engine.fit_loop import FitLoop
from fulmen.engine.hooks import Hooks
from fulmen.engine.model_setup import ModelSetup
from fulmen.engine.optimization import assembly
from fulmen.engine.optimization.optimizer import ManagedOptimizer
from fulmen.engine.optimization.optimizer_states import match_states
from fulmen.engine.parallel import fsdp, fsdp_checkpoints
from fulmen.engine.state import saved_training
from fulmen.engine.trainer_run import TrainerRun
from fulmen.engine.training import Training
from fulmen.optim.spec import parse_optim


class Engine:
    """Each Module has one. `attach.py` gives it a new `TrainerRun` whenever a Trainer starts."""

    def __init__(self, module: ModuleBase) -> None:
        self.module = module
        self.hooks: Hooks | None = None  # While a Trainer runs.
        self.until_run_ends = contextlib.ExitStack()  # It undoes what was set on the user's objects.
        self._built: list[ManagedOptimizer] = []
        self._own_schedulers: list[LRSchedulerConfig] = []
        self._is_sharded = False
        self.begin_run(TrainerRun(module, Ranks(1)), is_fit=True)

    def begin_run(self, run: TrainerRun, *, is_fit: bool) -> None:
        self.run, self.evaluator = run, Evaluator(run)
        self.keeps_weights = False  # Whether those of a checkpoint that Lightning loads are passed over.
        self._checkpoint: dict[str, Any] | None = None  # The one to resume from, until the loop starts.
        if is_fit:  # These two stay after their fit, for a checkpoint that is saved later.
            self.setup: ModelSetup | None = None
            self.loop: FitLoop | None = None

    def shard(self) -> None:
        if fsdp_checkpoints.is_sharding(lightning.attached_trainer(self.module)) and not self._is_sharded:
            fsdp.shard(self.module, self.module._parallelize, self.run.ranks)
            self._is_sharded = True

    # Training

    def build_optimizers(self) -> list[Optimizer]:
        self._built = assembly.build_optimizers(self.module, parse_optim(self.module.optim))
        return [managed.optimizer for managed in self._built]

    def prepare_training(self, configure_optimizers: Callable[[], object]) -> tuple[list[Optimizer], list[Any]]:
        """Return the optimizers, and the user's own schedulers. Ours wait until the run's length is known."""
        optimizers, self._own_schedulers = assembly.adopt(configure_optimizers(), self._built, self.module)
        if optimizers and not self._built and "optim" in vars(self.module):
            messages.warn("configure_optimizers is overridden, so fulmen does not apply optim. Keep one of the two.")
        assert self.hooks is not None
        self._built, self.setup = [], ModelSetup(self.run, self.hooks, optimizers)
        self.until_run_ends.callback(self.setup.reducer.close)
        self._match_optimizer_states()
        self.module.automatic_optimization = False  # Otherwise Lightning refuses several optimizers.
        keys = ("scheduler", "name", "interval", "frequency")
        schedulers = [{key: getattr(config, key) for key in keys} for config in self._own_schedulers]
        return [managed.optimizer for managed in optimizers], schedulers

    def end_optimizer_setup(self) -> None:
        """Make optimization automatic again, and put back the `monitor` keys that Lightning has dropped meanwhile."""
        self.module.automatic_optimization = True
        self.module.trainer.lr_scheduler_configs[: len(self._own_schedulers)] = self._own_schedulers

    def run_fit_loop(self, *, is_trial: bool) -> None:
        """Train, and leave the module's modes as they were. A trial is a tuner's."""
        assert self.setup is not None
        module, outer = self.module, self.loop
        training = Training(self.run, self.setup, is_trial=is_trial)
        self.loop, self._checkpoint = FitLoop(training, None if is_trial else self._checkpoint), None
        lightning.begin_fit_loop(training.trainer)
        with contextlib.ExitStack() as undo:
            if is_trial:
                undo.callback(setattr, self, "loop", outer)
            undo.callback(training.data.close)
            undo.callback(training.carried_sums.close)
            undo.enter_context(rng.set_aside(module.device))
            training.runner.training_step = lightning.training_step_of(training.trainer)
            if not training.optimizers:  # BatchNorm must not move then, nor dropout blur what probes see.
                for network in training.networks_of_model():
                    for layer in network.modules():
                        self.until_run_ends.callback(setattr, layer, "training", layer.training)
                    network.eval()
            module._has_own_weights |= not is_trial
            self.loop.run()
        if self.run.settings.seed is None and not is_trial:  # Otherwise the next Trainer would repeat this one's draws.
            torch.default_generator.manual_seed(rng.derive_seed(training.seed, "next run", self.run.ranks.own))

    # Checkpoints

    def save_into(self, checkpoint: dict[str, Any]) -> None:
        """Add the run's state to a checkpoint. All ranks must call this."""
        trainer, part = lightning.attached_trainer(self.module), checkpoint_format.part_to_fill(checkpoint)
        setup = self.setup if self.setup and self.setup.trainer is trainer else None
        if setup and self.loop and self.loop.state.is_restored and "optimizer_states" in checkpoint:
            part["training"] = self.loop.state.save(checkpoint)
        if setup:
            setup.evaluation_weights.save_into(checkpoint, part if "training" in part else {})
        if trainer and fsdp_checkpoints.is_sharding(trainer):
            if self.setup:
                _clear_unstepped(self.setup)
            fsdp_checkpoints.finish_saving(trainer, checkpoint)

    def load_from(self, checkpoint: dict[str, Any]) -> None:
        """Prepare a checkpoint for Lightning, which loads the weights and optimizers. The rest waits for the loop."""
        module, trainer = self.module, lightning.attached_trainer(self.module)
        saved = module.state_dict() if self.keeps_weights else checkpoint["state_dict"]
        checkpoint["state_dict"] = weights.fitted_to(module, saved, strict=module.strict_loading)
        if trainer is not None and trainer.state.fn == "fit":
            self._checkpoint = checkpoint
        if trainer is not None and fsdp_checkpoints.is_sharding(trainer):  # There, the optimizers exist already.
            weights.load_weights(module, checkpoint["state_dict"], strict=module.strict_loading)
            if self._checkpoint:
                self._match_optimizer_states()
                fsdp_checkpoints.load_optimizers(trainer.optimizers, checkpoint["optimizer_states"])

    def _match_optimizer_states(self) -> None:
        if self.setup and self._checkpoint and (saved := saved_training(self._checkpoint)):
            records, states = saved["shared"]["model"]["optimizers"], self._checkpoint["optimizer_states"]
            match_states(self.setup.optimizers, records, states, self.run.settings.keep_config)


def _clear_unstepped(setup: ModelSetup) -> None:
    """After a run, `ModelParallelStrategy` steps an optimizer that has no state once, in order to save it."""
    for managed in setup.optimizers:
        if managed.starts_without_state and not managed.steps_completed:
            managed.optimizer.state.clear()


def engine_of(module: LightningModule) -> Engine:
    engine = getattr(module, "_engine", None)
    if not isinstance(engine, Engine):
        raise ValueError(f"This needs a fulmen.Module, and {type(module).__name__} is none.")
    return engine


def setup_of(module: LightningModule) -> ModelSetup:
    if (setup := engine_of(module).setup) is None:
        raise RuntimeError("This is known only in fit, from on_fit_start on.")
    return setup


def loop_of(module: LightningModule) -> FitLoop:
    if (loop := engine_of(module).loop) is None:
        raise RuntimeError("This is known only in fit, from on_train_start on.")
    return loop
