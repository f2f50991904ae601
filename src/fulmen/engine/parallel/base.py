"""How gradients are computed and averaged over ranks. `ddp.py` and `fsdp.py` extend the single process's way."""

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
    """Whether layers communicate, so that other ranks wait for each forward and backward of this one."""
    has_sync_norm = any(isinstance(layer, nn.SyncBatchNorm) for layer in module.modules())
    return has_sync_norm or any(map(is_sharded, module.parameters()))


class Reducer:
    """For a network that no wrapper knows, such as a callback's. Its gradients are averaged at the update."""

    has_fixed_order = False

    def __init__(self, network: nn.Module, ranks: Ranks) -> None:
        self.ranks = ranks
        self.divisor = ranks.size  # Of the sum over ranks, in `average_gradients`.
        self.has_collective_layers = ranks.size > 1 and has_collective_layers(network)
        self._parameters = list(network.parameters())
        self._unwrapped = self._parameters if ranks.size > 1 else []  # Averaged here, not by DDP or FSDP2.
        self._trainable: set[int] = set()  # Those of them that were, at any batch since the last update.

    def note_trainable(self) -> None:
        """Called for every batch, as callbacks may freeze and unfreeze between any two."""
        if self._unwrapped:
            self._trainable.update(id(parameter) for parameter in self._unwrapped if parameter.requires_grad)

    def backward(self, loss: Tensor, weight: float, only: list[Tensor] | None, *, retain: bool, is_last: bool) -> None:
        """Add the gradients of `weight * loss`, to all parameters or `only` some.

        `retain`: another backward needs the graph. `is_last`: the update follows at once.
        """
        inputs = only or [parameter for parameter in self._parameters if parameter.requires_grad]
        loss.backward(torch.full_like(loss, weight), retain_graph=retain, inputs=inputs)

    def first_normalizer(self, items: float) -> float:
        """All ranks' guess at the first update's items, divided by `divisor`, from this rank's. A collective."""
        return max(self.ranks.exchange(items))

    def begin_pass(self, number: int | None, source: int = FORWARD) -> None:
        """Under `global_batch_size`: the next gradients are this pass's. None: they count for nothing."""

    def forget_global_loss(self) -> None:
        """Its gradient is about to be computed, perhaps for a second time."""

    def average_gradients(self, parameters: Sequence[Tensor]) -> list[int]:
        """Leave the mean over ranks in every gradient. Returns the indices of those this rank had none for."""
        unused = [index for index, parameter in enumerate(parameters) if parameter.grad is None]
        self._finish_wrapper()
        trainable, self._trainable = self._trainable, set()
        gradients = []
        for parameter in (parameter for parameter in parameters if id(parameter) in trainable):
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
        self.ranks.average(gradients)
        return [index for index in unused if parameters[index].grad is not None]

    def _finish_wrapper(self) -> None:
        """Make the wrapper average the gradients that it knows, if it has not yet."""

    def norm(self, parameters: Sequence[Tensor], gradients: list[Tensor]) -> Tensor:
        """The norm of the parameters' whole gradient, of which `gradients` is this rank's part."""
        return total_norm(gradients)

    def share_buffers(self) -> None:
        """Give every rank the first one's buffers, such as BatchNorm's statistics. All ranks must call this."""

    def close(self) -> None:
        """Remove whatever was attached to the parameters."""


class ModuleReducer(Reducer):
    """Runs backward for the Module, through Lightning's strategy, precision plugin and hooks."""

    def __init__(self, hooks: Hooks, ranks: Ranks) -> None:
        super().__init__(hooks.module, ranks)
        self.module, self.hooks = hooks.module, hooks

    def backward(self, loss: Tensor, weight: float, only: list[Tensor] | None, *, retain: bool, is_last: bool) -> None:
        self.note_trainable()  # Forward may have unfrozen some.
        options = {} if only is None and not retain else {"inputs": only, "retain_graph": retain}
        self.hooks.backward(loss if weight == 1 else loss * weight, **options)
