"""This file keeps what callbacks own in the module's state dict, so that it travels with the weights it belongs to."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

AVERAGE_OF = "average_of_"  # A `Held` under such a name has stand-ins for weights, keyed by their names with "/".


def source_of(key: str) -> str:
    """Return the name of the weight that a state dict's key holds an average of, or else the key itself."""
    is_average = key.startswith("callbacks_modules.") and AVERAGE_OF in key
    return key.rpartition(".")[2].replace("/", ".") if is_average else key


class Held(nn.Module):
    """`Held` holds tensors of any number and shape.

    As buffers, DDP would send them each step and `.half()` round them.
    """

    def __init__(self) -> None:
        super().__init__()
        self.tensors: dict[str, Tensor] = {}

    def __getattr__(self, name: str) -> Any:
        """Offer the tensors as attributes, which is how torch's distributed state dict looks keys up."""
        tensors = vars(self).get("tensors", {})
        return tensors[name] if name in tensors else super().__getattr__(name)

    def _apply(self, change: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        for name, tensor in self.tensors.items():
            self.tensors[name] = tensor.to(change(torch.empty(0, device=tensor.device)).device)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: tensor for name, tensor in self.tensors.items()})

    def _load_from_state_dict(self, saved: Mapping[str, Any], prefix: str, *_: Any) -> None:
        self.tensors = {name.removeprefix(prefix): saved[name].clone() for name in saved if name.startswith(prefix)}


class CallbackModules(nn.ModuleDict):
    """`CallbackModules` holds the callbacks' networks.

    Weights that are loaded before their callback has joined a run wait here.
    """

    def __init__(self) -> None:
        super().__init__()
        self.unclaimed: dict[str, dict[str, Tensor]] = {}

    def claim(self, name: str, owned: nn.Module) -> None:
        if name in self.unclaimed:
            owned.load_state_dict(self.unclaimed.pop(name))
        self[name] = owned

    def held(self, name: str) -> Held:
        if name not in self:
            self.claim(name, Held())
        found = self[name]
        assert isinstance(found, Held)
        return found

    def _load_from_state_dict(self, saved: dict[str, Any], prefix: str, *args: Any) -> None:
        self.unclaimed = {}
        for key in [key for key in saved if key.startswith(prefix)]:
            name, _, rest = key.removeprefix(prefix).partition(".")
            if name not in self:
                self.unclaimed.setdefault(name, {})[rest] = saved.pop(key)
        super()._load_from_state_dict(saved, prefix, *args)
