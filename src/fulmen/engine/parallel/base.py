"""This file decides how gradients are computed and averaged over ranks.

`ddp.py` and `fsdp.py` extend the single process's way.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fulmen._support.ranks import Ranks
from fulmen._support.sharding import is_sharded
from fulmen.engine.hooks import Hooks
from fulmen.engine.optimization.gradients import total_norm

# Where a pass's gradient comes from: its own loss, a GlobalLoss's function, or that function's arguments.
FORWARD, FUNCTION, ARGUMENTS = range(3)


def has_collective_layers(module: nn.Module) -> bool:
    """Say whether layers communicate, so that other ranks wait for each forward and backward of this one."""
    has_sync_norm = any(isinstance(layer, nn.SyncBatchNorm) for layer in module.modules())
    return has_sync_norm or any(map(is_sharded, module.parameters()))


class Reducer:
    """`Reducer` runs backward, and averages the gradients over the ranks at the update.

    This base class serves a network that neither DDP nor FSDP2 wraps, such as a callback's.
    """

    has_fixed_order = False

    def __init__(self, network: nn.Module, ranks: Ranks) -> None:
        self.ranks = ranks
        self.divisor = ranks.size  # What `average_gradients` divides the sum over ranks by.
        self.has_collective_layers = ranks.size > 1 and has_collective_layers(network)
        self._parameters = list(network.parameters())
        self._unwrapped = self._parameters if ranks.size > 1 else []  # Averaged here, not by DDP or FSDP2.
        self._trainable: set[int] = set()  # The ids of those that were trainable at any batch since the last update.

    def note_trainable(self) -> None:
        """Note which parameters are trainable. Call it for every batch, as callbacks may freeze and unfreeze."""
        if self._unwrapped:
            self._trainable.update(id(parameter) for parameter in self._unwrapped if parameter.requires_grad)

    def backward(self, loss: Tensor, weight: float, only: list[Tensor] | None, *, retain: bool, is_last: bool) -> None:
        """Add the gradients of `weight * loss`, to all parameters or `only` some.

        `retain` says that another backward needs the graph, and `is_last` that the update follows at once.
        """
        inputs = only or [parameter for parameter in self._parameters if parameter.requires_grad]
        loss.backward(torch.full_like(loss, weight), retain_graph=retain, inputs=inputs)

    def first_normalizer(self, items: float) -> float:
        """Agree on a guess at the first update's items, divided by `divisor`. All ranks must call this."""
        return max(self.ranks.exchange(items))

    def begin_pass(self, number: int | None, source: int = FORWARD) -> None:
        """Assign the next gradients to a pass, or with None to no pass. Only `FixedOrderReducer` needs to know."""

    def forget_global_loss(self) -> None:
        """Drop what an earlier try at the `GlobalLoss`'s gradient has left, before that is computed again."""

    def average_gradients(self, parameters: Sequence[Tensor]) -> list[int]:
        """Leave the mean over ranks in every gradient, and return the indices of those this rank had none for."""
        unused = [index for index, parameter in enumerate(parameters) if parameter.grad is None]
        self._finish_wrapper()
        trainable, self._trainable = self._trainable, set()
        gradients = []
        for parameter in parameters:
            if id(parameter) not in trainable:
                continue
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
        self.ranks.average(gradients)
        return [index for index in unused if parameters[index].grad is not None]

    def _finish_wrapper(self) -> None:
        """Make the wrapper average the gradients that it knows, if it has not yet."""

    def norm(self, parameters: Sequence[Tensor], gradients: list[Tensor]) -> Tensor:
        """Return the norm of the parameters' whole gradient, of which `gradients` is this rank's part."""
        return total_norm(gradients)

    def share_buffers(self) -> None:
        """Give every rank the first one's buffers, such as BatchNorm's statistics. All ranks must call this."""

    def end_evaluation(self) -> None:
        """Raise if the ranks have been out of step during a validation. All ranks must call this."""

    def close(self) -> None:
        """Remove whatever was attached to the parameters."""


class ModuleReducer(Reducer):
    """`ModuleReducer` runs backward for the Module, through Lightning's strategy, precision plugin and hooks."""

    def __init__(self, hooks: Hooks, ranks: Ranks) -> None:
        super().__init__(hooks.module, ranks)
        self.module, self.hooks = hooks.module, hooks

    def backward(self, loss: Tensor, weight: float, only: list[Tensor] | None, *, retain: bool, is_last: bool) -> None:
        self.note_trainable()  # Forward may have unfrozen some.
        options = {} if only is None and not retain else {"inputs": only, "retain_graph": retain}
        self.hooks.backward(loss if weight == 1 else loss * weight, **options)
