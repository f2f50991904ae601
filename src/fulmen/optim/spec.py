"""This file parses the `optim` config, once, into frozen dataclasses. Every error names its path."""

import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import lr_scheduler

from fulmen._support import config
from fulmen._support.names import nearest, unknown
from fulmen.optim.forms import TYPE_KEYS, Form, Kind, keyword_parameters, parse_form
from fulmen.optim.lars import LARS
from fulmen.optim.selector import SELECTOR_KEYS, Selector, compile_regex, parse_selector
from fulmen.optim.warmup import WarmupStableDecay


def _subclasses(namespace: Any, base: type) -> dict[str, type]:
    classes = inspect.getmembers(namespace, inspect.isclass)
    return {name: cls for name, cls in classes if issubclass(cls, base) and cls is not base and name[0] != "_"}


OPTIMIZERS = Kind(
    "optimizer", {**_subclasses(torch.optim, torch.optim.Optimizer), "LARS": LARS}, ("exclude_bias_norm",)
)
SCHEDULERS = Kind(
    "scheduler",
    {**_subclasses(lr_scheduler, lr_scheduler.LRScheduler), "WarmupStableDecay": WarmupStableDecay},
    ("warmup", "monitor"),
)
_ENTRY_KEYS = (
    *("optimizer", "scheduler", "interval", "scheduler_frequency", "monitor", "frequency"),
    *("gradient_clip_val", "gradient_clip_algorithm", "groups", "layer_decay", "closure", *SELECTOR_KEYS),
)


@dataclass(frozen=True)
class SchedulerSpec:
    """`SchedulerSpec` holds a scheduler's form, with the two keys that fulmen reads itself."""

    form: Form
    warmup: int | float = 0  # A count of steps, or a share of the run.
    monitor: str | None = None


@dataclass(frozen=True)
class GroupSpec:
    """`GroupSpec` holds one item of an entry's `groups`."""

    name: str
    selector: Selector
    lr_scale: float
    overrides: Mapping[str, Any]


@dataclass(frozen=True)
class LayerDecay:
    """`LayerDecay` holds an entry's `layer_decay`."""

    path: str
    layers: re.Pattern[str]
    rate: float


@dataclass(frozen=True)
class Entry:
    """`Entry` holds one optimizer's part of `optim`. `help(fulmen.optim)` explains each key."""

    name: str
    selector: Selector
    optimizer: Form
    scheduler: SchedulerSpec | None = None
    interval: str = "step"
    scheduler_frequency: int = 1
    frequency: int = 1
    gradient_clip_val: float | None = None
    gradient_clip_algorithm: str | None = None
    groups: tuple[GroupSpec, ...] = field(default=())
    layer_decay: LayerDecay | None = None
    closure: bool | None = None  # None: if the optimizer needs one.
    names_scheduler: bool = True  # Otherwise it has the default one.


def parse_optim(optim: Any, path: str = "optim") -> list[Entry]:
    if isinstance(optim, Entry):
        return [optim]
    optim = config.unwrap(optim)
    if config.is_none(optim):
        return []
    if not isinstance(optim, Mapping) or _is_form(optim):
        return [_parse_entry("default", {}, path, parse_optimizer(optim, path))]
    if _is_entry(optim):
        return [_parse_entry("default", optim, path)]
    return [_parse_entry(str(name), entry, f"{path}.{name}") for name, entry in optim.items()]


def parse_optimizer(value: Any, path: str) -> Form:
    if isinstance(value, Mapping):
        _refuse_entry_keys(value, path, OPTIMIZERS)
    form = parse_form(value, path, OPTIMIZERS, torch.optim.AdamW)
    exclude = config.flag(form.own.get("exclude_bias_norm", False), f"{path}.exclude_bias_norm")
    return Form(path, form.factory or torch.optim.AdamW, form.kwargs, {"exclude_bias_norm": exclude})


def parse_scheduler(value: Any, path: str, monitor: str | None = None) -> SchedulerSpec | None:
    if config.is_none(value):
        return None
    if isinstance(value, Mapping):
        _refuse_entry_keys(value, path, SCHEDULERS)
    form = parse_form(value, path, SCHEDULERS, lr_scheduler.CosineAnnealingLR)
    _check_counts(form)
    inner = form.own.get("monitor")
    if None not in (monitor, inner) and monitor != inner:
        raise ValueError(f"{path}.monitor: is {inner!r}, but its entry says {monitor!r}. Keep one.")
    monitor = monitor if inner is None else inner
    warmup = _parse_warmup(form.own.get("warmup"), f"{path}.warmup")
    return SchedulerSpec(form, warmup, None if monitor is None else str(monitor).strip())


def _check_counts(form: Form) -> None:
    """Check a scheduler's counts. torch takes these unchecked, and then divides by zero or never acts."""
    for key in ("T_max", "step_size", "total_iters", "total_steps"):
        if form.kwargs.get(key) is not None:
            config.number(form.kwargs[key], f"{form.path}.{key}", minimum=1)
    if form.factory is lr_scheduler.MultiStepLR and isinstance(form.kwargs.get("milestones"), list | tuple):
        for index, milestone in enumerate(form.kwargs["milestones"]):
            config.whole_number(milestone, f"{form.path}.milestones[{index}]", minimum=0)


def _parse_warmup(value: Any, path: str) -> int | float:
    warmup = 0 if config.is_none(value) else config.number(value, path, minimum=0)
    if isinstance(warmup, float) and warmup >= 1 and (warmup == 1 or not warmup.is_integer()):
        raise ValueError(f"{path}: give an int count of steps, or a share of the run below 1; got {value!r}.")
    return warmup if 0 < warmup < 1 else int(warmup)


def _is_form(value: Mapping[str, Any]) -> bool:
    return any(key in value for key in TYPE_KEYS)


def _is_entry(optim: Mapping[str, Any]) -> bool:
    """Say whether this is one entry, rather than `{name: entry}`.

    An entry may be named like a key, such as "filter".
    """
    values = optim.values()
    if any(isinstance(value, Mapping) and "optimizer" in value for value in values) and "optimizer" not in optim:
        return False
    has_settings = any(not isinstance(value, Mapping) or _is_form(value) for value in values)
    return has_settings or "optimizer" in optim or "scheduler" in optim or all(key in _ENTRY_KEYS for key in optim)


def _refuse_entry_keys(form: Mapping[str, Any], path: str, kind: Kind) -> None:
    target = str(next((form[key] for key in TYPE_KEYS if key in form), "AdamW")).strip().lower()
    if not any(target.rpartition(".")[2] == name.lower() for name in [*kind.known, "AdamW"]):
        return  # Someone else's class may well take an argument of that name.
    for key in form:
        if key in _ENTRY_KEYS and key not in kind.own_keys:
            raise ValueError(
                f"{path}.{key}: belongs beside the {kind.noun}, not in it: "
                f"{{{kind.noun!r}: {{'type': ...}}, {key!r}: ...}}."
            )


def _unknown_entry_key(key: str, value: Any, path: str, optimizer: Form) -> ValueError:
    assert optimizer.factory is not None
    optimizer_keys = ["type", *keyword_parameters(optimizer.factory), *OPTIMIZERS.own_keys]
    argument = "lr" if key == "learning_rate" else key
    for owner, keys in (("optimizer", optimizer_keys), ("scheduler", ["warmup"])):
        if argument in keys:
            return ValueError(
                f"{path}.{key}: belongs inside {owner!r}: {{{owner!r}: {{'type': ..., {argument!r}: ...}}}}."
            )
    if isinstance(value, Mapping) and not nearest(key, _ENTRY_KEYS):
        return ValueError(
            f"{path}.{key}: unknown key. For several optimizers, give every one a name and an entry: "
            f"{{{key!r}: {{'optimizer': ..., 'modules': ...}}, ...}}."
        )
    return unknown(f"{path}.{key}", "key", key, _ENTRY_KEYS)


def _parse_entry(name: str, given: Any, path: str, optimizer: Form | None = None) -> Entry:
    if not isinstance(given, Mapping):
        raise ValueError(
            f"{path}: beside named entries, this must be an entry too: {{'optimizer': ..., ...}}. "
            "Settings go inside each entry."
        )
    optimizer = optimizer or parse_optimizer(given.get("optimizer", {}), f"{path}.optimizer")
    for key, value in given.items():
        if key not in _ENTRY_KEYS:
            raise _unknown_entry_key(key, value, path, optimizer)
    settings = {key: value for key, value in given.items() if not config.is_none(value)}
    scheduler = parse_scheduler(given.get("scheduler", {}), f"{path}.scheduler", settings.get("monitor"))
    if scheduler is None and "monitor" in settings:
        raise ValueError(f"{path}.monitor: only ReduceLROnPlateau reads it, and the scheduler is None.")

    def read(key: str, parse: Any, default: Any, *limits: Any) -> Any:
        return parse(settings[key], f"{path}.{key}", *limits) if key in settings else default

    return Entry(
        name=name,
        selector=parse_selector(settings, path),
        optimizer=optimizer,
        scheduler=scheduler,
        interval=read("interval", config.choice, "step", ("step", "epoch")),
        scheduler_frequency=read("scheduler_frequency", config.whole_number, 1),
        frequency=read("frequency", config.whole_number, 1),
        gradient_clip_val=read("gradient_clip_val", config.number, None, 0),
        gradient_clip_algorithm=read("gradient_clip_algorithm", config.choice, None, ("norm", "value")),
        groups=read("groups", _parse_groups, ()),
        layer_decay=read("layer_decay", _parse_layer_decay, None),
        closure=read("closure", config.flag, None),
        names_scheduler="scheduler" in given,
    )


def _parse_groups(groups: Any, path: str) -> tuple[GroupSpec, ...]:
    if not isinstance(groups, list | tuple) or not all(isinstance(group, Mapping) for group in groups):
        raise ValueError(f"{path}: expected a list of dicts, such as [{{'include': 'bias$', 'weight_decay': 0}}].")
    parsed: list[GroupSpec] = []
    for index, group in enumerate(groups):
        here = f"{path}[{index}]"
        name = str(group.get("name", f"group{index}"))
        if any(name == other.name for other in parsed):
            raise ValueError(f"{here}.name: another group is already called {name!r}.")
        lr_scale = config.number(group.get("lr_scale", 1), f"{here}.lr_scale", minimum=0)
        overrides = {k: v for k, v in group.items() if k not in (*SELECTOR_KEYS, "name", "lr_scale")}
        parsed.append(GroupSpec(name, parse_selector(group, here), lr_scale, overrides))
    return tuple(parsed)


def _parse_layer_decay(given: Any, path: str) -> LayerDecay:
    if isinstance(given, Mapping):
        for key in given:
            if key not in ("layers", "rate"):
                raise unknown(f"{path}.{key}", "key", key, ("layers", "rate"))
    if not isinstance(given, Mapping) or len(given) != 2:
        raise ValueError(rf"{path}: expected both keys, as in {{'layers': r'blocks\.(\d+)', 'rate': 0.8}}.")
    layers = compile_regex(given["layers"], f"{path}.layers")
    if layers.groups != 1:
        raise ValueError(rf"{path}.layers: needs exactly one group, around the layer's number: r'blocks\.(\d+)'.")
    rate = config.number(given["rate"], f"{path}.rate")
    if not 0 < rate <= 1:
        raise ValueError(f"{path}.rate: must be above 0 and at most 1, got {rate}.")
    return LayerDecay(path, layers, rate)
