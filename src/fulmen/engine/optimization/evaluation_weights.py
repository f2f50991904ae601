"""This file serves optimizers with `train()` and `eval()`, such as schedule-free ones, which have two sets of weights.

Their `train()` computes the training weights from the evaluation weights, and that rounds. So a copy of the training
weights is kept aside instead.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from fulmen._support.names import uncompiled
from fulmen.engine.optimization.optimizer import ManagedOptimizer
from fulmen.optim.optimizers import has_modes


class EvaluationWeights:
    """`EvaluationWeights` switches the parameters between their training and evaluation weights.

    Other optimizers are left alone.
    """

    def __init__(self, module: nn.Module, optimizers: Sequence[ManagedOptimizer]) -> None:
        self.module = module
        self.optimizers: list[Any] = [managed for managed in optimizers if has_modes(managed.optimizer)]
        self._is_training = False
        self._aside: dict[Tensor, Tensor] = {}  # Training's weights, while the others are in place.

    def train(self, weights: Mapping[Tensor, Tensor] | None = None) -> None:
        """Put the training weights in place: the given ones, or else those that `eval` has set aside."""
        for managed in self.optimizers:
            managed.optimizer.train()
        for parameter, value in (weights or self._aside).items():
            parameter.detach().copy_(value)
        self._is_training, self._aside = True, {}

    def eval(self) -> None:
        """Put the evaluation weights in place, and set the training weights aside on the CPU."""
        if not self._is_training:
            return
        for managed in self.optimizers:
            self._aside |= {p: p.detach().to("cpu", copy=True) for p in managed.parameters}
            managed.optimizer.eval()
        self._is_training = False

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Have the evaluation weights in place inside this context."""
        was_training = self._is_training
        self.eval()
        try:
            yield
        finally:
            if was_training:
                self.train()

    def save_into(self, checkpoint: dict[str, Any], part: dict[str, Any]) -> None:
        """Put the evaluation weights in the checkpoint's state dict, and the training weights in fulmen's `part`.

        Whoever loads the weights wants those for evaluation. Only a resume needs the others.
        """
        if not self.optimizers:
            return
        with self.applied():
            copies = {parameter: parameter.detach().to("cpu", copy=True) for parameter in self._aside}
            for name, parameter in self.module.named_parameters(remove_duplicate=False):
                if parameter in copies and name in checkpoint["state_dict"]:
                    checkpoint["state_dict"][name] = copies[parameter]
            part["training_weights"] = {name: self._aside[p] for name, p in self._named().items() if p in self._aside}

    def start(self, part: Mapping[str, Any]) -> None:
        """Switch to training, with the training weights of a checkpoint's `part` if it has any."""
        saved = part.get("training_weights", {})
        self.train({parameter: saved[name] for name, parameter in self._named().items() if name in saved})

    def _named(self) -> dict[str, Tensor]:
        return {uncompiled(name): parameter for name, parameter in self.module.named_parameters()}
