"""This file holds a loss that forward leaves for later, when all samples of the update are there."""

from collections.abc import Callable
from typing import Any, NoReturn

from torch import nn


class GlobalLoss:
    """A GlobalLoss is a loss over all samples of an update. Return it from forward as "loss".

    Its gradient is that of one large batch, while only one micro-batch's activations are alive. The price is a second
    forward for every micro-batch but the last. In evaluation it spans one batch of all ranks, or `global_batch_size`
    samples. Until its function has run, callbacks see `outputs["loss"]` as None.

    A run that begins with ordinary losses must bring in its first GlobalLoss on all ranks in the same update. A rank
    that is alone with it waits five minutes for the others, and then raises an error.

    Args:
        function: It runs once per update, alike on all ranks, and returns a scalar or `{"loss": ..., "log": ...}`. It
            may use the module's networks and parameters, and change its buffers, so it is the place to update a queue
            or a centre if the stage is "fit". Under FSDP2 it may call networks, but not read their weights. It is
            refused if it captures the batch, or a tensor that forward computed from parameters or samples.
        *args: The function gets each tensor joined along its first axis, ordered by batch and then by rank. Lists and
            dicts may hold them. Pass two views as two arguments, because in one tensor they would come in blocks.
            Scalars and constants must not differ between micro-batches. They are passed once, and so is a tensor that
            is the same one in every micro-batch, such as a queue.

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
