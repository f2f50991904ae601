"""This file describes optimizers and schedules by their settings and rates, whatever code has built them."""

import contextlib
import copy
import math
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor
from torch.optim import Optimizer

from fulmen._support import lightning
from fulmen.engine.optimization.optimizer import ManagedOptimizer
from fulmen.optim.schedulers import build_scheduler
from fulmen.run.evidence.sketch import Difference, is_typed

_STEPS = (1, 10, 100, 1000, 10_000)
_NOMINAL_LENGTH = 2000  # For a schedule whose length fulmen infers.
_IS_A_RATE = re.compile("the rate at step|last_lr")
_OF_THE_MACHINE = ("fused", "foreach", "capturable")


def describe(module: LightningModule, optimizers: Sequence[ManagedOptimizer], returned: Any) -> dict[str, Any]:
    """Describe them as they were built. `returned` is what `configure_optimizers` has given to Lightning."""
    settings: dict[str, Any] = {}
    configs = [one if isinstance(one, dict) else {"scheduler": one} for one in _schedulers_in(returned)]
    for managed in optimizers:
        owner = "the optimizer" if len(optimizers) == 1 else f"optimizer {managed.name}"
        settings[f"the class of {owner}"] = type(managed.optimizer).__name__
        if not managed.entry:
            settings[f"the number of tensors in {owner}"] = len(managed.parameters)
        for number, group in enumerate(managed.configured):
            place = owner if len(managed.configured) == 1 else f"group {number} of {owner}"
            given = group | {"lr": group.get("initial_lr", group.get("lr"))}
            given = {key: value for key, value in given.items() if key not in (*_OF_THE_MACHINE, "initial_lr")}
            settings |= {f"{key} in {place}": value for key, value in _numbers_in(given)}
        with contextlib.suppress(Exception):  # A factory of the user's may need more than a spare optimizer has.
            configs += [{"scheduler": one} for one in _spare_schedulers(module, managed)]
    schedules: dict[str, Any] = {"the number of schedulers": len(configs)}
    for number, config in enumerate(configs):
        place = "the schedule" if len(configs) == 1 else f"schedule {number}"
        timing = {"interval": config.get("interval", "epoch"), "frequency": config.get("frequency", 1)}
        found = dict(_of_scheduler(config["scheduler"])) | timing
        schedules |= {f"{key} in {place}": value for key, value in found.items()}
    return {"optimizers": settings, "schedules": schedules}


def optimizer_differences(saved: Mapping[str, Any], now: Mapping[str, Any], rank_ratio: float) -> list[Difference]:
    """Compare two descriptions. `rank_ratio` is this call's number of ranks over the run's."""
    return _first_difference(saved["optimizers"], now["optimizers"], rank_ratio)


def schedule_differences(
    saved: Mapping[str, Any], now: Mapping[str, Any], rank_ratio: float, *, may_follow_length: bool
) -> list[Difference]:
    """Compare two descriptions. If a schedule may have been worked out from another length, only typed values count."""
    before, after = saved["schedules"], now["schedules"]
    if may_follow_length:
        after = {name: one for name, one in after.items() if _is_typed(name, one) and _is_typed(name, before.get(name))}
    return _first_difference(before, after, rank_ratio)


def _is_typed(name: str, value: object) -> bool:
    is_setting = isinstance(value, float) and abs(value) < 1 and is_typed(value) and not _IS_A_RATE.search(name)
    return is_setting or isinstance(value, str)


def _first_difference(saved: Mapping[str, Any], now: Mapping[str, Any], rank_ratio: float) -> list[Difference]:
    """Name the first setting that both have and that differs, other than by a usual scaling with the ranks."""
    factors = {rank_ratio**power for power in (0, 1, 0.5, -1, -0.5)}
    for name, value in now.items():
        before = saved.get(name, value)
        if isinstance(value, str) or isinstance(before, str):
            if before != value:
                return [Difference(f"{name} was {before} and is now {value}", f"{name} {value}", [])]
        elif not any(math.isclose(before * factor, value, rel_tol=1e-6) for factor in factors):
            size = [math.log(abs(value)) if value else -1000.0]
            return [Difference(f"{name} was {before:.6g} and is now {value:.6g}", name, size, 1e-6)]
    return []


def _schedulers_in(returned: Any) -> list[Any]:
    with contextlib.suppress(Exception):  # Lightning is about to say what is wrong with it.
        return list(lightning.split_optimizer_config(returned)[1])
    return []


def _spare_schedulers(module: LightningModule, managed: ManagedOptimizer) -> list[Any]:
    """Build the scheduler of an entry of `optim` on a copy of its optimizer, if the user's code has a part in it."""
    spec = managed.entry and managed.entry.scheduler
    if not spec or spec.form.factory is None:
        return []
    is_torchs = getattr(spec.form.factory, "__module__", "").startswith(("torch.", "fulmen."))
    if is_torchs and not any(callable(one) or isinstance(one, list) for one in spec.form.kwargs.values()):
        return []
    spare = copy.copy(managed.optimizer)
    spare.param_groups = [_copy_of(group) for group in managed.optimizer.param_groups]
    built = build_scheduler(spare, spec, _NOMINAL_LENGTH, module=module).scheduler
    return [] if built is None else [built]


def _copy_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value.clone() if isinstance(value, Tensor) else value for key, value in group.items()}


def _of_scheduler(scheduler: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield its public numbers and its rates at a few steps, and then the same for the schedulers inside it."""
    attributes = getattr(scheduler, "__dict__", {})
    if hasattr(scheduler, "get_lr") and isinstance(attributes.get("optimizer"), Optimizer):
        yield from ((f"{prefix}the rate at step {step}", rate) for step, rate in _rates_of(scheduler))
    public = {key: value for key, value in attributes.items() if not key.startswith("_") or key == "_milestones"}
    yield from ((prefix + key, value) for key, value in _numbers_in(public))
    members = [one for value in attributes.values() for one in (value if isinstance(value, list) else [value])]
    inner = [
        one for one in members if hasattr(one, "optimizer") and hasattr(one, "state_dict") and one is not scheduler
    ]
    for number, one in enumerate(inner if len(prefix) < 30 else ()):
        yield from _of_scheduler(one, f"{prefix}part {number}: ")


def _rates_of(scheduler: Any) -> list[tuple[int, float]]:
    """Ask a copy of the scheduler, on a copy of its optimizer, since asking may change both."""
    rates = []
    with contextlib.suppress(Exception), warnings.catch_warnings():  # A step may lie beyond the schedule's end.
        warnings.simplefilter("ignore")
        asked = object.__new__(type(scheduler))
        vars(asked).update(vars(scheduler), optimizer=copy.copy(scheduler.optimizer))
        asked.optimizer.param_groups = [_copy_of(group) for group in scheduler.optimizer.param_groups]
        for step in _STEPS:
            asked.last_epoch = step
            rates.append((step, float(asked.get_lr()[0])))
    return [(step, rate) for step, rate in rates if math.isfinite(rate)]


def _numbers_in(settings: Mapping[Any, Any]) -> Iterator[tuple[str, float]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):  # `MultiStepLR` counts its milestones.
            value = sorted(one for one in value if isinstance(one, int))
        if isinstance(value, list | tuple):
            yield from _numbers_in({f"{key}[{index}]": one for index, one in enumerate(value[:8])})
        elif _is_number(value) and math.isfinite(value):
            yield str(key), float(value)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) or (isinstance(value, Tensor) and not value.ndim)
