"""This file holds a callback that logs under a name of its own, and may keep things on the module under it."""

from lightning.pytorch import LightningModule, Trainer

from fulmen._support import lightning
from fulmen.callbacks._shared.reader import Reader
from fulmen.checkpoint.owned import CallbackModules
from fulmen.engine.callback import Callback, Context


class NamedCallback(Callback):
    """`NamedCallback` logs under a name that no other callback of the run may have."""

    priority = -1  # Before the callbacks that may read what it logs.

    def __init__(self, name: str) -> None:
        if not isinstance(name, str) or not name or "." in name or hasattr(CallbackModules(), name):
            raise ValueError(
                f"{type(self).__name__}: the name {name!r} cannot be a submodule's. Choose one with no dot that "
                "is no attribute of a ModuleDict, such as 'probe'."
            )
        self.name = name

    def __str__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    @property
    def state_key(self) -> str:
        return str(self)

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        super().setup(trainer, module, stage)
        for other in lightning.callbacks_of(trainer):
            if other is not self and isinstance(other, NamedCallback) and other.name == self.name:
                raise ValueError(f"{self} and {other} have the same name. Give each its own.")

    def reader(self, module: LightningModule, state: object, batch: object) -> Reader | None:
        """Return a reader for the batch, or None if it holds no samples."""
        return None if batch is None or Context(module).is_filler else Reader(str(self), state, batch)
