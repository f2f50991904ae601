"""`Unfreeze` keeps part of a model frozen for the start of a run."""

from collections.abc import Sequence

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from fulmen._support import config, lightning
from fulmen._support.names import uncompiled
from fulmen.checkpoint.weights import CALLBACK_OWNED, is_callback_owned
from fulmen.engine.callback import Callback
from fulmen.optim.optimizers import parameters_of
from fulmen.optim.selection import assign, list_candidates
from fulmen.optim.selector import Selector, match_module, parse_patterns


class Unfreeze(Callback):
    """This callback freezes some layers, with their BatchNorm statistics, until an epoch or a step is reached.

    Parameters that you froze yourself stay frozen, unless you froze all that match.

    Args:
        modules: A regex or a list of them, matched as in `optim`.
        epoch, step: The `current_epoch` or `global_step` at which they begin to train, from 0. Give one of the two.

    Example:
        head_first = fulmen.callbacks.Unfreeze("backbone", epoch=2)
    """

    def __init__(self, modules: str | Sequence[str], epoch: int | None = None, step: int | None = None) -> None:
        self.epoch = config.optional_count(epoch, "Unfreeze.epoch", minimum=0)
        self.step = config.optional_count(step, "Unfreeze.step", minimum=0)
        if (self.epoch is None) == (self.step is None):
            raise ValueError("Unfreeze: give either epoch= or step=.")
        self._patterns = parse_patterns(config.unwrap(modules), "Unfreeze.modules")
        if not self._patterns:
            raise ValueError("Unfreeze.modules: name at least one module.")
        self._parameters: set[Tensor] = set()
        self._norm_layers: set[nn.Module] = set()
        self._was_trainable = False
        self._is_holding = False

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        """Freeze only after DDP has wrapped the module, so that its all-reduce has these parameters later."""
        (matching,), _ = assign([Selector("Unfreeze", self._patterns)], list_candidates(module, skip=CALLBACK_OWNED))
        trainable = {candidate.parameter for candidate in matching if candidate.parameter.requires_grad}
        self._parameters = trainable or {candidate.parameter for candidate in matching}
        self._was_trainable, self._is_holding = bool(trainable), True
        self._norm_layers = {
            layer
            for name, layer in module.named_modules()
            if getattr(layer, "track_running_stats", False) and (layer.training or not trainable)
            if not is_callback_owned(name) and match_module(self._patterns, f"{uncompiled(name)}.running_mean")
        }

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        if not any(self._parameters.intersection(parameters_of(optimizer)) for optimizer in trainer.optimizers):
            raise ValueError("Unfreeze.modules: no optimizer gets these parameters, so they would never train.")
        for parameter in self._parameters:
            parameter.requires_grad_(False)

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, *_: object) -> None:
        if self._is_holding and self._is_time(trainer):
            self._release(trainer)
        if self._is_holding:
            for layer in self._norm_layers:
                layer.training = False  # At every batch, since any `.train()` undoes it.

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        """Leave the module as it came."""
        if self._is_holding and self._was_trainable:
            self._release(trainer)
        self._is_holding, self._parameters, self._norm_layers = False, set(), set()

    def on_exception(self, trainer: Trainer, module: LightningModule, *_: object) -> None:
        self.on_train_end(trainer, module)

    def _is_time(self, trainer: Trainer) -> bool:
        return trainer.global_step >= self.step if self.step is not None else trainer.current_epoch >= (self.epoch or 0)

    def _release(self, trainer: Trainer) -> None:
        self._is_holding = False
        holding = [c for c in lightning.callbacks_of(trainer) if isinstance(c, Unfreeze) and c._is_holding]
        for parameter in self._parameters.difference(*(other._parameters for other in holding)):
            parameter.requires_grad_(True)
        for layer in self._norm_layers.difference(*(other._norm_layers for other in holding)):
            layer.training = True
