"""Calling the hooks at an epoch's start and end, so that what they do holds, once, after a resume.

A checkpoint cannot hold all that `on_train_epoch_start` may change, such as a dataset's transform. So a run that
resumes within an epoch calls it again: on the counters that it first found, and with all saved state put back after it.
"""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any

from lightning.pytorch.loggers.logger import DummyLogger
from torch import Tensor

from fulmen._support import lightning
from fulmen._support.batch import copied
from fulmen._support.compare import is_same
from fulmen._support.sharding import local_part
from fulmen.checkpoint.schema import EpochStart
from fulmen.checkpoint.snapshot import on_cpu
from fulmen.data.datamodule import DataModule
from fulmen.engine.attributes import own_scalars
from fulmen.engine.hooks import Audience, Listener
from fulmen.engine.module_state import load_states, states_of
from fulmen.engine.training import Training

_START, _END = "on_train_epoch_start", "on_train_epoch_end"


class EpochHooks:
    """Calls the hooks, and notes what they change in the layers' modes and in the data."""

    def __init__(self, training: Training) -> None:
        self._training, self._module, self._hooks = training, training.module, training.hooks
        self.found_at_start: EpochStart | None = None

    def owners(self) -> set[str]:
        return {listener.key for listener in self._hooks.listeners(_START, _END)}

    def call_start(self) -> None:
        if listeners := self._hooks.listeners(_START):
            scalars = copied(own_scalars(self._module))
            self.found_at_start = {"scalars": scalars, "objects": states_of(self._objects())}
            self._call(listeners, {_START: ()}, self._training.progress.epoch)

    def call_end(self, calls: Mapping[str, tuple[object, ...]], epoch: int, audience: Audience) -> None:
        self._call(self._hooks.listeners(*calls, audience=audience), calls, epoch)

    def repeat_start(self) -> None:
        """Call the start hooks in a run that resumes within the epoch. They log nothing this time."""
        if not (listeners := self._hooks.listeners(_START)):
            return
        with self._keeping_saved_state(), self._without_logging():
            if self.found_at_start:
                self._set_scalars(self.found_at_start["scalars"])
                load_states(self._objects(), self.found_at_start["objects"])
            self._call(listeners, {_START: ()}, self._training.progress.epoch)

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
        training, objects = self._training, self._objects()
        states = {name: copy.deepcopy(one.state_dict()) for name, one in objects.items()}
        flags, data = copy.deepcopy(training.flags.changes), on_cpu(training.data.changes.state_dict(), frozen=True)
        with self._keeping_weights(), self._keeping_optimizers(), training.setup.unsaved_state.kept():
            yield
        load_states(objects, states)
        training.data.changes.load_state_dict(data)
        training.flags.changes |= flags
        training.flags.apply()

    @contextlib.contextmanager
    def _keeping_weights(self) -> Iterator[None]:
        """They are put back by name, since a hook may replace a network, such as a teacher by a copy of the student."""

        def live() -> dict[str, Tensor]:
            named = (*self._module.named_parameters(), *self._module.named_buffers())
            return {name: local_part(tensor).detach() for name, tensor in named}

        copies = {name: tensor.to("cpu", copy=True) for name, tensor in live().items()}
        yield
        for name, tensor in live().items():
            if name in copies and tensor.shape == copies[name].shape and not is_same(tensor, copies[name]):
                tensor.copy_(copies[name])

    @contextlib.contextmanager
    def _keeping_optimizers(self) -> Iterator[None]:
        optimizers = self._training.optimizers
        schedulers = [config.scheduler for config in self._training.trainer.lr_scheduler_configs]
        scheduler_states = [copy.deepcopy(scheduler.state_dict()) for scheduler in schedulers]
        groups = [managed.group_settings() for managed in optimizers]
        moments = [{key: copy.copy(own) for key, own in managed.optimizer.state.items()} for managed in optimizers]
        values = [one for state in moments for own in state.values() if isinstance(own, dict) for one in own.values()]
        tensors = [local_part(one).detach() for one in values if isinstance(one, Tensor)]
        copies = [tensor.to("cpu", copy=True) for tensor in tensors]
        yield
        for tensor, saved in zip(tensors, copies, strict=True):
            tensor.copy_(saved)
        for managed, own_groups, own_moments in zip(optimizers, groups, moments, strict=True):
            managed.optimizer.state.update(own_moments)
            for group, settings in zip(managed.optimizer.param_groups, own_groups, strict=False):
                group.update(settings)
        for scheduler, state in zip(schedulers, scheduler_states, strict=True):
            scheduler.load_state_dict(state)

    @contextlib.contextmanager
    def _without_logging(self) -> Iterator[None]:
        training, trainer = self._training, self._training.trainer
        loggers, shown = trainer.loggers, training.shown.state_dict()
        trainer.loggers = [DummyLogger() for _ in loggers]
        try:
            with training.run.user_log.discarding():
                yield
        finally:
            trainer.loggers = loggers
        training.shown.load_state_dict(shown)
