"""This file has layer-wise adaptive rate scaling (You, Gitman and Ginsburg, 2017)."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, ParamsT


class LARS(Optimizer):
    """LARS is SGD whose step for each tensor is scaled by `eta * |w| / (|g| + weight_decay * |w| + eps)`.

    Args:
        params, lr, momentum, weight_decay, nesterov: As for `torch.optim.SGD`.
        eta, eps: See above. The ratio is 1 where either norm is 0.
        adapt: False turns the scaling off, for all groups or for one.

    Example:
        optim = {"type": "LARS", "lr": 0.3, "weight_decay": 1e-6, "exclude_bias_norm": True}
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1.0,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        eta: float = 1e-3,
        eps: float = 1e-8,
        nesterov: bool = False,
        adapt: bool = True,
    ) -> None:
        numbers = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "eta": eta, "eps": eps}
        for name, value in numbers.items():
            if value < 0:
                raise ValueError(f"{name} must not be negative, got {value}.")
        if nesterov and momentum == 0:
            raise ValueError("nesterov needs a momentum above 0.")
        super().__init__(params, {**numbers, "nesterov": nesterov, "adapt": adapt})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    weight.add_(self._direction(weight, weight.grad, group), alpha=-group["lr"])
        return loss

    def _direction(self, weight: torch.Tensor, gradient: torch.Tensor, group: dict[str, Any]) -> torch.Tensor:
        direction = gradient.add(weight, alpha=group["weight_decay"])
        if group["adapt"]:
            weight_norm, gradient_norm = torch.linalg.vector_norm(weight), torch.linalg.vector_norm(gradient)
            ratio = group["eta"] * weight_norm / (gradient_norm + group["weight_decay"] * weight_norm + group["eps"])
            direction.mul_(torch.where((weight_norm > 0) & (gradient_norm > 0), ratio, 1.0))
        if group["momentum"] == 0:
            return direction
        state = self.state[weight]
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(weight)
        velocity = state["momentum_buffer"].mul_(group["momentum"]).add_(direction)
        return direction.add_(velocity, alpha=group["momentum"]) if group["nesterov"] else velocity
