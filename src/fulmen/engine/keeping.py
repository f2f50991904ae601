"""This file has contexts that undo what the user's code changes where it runs more often than training needs."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any

from lightning.pytorch.loggers.logger import DummyLogger
from torch import Tensor, nn

from fulmen._support.compare import is_same
from fulmen._support.names import uncompiled
from fulmen._support.sharding import local_part, sharded_like
from fulmen.engine.module_state import load_states
from fulmen.engine.training import Training


class WeightCopy:
    """`WeightCopy` holds a network's parameters and buffers on the host.

    They go back by name, as a hook may replace a layer.
    """

    def __init__(self, network: nn.Module, *, with_parameters: bool = True) -> None:
        self._network = network
        self._copies = {
            name: None if tensor is None else local_part(tensor).detach().to("cpu", copy=True)
            for name, (table, key) in self._places().items()
            if (tensor := table[key]) is None or not (nn.parameter.is_lazy(tensor) or tensor.is_meta)
            if with_parameters or not isinstance(tensor, nn.Parameter)
        }

    def put_back(self) -> None:
        for name, (table, key) in self._places().items():
            if name not in self._copies or (live := table[key]) is None:
                continue
            if (saved := self._copies[name]) is not None and local_part(live).shape != saved.shape:
                saved = local_part(sharded_like(live, saved))  # It may have been sharded since.
            if saved is None or local_part(live).shape != saved.shape:
                if not isinstance(live, nn.Parameter):  # A buffer that forward has filled or resized.
                    table[key] = None if saved is None else saved.to(live.device)
            elif not is_same(local_part(live), saved):
                local_part(live).data.copy_(saved)

    def _places(self) -> dict[str, tuple[dict[str, Any], str]]:
        places, seen = {}, set()
        for prefix, layer in self._network.named_modules():
            for table in (layer._parameters, layer._buffers):
                for key, tensor in table.items():
                    if tensor is None or id(tensor) not in seen:  # A tied weight is copied once.
                        places[uncompiled(f"{prefix}.{key}")] = (table, key)
                        seen.add(id(tensor))
        return places


@contextlib.contextmanager
def weights(network: nn.Module, *, with_parameters: bool = True) -> Iterator[None]:
    saved = WeightCopy(network, with_parameters=with_parameters)
    try:
        yield
    finally:
        saved.put_back()


@contextlib.contextmanager
def objects(found: Mapping[str, Any]) -> Iterator[None]:
    """Give each of these objects its `state_dict` back."""
    states = {name: copy.deepcopy(one.state_dict()) for name, one in found.items()}
    try:
        yield
    finally:
        load_states(found, states)


@contextlib.contextmanager
def optimizers(training: Training) -> Iterator[None]:
    """Put the optimizers' state and settings back, and the schedulers'."""
    schedulers = [config.scheduler for config in training.trainer.lr_scheduler_configs]
    scheduler_states = [copy.deepcopy(scheduler.state_dict()) for scheduler in schedulers]
    groups = [managed.group_settings() for managed in training.optimizers]
    moments = [{key: copy.copy(own) for key, own in one.optimizer.state.items()} for one in training.optimizers]
    values = [one for state in moments for own in state.values() if isinstance(own, dict) for one in own.values()]
    tensors = [local_part(one).detach() for one in values if isinstance(one, Tensor)]
    copies = [tensor.to("cpu", copy=True) for tensor in tensors]
    try:
        yield
    finally:
        for tensor, saved in zip(tensors, copies, strict=True):
            tensor.copy_(saved)
        for managed, own_groups, own_moments in zip(training.optimizers, groups, moments, strict=True):
            managed.optimizer.state.update(own_moments)
            for group, settings in zip(managed.optimizer.param_groups, own_groups, strict=False):
                group.update(settings)
        for scheduler, state in zip(schedulers, scheduler_states, strict=True):
            scheduler.load_state_dict(state)


@contextlib.contextmanager
def logs(training: Training) -> Iterator[None]:
    """Drop all that is logged."""
    trainer = training.trainer
    loggers, shown = trainer.loggers, training.shown.state_dict()
    trainer.loggers = [DummyLogger() for _ in loggers]
    try:
        with training.run.user_log.discarding():
            yield
    finally:
        trainer.loggers = loggers
        training.shown.load_state_dict(shown)
