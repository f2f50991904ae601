"""This file holds the adapter of a LightningModule that knows nothing of fulmen.

Its own steps and optimizers are used as they are.
"""

import contextlib
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from fulmen._support import lightning
from fulmen.checkpoint.owned import CallbackModules
from fulmen.checkpoint.weights import CALLBACK_OWNED
from fulmen.engine.adapters.base import Adapter, TrainingStep
from fulmen.engine.forward.output import StepOutput, read_output
from fulmen.engine.global_loss.loss import GlobalLoss
from fulmen.engine.optimization import assembly
from fulmen.engine.optimization.optimizer import ManagedOptimizer
from fulmen.engine.parallel import fsdp

# In a state, these keys hold what the engine must pass on without reading it.
_USERS_LOG = "the user's log"  # A dict's "log", which means nothing to Lightning.
_RESULT = "the step's result"  # All that an evaluation step has returned.


class PlainAdapter(Adapter):
    """`PlainAdapter` calls the module's own steps, and takes what `configure_optimizers` returns."""

    is_plain = True

    def __init__(self, module: LightningModule) -> None:
        super().__init__(module)
        self.callbacks_modules, self.callbacks_metrics = CallbackModules(), nn.ModuleDict()
        self._is_running = False
        self._evaluation_step: Callable[[Any], Any] | None = None
        self._results: list[Any] = []  # What that step has returned for each part of the current batch.

    @property
    def is_manual(self) -> bool:
        return not self.module.automatic_optimization

    def begin_run(self, trainer: Trainer, undo: contextlib.ExitStack) -> None:
        self._is_running = True
        undo.callback(self._end_run)
        if self.callbacks_modules or self.callbacks_metrics:
            self.hold_callback_state()

    def hold_callback_state(self) -> None:
        """Add the two containers until the run ends. A run whose callbacks own nothing adds no child to the module."""
        if self._is_running:
            for name in CALLBACK_OWNED:
                self.module.add_module(name, getattr(self, name))

    def _end_run(self) -> None:
        self._is_running = False
        for name in CALLBACK_OWNED:
            self.module._modules.pop(name, None)

    # Steps

    def training_step_through(self, trainer: Trainer) -> TrainingStep:
        step, strategy = lightning.training_step_of(trainer), trainer.strategy
        if self.is_manual or not isinstance(strategy, DDPStrategy):
            return step

        def unsynced_step(data: Any, index: int) -> Any:
            with strategy.block_backward_sync():  # `DDPReducer` decides which backward averages the gradients.
                return step(data, index)

        return unsynced_step

    @contextlib.contextmanager
    def evaluating_with(self, step: Callable[[Any], Any]) -> Iterator[None]:
        """Have `call` run this step during the block. Lightning's loop has chosen it for the current batch."""
        self._evaluation_step = step
        try:
            yield
        finally:
            self._evaluation_step, self._results = None, []

    def call(self, stage: str, data: Any, index: int = 0) -> Any:
        if self._evaluation_step:
            self._results.append(self._evaluation_step(data))
            return self._results[-1]
        names = ["training_step"] if stage == "fit" else ["validation_step", "test_step"]
        defined = (name for name in names if is_overridden(name, self.module, LightningModule))
        step = getattr(self.module, next(defined, "predict_step"))
        required = [one for one in inspect.signature(step).parameters.values() if one.default is one.empty]
        indices = [0 for one in required[1:] if one.kind is one.POSITIONAL_OR_KEYWORD]
        if index and is_param_in_hook_signature(step, "batch_idx", min_args=2):
            indices[:1] = [index]
        if self._is_running:
            return step(data, *indices)
        with lightning.overriding(self.module, log=_log_nothing):  # This is a trial, outside any Trainer.
            return step(data, *indices)

    def read(self, returned: Any, stage: str, size: int | None, optimizers: Collection[str] | None) -> StepOutput:
        has_global_loss = isinstance(returned, Mapping) and isinstance(returned.get("loss"), GlobalLoss)
        if stage != "fit" and not has_global_loss:
            count = returned.get("num_items") if isinstance(returned, dict) else None
            output = read_output({"num_items": count}, size, optimizers=None)
            return output._replace(state={_RESULT: returned})
        state = self._as_state(returned)
        if self.is_manual:
            return StepOutput(state, {}, size or 1)
        return read_output(state, size, optimizers=None)

    def _as_state(self, returned: Any) -> dict[str, Any]:
        if returned is None or isinstance(returned, Tensor | GlobalLoss):
            return {"loss": returned}
        name = type(self.module).__name__
        if not isinstance(returned, Mapping):
            raise ValueError(f"{name}.training_step returned {type(returned).__name__}. Return a loss, a dict or None.")
        if not self.is_manual and not isinstance(returned.get("loss", ...), Tensor | GlobalLoss | None):
            raise ValueError(f"{name}.training_step returned a dict without a tensor under 'loss'.")
        return {_USERS_LOG if key == "log" else key: value for key, value in returned.items()}

    def for_hooks(self, state: dict[str, Any]) -> Any:
        """Return what the step has. For a batch in several parts, their results are joined."""
        if _RESULT in state and len(self._results) == 1 and state.get("num_items") != 0:
            return self._results[0]
        if _RESULT in state:
            return state[_RESULT]
        return {"log" if key == _USERS_LOG else key: value for key, value in state.items()}

    # Optimizers

    def configure_optimizers(self, own: Callable[[], Any]) -> tuple[list[ManagedOptimizer], Any]:
        """Leave it to Lightning to check the result, and to read the schedulers from it."""
        returned = own()
        return assembly.manage(returned, self.module), returned

    def spare_optimizers(self) -> list[ManagedOptimizer]:
        """Call the module's hook beside a stand-in Trainer, of which it may ask the run's length."""
        module, quiet = self.module, dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
        trainer = Trainer(accelerator="cpu", max_epochs=-1, max_steps=1000, **quiet)  # type: ignore[arg-type]
        with lightning.as_attached(module, trainer):
            return assembly.manage(module.configure_optimizers(), module)

    def parallelize(self, mesh: DeviceMesh) -> None:
        """Shard the module's networks, but not the module itself, whose steps need not call its forward."""
        fsdp.shard_by_default(self.module, mesh, with_root=False)


def _log_nothing(*_: object, **__: object) -> None:
    """Stand in for `self.log`."""
