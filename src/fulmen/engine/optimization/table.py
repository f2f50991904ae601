"""This file holds the table of optimizers that a run begins with."""

from collections.abc import Sequence

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.types import LRSchedulerConfig
from prettytable import PrettyTable

from fulmen.engine.optimization.lr_schedules import Schedule
from fulmen.engine.optimization.optimizer import ManagedOptimizer
from fulmen.optim.warmup import Warmup

COLUMNS = (
    "name",
    "optimizer",
    "selector",
    "tensors",
    "parameters",
    "rate",
    "schedule",
    "length",
    "frequency",
    "clip",
)


def describe(optimizers: Sequence[ManagedOptimizer], trainer: Trainer) -> list[list[str]]:
    """Return one row of `COLUMNS` for each optimizer."""
    return [_row(managed, trainer, len(optimizers)) for managed in optimizers]


def render(rows: list[list[str]]) -> str:
    table = PrettyTable(COLUMNS, align="l")
    table.add_rows(rows)
    return table.get_string()


def _row(managed: ManagedOptimizer, trainer: Trainer, count: int) -> list[str]:
    configs = [config for config in trainer.lr_scheduler_configs if config.scheduler.optimizer is managed.optimizer]
    parameters, (clip_value, clip_algorithm) = managed.parameters, managed.clipping(trainer)
    frozen = sum(parameter.numel() for parameter in parameters if not parameter.requires_grad)
    size = f"{sum(parameter.numel() for parameter in parameters):,}"
    if frozen:
        size += f" ({frozen:,} frozen)"
    selector = "own"
    if managed.entry:
        selector = str(managed.entry.selector) or ("all" if count == 1 else "the rest")
    return [
        managed.name,
        type(managed.optimizer).__name__,
        selector,
        str(len(parameters)),
        size,
        _lrs(managed),
        ", ".join(map(_schedule, configs)) or "constant",
        ", ".join(map(_length, configs)) or "-",
        str(managed.frequency),
        f"{clip_algorithm} {clip_value:g}" if clip_value > 0 else "-",
    ]


def _lrs(managed: ManagedOptimizer) -> str:
    rates = {float(rate) for rate in managed.base_lrs if rate is not None}
    return " to ".join(f"{rate:.3g}" for rate in sorted({min(rates), max(rates)})) if rates else "-"


def _schedule(config: LRSchedulerConfig) -> str:
    scheduler = config.scheduler
    text = type(scheduler.after if isinstance(scheduler, Warmup) else scheduler).__name__
    if config.reduce_on_plateau:
        text += f" on {config.monitor}"
    return f"warmup {scheduler.steps}, {text}" if isinstance(scheduler, Warmup) else text


def _length(config: LRSchedulerConfig) -> str:
    unit = config.interval + "s" if config.frequency == 1 else f"x {config.frequency} {config.interval}s"
    if isinstance(config, Schedule) and config.length is not None:
        return f"{config.length:,} {unit}"
    return f"open, in {unit.removeprefix('x ')}"
