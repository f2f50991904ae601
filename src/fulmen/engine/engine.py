"""What a Module does during one Trainer run. `wiring/driver.py` calls these methods at Lightning's events."""

import contextlib
from collections.abc import Callable
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import LRSchedulerConfig

from fulmen._support import lightning, messages, rng
from fulmen._support.batch import without_rows
from fulmen._support.ranks import Ranks
from fulmen.checkpoint import format as checkpoint_format
from fulmen.data.resumable import ResumableLoader
from fulmen.engine import assembly
from fulmen.engine.parallel.base import layers_talk
from fulmen.engine.parallel.strategies import parallel_for
from fulmen.engine.pieces import Pieces
from fulmen.engine.recording import table
from fulmen.engine.recording.evaluation import Evaluation
from fulmen.engine.recording.monitor import Moments
from fulmen.engine.recording.user_log import UserLog
from fulmen.engine.resume import saved_optimizers, saved_training
from fulmen.engine.resume.position import Position
from fulmen.engine.schedules import build_schedule, warn_of_endless_warmups
from fulmen.engine.slot import Slot
from fulmen.engine.state import for_lightning
from fulmen.engine.training import Training


class Engine:
    def __init__(self, module: Any) -> None:
        self.module = module
        self.ranks = Ranks(1)
        self.user_log = UserLog()
        self.moments = Moments()
        self.pieces: dict[str, Pieces] = {}
        self.built_slots: list[Slot] = []
        self.own_schedulers: list[LRSchedulerConfig] = []
        self.training: Training | None = None
        self.has_begun = False  # Whether `training` has its schedules.
        self.evaluation: Evaluation | None = None
        self.position: Position | None = None
        self.random_state: dict[str, Any] | None = None  # Training's, while something else is running.
        self.generator_states: dict[Any, Any] = {}
        self.loaded: dict[str, Any] | None = None  # The checkpoint to resume from, until training starts.
        self.takes_new_settings = False  # resume_hparams="config"
        self.wants_checkpoint = False  # A callback asks the run for one at this validation.
        self.validates = False
        self.is_filler = False  # Whether the current batch only keeps this rank in step.
        self.until_evaluation_ends = contextlib.ExitStack()  # Closed before any callback hears of that end.
        self.optimizer_rows: list[list[str]] = []

    def begin_run(self, is_fit: bool) -> None:
        self.ranks = Ranks(self.module.trainer.world_size)
        self.user_log = UserLog()
        self.pieces, self.evaluation, self.loaded = {}, None, None
        if is_fit:
            self.moments, self.position, self.random_state, self.generator_states = Moments(), None, None, {}
            self.training, self.has_begun, self.takes_new_settings = None, False, False

    def pieces_for(self, stage: str) -> Pieces:
        if stage not in self.pieces:
            setting = self.module.micro_batch_size
            in_lockstep = setting is not None and self.ranks.size > 1 and layers_talk(self.module)
            if in_lockstep and setting == "auto":
                raise ValueError(
                    "micro_batch_size: 'auto' cannot work where layers talk across ranks (FSDP2, SyncBatchNorm): "
                    "one rank would start again while the others wait for it. Give an int."
                )
            self.pieces[stage] = Pieces(self.module, stage, setting, self.user_log, self.ranks if in_lockstep else None)
        return self.pieces[stage]

    def prepare_training(self, configure_optimizers: Callable[[], Any]) -> Any:
        """Returns the optimizers, and the user's own schedulers. Ours wait until the run's length is known."""
        module = self.module
        parallel = parallel_for(module, self.ranks)
        slots, configs = assembly.adopt(configure_optimizers(), self.built_slots, module.trainer)
        if slots and not self.built_slots and "optim" in vars(module):
            messages.warn("configure_optimizers is overridden, so fulmen does not apply optim. Keep one of the two.")
        self.built_slots = []
        self.training = Training(
            module, slots, parallel, self.pieces_for("fit"), module.metrics.of("fit"), module.on_nonfinite
        )
        self.fit_optimizer_states()
        self.own_schedulers = configs
        keys = ("scheduler", "name", "interval", "frequency")
        return [slot.optimizer for slot in slots], [{key: getattr(c, key) for key in keys} for c in configs]

    def fit_optimizer_states(self) -> None:
        saved = checkpoint_format.own_part(self.loaded or {}).get("training")
        if self.training and self.loaded and saved:
            slots, states = self.training.slots, self.loaded["optimizer_states"]
            saved_optimizers.fit_states(slots, self.module, saved["optimizers"], states, self.takes_new_settings)

    def keep_monitors(self) -> None:
        """Lightning drops these from the user's scheduler dicts under manual optimization."""
        self.module.trainer.lr_scheduler_configs[: len(self.own_schedulers)] = self.own_schedulers

    def begin_training(self) -> None:
        training, trainer, loaded = self.training, self.module.trainer, self.loaded
        assert training is not None
        self.loaded = None
        self.validates = lightning.has_validation_data(trainer)
        training.reset()
        saved = checkpoint_format.own_part(loaded or {}).get("training")
        if saved:
            saved_training.restore(self, training, saved)
        elif loaded and checkpoint_format.KEY not in loaded:
            saved_training.restore_foreign(training)
        else:
            for slot in training.slots:
                slot.read_base_rates()
                schedule = slot.entry and build_schedule(slot, training.schedule_length(slot, 0, False), self.module)
                trainer.lr_scheduler_configs.extend([schedule] if schedule else [])
        self.has_begun = True
        if not lightning.is_fast_dev_run(trainer):
            warn_of_endless_warmups(trainer.lr_scheduler_configs)
        self.optimizer_rows = table.describe(training.slots, trainer.lr_scheduler_configs)
        if training.slots:
            messages.info("Optimizers\n" + table.render(self.optimizer_rows))

    def train_on(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        assert self.training is not None
        self.is_filler = self.ranks.size > 1 and self._is_filler(batch_idx, 0)
        return for_lightning(self.training.step(batch, batch_idx, self.is_filler).state)

    def begin_evaluation(self, stage: str) -> Evaluation:
        self.evaluation = Evaluation(stage, self.module.metrics.of(stage))
        return self.evaluation

    def evaluate(self, stage: str, batch: Any, batch_idx: int, loader: int | None) -> dict[str, Any]:
        evaluation = self.evaluation or self.begin_evaluation(stage)  # `lr_find` runs without our callback.
        evaluation.begin_batch(loader)
        self.is_filler = self._is_filler(batch_idx, loader or 0)
        outcome = self.pieces_for(stage).run(batch, is_filler=self.is_filler)
        evaluation.record(outcome)
        return outcome.state

    def predict(self, batch: Any, batch_idx: int, loader: int) -> dict[str, Any]:
        self.is_filler = self._is_filler(batch_idx, loader)
        state = self.pieces_for("predict").run(batch, is_filler=self.is_filler).state
        return without_rows(state) if self.is_filler else state

    def _is_filler(self, batch_idx: int, loader_idx: int) -> bool:
        loaders = lightning.loaders_of(self.module.trainer) if self.ranks.size > 1 else []
        loader = loaders[loader_idx] if loader_idx < len(loaders) else None
        return isinstance(loader, ResumableLoader) and loader.filler_index == batch_idx

    def set_random_state_aside(self) -> None:
        trainer = self.module.trainer
        self.random_state = rng.capture(trainer.strategy.root_device)
        # Training and validation loaders are often given the same generator.
        generators = rng.generators_of(*lightning.fit_loaders(trainer))
        self.generator_states = {generator: generator.get_state() for generator in generators}

    def take_random_state_back(self) -> None:
        if self.random_state is not None:
            rng.restore(self.random_state, self.module.trainer.strategy.root_device)
        for generator, state in self.generator_states.items():
            generator.set_state(state)
        self.random_state, self.generator_states = None, {}


def engine_of(module: LightningModule) -> Engine | None:
    """A Trainer keeps its callbacks, and may go on to run a module that is not ours."""
    engine = getattr(module, "_engine", None)
    return engine if isinstance(engine, Engine) else None


def require_engine(module: LightningModule) -> Engine:
    if (engine := engine_of(module)) is None:
        raise ValueError(f"This needs a fulmen.Module, and {type(module).__name__} is none.")
    return engine


def running_engine(module: LightningModule) -> tuple[Engine, Training]:
    """During `fit`."""
    engine = require_engine(module)
    assert engine.training is not None
    return engine, engine.training
