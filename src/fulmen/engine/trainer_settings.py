"""This file keeps what a hook changes in the Trainer's settings for an update, so that it holds after a resume."""

from typing import Any

from lightning.pytorch import Trainer

_NAMES = ("accumulate_grad_batches", "gradient_clip_val")  # The loop reads these anew for each update.


class TrainerSettings:
    """`TrainerSettings` is made before training's first hook, and so knows the values that the user has given."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._given = {name: getattr(trainer, name) for name in _NAMES}
        self._loaded: dict[str, Any] = {}

    def state_dict(self) -> dict[str, dict[str, Any]]:
        return {name: {"given": given, "value": getattr(self._trainer, name)} for name, given in self._given.items()}

    def load_state_dict(self, state: dict[str, dict[str, Any]]) -> None:
        """Take the saved values, unless the user now gives others than the saved run was given."""
        self._loaded = {name: saved["value"] for name, saved in state.items() if saved["given"] == self._given[name]}

    def apply_loaded(self) -> None:
        """Set the saved values. The loop calls this after each hook that a resume has run a second time."""
        for name, value in self._loaded.items():
            setattr(self._trainer, name, value)
