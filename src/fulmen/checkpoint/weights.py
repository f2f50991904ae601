"""This file saves and loads a module's weights, however it is compiled or sharded and whatever callbacks it has."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fulmen._support.names import listing, uncompiled
from fulmen._support.sharding import gathered, is_sharded, local_part
from fulmen.checkpoint import deferred
from fulmen.checkpoint.owned import Held, source_of
from fulmen.checkpoint.snapshot import on_cpu
from fulmen.checkpoint.stored import Stored, loaded

CALLBACK_OWNED = ("callbacks_modules", "callbacks_metrics")


def is_callback_owned(name: str) -> bool:
    return name.partition(".")[0] in CALLBACK_OWNED


def own_parameters(module: nn.Module) -> list[nn.Parameter]:
    """Return the module's parameters, without those that only callbacks own."""
    named = module.named_parameters(remove_duplicate=False)
    return list({id(parameter): parameter for name, parameter in named if not is_callback_owned(name)}.values())


def without_compile_wrappers(weights: Mapping[str, Any]) -> OrderedDict[str, Any]:
    return _renamed(weights, uncompiled, uncompiled)


def copied_weights(module: nn.Module, state: Mapping[str, Any] | None = None) -> OrderedDict[str, Any]:
    """Copy the state dict to the host. Of a sharded tensor, each rank gets its shard."""
    return on_cpu(without_compile_wrappers(state or module.state_dict()), frozen=True)


def made_whole(weights: Mapping[str, Any], *, keep: bool = True) -> OrderedDict[str, Any]:
    """Return weights as whole tensors, from shards or from files. All ranks must call this if any is sharded.

    A rank that does not `keep` them only sends its shards, and gets an empty result.
    """
    whole = OrderedDict[str, Any]()
    for name, value in weights.items():
        value = gathered(value) if is_sharded(value) else value
        if keep:
            whole[name] = loaded(value)
    if keep and hasattr(weights, "_metadata"):
        whole._metadata = weights._metadata  # type: ignore[attr-defined]
    return whole


def load_weights(module: nn.Module, saved: Mapping[str, Any], *, strict: bool) -> None:
    """Load whole tensors, shards or `Stored` ones into a module.

    A sharded module takes them one at a time. One on the meta device takes them when a run gives it memory.
    """
    weights, live = fitted_to(module, saved, strict=strict), module.state_dict(keep_vars=True)
    layouts = {uncompiled(name): tensor for name, tensor in live.items()}
    later: dict[Tensor, Any] = {}
    for name, value in weights.items():
        target: Any = live.get(name)
        fits = isinstance(target, Tensor) and isinstance(value, Tensor | Stored) and _has_shape(target, value.shape)
        if fits and target.is_meta:
            later[target], weights[name] = value, target.detach()
        elif fits and is_sharded(target):
            local_part(target).detach().copy_(local_part(loaded(value, target)))
            weights[name] = target.detach()
        else:
            weights[name] = loaded(value, layouts.get(source_of(uncompiled(name))))
    module.load_state_dict(weights, strict=strict)
    deferred.add(module, later)


def _has_shape(tensor: Tensor, shape: torch.Size) -> bool:
    return not nn.parameter.is_lazy(tensor) and tensor.shape == shape


def fitted_to(module: nn.Module, saved: Mapping[str, Any], *, strict: bool) -> OrderedDict[str, Any]:
    """Return `saved` under the module's own names. A callback's network that it lacks keeps its present weights."""
    live = module.state_dict()
    names = {uncompiled(name): name for name in live}
    modules = {uncompiled(name): name for name, _ in module.named_modules(remove_duplicate=False)}
    fitted = _renamed(saved, lambda n: names.get(uncompiled(n), n), lambda n: modules.get(uncompiled(n), n))
    for name in [name for name in fitted if is_callback_owned(name) and name not in live]:
        if name.startswith("callbacks_metrics.") or not hasattr(module, "callbacks_modules"):
            del fitted[name]
    held = tuple(f"{name}." for name, child in module.named_modules() if isinstance(child, Held))
    fitted.update({n: live[n] for n in live if is_callback_owned(n) and n not in fitted and not n.startswith(held)})
    absent = sorted({name.partition(".")[0] for name in fitted} - {*dir(module)})
    if strict and absent:
        raise ValueError(
            f"The checkpoint has weights for {listing(absent)}, which this module lacks. A checkpoint holds no "
            f"code, so pass the networks again: load_from_checkpoint(path, forward=..., {absent[0]}=...)."
        )
    misfits = [
        f"{name} is {list(fitted[name].shape)} there and {list(parameter.shape)} here"
        for name, parameter in module.named_parameters()
        if name in fitted and not nn.parameter.is_lazy(parameter) and fitted[name].shape != parameter.shape
    ]
    if misfits:
        misfits += [f"{name} is missing" for name in live if name not in fitted and not is_callback_owned(name)]
        raise ValueError(f"The checkpoint is of another architecture: {', '.join(misfits)}.")
    _make_room_for_buffers(module, fitted)
    return fitted


def _make_room_for_buffers(module: nn.Module, saved: Mapping[str, Any]) -> None:
    """Give buffers their saved shapes, since forward may fill one that starts as None or resize one."""
    device = next(module.parameters(), torch.empty(0)).device
    for prefix, layer in module.named_modules():
        for key, buffer in layer._buffers.items():
            value = saved.get(f"{prefix}.{key}".removeprefix("."))
            if isinstance(value, Tensor | Stored) and (
                buffer is None or (type(buffer) is Tensor and buffer.shape != value.shape)
            ):
                layer._buffers[key] = loaded(value).to(device if buffer is None else buffer.device, copy=True)


def _renamed(
    weights: Mapping[str, Any], tensor_name: Callable[[str], str], module_name: Callable[[str], str]
) -> OrderedDict[str, Any]:
    renamed = OrderedDict((tensor_name(name), value) for name, value in weights.items())
    if (metadata := getattr(weights, "_metadata", None)) is not None:
        renamed._metadata = OrderedDict((module_name(name), value) for name, value in metadata.items())  # type: ignore[attr-defined]
    return renamed
