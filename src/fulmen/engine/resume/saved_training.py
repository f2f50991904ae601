"""All that training needs, beyond Lightning's checkpoint, to go on as if it had not stopped."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fulmen._support import messages, rng
from fulmen.checkpoint.snapshot import on_cpu
from fulmen.engine.gradients import is_sharded, local_part
from fulmen.engine.recording.means import Means
from fulmen.engine.resume import saved_optimizers
from fulmen.engine.resume.position import Position, go_to, resumable_loader
from fulmen.engine.rollback import metric_state, metrics_in_use, set_metric_state
from fulmen.engine.schedules import Schedule
from fulmen.engine.slot import Slot
from fulmen.engine.training import Training

if TYPE_CHECKING:
    from fulmen.engine.engine import Engine


def save(engine: "Engine", training: Training) -> dict[str, Any]:
    """A collective. Only rank 0's result has every rank's part."""
    trainer, module = training.trainer, training.module
    loader = resumable_loader(trainer)
    metrics = metrics_in_use(module, "fit")
    mine = {
        "random": rng.loadable(engine.random_state or rng.capture(trainer.strategy.root_device)),
        "data": loader.position_after(engine.position.batches_done) if loader is not None and engine.position else None,
        "items": {slot.name: slot.pending_items for slot in training.slots},
        "gradients": _pending_gradients(training),
        "log": training.log.state_dict(),
        "metrics": {name: metric_state(metric) for name, metric in metrics.items() if metric.update_count},
        "micro_batch_sizes": {stage: pieces.size for stage, pieces in engine.pieces.items() if pieces.recovers},
    }
    ranks = training.parallel.ranks
    return {
        "position": engine.position and dataclasses.asdict(engine.position),
        "limits": training.limits(),
        "first_epoch": training.first_epoch,
        "batches_pending": training.batches_pending,
        "optimizers": [saved_optimizers.describe(s, module, trainer.lr_scheduler_configs) for s in training.slots],
        "unit": training.accumulator.unit,
        "applied": training.updater.applied,
        "loss_scale": training.updater.loss_scale,
        "guard": training.guard.state_dict(),
        "plateau_checks": training.schedules.plateau_checks,
        "validation_names": sorted(engine.moments.from_validation),
        "callback_metrics": {
            name: value for name, value in trainer.callback_metrics.items() if isinstance(value, Tensor)
        },
        "callback_names": _callback_names(module),
        "ranks": ranks.gather(on_cpu(mine) if ranks.size > 1 else mine),
    }


def _callback_names(module: Any) -> list[str]:
    return sorted({*module.callbacks_modules, *module.callbacks_metrics})


def _pending_gradients(training: Training) -> dict[str, list[Tensor | None]] | None:
    """None where they equal rank 0's, as they do under DDP after an update."""
    if (
        training.trainer.global_rank
        and not training.batches_pending
        and not any(map(is_sharded, training.module.parameters()))
    ):
        return None
    found = {slot.name: [parameter.grad for parameter in slot.parameters] for slot in training.slots}
    return {
        name: [gradient if gradient is None else local_part(gradient) for gradient in gradients]
        for name, gradients in found.items()
        if any(gradient is not None for gradient in gradients)
    }


def restore(engine: "Engine", training: Training, saved: Mapping[str, Any]) -> None:
    """Called as training starts, when Lightning has loaded the weights, optimizers and loop counters."""
    trainer, ranks = training.trainer, training.parallel.ranks
    mine = (
        saved["ranks"][trainer.global_rank]
        if len(saved["ranks"]) == ranks.size
        else _for_other_ranks(training, saved["ranks"])
    )
    records = {record["name"]: record for record in saved["optimizers"]}
    saved_optimizers.restore_counters(training.slots, records, trainer, engine.takes_new_settings)
    training.read_cadence()
    training.first_epoch, training.batches_pending = saved["first_epoch"], saved["batches_pending"]
    training.accumulator.unit = saved["unit"]
    training.updater.applied, training.updater.loss_scale = saved["applied"], saved["loss_scale"]
    training.guard.load_state_dict(saved["guard"])
    training.schedules.plateau_checks = saved["plateau_checks"]
    training.log.load_state_dict(mine["log"])
    engine.moments.from_validation = set(saved["validation_names"])
    gone = "|".join(map(re.escape, set(saved["callback_names"]) - set(_callback_names(training.module))))
    for name, value in saved["callback_metrics"].items():
        if not (gone and re.match(rf"(train|val|lr)_({gone})(_|/|$)", name)):
            trainer.callback_metrics[name] = value
    for name, metric in metrics_in_use(training.module, "fit").items():
        if name in mine["metrics"]:
            set_metric_state(metric, mine["metrics"][name])
    for stage, size in mine["micro_batch_sizes"].items():
        if engine.pieces_for(stage).recovers:
            engine.pieces_for(stage).size = size
    _restore_pending(
        training,
        mine["items"],
        saved["ranks"][0]["gradients"] if mine["gradients"] is None else mine["gradients"],
    )

    position = engine.position = saved["position"] and Position(**saved["position"])
    changes = [] if len(saved["ranks"]) == ranks.size else [f"{len(saved['ranks'])} rank(s) and now has {ranks.size}"]
    if position:
        changes += go_to(trainer, position, mine["data"])
    if changes:
        messages.warn(
            f"The run had {'; it had '.join(changes)}. It goes on from the same sample, but will not match an "
            "unbroken run bit for bit."
        )
    same_limits = saved["limits"] == training.limits()
    schedules = resume_schedules(training, training.slots, records, position, same_limits, engine.takes_new_settings)
    trainer.lr_scheduler_configs.extend(schedules)
    engine.random_state = mine["random"]


def _restore_pending(training: Training, items: Mapping[str, float], gradients: Mapping[str, Any]) -> None:
    for slot in training.slots:
        slot.pending_items = items[slot.name]
        for parameter, saved in zip(slot.parameters, gradients.get(slot.name, ()), strict=False):
            if saved is not None and saved.is_sparse:
                parameter.grad = saved.to(parameter.device)
            elif saved is not None:
                parameter.grad = torch.zeros_like(parameter)
                local_part(parameter.grad).copy_(saved)


def resume_schedules(
    training: Training,
    slots: Sequence[Slot],
    records: Mapping[str, Any],
    position: Position | None,
    same_limits: bool,
    from_config: bool,
) -> list[Schedule]:
    is_mid_epoch = position is not None and not position.epoch_is_closed
    batches_done = position.batches_done if position and is_mid_epoch else 0
    ends_epoch = bool(position and is_mid_epoch and position.is_last_batch)
    schedules = []
    for slot in slots:
        if slot.entry is None:
            continue
        record = records[slot.name]
        length = training.schedule_length(slot, batches_done, ends_epoch)
        if same_limits and record["schedule"] and not from_config:
            length = record["schedule"]["length"]
        epochs_done = training.trainer.current_epoch + ends_epoch - training.first_epoch
        steps = (
            slot.steps_completed if slot.entry.interval == "step" else epochs_done
        ) // slot.entry.scheduler_frequency
        schedule = saved_optimizers.resume_schedule(
            slot, record, training.schedules, length=length, position=steps, from_config=from_config
        )
        schedules += [schedule] if schedule else []
    return schedules


def restore_foreign(training: Training) -> None:
    """After a checkpoint of a plain LightningModule, only the counters say where the schedules stand."""
    training.first_epoch = 0
    records = {}
    for slot in training.slots:
        slot.times_due = slot.steps_completed = training.trainer.global_step // slot.frequency
        records[slot.name] = {"schedule": None, "settings": None}
    schedules = resume_schedules(training, training.slots, records, None, same_limits=False, from_config=False)
    training.trainer.lr_scheduler_configs.extend(schedules)


def _for_other_ranks(training: Training, saved: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """A share of the saved ranks' parts that adds up to the same sums. Random state and metrics start afresh."""
    count, first = training.parallel.ranks.size, saved[0]
    log = {name: Means() for name in first["log"]}
    for part in saved if training.trainer.is_global_zero else ():
        for name, totals in part["log"].items():
            log[name].merge(totals)
    items = {name: sum(part["items"][name] for part in saved) / count for name in first["items"]}
    per_rank = [first["gradients"] if part["gradients"] is None else part["gradients"] for part in saved]
    gradients = {}
    for slot in training.slots:
        columns = list(zip(*(part[slot.name] for part in per_rank if slot.name in part), strict=True))
        sums: list[Any] = [
            sum(found) if (found := [g for g in column if g is not None]) else None for column in columns
        ]
        pairs = zip(slot.parameters, sums, strict=False)
        if any(g is not None and (is_sharded(p) or g.shape != p.shape) for p, g in pairs):
            items[slot.name] = 0  # Shards of another layout.
        else:
            gradients[slot.name] = [total if total is None else total / count for total in sums]
    return {
        **first,
        "random": None,
        "items": items,
        "gradients": gradients,
        "log": {name: means.totals for name, means in log.items()},
        "metrics": {},
    }
