"""This file calls the hooks at an epoch's start and end, so that what they do holds, once, after a resume.

A checkpoint cannot hold all that `on_train_epoch_start` may change, such as a dataset's transform. So a run that
resumes within an epoch calls it again: on the counters that it first found, and with all saved state put back after it.
"""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from fulmen._support import lightning
from fulmen._support.batch import copied
from fulmen.checkpoint.schema import EpochStart
from fulmen.checkpoint.snapshot import on_cpu
from fulmen.data.datamodule import DataModule
from fulmen.engine import keeping, lost_state
from fulmen.engine.attributes import own_scalars
from fulmen.engine.hooks import Audience, Listener
from fulmen.engine.module_state import load_states, states_of
from fulmen.engine.training import Training

_START, _END = "on_train_epoch_start", "on_train_epoch_end"


class EpochHooks:
    """`EpochHooks` calls the hooks, and notes what they change in the layers' modes and in the data."""

    def __init__(self, training: Training) -> None:
        self._training, self._module, self._hooks = training, training.module, training.hooks
        self.found_at_start: EpochStart | None = None

    def owners(self) -> set[str]:
        return {listener.key for listener in self._hooks.listeners(_START, _END)}

    def call_start(self) -> None:
        if listeners := self._hooks.listeners(_START):
            scalars = copied(own_scalars(self._module))
            self.found_at_start = {"scalars": scalars, "objects": states_of(self._objects())}
            self._call_start(listeners)

    def call_end(self, calls: Mapping[str, tuple[object, ...]], epoch: int, audience: Audience) -> None:
        self._call(self._hooks.listeners(*calls, audience=audience), calls, epoch)

    def repeat_start(self) -> None:
        """Call the start hooks in a run that resumes within the epoch. They log nothing this time."""
        if not (listeners := self._hooks.listeners(_START)):
            return
        with self._keeping_saved_state(), keeping.logs(self._training):
            if self.found_at_start:
                self._set_scalars(self.found_at_start["scalars"])
                load_states(self._objects(), self.found_at_start["objects"])
            self._call_start(listeners)

    def _call_start(self, listeners: list[Listener]) -> None:
        with lost_state.noting_resets(self._module) as names:
            self._call(listeners, {_START: ()}, self._training.progress.epoch)
        unsaved = self._training.setup.unsaved_state
        unsaved.rebuilt |= unsaved.signatures(names)

    def _call(self, listeners: list[Listener], calls: Mapping[str, tuple[object, ...]], epoch: int) -> None:
        training = self._training
        if not listeners:
            return
        training.flags.note()
        with training.data.changes.watching():
            for listener in listeners:
                self._hooks.call_one(listener, (training.seed, epoch), *calls[listener.hook], logs_as=list(calls)[-1])
                training.flags.note(listener.key)

    # Calling them again

    def _objects(self) -> dict[str, Any]:
        """Return all that has a `state_dict` and that a start hook is likely to change."""
        found = self._training.setup.unsaved_state.objects()
        found |= {one.key: one.owner for one in self._hooks.listeners(_START, audience="callbacks")}
        data = lightning.datamodule_of(self._training.trainer)
        return found if data is None or isinstance(data, DataModule) else found | {"datamodule 0": data}

    def _set_scalars(self, scalars: Mapping[str, Any]) -> None:
        live = own_scalars(self._module)
        for name in scalars.keys() & live.keys():
            if isinstance(live[name], Tensor) and isinstance(scalars[name], Tensor):
                live[name].data.copy_(scalars[name])
            else:
                vars(self._module)[name] = scalars[name]

    @contextlib.contextmanager
    def _keeping_saved_state(self) -> Iterator[None]:
        """Afterwards the module, the data, the callbacks and the optimization are as the checkpoint had them."""
        training = self._training
        flags, data = copy.deepcopy(training.flags.changes), on_cpu(training.data.changes.state_dict(), frozen=True)
        with (
            keeping.objects(self._objects()),
            keeping.weights(self._module),
            keeping.optimizers(training),
            training.setup.unsaved_state.kept(),
        ):
            yield
        training.data.changes.load_state_dict(data)
        training.flags.changes |= flags
        training.flags.apply()
        training.trainer_settings.apply_loaded()
