"""This file steps a plain LightningModule's optimizer through its own hooks, which it may have overridden."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.optim import Optimizer

from fulmen._support import lightning


class OptimizerHooks:
    """`OptimizerHooks` calls the module's hooks that step, zero and clip, with Lightning's arguments."""

    def __init__(self, module: LightningModule) -> None:
        self._module = module
        self.clips = is_overridden("configure_gradient_clipping", module, LightningModule)
        self.zeroes = is_overridden("optimizer_zero_grad", module, LightningModule)
        self.batch_index = 0
        self.loss: Tensor | None = None  # The latest one.

    def clip(self, optimizer: Optimizer) -> None:
        trainer = self._module.trainer
        with lightning.InHook(self._module, "configure_gradient_clipping"):
            self._module.configure_gradient_clipping(
                optimizer,
                gradient_clip_val=trainer.gradient_clip_val,
                gradient_clip_algorithm=trainer.gradient_clip_algorithm,
            )

    def step(self, optimizer: Optimizer, closure: Callable[[], Any] | None) -> None:
        """Step. Without a `closure` that runs the window again, the hook gets one that returns the latest loss."""
        module = self._module
        with lightning.InHook(module, "optimizer_step"):
            module.optimizer_step(module.current_epoch, self.batch_index, optimizer, closure or self._spent_closure())

    def _spent_closure(self) -> Callable[[], Tensor | None]:
        answers = [self.loss]

        def closure() -> Tensor | None:
            if not answers:
                raise ValueError(
                    f"{type(self._module).__name__}.optimizer_step calls its closure twice. fulmen runs a batch again "
                    "only for an optimizer whose step requires a closure. Move this into one, or optimize manually."
                )
            return answers.pop()

        return closure

    def zero_grad(self, optimizer: Optimizer) -> None:
        with lightning.InHook(self._module, "optimizer_zero_grad"):
            self._module.optimizer_zero_grad(self._module.current_epoch, self.batch_index, optimizer)
