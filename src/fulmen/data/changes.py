"""This file keeps what hooks change in the training data between epochs, such as a sampler's weights."""

import contextlib
import copy
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import Dataset, IterableDataset, Sampler

from fulmen._support import values
from fulmen.data.contents import contents_of


class DataChanges:
    """`DataChanges` notes which attributes of the datasets and samplers a hook has set, for a checkpoint to hold.

    What reading changes, such as a cache, is not noted. A stream has a `state_dict` for its state.
    """

    def __init__(self) -> None:
        self._holders: dict[str, object] = {}
        self._replaced: list[tuple[dict[str, Any], str, Any]] = []  # What a checkpoint's values have replaced.
        self._changed: dict[str, set[str]] = {}  # The attributes' names, by holder.

    def follow(self, loaders: Sequence[object]) -> None:
        """Watch the datasets and samplers of these loaders from now on."""
        before, seen = self._holders, Counter[str]()
        self._holders = {}
        for one in contents_of(*loaders):
            if isinstance(one, Dataset | Sampler) and not isinstance(one, IterableDataset) and hasattr(one, "__dict__"):
                name = type(one).__name__
                self._holders[f"{name} {seen[name]}"] = one
                seen[name] += 1
        self._changed = {name: keys for name, keys in self._changed.items() if self._holders.get(name) is before[name]}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        holders, before = self._holders, self._signatures()
        yield
        if holders is self._holders:
            for (name, key), signature in self._signatures().items():
                if signature != before.get((name, key), ...):
                    self._changed.setdefault(name, set()).add(key)

    def _signatures(self) -> dict[tuple[str, str], object]:
        return {
            (name, key): _signature(value)
            for name, holder in self._holders.items()
            for key, value in vars(holder).items()
        }

    def state_dict(self) -> dict[str, dict[str, Any]]:
        state: dict[str, dict[str, Any]] = {}
        for name, keys in self._changed.items():
            attributes = vars(self._holders[name])
            for key in sorted(keys & attributes.keys()):
                if isinstance(attributes[key], Dataset):  # It may be huge, and its owner can make it again.
                    continue
                with contextlib.suppress(values.UnsavableError):  # A start hook sets such a one again at a resume.
                    state.setdefault(name, {})[key] = values.to_saved(attributes[key])
        return state

    def load_state_dict(self, state: Mapping[str, Mapping[str, Any]]) -> None:
        for name in state.keys() & self._holders.keys():
            attributes = vars(self._holders[name])
            for key, saved in state[name].items():
                if key in attributes and key not in self._changed.get(name, ()):
                    self._replaced.append((attributes, key, copy.deepcopy(attributes[key])))
                attributes[key] = values.from_saved(saved, attributes.get(key), torch.device("cpu"))
                self._changed.setdefault(name, set()).add(key)

    def undo(self) -> None:
        """Give the data back what `load_state_dict` has replaced."""
        for attributes, key, value in self._replaced:
            attributes[key] = value
        self._replaced, self._changed = [], {}


def _signature(value: Any) -> object:
    """Tell a long list of samples only by which objects it holds, as looking into each would take seconds."""
    if type(value) in (list, tuple) and value and type(value[0]) not in values.ATOMS:
        return hash(tuple(map(id, value)))
    return list(value) if type(value) in (list, tuple) else values.signature(value, is_item=True)
