"""This file remembers which layers training has put in eval mode or frozen.

A hook may do that only once, so it is state.
"""

from collections.abc import Collection, Iterator, Mapping

from torch import nn

from fulmen._support.names import uncompiled

ANYONE = "the run"  # It stands for whoever has made a change outside the epoch hooks.


class Flags:
    """`Flags` notes each change of a layer's `training` or a parameter's `requires_grad`, under who made it."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._known: dict[str, bool] = {}
        self.changes: dict[str, dict[str, bool]] = {}

    def begin(self, present: Collection[str]) -> None:
        """Set the saved flags of those who are still part of the run, and watch for changes from here on."""
        self.changes = {owner: own for owner, own in self.changes.items() if owner == ANYONE or owner in present}
        self.apply()

    def apply(self) -> None:
        """Set the flags as they were noted."""
        self.set({key: is_on for own in self.changes.values() for key, is_on in own.items()})
        self._known = self.read()

    def set(self, flags: Mapping[str, bool]) -> None:
        for key, holder, flag in self._places():
            if flags.get(key, getattr(holder, flag)) != getattr(holder, flag):
                setattr(holder, flag, flags[key])

    def note(self, owner: str = ANYONE) -> None:
        """Put down to `owner` what has changed since the latest call."""
        if (now := self.read()) == self._known:
            return
        changed = {key: is_on for key, is_on in now.items() if self._known.get(key, True) != is_on}
        self.changes = {
            other: {key: is_on for key, is_on in own.items() if key not in changed}
            for other, own in self.changes.items()
        }
        self.changes[owner], self._known = self.changes.get(owner, {}) | changed, now

    def read(self) -> dict[str, bool]:
        return {key: getattr(holder, flag) for key, holder, flag in self._places()}

    def _places(self) -> Iterator[tuple[str, object, str]]:
        for name, layer in self._module.named_modules():
            yield f"{uncompiled(name)}:training", layer, "training"
        for name, parameter in self._module.named_parameters():
            yield f"{uncompiled(name)}:requires_grad", parameter, "requires_grad"
