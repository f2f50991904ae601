"""Slots from the `optim` config, or from optimizers that a subclass built itself."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch import Tensor, nn
from torch.optim import Optimizer

from fulmen._support import lightning, messages
from fulmen._support.names import listing, unknown
from fulmen.checkpoint.weights import CALLBACK_OWNED
from fulmen.engine.gradients import sparse_weights
from fulmen.engine.slot import Slot
from fulmen.optim.optimizers import build_optimizer
from fulmen.optim.schedulers import is_plateau
from fulmen.optim.selection import assign, list_candidates
from fulmen.optim.spec import Entry

_NOT_TRAINED = (*CALLBACK_OWNED, "metrics")
_SCHEDULER_KEYS = ("scheduler", "name", "interval", "frequency", "monitor", "strict", "reduce_on_plateau")


def build_slots(network: nn.Module, entries: Sequence[Entry]) -> list[Slot]:
    if not entries:
        return []
    shares, _ = assign([entry.selector for entry in entries], list_candidates(network, skip=_NOT_TRAINED))
    sparse = set(map(id, sparse_weights(network)))
    slots = []
    for entry, share in zip(entries, shares, strict=True):
        optimizer = build_optimizer(entry, share, dense=not any(id(c.parameter) in sparse for c in share))
        slots.append(Slot(entry.name, optimizer, entry, entry.frequency))
    return slots


def adopt(returned: Any, built: Sequence[Slot], trainer: Trainer) -> tuple[list[Slot], list[LRSchedulerConfig]]:
    """Slots and schedulers for whatever `configure_optimizers` returned, `built` ones among them or not."""
    optimizers, schedulers, _ = lightning.split_optimizer_config(returned if returned is not None else [])
    known = {id(slot.optimizer): slot for slot in built}
    slots = [
        known.get(id(optimizer)) or Slot("default" if len(optimizers) == 1 else f"optimizer_{index}", optimizer)
        for index, optimizer in enumerate(optimizers)
    ]
    for slot in slots:
        _refuse_closures(slot)
        set_clipping(slot, trainer)
    _refuse_shared_parameters(slots)
    parts = returned if isinstance(returned, list | tuple) else [returned]
    monitors = {id(part["optimizer"]): part.get("monitor") for part in parts if isinstance(part, Mapping)}
    return slots, [_own_scheduler(given, monitors) for given in schedulers if given is not None]


def set_clipping(slot: Slot, trainer: Trainer) -> None:
    value = slot.entry.gradient_clip_val if slot.entry else None
    algorithm = slot.entry.gradient_clip_algorithm if slot.entry else None
    slot.clip_value = (trainer.gradient_clip_val or 0.0) if value is None else value
    slot.clip_algorithm = algorithm or getattr(trainer.gradient_clip_algorithm, "value", "norm")


def unowned_parameters(module: nn.Module, slots: Sequence[Slot]) -> list[Tensor]:
    """Those that no optimizer gets. The trainable ones are named in a warning."""
    if not slots:
        return []
    owned = {id(parameter) for slot in slots for parameter in slot.parameters}
    unowned = [c for c in list_candidates(module, skip=_NOT_TRAINED) if id(c.parameter) not in owned]
    if names := [candidate.names[0] for candidate in unowned if candidate.parameter.requires_grad]:
        messages.warn(
            f"No optimizer gets these {len(names)} trainable parameters, so they will not change: "
            f"{listing(names)}. Add an entry with no selector for them, or set requires_grad_(False)."
        )
    return [candidate.parameter for candidate in unowned]


def _own_scheduler(given: Any, monitors: Mapping[int, str | None]) -> LRSchedulerConfig:
    """Lightning's scheduler dict, with Lightning's defaults."""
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


def _refuse_closures(slot: Slot) -> None:
    optimizer: Optimizer = slot.optimizer
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise ValueError(
            f"{slot.entry.optimizer.path if slot.entry else 'configure_optimizers'}: {type(optimizer).__name__} "
            "evaluates the loss again within a step, which accumulated gradients cannot offer. "
            "Use a plain LightningModule for it."
        )


def _refuse_shared_parameters(slots: Sequence[Slot]) -> None:
    owners: dict[int, Slot] = {}
    for slot in slots:
        for parameter in slot.parameters:
            if (owner := owners.setdefault(id(parameter), slot)) is not slot:
                raise ValueError(
                    f"configure_optimizers: a parameter of shape {list(parameter.shape)} is in both {owner.name} "
                    f"and {slot.name}. Give each parameter to one optimizer."
                )
