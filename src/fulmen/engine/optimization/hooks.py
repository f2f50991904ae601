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
        self._overridden: set[str] = set()
        self._listeners: list[UpdateListener] = []

    def overridden(self) -> set[str]:
        """Lightning's hooks that the module or a callback defines."""
        trainer = self._trainer
        if trainer and self._callbacks != (callbacks := lightning.callbacks_of(trainer)):  # A tuner swaps the list.
            self._callbacks = list(callbacks)
            self._overridden = {name for name in _HOOKS if lightning.has_listener(trainer, name)}
            self._listeners = [callback for callback in callbacks if isinstance(callback, UpdateListener)]
        return self._overridden

    def listeners(self) -> list[UpdateListener]:
        self.overridden()
        return self._listeners

    def call(self, name: str, *args: object) -> bool:
        """Call one of Lightning's hooks, and say whether anyone defines it."""
        if self._trainer is None or name not in self.overridden():
            return False
        lightning.call_hook(self._trainer, name, *args)
        return True
