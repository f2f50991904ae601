"""An `Adapter` tells the engine how to call a module's steps, and where its optimizers and settings come from."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from fulmen._support.metrics import StageMetrics
from fulmen.checkpoint.owned import CallbackModules
from fulmen.engine.forward.output import StepOutput
from fulmen.engine.optimization.optimizer import ManagedOptimizer

TrainingStep = Callable[[Any, int], Any]  # It takes a batch and its index.


class Adapter(ABC):
    """The engine asks this, and not the module, wherever the two kinds of module differ."""

    is_plain = False  # True unless it is a `fulmen.Module`. fulmen then logs nothing, and follows Lightning's rules.
    callbacks_modules: CallbackModules
    callbacks_metrics: nn.ModuleDict

    def __init__(self, module: LightningModule) -> None:
        self.module = module
        self.phase: str | None = None  # The one that is running.
        self.has_trained = False

    @property
    def phases(self) -> tuple[str, ...]:
        """The names of forward's phases, if it has any."""
        return ()

    @property
    def is_manual(self) -> bool:
        """Whether the module runs backward and steps its optimizers itself."""
        return False

    @property
    def settings(self) -> dict[str, Any]:
        """The module's own `micro_batch_size` and `on_nonfinite`, as far as it was given them."""
        return {}

    def metrics_of(self, stage: str) -> StageMetrics | None:
        """Return the metrics that the engine updates and logs in this stage."""
        return None

    def is_fresh(self) -> bool:
        """Say whether the module still has the weights that it was built with, as far as that is known."""
        return not self.has_trained

    def take_as_fresh(self) -> None:
        """Note that the module has been given back the weights that it was built with."""
        self.has_trained = False

    def hold_callback_state(self) -> None:  # noqa: B027
        """Make `callbacks_modules` and `callbacks_metrics` part of the module, if they are not yet."""

    @abstractmethod
    def begin_run(self, trainer: Trainer, undo: contextlib.ExitStack) -> None:
        """Refuse what cannot work, and prepare the module for a Trainer's run. `undo` is closed when that ends."""

    # Steps

    @abstractmethod
    def training_step_through(self, trainer: Trainer) -> TrainingStep:
        """Return a function that calls `training_step` through the strategy, so under autocast and DDP."""

    @abstractmethod
    def call(self, stage: str, data: Any, index: int = 0) -> Any:
        """Run a stage's step on a micro-batch of the batch with this index, anywhere but in the fit loop."""

    @abstractmethod
    def read(self, returned: Any, stage: str, size: int | None, optimizers: Collection[str] | None) -> StepOutput:
        """Check what a step has returned for `size` rows. `optimizers` are the names that a loss must reach."""

    def for_hooks(self, state: dict[str, Any]) -> Any:
        """Turn a batch's state into what Lightning's loops and hooks expect from this module."""
        return state

    # Optimizers

    @abstractmethod
    def configure_optimizers(self, own: Callable[[], Any]) -> tuple[list[ManagedOptimizer], Any]:
        """Call the module's hook. Return its optimizers, and what Lightning is to get in place of its result."""

    def end_optimizer_setup(self) -> None:  # noqa: B027
        """Undo what `configure_optimizers` has set for the time in which Lightning reads its result."""

    @abstractmethod
    def spare_optimizers(self) -> list[ManagedOptimizer]:
        """Build optimizers like those of a run, outside any run."""

    # Sharding

    @abstractmethod
    def parallelize(self, mesh: DeviceMesh) -> None:
        """Shard the module for FSDP2."""

    @property
    def has_own_sharding(self) -> bool:
        """Whether `parallelize` is the user's, and so must run even if some layers are sharded already."""
        return False
