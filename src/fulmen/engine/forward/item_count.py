"""How many items a loss is the mean of, when forward does not say. A count that is only a guess is named once."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fulmen._support import batch as batches
from fulmen._support import messages
from fulmen.engine.forward.splitter import Splitter

_IGNORED = -100
_BATCHES_TO_INSPECT = 10
_FIX = "Return 'num_items' from forward: how many samples or tokens the loss is a mean of."
# How transformers' models pair logits with labels: (the batch's key, whether position i predicts label i + 1).
_PAIRINGS = (("shift_labels", False), ("labels", True), ("labels", False), ("input_ids", True))


class ItemCounter:
    """Counts a transformers model's labels, and warns where the rows of a batch are only a guess."""

    def __init__(self, splitter: Splitter) -> None:
        self._splitter = splitter
        self._inspected = 0
        self._pairing: tuple[str, bool] | None = None
        self._has_warned = False

    def count(self, returned: Mapping[str, Any], batch: object, size: int | None) -> int | Tensor | None:
        """Return the items behind the loss, or None if the batch's size will do."""
        is_from_transformers = hasattr(returned, "to_tuple") and isinstance(returned.get("logits"), Tensor)
        if is_from_transformers and isinstance(batch, Mapping) and not self._has_warned:
            return self._count_tokens(returned["loss"], returned["logits"], batch)
        if self._inspected < _BATCHES_TO_INSPECT and not self._splitter.is_only_batch and not self._has_warned:
            self._inspected += 1
            doubt: str | None
            if self._splitter.is_time_major:
                doubt = "The batch has its samples on the second axis"
            else:
                doubt = _doubt_about_labels(batch) or batches.doubt_about(batch, self._splitter.has_several_loaders)
            if doubt:
                self._warn(f"{doubt}, and it is weighed as {1 if size is None else size}")
        return None

    def _count_tokens(self, loss: Tensor, logits: Tensor, batch: Mapping[str, Any]) -> int | Tensor | None:
        """Count the labels behind a transformers model's loss, or return None if they cannot be told.

        The output's class does not say whether labels are shifted, so the loss is computed again for each pairing.
        """
        if self._pairing and self._pairing[0] in batch:
            return _count_labels(batch[self._pairing[0]], self._pairing[1])
        candidates = [
            (key, shift)
            for key, shift in _PAIRINGS
            if isinstance(labels := batch.get(key), Tensor)
            and (labels.shape, labels.dtype) == (logits.shape[:-1], torch.long)
            and labels.ndim > shift
        ]
        if not loss.isfinite():  # The mean of no labels; or a NaN, whose update is dropped anyway.
            return min((int(_count_labels(batch[key], shift)) for key, shift in candidates), default=None)
        errors = {pairing: _relative_error(loss, logits, batch[pairing[0]], pairing[1]) for pairing in candidates}
        # Only a 16-bit loss can fit both ways, and models that shift compute theirs in 32 bits.
        fitting = sorted((one for one in candidates if errors[one] < 1e-5), key=lambda one: (errors[one], one[1]))
        if len({shift for _, shift in fitting}) == 1:
            self._pairing = fitting[0]
        if fitting:
            return _count_labels(batch[fitting[0][0]], fitting[0][1])
        if logits.ndim == 3 and any(key in batch for key, _ in _PAIRINGS):
            self._warn(
                "The model's loss is not a plain cross-entropy of its logits, and a batch is weighed by its rows"
            )
        return None

    def _warn(self, guess: str) -> None:
        self._has_warned = True
        messages.warn_once(f"{guess}. That guess decides accumulated updates and logged means. {_FIX}", topic=_FIX)


def _count_labels(labels: Tensor, shift: bool) -> Tensor:
    return (labels[..., int(shift) :] != _IGNORED).sum()


@torch.no_grad()
def _relative_error(loss: Tensor, logits: Tensor, labels: Tensor, shift: bool) -> float:
    """Return how far the model's loss is from the cross-entropy, in 32 bits or as the logits are, as a share."""
    if ((labels != _IGNORED) & ((labels < 0) | (labels >= logits.shape[-1]))).any():
        return float("inf")
    targets = (F.pad(labels[..., 1:], (0, 1), value=_IGNORED) if shift else labels).flatten().to(logits.device)
    rows = logits.flatten(0, -2)
    found = [F.cross_entropy(rows.to(dtype), targets).item() for dtype in {rows.dtype, torch.float32}]
    return min(abs(value - loss.item()) for value in found) / max(abs(loss.item()), 1e-3)


def _doubt_about_labels(batch: object) -> str | None:
    """Return a reason to doubt the batch's size as the count, if some of its labels are ignored."""
    for key, field in batches.fields_of(batch):
        is_labels = isinstance(field, Tensor) and field.dtype == torch.long and (key == "labels" or field.ndim > 1)
        if is_labels and (field == _IGNORED).any():
            return f"batch[{key!r}] has labels of {_IGNORED}, so the loss is probably a mean over the others"
    return None
