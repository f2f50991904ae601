"""This file holds what callbacks log through their context.

Other callbacks see a value at once, and the loggers in the next row.
"""

import numbers

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from fulmen._support import lightning
from fulmen.engine.logging.publish import publish, publish_evaluation, with_loader_suffix


class CallbackLog:
    """`CallbackLog` keeps the values of `Context.log` on their device until they are written."""

    def __init__(self) -> None:
        self.unwritten: dict[str, Tensor] = {}
        self._evaluation: dict[int | None, dict[str, Tensor]] = {}  # By loader.

    def add(self, trainer: Trainer, name: str, value: float | Tensor, loader: int | None) -> None:
        if not (value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, numbers.Real)):
            raise ValueError(f"context.log({name!r}): expected one number, got {value!r}.")
        if trainer.sanity_checking or trainer.predicting:
            return
        is_tensor = isinstance(value, Tensor)
        kept = torch.as_tensor(value, dtype=None if is_tensor else torch.float64).detach().reshape(()).clone()
        if trainer.evaluating:
            self._evaluation.setdefault(loader, {})[name] = kept
        else:
            self.unwritten[name] = kept
        trainer.callback_metrics[with_loader_suffix(trainer, name, loader)] = kept

    def flush(self, trainer: Trainer) -> None:
        """Send the current stage's waiting values to the loggers."""
        if trainer.evaluating:
            found = self._evaluation.items()
            values = {with_loader_suffix(trainer, name, loader): v for loader, own in found for name, v in own.items()}
            self._evaluation = {}
        else:
            values, self.unwritten = self.unwritten, {}
        if values:
            lightning.send_to_loggers(trainer, publish(trainer, _on_host(values)))

    def add_to_results(self, trainer: Trainer) -> None:
        """Add the waiting values to the results of a validation or test, which logs and returns them."""
        by_loader, self._evaluation = self._evaluation, {}
        publish_evaluation(trainer, {loader: _on_host(values) for loader, values in by_loader.items()})


def _on_host(values: dict[str, Tensor]) -> dict[str, float]:
    return {name: float(value) for name, value in values.items()}
