"""How a backward pass reaches the other ranks. This is the single process; `ddp.py` and `fsdp.py` extend it."""

from collections.abc import Sequence

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from fulmen._support.ranks import Ranks
from fulmen.engine.gradients import clip_by_norm, clip_by_value, is_sharded, norms_of
from fulmen.engine.slot import Slot


def layers_talk(module: nn.Module) -> bool:
    """Whether layers communicate, so that other ranks wait for each forward and backward of this one."""
    return any(isinstance(layer, nn.SyncBatchNorm) for layer in module.modules()) or any(
        map(is_sharded, module.parameters())
    )


class Parallel:
    def __init__(self, module: LightningModule, ranks: Ranks) -> None:
        self.module = module
        self.ranks = ranks
        self.layers_talk = ranks.size > 1 and layers_talk(module)
        self._outside: list[Tensor] = []  # The parameters that torch's wrapper does not know.
        self._trainable_outside: set[int] = set()  # At any batch since the last update.

    def note_trainable(self) -> None:
        """Called for every batch, as callbacks may freeze and unfreeze between any two."""
        if self._outside:
            self._trainable_outside.update(id(parameter) for parameter in self._outside if parameter.requires_grad)

    def backward(self, loss: Tensor, only: list[Tensor] | None, *, retain_graph: bool, is_last: bool) -> None:
        """Add the loss's gradients, to all parameters or `only` some. `is_last`: an update follows."""
        if only is None and not retain_graph:
            self.module.manual_backward(loss)
        else:
            self.module.manual_backward(loss, inputs=only, retain_graph=retain_graph)

    def average_gradients(self, parameters: Sequence[Tensor]) -> list[int]:
        """Leave the mean over ranks in every gradient. Returns the indices of those this rank had none for."""
        return []

    def norm(self, parameters: Sequence[Tensor], gradients: list[Tensor]) -> Tensor:
        """The norm of the parameters' whole gradient, of which `gradients` is this rank's part."""
        return torch.linalg.vector_norm(norms_of(gradients))

    def clip(self, slot: Slot, gradients: list[Tensor], norm: Tensor | None) -> None:
        """`norm` is that of the slot's whole gradient, if it is known already."""
        if gradients and slot.clips_by_norm:
            clip_by_norm(gradients, slot.clip_value, self.norm(slot.parameters, gradients) if norm is None else norm)
        elif gradients and slot.clip_value > 0:
            clip_by_value(gradients, slot.clip_value)

    def after_update(self) -> None:
        """Called outside the step, once per update."""

    def share_buffers(self) -> None:
        """Give every rank the first one's buffers, such as BatchNorm's statistics."""

    def close(self) -> None:
        """Remove whatever was attached to the parameters."""

    def _average_by_hand(self, parameters: Sequence[Tensor]) -> None:
        trainable, self._trainable_outside = self._trainable_outside, set()
        gradients = []
        for parameter in (parameter for parameter in parameters if id(parameter) in trainable):
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
        self.ranks.average(gradients)
