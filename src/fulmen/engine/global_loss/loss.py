"""A loss that forward leaves for later, when all samples of the update are there."""

from collections.abc import Callable
from typing import Any, NoReturn

from torch import nn


class GlobalLoss:
    """A loss over the whole batch. Return it from forward as "loss".

    Its gradient is that of one large batch, while only one micro-batch's activations are alive.

    Args:
        function: Runs once per update, alike on all ranks. It returns a scalar, or `{"loss": ..., "log": ...}`.
        *args: For the function, which gets each tensor joined along its first axis over all micro-batches, batches
            and ranks. Lists and dicts may hold them. Scalars and constants must not differ, and are passed once.

    Example:
        ```python
        def info_nce(a, b):
            return F.cross_entropy(a @ b.T, torch.arange(len(a), device=a.device))

        def forward(self, batch, stage):
            first, second = batch
            return {"loss": fulmen.GlobalLoss(info_nce, self.net(first), self.net(second))}
        ```
    """

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        if not callable(function):
            raise ValueError(
                f"GlobalLoss: the first argument is the function, not its result: GlobalLoss(info_nce, a, b). "
                f"Got {type(function).__name__}."
            )
        for number, value in enumerate(args, start=1):
            if isinstance(value, nn.Parameter) and value.ndim:
                raise ValueError(
                    f"GlobalLoss: argument {number} is a parameter of shape {list(value.shape)}, and would be joined "
                    "as if it had a row per sample. Let the function read it from the module."
                )
        self._function = function
        self._args = args

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError(
            "A GlobalLoss has no value until the whole batch is there. Add other terms and factors inside its "
            "function, and pass them to it with one row per sample."
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __neg__ = __float__ = _refuse
