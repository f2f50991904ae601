"""This file shows what the code makes of an update's final weights and a few samples, for a retry to compare."""

import contextlib
from typing import Any

import torch
from lightning.pytorch.utilities import move_data_to_device
from torch.utils.data import default_collate

from fulmen._support import rng
from fulmen._support.sharding import is_sharded
from fulmen.continual.settings import Settings
from fulmen.engine import keeping
from fulmen.engine.forward.output import read_output
from fulmen.engine.forward.snapshot import Snapshot, metrics_in_use
from fulmen.engine.global_loss.arguments import losses_of
from fulmen.engine.module_state import UnsavedState
from fulmen.module import Module
from fulmen.run.evidence import witness as witnesses
from fulmen.run.evidence.samples import Source
from fulmen.run.evidence.sketch import are_close


def take(module: Module, settings: Settings, train: Any) -> dict[str, Any] | None:
    """Return a sketch of the transformed samples and their losses, or None if the samples cannot be read like this."""
    size = settings.batch_size if isinstance(settings.batch_size, int) else 2
    source = Source(settings.for_training.over(train), settings.train_collate or default_collate, size, is_indexed=True)
    if (reading := source.read()) is None:
        return None
    losses: list[float] = []
    if not any(map(is_sharded, module.parameters())):
        with contextlib.suppress(Exception):  # Forward may need a running Trainer.
            losses = _losses(module, reading.batch)
    return {"samples": reading.sketch, "losses": losses, "generator": witnesses.generator_of(module.device)}


def differences(saved: dict[str, Any], module: Module, settings: Settings, train: Any) -> list[str]:
    """Say how the code differs from the update's. What differs even from one call to the next does not count."""
    if not (now := take(module, settings, train)) or not _differences(saved, now):
        return []
    again = take(module, settings, train)
    return _differences(saved, now) if again and not _differences(now, again) else []


def _differences(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    if not are_close(before["samples"], now["samples"]):
        return ["the transformed samples differ"]
    values = [dict(zip(("a loss", "a second loss"), one["losses"], strict=False)) for one in (before, now)]
    names = witnesses.differing(values[0], values[1], 1e-3) if before["generator"] == now["generator"] else []
    return [witnesses.as_difference(name, values[0], values[1], "", 0).text for name in names[:1]]


def _losses(module: Module, batch: Any) -> list[float]:
    """Call forward as in training, in the precision of the weights, and leave no trace of it."""
    metrics = Snapshot(module, metrics_in_use(module, "fit").values())
    metrics.take()
    with contextlib.ExitStack() as undo:
        undo.callback(metrics.restore_metrics)
        undo.enter_context(keeping.weights(module))
        undo.enter_context(UnsavedState(module).kept(removes_new=True))
        undo.enter_context(rng.set_aside(module.device))
        rng.seed_on(module.device, 0)
        with torch.enable_grad():
            output = read_output(module(move_data_to_device(batch, module.device), "fit"), 1, optimizers=None)
            losses = losses_of(output)
        return [float(loss.detach()) for loss in losses if loss.isfinite()]
