"""This file trains a head on detached features, to see what they are worth while the model learns."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from fulmen.callbacks._shared.reader import Reader
from fulmen.callbacks._shared.scoring import Accuracy
from fulmen.callbacks._shared.trainable import TrainableCallback


class OnlineProbe(TrainableCallback):
    """This callback trains a head on detached features, to show how well the target can be read from them.

    It logs `train_<name>_loss`, `val_<name>_loss` and `lr_<name>`, and `val_<name>_acc` unless it is given other
    metrics or another loss. No gradient reaches the model, which may also be frozen. A NaN skips only the head's own
    update.

    Args:
        name: It is part of all that the callback logs.
        input, target: Keys of what forward returns, or of the batch. There must be one row of features for each target,
            so flatten a batch of tokens.
        probe: The head. It is trained in place, so make a new one for each run. Its weights are in the module's
            checkpoints, but not in model.safetensors.
        loss: A callable `(preds, target)`. The default is cross-entropy, for which a target of -100 is unlabelled.
        optim, metrics: As for `TrainableCallback`.

    Example:
        probe = fulmen.callbacks.OnlineProbe("probe", input="features", target="label", probe=nn.Linear(512, 10))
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
        metrics = {"acc": Accuracy()} if metrics is None and _is_cross_entropy(loss) else metrics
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
        has_classes = not target.is_floating_point() and target.ndim == preds.ndim - 1
        if self.loss is None and not has_classes:
            raise read.error(f"cross-entropy needs class numbers as {self.target!r}. For other targets, pass loss=.")
        if has_classes and _is_cross_entropy(self.loss):
            if preds.shape[2:] != target.shape[1:]:
                raise read.error(
                    "cross-entropy needs the classes in dimension 1. For tokens, pass one row for each token."
                )
            target, state["num_items"] = target.long(), (target != getattr(self.loss, "ignore_index", -100)).sum()
        return {**state, "loss": (self.loss or F.cross_entropy)(preds, target)}


def _is_cross_entropy(loss: object) -> bool:
    return loss is None or loss is F.cross_entropy or isinstance(loss, nn.CrossEntropyLoss)
