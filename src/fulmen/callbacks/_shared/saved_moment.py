"""This file keeps a host copy of what a divergence can spoil: weights, averages, optimizer states and fp16's scale."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from fulmen._support.compare import is_same
from fulmen._support.names import uncompiled
from fulmen._support.sharding import is_sharded, local_part, sharded_like
from fulmen.engine.callback import Context

# Schedules and callbacks set these in an optimizer's groups, and they go on. The rest is state, as Prodigy's `d` is.
_SETTINGS = ("params", "param_names", "lr", "initial_lr", "momentum", "betas", "weight_decay", "train_mode")


class SavedMoment:
    """`SavedMoment` holds one such copy. Under FSDP2 each rank copies only its shards."""

    def __init__(self, state: dict[str, Any]) -> None:
        self._state = state

    @classmethod
    def of(cls, context: Context, *, with_optimizers: bool = True) -> "SavedMoment":
        optimizers = {
            name: {"groups": [_without_settings(group) for group in one.param_groups], "state": _by_place(one)}
            for name, one in (context.optimizers if with_optimizers else {}).items()
        }
        scaler = context.trainer.scaler
        live = {"weights": _tensors_of(context.module), "optimizers": optimizers}
        return cls(_copied(live) | {"scaler": scaler.state_dict() if scaler and with_optimizers else {}})

    def note_next_update(self, context: Context) -> None:
        """See which buffers stand still in the first update after this moment. A hook sets those, as it does a mask."""
        if "still" not in self._state:
            buffers = {uncompiled(name): one for name, one in context.module.named_buffers() if not is_sharded(one)}
            saved = self._state["weights"]
            moved = {name for name, one in buffers.items() if name not in saved or not is_same(one.cpu(), saved[name])}
            self._state["still"] = sorted(buffers.keys() - set().union(*context.all_gather(moved)))

    def restore_weights(self, context: Context, *, in_full: bool = False) -> None:
        """Put the saved weights back. Unless `in_full`, finite scalars and buffers that training does not move stay."""
        for name, live in _tensors_of(context.module).items():
            saved, own = self._state["weights"].get(name), local_part(live).detach()
            if saved is None or saved.shape != live.shape:
                continue
            goes_on = not isinstance(live, nn.Parameter) and (not live.ndim or name in self._state.get("still", ()))
            if in_full or not goes_on or not own.isfinite().all():
                values = local_part(sharded_like(live, saved))
                if not torch.equal(own, values.to(own.device, own.dtype)):  # A constant may be a view of one element.
                    own.data.copy_(values)

    def restore(self, context: Context) -> None:
        self.restore_weights(context)
        for name, optimizer in context.optimizers.items():
            saved = self._state["optimizers"].get(name, {"groups": [], "state": {}})
            for group, settings in zip(optimizer.param_groups, saved["groups"], strict=False):
                group.update({key: _revived(value, group.get(key), None) for key, value in settings.items()})
            for place, parameter in _places(optimizer).items():
                before = optimizer.state.pop(parameter, {})
                if place in saved["state"]:
                    own = saved["state"][place].items()
                    optimizer.state[parameter] = {key: _revived(one, before.get(key), parameter) for key, one in own}
        if (scaler := context.trainer.scaler) and self._state["scaler"]:
            scaler.load_state_dict(self._state["scaler"])

    def state_dict(self) -> dict[str, Any]:
        return self._state


def _tensors_of(module: nn.Module) -> dict[str, Tensor]:
    """Return the module's parameters and buffers, and the averages that callbacks hold, each once."""
    named = {**dict(module.named_parameters()), **dict(module.named_buffers())}
    for prefix, layer in module.named_modules():
        if isinstance(held := vars(layer).get("tensors"), dict) and prefix.startswith("callbacks_modules."):
            named |= {f"{prefix}.{name}": tensor for name, tensor in held.items()}
    return {uncompiled(name): one for name, one in named.items() if not nn.parameter.is_lazy(one)}


def _places(optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    groups = enumerate(optimizer.param_groups)
    return {f"{number}.{index}": one for number, group in groups for index, one in enumerate(group["params"])}


def _by_place(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    return {place: optimizer.state[one] for place, one in _places(optimizer).items() if one in optimizer.state}


def _without_settings(group: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value for key, value in group.items() if key not in _SETTINGS and isinstance(value, int | float | Tensor)
    }


def _copied(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, dict):
        return {key: _copied(field) for key, field in value.items()}
    return type(value)(map(_copied, value)) if type(value) in (list, tuple) else copy.deepcopy(value)


def _revived(saved: Any, live: Any, parameter: Tensor | None) -> Any:
    """Return a new copy of a saved value, on the device and with the sharding of the live one or of its parameter."""
    if is_sharded(saved):
        return saved.to(saved.device_mesh.device_type, copy=True)
    if isinstance(saved, Tensor):
        like = live if isinstance(live, Tensor) else parameter if saved.ndim and parameter is not None else saved
        return sharded_like(like, saved.to(like.device, copy=True))
    if isinstance(saved, dict):
        return {key: _revived(field, None, parameter) for key, field in saved.items()}
    if type(saved) in (list, tuple):
        return type(saved)(_revived(field, None, parameter) for field in saved)
    return copy.deepcopy(saved)
