"""Training's random state, kept safe while validation or start-up draws from the same generators."""

from typing import Any

import torch
from lightning.pytorch import Trainer

from fulmen._support import lightning, rng


class RandomState:
    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self._saved: dict[str, Any] | None = None
        self._generators: dict[torch.Generator, torch.Tensor] = {}

    def set_aside(self) -> None:
        self._saved = rng.capture(self.trainer.strategy.root_device)
        # Training and validation loaders are often given the same generator.
        generators = rng.generators_of(*lightning.fit_loaders(self.trainer))
        self._generators = {generator: generator.get_state() for generator in generators}

    def take_back(self) -> None:
        if self._saved is not None:
            rng.restore(self._saved, self.trainer.strategy.root_device)
        for generator, state in self._generators.items():
            generator.set_state(state)
        self.forget()

    def forget(self) -> None:
        self._saved, self._generators = None, {}

    def state_dict(self) -> dict[str, Any]:
        return {"random": rng.loadable(self._saved or rng.capture(self.trainer.strategy.root_device))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """It takes effect at `take_back`."""
        self._saved = state["random"]
