"""This file undoes what the forward of a validation has left in the module, so that validating never changes training.

Buffers are put back, and so are the attributes that training's forward changes too. What only validation writes
stays, and so does what a hook writes at the validation's end.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor

from fulmen._support import values
from fulmen._support.compare import write_mark
from fulmen.engine import lost_state
from fulmen.engine.forward.snapshot import Snapshot
from fulmen.engine.hooks import defines
from fulmen.engine.module_state import UnsavedState


class ValidationTraces:
    """`ValidationTraces` serves one fit."""

    def __init__(self, module: Any, unsaved: UnsavedState) -> None:
        self._module, self._unsaved = module, unsaved
        self.of_training: set[str] = set()  # The attributes that training's forward has been seen to change.
        self._buffers: Snapshot | None = None  # From a validation's first batch to its end.
        self._attributes: dict[str, Any] = {}
        self._reset: set[str] = set()  # The attributes that the current validation's start hooks have made anew.

    @contextlib.contextmanager
    def watching_training(self) -> Iterator[None]:
        before = self._unsaved.signatures()
        yield
        self.of_training |= {name for name, now in self._unsaved.signatures().items() if now != before.get(name, ...)}

    @contextlib.contextmanager
    def around_start_hooks(self) -> Iterator[None]:
        hooks = ("on_validation_start", "on_validation_epoch_start")
        if not any(defines(self._module, hook, LightningModule) for hook in hooks):
            yield
            return
        with lost_state.noting_resets(self._module) as self._reset:
            yield

    def note_rebuilt(self) -> None:
        """Note at a validation's end what it has gathered from nothing. The next one will do the same."""
        self._unsaved.rebuilt |= self._unsaved.signatures(self._reset)

    def before_forward(self, *, is_sanity_check: bool) -> None:
        """Copy the state at a validation's first batch. Before any training, every number and tensor counts."""
        if self._buffers:
            return
        self._buffers = Snapshot(self._module, with_callbacks=False, spares_constants=True, with_attributes=False)
        self._buffers.take()
        self._unsaved.find_layers()
        live, owners = self._unsaved.live(), {name.rpartition(".")[0] for name in self._buffers.live()} - {""}
        names = {name for name, one in live.items() if type(one) in (int, float) and name.rpartition(".")[0] in owners}
        if is_sanity_check:
            names |= {name for name, one in live.items() if values.is_counter(one)}
        self._attributes = self._unsaved.copy_values((names | self.of_training) - self._buffers.names())

    @contextlib.contextmanager
    def undone_after_hooks(self) -> Iterator[None]:
        """Let the hooks at a validation's end read what forward has left. Then put back all that they did not write."""
        buffers, self._buffers = self._buffers, None
        if buffers is None:
            yield
            return
        live = buffers.live()
        caches = {name for name in live if _is_cache(self._module, name) and buffers.is_resized(name)}
        marks = {name: write_mark(tensor) for name, tensor in live.items() if name not in caches}
        signatures = self._unsaved.signatures(self._attributes)
        yield
        live = buffers.live()
        buffers.restore({name for name, mark in marks.items() if write_mark(live[name]) == mark})
        with_caches = {name.rpartition(".")[0] for name in caches}  # A layer's numbers may describe its cache.
        now = self._unsaved.signatures(self._attributes)
        kept = {name for name in now if now[name] != signatures.get(name) or name.rpartition(".")[0] in with_caches}
        attributes, self._attributes = self._attributes, {}
        self._unsaved.put_back({name: one for name, one in attributes.items() if name not in kept}, only_these=True)

    def forget(self) -> None:
        self._buffers, self._attributes = None, {}


def _is_cache(module: Any, name: str) -> bool:
    path, _, key = name.rpartition(".")
    with contextlib.suppress(AttributeError):
        layer = module.get_submodule(path)
        return key in layer._non_persistent_buffers_set and isinstance(layer._buffers[key], Tensor)
    return False
