"""This file builds an optimizer from a parsed entry and its parameters."""

import inspect
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer

from fulmen._support import config
from fulmen._support.names import unknown
from fulmen.optim.forms import Form, keyword_parameters, name_of, parse_argument
from fulmen.optim.groups import Group, divide, is_bias_or_norm
from fulmen.optim.lars import LARS
from fulmen.optim.selector import SELECTOR_KEYS, Candidate
from fulmen.optim.spec import Entry, parse_optimizer

_FUSED_ON: dict[Any, tuple[str, ...]] = {
    Adam: ("cpu", "cuda", "mps", "xpu"),
    AdamW: ("cpu", "cuda", "mps", "xpu"),
    SGD: ("cpu", "cuda", "mps", "xpu"),
    Adagrad: ("cpu",),
}

_LR_SCALES = weakref.WeakKeyDictionary[Optimizer, list[float]]()  # In a group, timm would apply them a second time.
_OF_SCHEDULERS = {"initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr"}


def create_optimizer(params: Iterable[Any], config: Any) -> Optimizer:
    """Build an optimizer from any optimizer form, without a Module.

    Args:
        params: What torch takes: tensors, `(name, tensor)` pairs, or dicts of parameter groups.
        config: A name, a dict with "type", a class or another callable; see `help(fulmen.optim)`.

    Example:
        optimizer = fulmen.optim.create_optimizer(net.parameters(), {"type": "AdamW", "exclude_bias_norm": True})
    """
    form = _parse(config)
    given = list(params)
    groups, excluded = [], []
    for group in given if given and isinstance(given[0], Mapping) else [{"params": given}]:
        members = [group["params"]] if isinstance(group["params"], Tensor) else group["params"]
        parts: dict[bool, list[Tensor]] = {False: [], True: []}
        for member in members:
            name, tensor = member if isinstance(member, tuple) else ("", member)
            parts[form.own["exclude_bias_norm"] and is_bias_or_norm(Candidate(tensor, [name]))].append(tensor)
        groups += [{**group, "params": part} for part in parts.values() if part]
        excluded += [is_excluded for is_excluded, part in parts.items() if part]
    optimizer = _construct(form, groups, dense=True)
    for group, is_excluded in zip(optimizer.param_groups, excluded, strict=False):
        if is_excluded:
            _exclude_from_decay(optimizer, group, form)
    return optimizer


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    parameters: list[Tensor] = []
    for group in optimizer.param_groups:
        parameters += group["params"]
    return parameters


def needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def has_modes(optimizer: Optimizer) -> bool:
    """Say whether an optimizer has other weights for evaluation, as schedule-free ones do."""
    return all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))


def learnt_keys(optimizer: Optimizer, built: Mapping[str, Any], loaded: Mapping[str, Any]) -> set[str]:
    """Name what an optimizer keeps in a group and that is no setting, such as Prodigy's step size or a count of steps.

    `built` is the group as the optimizer's config gives it, and `loaded` as a checkpoint has it.
    """
    arguments = {name for kind in type(optimizer).__mro__[:-1] for name in keyword_parameters(kind)}
    for inner in vars(optimizer).values():  # A wrapper passes its keywords on.
        arguments |= keyword_parameters(type(inner)).keys() if isinstance(inner, Optimizer) else set()
    own = (optimizer.defaults.keys() - arguments) | (loaded.keys() - built.keys() - _OF_SCHEDULERS)
    return own - {"lr", "weight_decay", "name"}


def _parse(form: Any) -> Form:
    return parse_optimizer(config.unwrap(form), "optimizer")


def build_optimizer(entry: Entry, candidates: Sequence[Candidate], *, dense: bool = True) -> Optimizer:
    """Build an optimizer from its form.

    `dense` says that no gradient will be sparse, which fused kernels cannot take.
    """
    groups = divide(entry, candidates)
    named = len(groups) > 1
    given = [{"params": group.parameters, **({"name": group.name} if named else {})} for group in groups]
    optimizer = _construct(entry.optimizer, given, dense)
    if not (entry.groups or entry.layer_decay or entry.optimizer.own["exclude_bias_norm"]):
        return optimizer
    if len(optimizer.param_groups) != len(groups):
        raise ValueError(f"{entry.optimizer.path}: it must pass the parameter groups it is given on unchanged.")
    # Set afterwards: only the optimizer itself knows its default rate, and which settings it has.
    for settings, group in zip(optimizer.param_groups, groups, strict=True):
        _apply_overrides(optimizer, settings, group, entry.optimizer)
    _LR_SCALES[optimizer] = [group.lr_scale for group in groups]
    return optimizer


def lr_scales_of(optimizer: Optimizer) -> list[float]:
    """Return what `lr_scale` and `layer_decay` have multiplied each group's rate by. It is empty without groups."""
    return _LR_SCALES.get(optimizer, [])


def _construct(form: Form, groups: list[dict[str, Any]], dense: bool) -> Optimizer:
    assert form.factory is not None
    fuse = dense and _can_fuse(form, groups)
    # A hand-written factory may expect tensors, so it gets groups only where there are some.
    params = groups[0]["params"] if [list(group) for group in groups] == [["params"]] else groups
    try:
        optimizer = form.factory(params, **form.kwargs, **({"fused": True} if fuse else {}))
    except (TypeError, ValueError, RuntimeError) as error:
        advice = " Give its entry 'ndim': 2, and the rest to AdamW." if "only supports 2D" in str(error) else ""
        if "NoneType" in str(error):
            advice = "".join(f" {form.path}.{key} has no value." for key in form.kwargs if form.kwargs[key] is None)
        raise ValueError(f"{form.path}: {name_of(form.factory)} refused: {error}.{advice}") from error
    if not isinstance(optimizer, Optimizer):
        raise ValueError(f"{form.path}: returned {type(optimizer).__name__}, not a torch optimizer.")
    if fuse and form.factory is SGD:
        optimizer.register_step_pre_hook(_fuse_once_momentum_exists)
    return optimizer


def _can_fuse(form: Form, groups: list[dict[str, Any]]) -> bool:
    chosen = [settings.get(key) for settings in (form.kwargs, *groups) for key in ("fused", "foreach")]
    if any(value is not None for value in chosen) or form.kwargs.get("differentiable") or "fused" in form.kwargs:
        return False
    return inspect.isclass(form.factory) and all(
        _has_fused_kernel(form.factory, parameter) for group in groups for parameter in group["params"]
    )


def _has_fused_kernel(factory: type, parameter: Tensor) -> bool:
    if factory is SGD and parameter.is_cpu and parameter.element_size() < 4:
        return False  # torch 2.13 has one, but it leaves most of a 16-bit tensor as it was.
    is_sharded = type(parameter) not in (Tensor, torch.nn.Parameter)
    return (
        parameter.device.type in _FUSED_ON.get(factory, ())
        and parameter.is_floating_point()
        and (parameter.is_contiguous() or parameter.is_contiguous(memory_format=torch.channels_last))
        and (factory in (Adam, AdamW) or not is_sharded)
    )


def _fuse_once_momentum_exists(optimizer: Optimizer, *_: Any) -> None:
    """Fused SGD fails when some parameters are on their first step and others are not, as after unfreezing."""
    for group in optimizer.param_groups:
        group["fused"] = not group["momentum"] or all(p.grad is None or p in optimizer.state for p in group["params"])


def _apply_overrides(optimizer: Optimizer, settings: dict[str, Any], group: Group, form: Form) -> None:
    if group.spec:
        for key, value in group.spec.overrides.items():
            path = f"{group.spec.selector.path}.{key}"
            if key not in optimizer.defaults:
                raise unknown(path, "key", key, [*optimizer.defaults, *SELECTOR_KEYS, "lr_scale", "name"])
            settings[key] = parse_argument(value, path, optimizer.defaults[key])
            if key in ("lr", "weight_decay"):
                config.number(settings[key], path, minimum=0)
    if group.lr_scale != 1:
        if settings.get("lr") is None:
            raise ValueError(f"{form.path}: has no 'lr' for 'lr_scale' or 'layer_decay' to scale.")
        settings["lr"] = settings["lr"] * group.lr_scale
    if group.is_bias_or_norm:
        _exclude_from_decay(optimizer, settings, form)


def _exclude_from_decay(optimizer: Optimizer, settings: dict[str, Any], form: Form) -> None:
    if "weight_decay" not in optimizer.defaults:
        raise ValueError(f"{form.path}.exclude_bias_norm: {type(optimizer).__name__} has no weight decay.")
    settings["weight_decay"] = 0.0
    if isinstance(optimizer, LARS):
        settings["adapt"] = False
