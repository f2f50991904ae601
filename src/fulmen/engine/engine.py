"""An `Engine` is a module's way to the loop.

It holds the parts of the current run, and passes checkpoints to and from them.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from fulmen._support import lightning, metric_states, rng
from fulmen._support.ranks import Ranks
from fulmen.checkpoint import format as checkpoint_format
from fulmen.checkpoint import weights
from fulmen.engine.adapters.base import Adapter
from fulmen.engine.adapters.plain import PlainAdapter
from fulmen.engine.base import ModuleBase
from fulmen.engine.evaluator import Evaluator
from fulmen.engine.fit_loop import FitLoop
from fulmen.engine.hooks import Hooks
from fulmen.engine.keeping import WeightCopy
from fulmen.engine.logging import epoch_values
from fulmen.engine.meta_weights import MetaWeights, has_meta_tensors
from fulmen.engine.model_setup import ModelSetup
from fulmen.engine.optimization.optimizer_states import match_states
from fulmen.engine.parallel import fsdp, fsdp_checkpoints
from fulmen.engine.state import saved_training
from fulmen.engine.trainer_run import TrainerRun
from fulmen.engine.training import Training
from fulmen.engine.transfer import Transfer

_BATCH_SIZE_POSITION = 10  # Among the arguments of `log` that follow the value.
_PLAIN_ENGINE = "_fulmen_engine"  # Under this name, a Trainer keeps the engine of a module that has none itself.


class Engine:
    """`Engine` serves one module. `attach.py` gives it a new `TrainerRun` whenever a Trainer starts."""

    def __init__(self, adapter: Adapter) -> None:
        self.adapter, self.module = adapter, adapter.module
        self.hooks: Hooks | None = None  # While a Trainer runs.
        self.transfer = Transfer(self.module)
        self.until_run_ends = contextlib.ExitStack()  # It undoes what was set on the user's objects.
        self._is_sharded = False
        self.meta_weights = MetaWeights(self.module)
        self.begin_run(TrainerRun(adapter, self.transfer, Ranks(1)), is_fit=True)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as None. An engine belongs to its process, and a spawned rank makes its own."""
        return type(None), ()

    def begin_run(self, run: TrainerRun, *, is_fit: bool) -> None:
        self.run, self.evaluator = run, Evaluator(run)
        self.keeps_weights = False  # Whether those of a checkpoint that Lightning loads are passed over.
        self._checkpoint: dict[str, Any] | None = None  # The one to resume from, until the loop starts.
        self._loaded_weights: WeightCopy | None = None
        if is_fit:  # These two stay after their fit, for a checkpoint that is saved later.
            self.setup: ModelSetup | None = None
            self.loop: FitLoop | None = None

    def shard(self) -> None:
        self.meta_weights.count_writes()
        if fsdp_checkpoints.is_sharding(lightning.attached_trainer(self.module)) and not self._is_sharded:
            fsdp.shard(self.adapter, self.run.ranks)
            self._is_sharded = True

    def materialize(self) -> None:
        """Give values to the tensors that are on the meta device. All ranks must call this."""
        trainer = lightning.attached_trainer(self.module)
        if trainer is not None and has_meta_tensors(self.module):
            given = self.run.settings.seed
            seed = self.run.ranks.exchange(rng.run_seed() if given is None else given)[0]
            self.meta_weights.materialize(trainer.strategy.root_device, seed, self.run.examiner.see_first_values)

    @torch.compiler.disable
    def log(self, lightnings_log: Callable[..., None], name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        """Stand in for `self.log`, so that Lightning gets one value for all parts of a batch."""
        run, module = self.run, self.module
        if kwargs.get("add_dataloader_idx", True) and (own := self.evaluator.name_of_set()):
            name, kwargs = f"{name}/{own}", {**kwargs, "add_dataloader_idx": False}
        batch, hook = run.batch, getattr(module, lightning.CURRENT_HOOK) or ""
        if batch and (batch.is_in_passes or batch.is_filler) and "_batch_end" in hook:
            kwargs = {"batch_size": sum(one.size for one in batch.passes), **kwargs}  # A filler counts for nothing.
        if run.user_log.counter and kwargs.get("batch_size") is None and len(args) < _BATCH_SIZE_POSITION:
            count = run.user_log.counter.count_logged(name, value)
            if count is not None:
                kwargs = {**kwargs, "batch_size": count}
            if isinstance(count, torch.Tensor) or count == 0:  # A mean of nothing is NaN, and would spoil the epoch's.
                value = value.where(torch.as_tensor(count) > 0, 0)
        if not run.user_log.hold(name, value, args, kwargs):
            if module.trainer.training and kwargs.get("on_step") is not False:
                metric_states.cache_running_value(value)
            kwargs = epoch_values.in_step(module, run.ranks, name, value, kwargs)
            lightnings_log(name, value, *args, **run.user_log.with_batch_size(kwargs))

    # Training

    def prepare_training(self, configure_optimizers: Callable[[], Any]) -> Any:
        """Call the module's hook, set the training up around its optimizers, and return what Lightning is to get."""
        optimizers, for_lightning = self.adapter.configure_optimizers(configure_optimizers)
        assert self.hooks is not None
        self.setup = ModelSetup(self.run, self.hooks, optimizers, self.until_run_ends)
        self.until_run_ends.callback(self.setup.reducer.close)
        self.run.examiner.see_optimizers(optimizers, for_lightning)
        self._match_optimizer_states()
        return for_lightning

    def keep_loaded_weights(self) -> None:
        """At a resume, see to it that `on_fit_start` does not initialize any weights again."""
        is_resuming = saved_training(self._checkpoint) and not self.run.settings.is_branch
        if is_resuming and self.hooks and self.hooks.has_users_listener("on_fit_start"):
            self._loaded_weights = WeightCopy(self.module)

    def run_fit_loop(self, *, is_trial: bool) -> None:
        """Train, and leave the module's modes as they were. A trial is a tuner's."""
        assert self.setup is not None
        module, outer = self.module, self.loop
        if self._loaded_weights and not is_trial:
            self._loaded_weights.put_back()
            self._loaded_weights = None
        training = Training(self.run, self.setup, is_trial=is_trial)
        with contextlib.ExitStack() as undo:
            self.loop, self._checkpoint = FitLoop(training, None if is_trial else self._checkpoint, undo), None
            lightning.begin_fit_loop(training.trainer)
            if is_trial:
                undo.callback(setattr, self, "loop", outer)
            undo.callback(training.data.close)
            undo.callback(training.carried_sums.close)
            undo.enter_context(rng.set_aside(module.device))
            training.runner.training_step = self.adapter.training_step_through(training.trainer)
            # Without an optimizer BatchNorm must not move, nor dropout blur what probes see.
            if not (training.optimizers or self.adapter.is_plain):
                for network in training.networks_of_model():
                    for layer in network.modules():
                        self.until_run_ends.callback(setattr, layer, "training", layer.training)
                    network.eval()
            self.adapter.has_trained |= not is_trial
            undo.callback(training.evaluation_weights.eval)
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
            fsdp_checkpoints.save_optimizers(trainer, checkpoint)

    def load_from(self, checkpoint: dict[str, Any]) -> None:
        """Prepare a checkpoint for Lightning, which loads the weights and optimizers. The rest waits for the loop."""
        module, trainer = self.module, lightning.attached_trainer(self.module)
        if any(map(weights.is_callback_owned, checkpoint["state_dict"])):
            self.adapter.hold_callback_state()
        saved = module.state_dict() if self.keeps_weights else checkpoint["state_dict"]
        checkpoint["state_dict"] = weights.fitted_to(module, saved, strict=module.strict_loading)
        if trainer is not None and trainer.state.fn == "fit":
            self._checkpoint = checkpoint
        if trainer is not None and fsdp_checkpoints.is_sharding(trainer):  # There, the optimizers exist already.
            weights.load_weights(module, checkpoint["state_dict"], strict=module.strict_loading)
            checkpoint["state_dict"] = module.state_dict()  # That frees the loaded copy.
            if self._checkpoint:
                self._match_optimizer_states()
                fsdp_checkpoints.load_optimizers(trainer.optimizers, checkpoint["optimizer_states"])

    def _match_optimizer_states(self) -> None:
        if self.setup and self.setup.optimizers and self._checkpoint and (saved := saved_training(self._checkpoint)):
            records, states = saved["shared"]["model"]["optimizers"], self._checkpoint["optimizer_states"]
            match_states(self.setup.optimizers, records, states, self.run.settings.keep_config)


def _clear_unstepped(setup: ModelSetup) -> None:
    """Undo the step that `ModelParallelStrategy` gives an optimizer without state, in order to save it after a run."""
    for managed in setup.optimizers:
        if managed.starts_without_state and not managed.steps_completed:
            managed.optimizer.state.clear()


def engine_of(module: LightningModule) -> Engine:
    """Return the engine of a `fulmen.Module`, or that of another module which one of fulmen's Trainers has run."""
    if (engine := _existing_engine(module, lightning.attached_trainer(module))) is None:
        raise ValueError(
            f"This needs a fulmen.Module or one of fulmen's Trainers, and {type(module).__name__} has neither. "
            "Train it with fulmen.fit, or with the Trainer from fulmen.create_trainer."
        )
    return engine


def engine_for(module: LightningModule, trainer: Trainer | None) -> Engine:
    """Return the engine that serves this module under this Trainer. A plain module's is made if there is none yet."""
    if (engine := _existing_engine(module, trainer)) is None:
        engine = Engine(PlainAdapter(module))
        if trainer is not None:
            vars(trainer)[_PLAIN_ENGINE] = engine
    return engine


def _existing_engine(module: LightningModule, trainer: Trainer | None) -> Engine | None:
    engine = (
        getattr(module, "_engine", None) if isinstance(module, ModuleBase) else getattr(trainer, _PLAIN_ENGINE, None)
    )
    return engine if engine is not None and engine.module is module else None


def setup_of(module: LightningModule) -> ModelSetup:
    if (setup := engine_of(module).setup) is None:
        raise RuntimeError("This is known only in fit, from on_fit_start on.")
    return setup


def loop_of(module: LightningModule) -> FitLoop:
    if (loop := engine_of(module).loop) is None:
        raise RuntimeError("This is known only in fit, from on_train_start on.")
    return loop
