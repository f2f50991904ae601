"""The table of optimizers that a run begins with."""

from collections.abc import Sequence

from lightning.pytorch.utilities.types import LRSchedulerConfig
from prettytable import PrettyTable

from fulmen.engine.schedules import Schedule
from fulmen.engine.slot import Slot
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


def describe(slots: Sequence[Slot], configs: Sequence[LRSchedulerConfig]) -> list[list[str]]:
    return [_row(slot, [c for c in configs if c.scheduler.optimizer is slot.optimizer], len(slots)) for slot in slots]


def render(rows: list[list[str]]) -> str:
    table = PrettyTable(COLUMNS, align="l")
    table.add_rows(rows)
    return table.get_string()


def _row(slot: Slot, configs: list[LRSchedulerConfig], count: int) -> list[str]:
    parameters = slot.parameters
    frozen = sum(parameter.numel() for parameter in parameters if not parameter.requires_grad)
    return [
        slot.name,
        type(slot.optimizer).__name__,
        (str(slot.entry.selector) or ("all" if count == 1 else "the rest")) if slot.entry else "own",
        str(len(parameters)),
        f"{sum(parameter.numel() for parameter in parameters):,}" + (f" ({frozen:,} frozen)" if frozen else ""),
        _rates(slot),
        ", ".join(map(_schedule, configs)) or "constant",
        ", ".join(map(_length, configs)) or "-",
        str(slot.frequency),
        f"{slot.clip_algorithm} {slot.clip_value:g}" if slot.clip_value > 0 else "-",
    ]


def _rates(slot: Slot) -> str:
    rates = {float(rate) for rate in slot.base_rates if rate is not None}
    return " to ".join(f"{rate:.3g}" for rate in sorted({min(rates), max(rates)})) if rates else "-"


def _schedule(config: LRSchedulerConfig) -> str:
    scheduler = config.scheduler
    text = type(scheduler.after if isinstance(scheduler, Warmup) else scheduler).__name__
    text += f" on {config.monitor}" if config.reduce_on_plateau else ""
    return f"warmup {scheduler.steps}, {text}" if isinstance(scheduler, Warmup) else text


def _length(config: LRSchedulerConfig) -> str:
    unit = config.interval + "s" if config.frequency == 1 else f"x {config.frequency} {config.interval}s"
    if isinstance(config, Schedule) and config.length is not None:
        return f"{config.length:,} {unit}"
    return f"open, in {unit.removeprefix('x ')}"
