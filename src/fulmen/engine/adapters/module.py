"""This file adapts a `fulmen.Module`, whose forward serves every stage and whose optimizers come from `optim`."""

import contextlib
from collections.abc import Callable, Collection
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch.distributed.device_mesh import DeviceMesh

from fulmen._support import lightning
from fulmen._support.metrics import StageMetrics
from fulmen.engine import lr_finder
from fulmen.engine.adapters.base import Adapter, TrainingStep
from fulmen.engine.base import DEFAULT_POLICY, ModuleBase
from fulmen.engine.forward.output import StepOutput, read_output
from fulmen.engine.optimization import assembly
from fulmen.engine.optimization.optimizer import ManagedOptimizer
from fulmen.engine.parallel import fsdp
from fulmen.optim.spec import parse_optim

_NEVER_CALLED = {
    "optimizer_step": "on_before_optimizer_step",
    "optimizer_zero_grad": "on_before_optimizer_step to read the gradients",
    "configure_gradient_clipping": "gradient_clip_val in optim, or on_before_optimizer_step",
}


class ModuleAdapter(Adapter):
    """`ModuleAdapter` reads the settings from the Module, and builds its optimizers."""

    module: ModuleBase

    def __init__(self, module: ModuleBase) -> None:
        super().__init__(module)
        self.callbacks_modules, self.callbacks_metrics = module.callbacks_modules, module.callbacks_metrics
        self._built: list[ManagedOptimizer] = []
        self._own_schedulers: list[LRSchedulerConfig] = []

    @property
    def phases(self) -> tuple[str, ...]:
        return self.module._phases

    @property
    def settings(self) -> dict[str, Any]:
        size, policy = self.module.micro_batch_size, self.module.on_nonfinite
        return {"micro_batch_size": size, "on_nonfinite": None if policy is DEFAULT_POLICY else policy}

    def metrics_of(self, stage: str) -> StageMetrics | None:
        return self.module.metrics.of(stage)

    def is_fresh(self) -> bool:
        return not self.has_trained and self.module._has_initial_weights()

    def take_as_fresh(self) -> None:
        super().take_as_fresh()
        self.module._note_initial_weights()

    def begin_run(self, trainer: Trainer, undo: contextlib.ExitStack) -> None:
        module = self.module
        module._check_settings()
        for hook, instead in _NEVER_CALLED.items():
            if is_overridden(hook, module, LightningModule):
                raise ValueError(f"{type(module).__name__}.{hook} would never be called. Use {instead}.")
        module.automatic_optimization = True  # Whatever a subclass has set, the loop does the optimizing.
        undo.callback(setattr, module, "automatic_optimization", True)
        if trainer.state.fn == "fit" and not lightning.has_validation_data(trainer):
            # Lightning would warn of the unused step, and its tuner fail.
            undo.enter_context(lightning.standing_in(module, validation_step=None))
        lr_finder.offer_lr_attribute(trainer, module)

    # Steps

    def training_step_through(self, trainer: Trainer) -> TrainingStep:
        module, step = self.module, lightning.training_step_of(trainer)

        def checked_step(data: Any, index: int) -> Any:
            vars(module)["_training_step_calls"] = 0
            returned = step(data, index)
            _check_override(module, returned)
            return returned

        return checked_step

    def call(self, stage: str, data: Any, index: int = 0) -> Any:
        return self.module(data, stage)

    def read(self, returned: Any, stage: str, size: int | None, optimizers: Collection[str] | None) -> StepOutput:
        return read_output(returned, size, optimizers=optimizers)

    # Optimizers

    def build_optimizers(self) -> list[Any]:
        """Build the optimizers of `optim`, for the Module's own `configure_optimizers`."""
        self._built = self.spare_optimizers()
        return [managed.optimizer for managed in self._built]

    def spare_optimizers(self) -> list[ManagedOptimizer]:
        return assembly.build_optimizers(self.module, parse_optim(self.module.optim))

    def configure_optimizers(self, own: Callable[[], Any]) -> tuple[list[ManagedOptimizer], Any]:
        """Give Lightning only the user's own schedulers. Those of `optim` wait until the run's length is known."""
        optimizers, self._own_schedulers = assembly.adopt(own(), self._built, self.module)
        given = vars(self.module)  # LightningCLI's --optimizer sets the hook on the instance, and is meant to win.
        if optimizers and not self._built and given.get("optim") is not None and "configure_optimizers" not in given:
            raise ValueError("configure_optimizers is overridden, so optim would be ignored. Keep one of the two.")
        self._built = []
        self.module.automatic_optimization = False  # Otherwise Lightning refuses several optimizers.
        keys = ("scheduler", "name", "interval", "frequency")
        schedulers = [{key: getattr(config, key) for key in keys} for config in self._own_schedulers]
        return optimizers, ([managed.optimizer for managed in optimizers], schedulers)

    def end_optimizer_setup(self) -> None:
        """Make optimization automatic again, and put back the `monitor` keys that Lightning has dropped meanwhile."""
        self.module.automatic_optimization = True
        self.module.trainer.lr_scheduler_configs[: len(self._own_schedulers)] = self._own_schedulers

    # Sharding

    def parallelize(self, mesh: DeviceMesh) -> None:
        (self.module._parallelize or fsdp.shard_by_default)(self.module, mesh)

    @property
    def has_own_sharding(self) -> bool:
        return self.module._parallelize is not None


def _check_override(module: ModuleBase, returned: object) -> None:
    """Refuse a `training_step` that has not led to forward exactly once, or has not passed its state on."""
    name = type(module).__name__
    if module._training_step_calls == 0:
        raise ValueError(
            f"{name}.training_step trains nothing unless it calls super().training_step. "
            "Put its code in forward(self, batch, stage)."
        )
    if module._training_step_calls > 1:
        raise ValueError("training_step calls super().training_step twice for one batch. Join both losses in forward.")
    if returned is None and type(module).training_step.__module__ != "fulmen.module":
        raise ValueError(f"{name}.training_step returned None. Return what super().training_step does.")
