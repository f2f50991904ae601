"""A head trained on detached features, to see what they are worth while the model learns."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from fulmen.callbacks._shared.reader import Reader
from fulmen.callbacks._shared.scoring import UNLABELLED, Accuracy
from fulmen.callbacks._shared.trainable import TrainableCallback


class OnlineProbe(TrainableCallback):
    """Logs `val_<name>_loss`, and `val_<name>_acc` unless given other metrics or another loss.

    Args:
        input, target: Keys of the state, or of a mapping batch.
        probe: The head.
        loss: A callable `(preds, target)`. Default: cross-entropy, for which a target of -100 is unlabelled.
        optim, metrics: As for `TrainableCallback`.
    """

    def __init__(
        self,
        name: str,
        input: str,
        target: str,
        probe: nn.Module,
        loss: Callable[[Tensor, Tensor], Tensor] | None = None,
        optim: Any = "AdamW",
        metrics: Any = None,
    ) -> None:
        classifies = loss is None or loss is F.cross_entropy or isinstance(loss, nn.CrossEntropyLoss)
        metrics = {"acc": Accuracy()} if metrics is None and classifies else metrics
        super().__init__(name, probe, optim=optim, metrics=metrics)
        self.input = input
        self.target = target
        self.loss = loss

    def forward(self, read: Reader, stage: str) -> dict[str, Any] | None:
        if (found := read.rows(self.input, self.target)) is None:
            return None
        weight = next(self.network.parameters())
        features, target = (t.to(weight) if t.is_floating_point() else t.to(weight.device) for t in found)
        preds = self.network(features)
        state: dict[str, Any] = {"preds": preds, "target": target, "num_items": len(target)}
        if isinstance(self.loss, nn.Module):
            self.loss.to(weight.device)
        if self.loss is not None:
            return {**state, "loss": self.loss(preds, target)}
        if target.is_floating_point() or target.ndim != preds.ndim - 1:
            raise read.error(f"cross-entropy needs class numbers as {self.target!r}. For other targets, pass loss=.")
        return {**state, "loss": F.cross_entropy(preds, target.long()), "num_items": (target != UNLABELLED).sum()}
