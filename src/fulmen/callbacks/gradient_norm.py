"""The norms of the gradients that the optimizers really step on."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from fulmen._support import config, messages
from fulmen._support.names import listing, uncompiled
from fulmen.callbacks._shared.timing import log_now
from fulmen.engine.engine import running_engine
from fulmen.engine.gradients import local_gradients
from fulmen.engine.slot import Slot
from fulmen.engine.training import Training

_STEPS_TO_GET_A_GRADIENT = 100


class GradientNorm(Callback):
    """Logs `grad_norm_<optimizer>` and `grad_norm_<optimizer>_clipped`: unscaled, averaged, over all ranks.

    It also names, once, the trainable parameters that the first epoch or 100 steps gave no gradient.

    Args:
        per_module: Also log `grad_norm/<module>`, before clipping: True for the top level, or a depth.
        every_n_steps: Default: the Trainer's `log_every_n_steps`. An epoch's last step is always logged.
    """

    def __init__(self, *, per_module: bool | int = False, every_n_steps: int | None = None) -> None:
        depth = int(per_module) if isinstance(per_module, bool) else per_module
        self.depth = config.whole_number(depth, "GradientNorm.per_module", minimum=0)
        self.every_n_steps = config.optional_count(every_n_steps, "GradientNorm.every_n_steps")
        self._names: dict[Tensor, str] = {}
        self._without_gradient: dict[Tensor, str] = {}
        self._last_step_to_wait = 0
        self._squares: dict[str, Tensor] = {}

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        _, training = running_engine(module)
        owned = {parameter for slot in training.slots for parameter in slot.parameters}
        self._names = {parameter: uncompiled(name) for name, parameter in module.named_parameters()}
        self._without_gradient = {p: name for p, name in self._names.items() if p in owned and p.requires_grad}
        self._last_step_to_wait, self._squares = trainer.global_step + _STEPS_TO_GET_A_GRADIENT, {}
        training.updater.observers.append(lambda slot, is_clipped: self._observe(training, slot, is_clipped))

    def _observe(self, training: Training, slot: Slot, is_clipped: bool) -> None:
        for parameter in slot.parameters if self._without_gradient and is_clipped else ():
            if parameter.grad is not None:
                self._without_gradient.pop(parameter, None)
        trainer = training.trainer
        every = self.every_n_steps or trainer.log_every_n_steps
        if not (every and (trainer.global_step + 1) % every == 0) and not training.ends_epoch:
            return
        parts = {f"grad_norm_{slot.name}{'_clipped' * is_clipped}": slot.parameters}
        for parameter in slot.parameters if self.depth and not is_clipped else ():
            path = self._names.get(parameter, "?").split(".")
            parts.setdefault(f"grad_norm/{'.'.join(path[:-1][: self.depth] or path)}", []).append(parameter)
        for name, parameters in parts.items():  # One module may be in several optimizers.
            if values := local_gradients(parameters):
                self._squares[name] = self._squares.get(name, 0) + training.parallel.norm(parameters, values) ** 2

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        if self._squares:
            log_now(trainer, {name: square.item() ** 0.5 for name, square in self._squares.items()})
            self._squares = {}
        if self._without_gradient and trainer.global_step >= self._last_step_to_wait:
            self.on_train_epoch_end(trainer, module)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        _, training = running_engine(module)
        if training.updater.applied < _STEPS_TO_GET_A_GRADIENT and not all(s.times_due for s in training.slots):
            return
        if names := [name for parameter, name in self._without_gradient.items() if parameter.requires_grad]:
            messages.warn(f"GradientNorm: these {len(names)} parameters have had no gradient: {listing(names)}.")
        self._without_gradient = {}
