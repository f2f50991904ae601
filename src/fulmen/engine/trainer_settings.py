"""This file keeps what a hook changes in the Trainer's settings for an update, so that it holds after a resume."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import GradClipAlgorithmType


def clip_algorithm_of(trainer: Trainer) -> str:
    """Return "norm" or "value". The Trainer has None or a member of an enum, and a hook may set a plain string."""
    given = trainer.gradient_clip_algorithm
    return GradClipAlgorithmType(given.lower()).value if given else "norm"


class TrainerSettings:
    """`TrainerSettings` saves and restores the Trainer's accumulation and clipping.

    It is made before `on_train_start`, and takes the values that it finds then as the user's own.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._given = self.values()
        self._loaded: dict[str, Any] = {}

    def values(self) -> dict[str, Any]:
        """Return the settings that the loop reads anew for each update."""
        trainer = self._trainer
        return {
            "accumulate_grad_batches": trainer.accumulate_grad_batches,
            "gradient_clip_val": trainer.gradient_clip_val,
            "gradient_clip_algorithm": trainer.gradient_clip_algorithm and clip_algorithm_of(trainer),
        }

    def state_dict(self, values: dict[str, Any]) -> dict[str, dict[str, Any]]:
        """Pair the user's settings with `values`, which are those of the moment that the checkpoint stands at."""
        return {name: {"given": self._given[name], "value": value} for name, value in values.items()}

    def load_state_dict(self, state: dict[str, dict[str, Any]]) -> None:
        """Take the saved values, unless the user now gives others than the saved run was given."""
        self._loaded = {name: saved["value"] for name, saved in state.items() if saved["given"] == self._given[name]}

    def apply_loaded(self) -> None:
        """Set the saved values. The loop calls this after each hook that a resume has run a second time."""
        for name, value in self._loaded.items():
            setattr(self._trainer, name, GradClipAlgorithmType(value) if isinstance(value, str) else value)
