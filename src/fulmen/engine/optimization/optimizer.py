"""This file holds what the engine keeps beside each torch optimizer."""

import copy
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from fulmen._support.names import uncompiled
from fulmen._support.sharding import sharded_like
from fulmen.engine.trainer_settings import clip_algorithm_of
from fulmen.optim.optimizers import learnt_keys, needs_closure, parameters_of
from fulmen.optim.settings import differences, settings_of, with_saved_timing
from fulmen.optim.spec import Entry


class ManagedOptimizer:
    """`ManagedOptimizer` holds a torch optimizer with its name, its entry of `optim`, and its schedules' counts."""

    def __init__(self, name: str, optimizer: Optimizer, network: nn.Module, entry: Entry | None = None) -> None:
        """`network` gives its parameters their names. `entry` is None if the user built the optimizer."""
        self.name = name
        self.optimizer = optimizer
        self.network = network
        self.entry = entry
        self.configured = self.group_settings()  # As built, before a checkpoint's are loaded.
        self.starts_without_state = not optimizer.state
        self.takes_closure = needs_closure(optimizer) if entry is None or entry.closure is None else entry.closure
        # A wrapper, as for sharpness-aware minimization, often leaves the inner optimizer's state out of its own.
        self._inner = {
            key: inner
            for key, inner in vars(optimizer).items()
            if isinstance(inner, Optimizer) and type(optimizer).state_dict is Optimizer.state_dict
            if inner.state is not optimizer.state
        }
        self._shares_groups = {
            key for key, inner in self._inner.items() if inner.param_groups is optimizer.param_groups
        }
        self._names = {parameter: uncompiled(name) for name, parameter in network.named_parameters()}
        self.reset()

    def replace(self, optimizer: Optimizer) -> None:
        """Manage another optimizer from now on, with the same counts."""
        counts = {name: getattr(self, name) for name in ("times_due", "steps_completed", "times_idle", "last_lrs")}
        vars(self).update(vars(ManagedOptimizer(self.name, optimizer, self.network)), **counts)

    def reset(self) -> None:
        self.times_due = self.steps_completed = 0
        self.times_idle = 0  # Due in an update that was applied, and without a gradient.
        self.last_lrs: list[float | Tensor | None] = []  # Those that the latest update ran at.
        self.base_lrs: list[float | None] = []  # Before any scheduler touched them.
        self.read_base_lrs(self.configured)

    def read_base_lrs(self, groups: list[dict[str, Any]]) -> None:
        lrs = [group.get("initial_lr", group.get("lr")) for group in groups]
        self.base_lrs = [None if lr is None else float(lr) for lr in lrs]

    @property
    def frequency(self) -> int:
        return self.entry.frequency if self.entry else 1

    @property
    def parameters(self) -> list[Tensor]:
        """The optimizer's parameters. They are listed anew each time, because a callback may add a group."""
        return parameters_of(self.optimizer)

    def group_settings(self) -> list[dict[str, Any]]:
        """Return a copy of each parameter group without its parameters."""
        return [{key: copy.deepcopy(g[key]) for key in g if key != "params"} for g in self.optimizer.param_groups]

    def take_configured_settings(self) -> None:
        """Put the settings that the groups were built with in place of loaded ones. What they have learnt stays."""
        for group, settings in zip(self.optimizer.param_groups, self.configured, strict=False):
            learnt = learnt_keys(self.optimizer, settings, group)
            kept = {key: value for key, value in group.items() if key == "params" or key in learnt}
            group.clear()
            group.update(copy.deepcopy(settings), **kept)

    def clipping(self, trainer: Trainer) -> tuple[float, str]:
        """Return the clipping limit (0 for none) and algorithm: the entry's, or else the Trainer's."""
        value = self.entry.gradient_clip_val if self.entry else None
        algorithm = self.entry.gradient_clip_algorithm if self.entry else None
        default = clip_algorithm_of(trainer)
        return (trainer.gradient_clip_val or 0.0) if value is None else value, algorithm or default

    def mend_loaded_state(self, saved: Mapping[str, Any]) -> None:
        """Undo two things that loading has done to the optimizer's state, which torch has saved as `saved`.

        torch casts it to each parameter's type, which rounds a 32-bit copy of a 16-bit weight. And Lightning moves all
        of it to the device, also that of parameters on the CPU.
        """
        keys = [key for group in saved["param_groups"] for key in group["params"]]
        for parameter, key in zip(self.parameters, keys, strict=False):
            state, saved_state = self.optimizer.state.get(parameter), saved["state"].get(key)
            if not (isinstance(state, dict) and isinstance(saved_state, dict)):
                continue
            for name, value in saved_state.items():
                if isinstance(value, Tensor) and isinstance(live := state.get(name), Tensor) and _is_wider(value, live):
                    state[name] = sharded_like(live, value).to(live.device, copy=True)
        for parameter, state in self.optimizer.state.items():
            if isinstance(parameter, Tensor) and parameter.is_cpu and isinstance(state, dict):
                state.update({key: value.cpu() for key, value in state.items() if isinstance(value, Tensor)})

    def count_due(self) -> None:
        """Count that the optimizer is due, and note its present learning rates for the log."""
        self.times_due += 1
        self.last_lrs = [  # A tensor changes in place.
            lr.clone() if isinstance(lr := group.get("lr"), Tensor) else lr for group in self.optimizer.param_groups
        ]

    def named_lrs(self) -> dict[str, float]:
        """Return the latest update's learning rates by their logged names. `lr_<optimizer>` is the first group's."""
        groups = zip(self.optimizer.param_groups, self.last_lrs, strict=False)
        lrs = {
            f"lr_{self.name}/{group.get('name', f'group{index}')}": float(lr)
            for index, (group, lr) in enumerate(groups)
            if lr is not None
        }
        first = {f"lr_{self.name}": next(iter(lrs.values()))} if lrs else {}
        return first | lrs if len(lrs) > 1 else first

    def names_by_group(self) -> list[list[str]]:
        """Name its parameters as they were first seen. A hook may since have renamed or replaced them."""
        self._names = {parameter: uncompiled(name) for name, parameter in self.network.named_parameters()} | self._names
        return [[self._names.get(p, "?") for p in group["params"]] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        """Return what a resume needs beside torch's own state of the optimizer."""
        state: dict[str, Any] = {
            "name": self.name,
            "type": type(self.optimizer).__name__,
            "groups": self.names_by_group(),
            "settings": self.entry and settings_of(self.entry),
            "base_rates": self.base_lrs,
            "last_rates": self.last_lrs,
            "times_due": self.times_due,
            "steps_completed": self.steps_completed,
            "times_idle": self.times_idle,
        }
        if self._inner:
            state["inner"] = {key: inner.state_dict() for key, inner in self._inner.items()}
        return state

    def load_state_dict(self, state: Mapping[str, Any], keep_config: bool) -> list[str]:
        """Restore the counters, and the saved settings unless `keep_config`. Return the settings that differed."""
        self.times_due, self.steps_completed = state["times_due"], state["steps_completed"]
        self.last_lrs, self.times_idle = state["last_rates"], state["times_idle"]
        for key, inner in self._inner.items():
            if key in state.get("inner", {}):
                inner.load_state_dict(state["inner"][key])
            if key in self._shares_groups:  # Loading has given each its own.
                inner.param_groups = self.optimizer.param_groups
        if keep_config or not (self.entry and state["settings"]):
            return []
        changes = list(differences(state["settings"], settings_of(self.entry), self.entry.selector.path))
        self.entry, self.base_lrs = with_saved_timing(self.entry, state["settings"]), state["base_rates"]
        return changes


def _is_wider(saved: Tensor, loaded: Tensor) -> bool:
    """Say whether a cast has lost something. State that training has in 32 bits may be loaded into 64."""
    is_narrowed = saved.element_size() > loaded.element_size() or not saved.is_floating_point()
    return saved.dtype != loaded.dtype and is_narrowed
