"""`GradientNorm` logs the norms of the gradients that the optimizers really step on."""

import functools

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from fulmen._support import config, messages
from fulmen._support.names import listing, uncompiled
from fulmen.engine.callback import Callback, Context, Update
from fulmen.optim.optimizers import parameters_of

_STEPS_TO_GET_A_GRADIENT = 100


class GradientNorm(Callback):
    """This callback logs `grad_norm_<optimizer>` and `grad_norm_<optimizer>_clipped`, over all ranks and unscaled.

    It also names, once, the trainable parameters that the first epoch or 100 steps gave no gradient.

    Args:
        per_module: True also logs `grad_norm/<module>` for each network, before clipping. A number goes that many
            levels deep.
        every_n_steps: The default is the Trainer's `log_every_n_steps`. An epoch's last step is always logged.

    Example:
        fulmen.fit(module, data, max_epochs=10, callbacks=[fulmen.callbacks.GradientNorm(per_module=True)])
    """

    def __init__(self, *, per_module: bool | int = False, every_n_steps: int | None = None) -> None:
        depth = int(per_module) if isinstance(per_module, bool) else per_module
        self.depth = config.whole_number(depth, "GradientNorm.per_module", minimum=0)
        self.every_n_steps = config.optional_count(every_n_steps, "GradientNorm.every_n_steps")
        self._names: dict[Tensor, str] = {}
        self._without_gradient: dict[Tensor, str] = {}
        self._last_step_to_wait = 0
        self._squares: dict[str, Tensor] = {}
        self._is_due = False
        self._step_hooks: list[RemovableHandle] = []

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        context = Context(module)
        owned = {parameter for optimizer in trainer.optimizers for parameter in parameters_of(optimizer)}
        self._names = {parameter: uncompiled(name) for name, parameter in module.named_parameters()}
        self._without_gradient = {p: name for p, name in self._names.items() if p in owned and p.requires_grad}
        self._last_step_to_wait, self._squares = trainer.global_step + _STEPS_TO_GET_A_GRADIENT, {}
        self._step_hooks = [
            optimizer.register_step_pre_hook(functools.partial(self._after_clipping, context, name))
            for name, optimizer in context.optimizers.items()
        ]

    def on_before_update(self, context: Context, update: Update) -> None:
        is_step = (update.step + 1) % self.every_n_steps == 0 if self.every_n_steps else context.is_logging_step
        self._is_due = is_step or update.ends_epoch
        if not self._is_due:
            return
        for name in update.optimizers:
            parameters = parameters_of(context.optimizers[name])
            parts = {f"grad_norm_{name}": parameters}
            if self.depth:
                for parameter in parameters:
                    path = self._names.get(parameter, "?").split(".")
                    parts.setdefault(f"grad_norm/{'.'.join(path[:-1][: self.depth] or path)}", []).append(parameter)
            for key, part in parts.items():
                self._measure(context, key, part)

    def _after_clipping(self, context: Context, name: str, optimizer: Optimizer, *_: object) -> None:
        if self._without_gradient:
            for parameter in parameters_of(optimizer):
                if parameter.grad is not None:
                    self._without_gradient.pop(parameter, None)
        if self._is_due:
            self._squares.pop(f"grad_norm_{name}_clipped", None)  # A wrapping optimizer may run its hooks twice.
            self._measure(context, f"grad_norm_{name}_clipped", parameters_of(optimizer))

    def _measure(self, context: Context, key: str, parameters: list[Tensor]) -> None:
        if any(parameter.grad is not None for parameter in parameters):
            # One module may be in several optimizers.
            self._squares[key] = self._squares.get(key, 0) + context.grad_norm(parameters) ** 2

    def on_after_update(self, context: Context, update: Update) -> None:
        for name, square in self._squares.items():
            context.log(name, square.item() ** 0.5)
        if self._squares:
            context.flush_log()
        self._squares, self._is_due = {}, False
        if update.status == "applied" and (update.ends_epoch or update.step + 1 >= self._last_step_to_wait):
            self._warn()

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        if all(not self._without_gradient.keys() >= set(parameters_of(one)) for one in trainer.optimizers):
            self._warn()  # A short run, in which every optimizer has stepped all the same.
        self.on_exception()

    def on_exception(self, *_: object) -> None:
        while self._step_hooks:
            self._step_hooks.pop().remove()

    def _warn(self) -> None:
        if names := [name for parameter, name in self._without_gradient.items() if parameter.requires_grad]:
            messages.warn(f"GradientNorm: these {len(names)} parameters have had no gradient: {listing(names)}.")
        self._without_gradient = {}
