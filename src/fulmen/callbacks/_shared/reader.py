"""This file reads a batch's results by key."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fulmen._support.batch import copied, fields_of
from fulmen._support.names import did_you_mean, listing


class Reader:
    """`read(key)` gives the state's value, or else the batch's, without its graph."""

    def __init__(self, who: str, state: object, batch: object, part: int = 0) -> None:
        self.who = who
        self.part = part  # Which of an update's passes it reads, or else which rank's batch.
        self.batch = batch
        self._state: Mapping[str, Any] = state if isinstance(state, Mapping) else {}
        self._batch: Mapping[str, Any] = batch if isinstance(batch, Mapping) else _named_fields(batch)

    def __call__(self, key: str) -> Any:
        """Return a copy of the value under a key, which a layer may change in place."""
        for source in (self._state, self._batch):
            if key in source:
                return copied(source[key])
        raise self.error(f"finds no {key!r}.{did_you_mean(key, map(str, [*self._state, *self._batch]))}")

    def rows(self, *keys: str) -> list[Tensor] | None:
        """Return tensors with one row per sample, or None if forward gave None for one to pass over the batch."""
        values = [self(key) for key in keys]
        if any(value is None for value in values):
            return None
        tensors = [self._tensor(key, value) for key, value in zip(keys, values, strict=True)]
        if any(not tensor.ndim for tensor in tensors) or len({len(tensor) for tensor in tensors}) > 1:
            raise self.error(f"needs one row per sample in {' and '.join(map(repr, keys))}.")
        return tensors

    def _tensor(self, key: str, value: Any) -> Tensor:
        try:
            return torch.as_tensor(value)
        except (TypeError, ValueError, RuntimeError):
            raise self.error(f"needs a tensor as {key!r}.") from None

    def error(self, problem: str) -> ValueError:
        in_batch = f" The batch has: {_described(self._batch)}." if self._batch else ""
        return ValueError(f"{self.who}: {problem} The state has: {_described(self._state)}.{in_batch}")


def _named_fields(batch: Any) -> dict[str, Any]:
    """Return the fields of a graph, a dataclass, a named tuple or another object, by name."""
    if hasattr(batch, "to_dict"):
        return batch.to_dict()
    fields = dict(fields_of(batch)) or getattr(batch, "__dict__", {})
    return {name: value for name, value in fields.items() if isinstance(name, str)}


def _described(values: Mapping[str, Any]) -> str:
    return listing(
        f"{key} {list(value.shape)}" if isinstance(value, Tensor) else f"{key} ({type(value).__name__})"
        for key, value in values.items()
    )
