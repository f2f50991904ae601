"""One optimizer with its settings and its counters."""

import copy
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from fulmen.optim.spec import Entry


@dataclass(eq=False)
class Slot:
    name: str
    optimizer: Optimizer
    entry: Entry | None = None  # None: the user built the optimizer.
    frequency: int = 1
    clip_value: float = 0.0
    clip_algorithm: str = "norm"
    pending_items: float = 0  # On this rank, behind the gradients that wait for the next step.
    times_due: int = 0
    steps_completed: int = 0
    last_rates: list[Any] = field(default_factory=list)  # Those that the latest update ran at.
    base_rates: list[Any] = field(init=False)  # Before any scheduler touched them.
    configured: list[dict[str, Any]] = field(init=False)  # Each group's settings, before a checkpoint's.

    def __post_init__(self) -> None:
        groups = self.optimizer.param_groups
        self.configured = [{key: copy.deepcopy(g[key]) for key in g if key != "params"} for g in groups]
        self.read_base_rates()

    def read_base_rates(self) -> None:
        rates = [group.get("initial_lr", group.get("lr")) for group in self.optimizer.param_groups]
        self.base_rates = [None if rate is None else float(rate) for rate in rates]

    @property
    def parameters(self) -> list[Tensor]:
        """Read afresh, because a callback may add a group."""
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    @property
    def clips_by_norm(self) -> bool:
        return self.clip_value > 0 and self.clip_algorithm == "norm"

    def clear(self) -> None:
        self.pending_items = 0
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def note_rates(self) -> None:
        rates = [group.get("lr") for group in self.optimizer.param_groups]
        self.last_rates = [rate.clone() if isinstance(rate, Tensor) else rate for rate in rates]  # It changes in place.

    def named_rates(self) -> dict[str, float]:
        """`lr_<optimizer>` is the first group's rate."""
        groups = zip(self.optimizer.param_groups, self.last_rates, strict=False)
        rates = {
            f"lr_{self.name}/{group.get('name', f'group{index}')}": float(rate)
            for index, (group, rate) in enumerate(groups)
            if rate is not None
        }
        first = {f"lr_{self.name}": next(iter(rates.values()))} if rates else {}
        return first | rates if len(rates) > 1 else first
