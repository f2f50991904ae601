"""This file builds the managed optimizers, from the `optim` config or around those that a subclass has built itself."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch import Tensor, nn

from fulmen._support import lightning, messages
from fulmen._support.names import listing, unknown
from fulmen.checkpoint.weights import CALLBACK_OWNED
from fulmen.engine.optimization.gradients import sparse_weights
from fulmen.engine.optimization.optimizer import ManagedOptimizer
from fulmen.optim.optimizers import build_optimizer, has_modes
from fulmen.optim.schedulers import is_plateau
from fulmen.optim.selection import assign, list_candidates
from fulmen.optim.spec import Entry

_NOT_TRAINED = (*CALLBACK_OWNED, "metrics")
_SCHEDULER_KEYS = ("scheduler", "name", "interval", "frequency", "monitor", "strict", "reduce_on_plateau")


def build_optimizers(network: nn.Module, entries: Sequence[Entry]) -> list[ManagedOptimizer]:
    """Divide the network's parameters among the entries of `optim`, and build an optimizer for each entry."""
    if not entries:
        return []
    shares, _ = assign([entry.selector for entry in entries], list_candidates(network, skip=_NOT_TRAINED))
    sparse = set(map(id, sparse_weights(network)))
    optimizers = []
    for entry, share in zip(entries, shares, strict=True):
        optimizer = build_optimizer(entry, share, dense=not any(id(c.parameter) in sparse for c in share))
        if (has_modes(optimizer) or "ScheduleFree" in type(optimizer).__name__) and not entry.names_scheduler:
            entry = dataclasses.replace(entry, scheduler=None)
        optimizers.append(ManagedOptimizer(entry.name, optimizer, network, entry))
    return optimizers


def manage(returned: object, module: nn.Module, built: Sequence[ManagedOptimizer] = ()) -> list[ManagedOptimizer]:
    """Return the optimizers in what `configure_optimizers` has returned. `built` ones keep their names and entries."""
    given, _, _ = lightning.split_optimizer_config(returned if returned is not None else [])
    known = {id(managed.optimizer): managed for managed in built}
    return [
        known.get(id(one)) or ManagedOptimizer("default" if len(given) == 1 else f"optimizer_{index}", one, module)
        for index, one in enumerate(given)
    ]


def adopt(
    returned: object, built: Sequence[ManagedOptimizer], module: nn.Module
) -> tuple[list[ManagedOptimizer], list[LRSchedulerConfig]]:
    """Turn what `configure_optimizers` has returned into managed optimizers and scheduler configs."""
    optimizers = manage(returned, module, built)
    _, schedulers, _ = lightning.split_optimizer_config(returned if returned is not None else [])
    _refuse_shared_parameters(optimizers)
    parts = returned if isinstance(returned, list | tuple) else [returned]
    monitors = {id(part["optimizer"]): part.get("monitor") for part in parts if isinstance(part, Mapping)}
    return optimizers, [_scheduler_config(one, monitors) for one in schedulers if one is not None]


def unowned_parameters(module: nn.Module, optimizers: Sequence[ManagedOptimizer]) -> list[Tensor]:
    """Return the parameters that no optimizer has, and tell `check` of the trainable ones among them."""
    if not optimizers or any(map(nn.parameter.is_lazy, module.parameters())):  # A lazy one cannot be listed yet.
        return []
    owned = {id(parameter) for managed in optimizers for parameter in managed.parameters}
    unowned = [c for c in list_candidates(module, skip=_NOT_TRAINED) if id(c.parameter) not in owned]
    if names := [candidate.names[0] for candidate in unowned if candidate.parameter.requires_grad]:
        messages.advise(
            f"No optimizer gets these {len(names)} trainable parameters, so they will not change: "
            f"{listing(names)}. Give them to one, in optim by an entry with no selector, or set requires_grad_(False)."
        )
    return [candidate.parameter for candidate in unowned]


def _scheduler_config(given: Any, monitors: Mapping[int, str | None]) -> LRSchedulerConfig:
    """Make a config of a scheduler, or of Lightning's scheduler dict, with Lightning's defaults."""
    settings = dict(given) if isinstance(given, Mapping) else {"scheduler": given}
    for key in settings:
        if key not in _SCHEDULER_KEYS:
            raise unknown(f"configure_optimizers: lr_scheduler.{key}", "key", key, _SCHEDULER_KEYS)
    if settings.get("interval", "epoch") not in ("step", "epoch"):
        raise unknown("configure_optimizers: lr_scheduler.interval", "value", settings["interval"], ("step", "epoch"))
    config = LRSchedulerConfig(**settings)
    config.reduce_on_plateau = config.reduce_on_plateau or is_plateau(config.scheduler)
    config.monitor = config.monitor or monitors.get(id(config.scheduler.optimizer)) or "val_loss"
    return config


def _refuse_shared_parameters(optimizers: Sequence[ManagedOptimizer]) -> None:
    owners: dict[int, ManagedOptimizer] = {}
    for managed in optimizers:
        for parameter in managed.parameters:
            if (owner := owners.setdefault(id(parameter), managed)) is not managed:
                raise ValueError(
                    f"configure_optimizers: a parameter of shape {list(parameter.shape)} is in both {owner.name} "
                    f"and {managed.name}. Give each parameter to one optimizer."
                )
