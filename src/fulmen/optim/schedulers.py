"""This file builds a scheduler from a parsed one and the length of the run."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch.optim import Optimizer
from torch.optim import lr_scheduler as lrs

from fulmen._support import config
from fulmen.optim.floors import scale_floors
from fulmen.optim.forms import Form, keyword_parameters, name_of
from fulmen.optim.optimizers import lr_scales_of
from fulmen.optim.spec import SchedulerSpec, parse_scheduler
from fulmen.optim.warmup import Warmup, WarmupStableDecay, current_lrs, set_lr

_LENGTH_ARGUMENT: dict[Any, str] = {
    lrs.CosineAnnealingLR: "T_max",
    lrs.OneCycleLR: "total_steps",
    lrs.LinearLR: "total_iters",
    lrs.PolynomialLR: "total_iters",
    WarmupStableDecay: "total_steps",
}
_DEFAULTS: dict[Any, dict[str, Any]] = {
    lrs.StepLR: {"step_size": 30, "gamma": 0.1},
    lrs.ExponentialLR: {"gamma": 0.9},
    lrs.ConstantLR: {"factor": 1.0},
    lrs.LinearLR: {"start_factor": 1.0, "end_factor": 0.0},
}


class Built(NamedTuple):
    """`Built` holds a new scheduler, and what is known of its length."""

    scheduler: lrs.LRScheduler | None  # None: the rate is constant.
    last_position: int | None = None  # Stepping past it would climb back up, or raise.
    is_inferred: bool = False  # Whether its length is the run's.
    awaits_length: bool = False  # It is the constant that stands in for the default cosine.


def create_scheduler(optimizer: Optimizer, config: Any, total_steps: int | None = None) -> lrs.LRScheduler:
    """Build a scheduler from any scheduler form, without a Module.

    Args:
        optimizer: The scheduler sets its learning rates.
        config: A name, a dict with "type" and "warmup", a class or another callable; see `help(fulmen.optim)`.
        total_steps: The length of the run, warmup included, for a schedule that needs one.

    Example:
        scheduler = fulmen.optim.create_scheduler(optimizer, {"warmup": 10}, total_steps=100)
    """
    return _build_alone(optimizer, config, total_steps) or lrs.ConstantLR(optimizer, factor=1.0)


def _build_alone(optimizer: Optimizer, form: Any, total_steps: int | None) -> lrs.LRScheduler | None:
    spec = parse_scheduler(config.unwrap(form), "scheduler")
    length = None if total_steps is None else config.whole_number(total_steps, "total_steps")
    return build_scheduler(optimizer, spec, length).scheduler


def build_scheduler(
    optimizer: Optimizer,
    spec: SchedulerSpec | None,
    length: int | None,
    *,
    module: Any = None,
    plateau_mode: str = "min",
    has_had_one: bool = False,
) -> Built:
    """Build a scheduler from its form. `length` is how often the scheduler is due over the run, if that is known.

    Without a length the default is a constant rate. That needs no scheduler, unless the optimizer `has_had_one`.
    """
    if spec is None:
        return Built(None)
    form, has_rate = spec.form, all(group.get("lr") is not None for group in optimizer.param_groups)
    factory = form.factory or lrs.CosineAnnealingLR
    is_constant = form.factory is None and not form.kwargs and (length is None or not has_rate)
    if is_constant:
        if not (spec.warmup or spec.monitor or has_had_one):
            return Built(None)
        factory = lrs.ConstantLR
    if not has_rate and (spec.warmup or inspect.isclass(factory)):
        raise ValueError(f"{form.path}: {type(optimizer).__name__} has no 'lr' to schedule. Set it to None.")

    warmup = _warmup_steps(spec, length)
    rates = current_lrs(optimizer) if has_rate else []
    kwargs = _with_defaults(factory, form, optimizer, plateau_mode)
    last_position = None
    argument = _LENGTH_ARGUMENT.get(factory) if inspect.isclass(factory) else None
    if argument and kwargs.get(argument) is None and not kwargs.get("steps_per_epoch"):
        if length is None:
            raise _no_length(f"{form.path}: {name_of(factory)}", f"give {argument!r}")
        kwargs[argument] = max(1, length - warmup)
        last_position = warmup + kwargs[argument]

    is_inferred = last_position is not None
    scheduler = _construct(factory, form, optimizer, kwargs, module)
    scale_floors(scheduler, lr_scales_of(optimizer))
    if spec.monitor is not None and not is_plateau(scheduler):
        raise ValueError(f"{form.path}: only ReduceLROnPlateau reads 'monitor'; this is {name_of(scheduler)}.")
    if isinstance(scheduler, lrs.OneCycleLR):
        last_position = warmup + scheduler.total_steps - 1
    return Built(Warmup(scheduler, warmup, rates) if warmup else scheduler, last_position, is_inferred, is_constant)


def is_plateau(scheduler: object) -> bool:
    return isinstance(scheduler.after if isinstance(scheduler, Warmup) else scheduler, lrs.ReduceLROnPlateau)


def carry_plateau(scheduler: Any, saved: Mapping[str, Any], saved_base_lr: float) -> None:
    """Carry over what a saved plateau scheduler has seen and how far it has cut, since it cannot be replayed."""
    saved, plateau = saved.get("after", saved), scheduler.after if isinstance(scheduler, Warmup) else scheduler
    if not carry_plateau_counts(plateau, saved):
        return
    cut = float(saved["_last_lr"][0]) / saved_base_lr if saved_base_lr else 1.0
    for group, lr in zip(scheduler.optimizer.param_groups, current_lrs(scheduler.optimizer), strict=True):
        set_lr(group, lr * cut)


def carry_plateau_counts(plateau: Any, saved: Mapping[str, Any]) -> bool:
    """Give a plateau scheduler what a saved one has seen, and say whether that one was of its kind."""
    if "num_bad_epochs" not in saved or saved["mode"] != plateau.mode:
        return False
    seen = {key: saved[key] for key in ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")}
    plateau.load_state_dict(plateau.state_dict() | seen)
    return True


def _no_length(who: str, alternative: str) -> ValueError:
    return ValueError(
        f"{who} needs the length of the run, which is unknown. "
        f"Set max_steps on the Trainer (total_steps in create_scheduler), or {alternative}."
    )


def _warmup_steps(spec: SchedulerSpec, length: int | None) -> int:
    if isinstance(spec.warmup, int):
        return spec.warmup
    if length is None:
        raise _no_length(f"{spec.form.path}.warmup: a share", "give a count of steps")
    return max(1, round(spec.warmup * length))


def _with_defaults(factory: Any, form: Form, optimizer: Optimizer, plateau_mode: str) -> dict[str, Any]:
    kwargs = dict(_DEFAULTS.get(factory, {})) if inspect.isclass(factory) else {}
    if factory is lrs.LinearLR and form.kwargs.get("start_factor", 1) < 1:
        kwargs["end_factor"] = 1.0
    if factory is lrs.ReduceLROnPlateau:
        kwargs["mode"] = plateau_mode
    if factory is lrs.OneCycleLR:
        kwargs["max_lr"] = current_lrs(optimizer)
    kwargs.update(form.kwargs)
    if factory in (lrs.OneCycleLR, lrs.CyclicLR):
        kwargs.setdefault("cycle_momentum", "momentum" in optimizer.defaults or "betas" in optimizer.defaults)
        for key in ("base_lr", "max_lr"):
            # These two replace each group's rate, and one number for all would undo `lr_scale`.
            if isinstance(kwargs.get(key), int | float) and (base := float(optimizer.defaults["lr"])):
                kwargs[key] = [kwargs[key] * (rate / base) for rate in current_lrs(optimizer)]
    return kwargs


def _construct(factory: Any, form: Form, optimizer: Optimizer, kwargs: dict[str, Any], module: Any) -> Any:
    arguments = [optimizer]
    if _wants_module(factory, kwargs):
        if module is None:
            raise ValueError(f"{form.path}: takes (optimizer, module), and there is no module here.")
        arguments.append(module)
    try:
        scheduler = factory(*arguments, **kwargs)
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise ValueError(f"{form.path}: {name_of(factory)} refused: {error}") from error
    if getattr(scheduler, "optimizer", None) is not optimizer or not hasattr(scheduler, "state_dict"):
        raise ValueError(f"{form.path}: returned {name_of(scheduler)}, not a scheduler of this optimizer.")
    return scheduler


def _wants_module(factory: Any, kwargs: dict[str, Any]) -> bool:
    second = next(iter(keyword_parameters(factory).values()), None)
    if second is None or second.name in kwargs or second.kind is second.KEYWORD_ONLY:
        return False
    is_bare_function = not kwargs and not inspect.isclass(factory) and second.default is second.empty
    return is_bare_function or second.name in ("module", "pl_module")
