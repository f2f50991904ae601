"""A Module's state during one Trainer run. The Module's steps come here, and `wiring/` brings Lightning's events."""

import contextlib
from collections.abc import Callable
from typing import Any

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch import nn
from torch.optim import Optimizer

from fulmen._support import lightning, messages, rng
from fulmen._support.batch import without_rows
from fulmen._support.names import listing
from fulmen._support.ranks import Ranks
from fulmen._support.sharding import local_part
from fulmen.checkpoint import format as checkpoint_format
from fulmen.checkpoint import weights
from fulmen.data.batch_loader import BatchLoader
from fulmen.data.datamodule import DataModule
from fulmen.engine.glue import AWAITS, ResumableLoader
from fulmen.engine.algorithms.evaluation import evaluate, evaluate_passes
from fulmen.engine.base import ModuleBase
from fulmen.engine.forward.micro_batches import MicroBatchers
from fulmen.engine.forward.output import StepOutput, for_lightning
from fulmen.engine.forward.rollback import Rollback
from fulmen.engine.inspection import padded_samples
from fulmen.engine.optimization import assembly
from fulmen.engine.optimization.optimizer import ManagedOptimizer
from fulmen.engine.parallel import fsdp, fsdp_checkpoints
from fulmen.engine.parallel.base import has_collective_layers
from fulmen.engine.passes.buffers import PassBuffers
from fulmen.engine.passes.conditions import PassPlan
from fulmen.engine.passes.runner import PassRunner
from fulmen.engine.recording.callback_log import CallbackLog
from fulmen.engine.recording.evaluation import Evaluation
from fulmen.engine.recording.publish import set_name
from fulmen.engine.recording.user_log import UserLog
from fulmen.engine.resume.optimizer_states import match_states
from fulmen.engine.settings import RunSettings
from fulmen.engine.training import Training
from fulmen.optim.spec import parse_optim


class Engine:
    def __init__(self, module: ModuleBase) -> None:
        self.module = module
        self.training: Training | None = None  # That of the latest `fit`.
        self.is_filler = False  # Whether the current batch only keeps this rank in step.
        self.until_run_ends = contextlib.ExitStack()  # Undoes what was set on the user's objects.
        self.until_evaluation_ends = contextlib.ExitStack()
        self._built: list[ManagedOptimizer] = []
        self._own_schedulers: list[LRSchedulerConfig] = []
        self._is_sharded = False
        self.begin_run(Ranks(1), is_fit=True)

    def begin_run(self, ranks: Ranks, is_fit: bool) -> None:
        self.ranks, self.user_log, self.callback_log = ranks, UserLog(), CallbackLog()
        self.keeps_weights = False  # Whether those of a checkpoint that Lightning loads are passed over.
        self.passes: PassRunner | None = None  # The current batch's, under `global_batch_size`.
        self._in_lockstep: bool | None = None
        self._watched_buffers: Rollback | None = None
        self._watches_buffers = is_fit
        self._batchers = MicroBatchers(self.module, self.user_log, self.ranks)
        self._evaluation: Evaluation | None = None
        self._checkpoint: dict[str, Any] | None = None  # The one to resume from, until training starts.
        self.settings = RunSettings()
        if is_fit:
            self.training = None

    def shard(self) -> None:
        if fsdp_checkpoints.is_sharding(lightning.attached_trainer(self.module)) and not self._is_sharded:
            fsdp.shard(self.module, self.module._parallelize, self.ranks)
            self._is_sharded = True

    # Training

    def build_optimizers(self) -> list[Optimizer]:
        self._built = assembly.build_optimizers(self.module, parse_optim(self.module.optim))
        return [managed.optimizer for managed in self._built]

    def prepare_training(self, configure_optimizers: Callable[[], object]) -> tuple[list[Optimizer], list[Any]]:
        """Returns the optimizers, and the user's own schedulers. Ours wait until the run's length is known."""
        optimizers, self._own_schedulers = assembly.adopt(configure_optimizers(), self._built, self.module)
        if optimizers and not self._built and "optim" in vars(self.module):
            messages.warn("configure_optimizers is overridden, so fulmen does not apply optim. Keep one of the two.")
        self._built = []
        self.training = Training(self.module, optimizers, self._batchers, self.callback_log, self.settings)
        self.until_run_ends.callback(self.training.close)
        if self.ranks.size > 1:
            self.until_run_ends.enter_context(
                lightning.without_sigterm_broadcasts(self.module.trainer, self.training.requests.note_sigterm)
            )
        self._match_optimizer_states()
        keys = ("scheduler", "name", "interval", "frequency")
        schedulers = [{key: getattr(config, key) for key in keys} for config in self._own_schedulers]
        return [managed.optimizer for managed in optimizers], schedulers

    def restore_scheduler_monitors(self) -> None:
        """Lightning drops these from the user's scheduler dicts under manual optimization."""
        self.module.trainer.lr_scheduler_configs[: len(self._own_schedulers)] = self._own_schedulers

    def start_training(self) -> None:
        checkpoint, self._checkpoint = self._checkpoint, None
        training = training_of(self.module)
        AWAITS[0] = False
        training.start(checkpoint)
        self.module._has_own_weights = True
        if not training.optimizers:  # Nothing is trained, so BatchNorm must not move, nor dropout blur what probes see.
            networks = [child for name, child in self.module.named_children() if not weights.is_callback_owned(name)]
            for layer in {layer for network in networks for layer in network.modules()}:
                self.until_run_ends.callback(setattr, layer, "training", layer.training)
            for network in networks:
                network.eval()

    def train_on(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        assert self.training is not None
        self._begin_batch("fit", batch, batch_idx, 0)
        state = self.training.train_on(batch, batch_idx, self.is_filler, self.passes).state
        return for_lightning(state, keeps_none=self.training.runner.holds_batches)

    # Evaluation

    def begin_evaluation(self, stage: str) -> Evaluation:
        for finding in padded_samples(self.module.trainer) if self.ranks.size > 1 else ():
            messages.warn_once(finding)
        loaders = lightning.loaders_of(self.module.trainer) if self.ranks.size > 1 else []
        lengths = self.ranks.exchange([isinstance(one, ResumableLoader) or sized_len(one) for one in loaders])
        self._batchers[stage].ranks_are_in_step = bool(loaders) and all(
            one == lengths[0] and all(one) for one in lengths
        )
        plan = PassPlan.of(self.module.trainer)  # A cache that grows with a rank's samples would show in the bits.
        self._buffers = (
            PassBuffers(self.module, self.ranks, 1, keeps_changes=False) if plan and plan.wants_same_bits else None
        )
        self._evaluation = Evaluation(stage, self.module.metrics.of(stage))
        return self._evaluation

    def isolate_evaluation(self) -> None:
        """Every pass draws the same numbers, so that scores differ by the weights alone; and it changes no weight."""
        trainer, device = self.module.trainer, self.module.trainer.strategy.root_device
        self.until_evaluation_ends.enter_context(rng.set_aside(device))
        rng.seed_on(device, rng.derive_seed("evaluation", trainer.global_rank))
        for layer in self.module.modules():
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:  # It rescales rows.
                weight = local_part(layer.weight).detach()
                self.until_evaluation_ends.callback(weight.copy_, weight.to("cpu", copy=True))

    def evaluate(self, stage: str, batch: Any, batch_idx: int, loader: int | None) -> dict[str, Any]:
        evaluation = self._evaluation or self.begin_evaluation(stage)  # `lr_find` runs without our callbacks.
        if self._watches_buffers and lightning.is_validating_in_fit(self.module.trainer):
            self._watches_buffers, self._watched_buffers = False, Rollback(self.module, spares_constants=True)
            self._watched_buffers.remember()
        self._begin_batch(stage, batch, batch_idx, loader or 0)
        evaluation.begin_batch(loader, in_passes=self.passes is not None)

        def record(forward: Callable[[], StepOutput]) -> StepOutput:
            evaluation.record(output := forward())
            return output

        if self.passes:
            return evaluate_passes(
                self._batchers[stage], self.passes, record, evaluation.record_means, self._buffers
            ).state
        return record(lambda: evaluate(self._batchers[stage], self.ranks, batch, batch_idx, self.is_filler)).state

    def name_of_set(self) -> str | None:
        """That of the validation or test set whose forward is running."""
        evaluation = self._evaluation if self.user_log.is_in_forward else None
        return set_name(self.module.trainer, evaluation.loader) if evaluation else None

    def finish_evaluation(self) -> None:
        watched, self._watched_buffers = self._watched_buffers, None
        if (
            watched
            and (changed := watched.changed())
            and (names := {*self.module.state_dict(), *self.module._keywords} & {*changed})
        ):
            messages.warn(
                f"Validation changes {listing(sorted(names))}, so the run depends on how often it validates. In "
                "forward, change buffers only if stage == 'fit'."
            )
        if self._evaluation and not self.module.trainer.sanity_checking:
            self._evaluation.finish(self.module.trainer, self.ranks, self.user_log.names)

    def predict(self, batch: Any, batch_idx: int, loader: int) -> dict[str, Any]:
        self._begin_batch("predict", batch, batch_idx, loader)
        state = evaluate(self._batchers["predict"], self.ranks, batch, batch_idx, self.is_filler).state
        return without_rows(state) if self.is_filler else state

    def _begin_batch(self, stage: str, batch: Any, batch_idx: int, loader_idx: int) -> None:
        self.is_filler, self.passes = False, None
        if delivery := self.module._take_delivery():
            if self._in_lockstep is None:
                self._in_lockstep = self.ranks.size > 1 and has_collective_layers(self.module)
            passes = delivery.unpack(batch, in_lockstep=self._in_lockstep)
            self.passes = PassRunner(self.module, self.user_log, self.ranks, passes, delivery.passes.seed)
            batch = passes[0].batch
        if self.ranks.size == 1 and batch_idx:
            return
        loaders = lightning.loaders_of(self.module.trainer)
        loader = loaders[loader_idx] if loader_idx < len(loaders) else None
        self.is_filler = isinstance(loader, ResumableLoader) and batch_idx >= loader.first_filler
        if delivery:
            self.is_filler = not delivery.passes.indices
        elif isinstance(loader, BatchLoader) and loader.batching.global_batch_size:
            raise ValueError("global_batch_size: give the DataModule itself to fit or the Trainer, not its loaders.")
        if batch_idx == 0:
            self._batchers[stage].begin_loader(batch, loader, self.ranks)

    # Checkpoints

    def save_into(self, checkpoint: dict[str, Any]) -> None:
        """A collective."""
        trainer, training = lightning.attached_trainer(self.module), self.training
        part = checkpoint_format.part_to_fill(checkpoint)
        if training and training.has_started and training.trainer is trainer and "optimizer_states" in checkpoint:
            part["training"] = training.state_dict()
            if training.position:
                training.position.write_into(checkpoint["loops"]["fit_loop"])
        if training and training.trainer is trainer:
            training.evaluation_weights.save_into(checkpoint, part if "training" in part else {})
        if trainer and fsdp_checkpoints.is_sharding(trainer):
            for managed in training.optimizers if training else ():
                if managed.starts_without_state and not managed.steps_completed:
                    managed.optimizer.state.clear()  # After the run, the strategy steps it once in order to save it.
            fsdp_checkpoints.finish_saving(trainer, checkpoint)

    def load_from(self, checkpoint: dict[str, Any]) -> None:
        """Lightning loads the weights and optimizers after this. The rest waits for `start_training`."""
        module, trainer = self.module, lightning.attached_trainer(self.module)
        saved = module.state_dict() if self.keeps_weights else checkpoint["state_dict"]
        checkpoint["state_dict"] = weights.fitted_to(module, saved, strict=module.strict_loading)
        if trainer is not None and trainer.state.fn == "fit":
            self._checkpoint = checkpoint
            saved_run, data = checkpoint_format.own_part(checkpoint).get("training"), lightning.datamodule_of(trainer)
            if True:
                AWAITS[0] = bool(saved_run and saved_run["position"] and saved_run["ranks"][0]["data"])
        if trainer is not None and fsdp_checkpoints.is_sharding(trainer):  # There, the optimizers exist already.
            weights.load_weights(module, checkpoint["state_dict"], strict=module.strict_loading)
            if self._checkpoint:
                self._match_optimizer_states()
                fsdp_checkpoints.load_optimizers(trainer.optimizers, checkpoint["optimizer_states"])

    def _match_optimizer_states(self) -> None:
        saved = checkpoint_format.own_part(self._checkpoint or {}).get("training")
        if self.training and self._checkpoint and saved:
            states = self._checkpoint["optimizer_states"]
            match_states(self.training.optimizers, saved["optimizers"], states, self.settings.keep_config)


def engine_of(module: LightningModule) -> Engine:
    engine = getattr(module, "_engine", None)
    if not isinstance(engine, Engine):
        raise ValueError(f"This needs a fulmen.Module, and {type(module).__name__} is none.")
    return engine


def training_of(module: LightningModule) -> Training:
    if (training := engine_of(module).training) is None:
        raise RuntimeError("This is known only in fit, from on_fit_start on.")
    return training
