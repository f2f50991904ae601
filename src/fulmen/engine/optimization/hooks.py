"""Who listens to a loop's backward passes and updates."""

from collections.abc import Callable

from lightning.pytorch import Callback, Trainer

from fulmen._support import lightning
from fulmen.engine.optimization.update import Update

_HOOKS = ("on_before_backward", "on_after_backward", "on_before_optimizer_step", "on_before_zero_grad")


class UpdateListener(Callback):
    """Stands in the Trainer's list for a callback that reads updates."""

    before_update: Callable[[Update], None] | None = None


class LoopHooks:
    """Without a Trainer, nobody listens. That is so for a callback's network."""

    def __init__(self, trainer: Trainer | None = None) -> None:
        self._trainer = trainer
        self._callbacks: list[Callback] | None = None
        self.overridden: set[str] = set()  # Those of Lightning's hooks that the module or a callback defines.
        self.reads_updates = False
        self.before_update: list[Callable[[Update], None]] = []

    def refresh(self) -> None:
        """Called before each batch, because a tuner swaps the Trainer's list."""
        trainer = self._trainer
        if trainer and self._callbacks != (callbacks := lightning.callbacks_of(trainer)):
            listeners = [callback for callback in callbacks if isinstance(callback, UpdateListener)]
            self._callbacks, self.reads_updates = list(callbacks), bool(listeners)
            self.overridden = {name for name in _HOOKS if lightning.has_listener(trainer, name)}
            self.before_update = [listener.before_update for listener in listeners if listener.before_update]

    def call(self, name: str, *args: object) -> bool:
        """Call one of Lightning's hooks, and say whether anyone defines it."""
        if self._trainer is None or name not in self.overridden:
            return False
        lightning.call_hook(self._trainer, name, *args)
        return True
