"""Training's random state, kept safe while validation, start-up or callbacks draw from the same generators."""

from typing import Any

import torch
from lightning.pytorch import Trainer

from fulmen._support import lightning, rng

_BATCH_HOOKS = ("on_train_batch_start", "on_train_batch_end", "on_after_update")


class RandomState:
    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.guards_batches = False  # Whether hooks around each batch may draw.
        self._hook_seed: int | None = None
        self._rank = 0
        self._saved: dict[str, Any] | None = None
        self._generators: dict[torch.Generator, torch.Tensor] = {}

    def keep_from_hooks(self, seed: int, rank: int) -> None:
        """From now on only the step draws from training's stream. Hooks get streams of their own, by `rank`."""
        self._hook_seed, self._rank = seed, rank
        owners = [*lightning.callbacks_of(self.trainer), self.trainer.lightning_module]
        homes = {getattr(getattr(owner, hook, None), "__module__", None) for owner in owners for hook in _BATCH_HOOKS}
        self.guards_batches = any(home and home.partition(".")[0] not in ("fulmen", "lightning") for home in homes)

    def before_hooks(self, event: str) -> None:
        """Their stream follows from the place in the run, so it needs no saving."""
        if self._hook_seed is not None:
            trainer = self.trainer
            self.set_aside()
            place = trainer.fit_loop.total_batch_idx if "batch" in event else trainer.current_epoch
            rng.seed_on(trainer.strategy.root_device, rng.derive_seed(self._hook_seed, self._rank, event, place))

    def before_step(self) -> None:
        if self._hook_seed is not None:
            self._restore()
        self._saved, self._generators = None, {}  # If it was set aside for a validation, none came.

    def set_aside(self) -> None:
        self._saved = self._saved or rng.capture(self.trainer.strategy.root_device)
        # Training and validation loaders are often given the same generator.
        generators = rng.generators_of(*lightning.fit_loaders(self.trainer))
        self._generators = {generator: generator.get_state() for generator in generators}

    def take_back(self) -> None:
        if self._hook_seed is None:
            self._restore()
            self._saved, self._generators = None, {}

    def _restore(self) -> None:
        if self._saved is not None:
            rng.restore(self._saved, self.trainer.strategy.root_device)
        for generator, state in self._generators.items():
            generator.set_state(state)

    def refresh(self) -> None:
        """Forget a state that was set aside for a validation that did not come."""
        if self._hook_seed is None:
            self._saved, self._generators = None, {}

    def state_dict(self) -> dict[str, Any]:
        return {"random": rng.loadable(self._saved or rng.capture(self.trainer.strategy.root_device))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """It takes effect at `take_back`, or before the next step."""
        self._saved = state["random"]
