"""Optimizers and schedules across a resume: do they fit, whose settings apply, and where the schedule stands."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch import nn

from fulmen._support import messages
from fulmen._support.names import listing, uncompiled
from fulmen.engine.assembly import set_clipping
from fulmen.engine.schedules import Schedule, Schedules, build_schedule
from fulmen.engine.slot import Slot
from fulmen.optim.settings import differences, settings_of, with_saved_timing
from fulmen.optim.warmup import Warmup, current_rates, set_rate

_KERNEL_KEYS = ("fused", "foreach", "capturable")  # They belong to this machine, not to the run.


def describe(slot: Slot, network: nn.Module, configs: Sequence[LRSchedulerConfig]) -> dict[str, Any]:
    schedule = next((c for c in configs if isinstance(c, Schedule) and c.scheduler.optimizer is slot.optimizer), None)
    return {
        "name": slot.name,
        "type": type(slot.optimizer).__name__,
        "groups": _names_by_group(slot, network),
        "settings": slot.entry and settings_of(slot.entry),
        "base_rates": slot.base_rates,
        "last_rates": slot.last_rates,
        "times_due": slot.times_due,
        "steps_completed": slot.steps_completed,
        "schedule": schedule
        and {
            "length": schedule.length,
            "last_position": schedule.last_position,
            "state": schedule.scheduler.state_dict(),
        },
    }


def _names_by_group(slot: Slot, network: nn.Module) -> list[list[str]]:
    names = {id(parameter): uncompiled(name) for name, parameter in network.named_parameters()}
    return [[names.get(id(p), "?") for p in group["params"]] for group in slot.optimizer.param_groups]


def fit_states(
    slots: Sequence[Slot],
    network: nn.Module,
    saved: Sequence[Mapping[str, Any]],
    states: list[Any],
    regroup: bool,
) -> None:
    """Arrange `states` for Lightning, which loads them by position and checks nothing; or refuse them."""
    by_name = {record["name"]: (record, state) for record, state in zip(saved, states, strict=True)}
    if set(by_name) != {slot.name for slot in slots}:
        raise _misfit(f"it has optimizers {listing(by_name)}, and this run has {listing(s.name for s in slots)}")
    for index, slot in enumerate(slots):
        record, state = by_name[slot.name]
        if record["type"] != type(slot.optimizer).__name__:
            raise _misfit(f"its {slot.name} is {record['type']}, and this run's is {type(slot.optimizer).__name__}")
        groups = _names_by_group(slot, network)
        if groups != record["groups"]:
            state = _regrouped(slot, groups, record, state, regroup)
        for mine, theirs in zip(slot.optimizer.param_groups, state["param_groups"], strict=True):
            theirs.update({key: mine[key] for key in _KERNEL_KEYS if key in mine})
        states[index] = state


def _regrouped(slot: Slot, groups: list[list[str]], record: Mapping[str, Any], state: Any, allowed: bool) -> Any:
    saved_groups = zip(record["groups"], state["param_groups"], strict=True)
    keys = {name: key for names, group in saved_groups for name, key in zip(names, group["params"], strict=True)}
    if changed := sorted(keys.keys() ^ {name for names in groups for name in names}):
        raise _misfit(f"these parameters are in {slot.name} on one side only: {listing(changed)}")
    if not allowed:
        raise _misfit(f"{slot.name} divides its parameters into other groups, which needs resume_hparams='config'")
    mine = zip(slot.optimizer.param_groups, groups, strict=True)
    return {
        **state,
        "param_groups": [{**group, "params": [keys[name] for name in names]} for group, names in mine],
    }


def _misfit(difference: str) -> ValueError:
    return ValueError(
        f"The checkpoint does not fit this run: {difference}. Put the config back, or load only its weights "
        "(Module.load_from_checkpoint) and train in a new folder."
    )


def restore_counters(slots: Sequence[Slot], saved: Mapping[str, Any], trainer: Any, from_config: bool) -> None:
    """`saved` has each optimizer's record by name."""
    changes: list[str] = []
    for slot in slots:
        record = saved[slot.name]
        slot.times_due, slot.steps_completed = record["times_due"], record["steps_completed"]
        slot.last_rates = record["last_rates"]
        if from_config or not (slot.entry and record["settings"]):
            continue
        changes += differences(record["settings"], settings_of(slot.entry), slot.entry.selector.path)
        slot.entry = with_saved_timing(slot.entry, record["settings"])
        slot.frequency, slot.base_rates = slot.entry.frequency, record["base_rates"]
        set_clipping(slot, trainer)
    if changes:
        messages.warn(
            f"optim differs from the checkpoint's, and the run goes on with the checkpoint's: {'; '.join(changes)}. "
            "To take the new settings, use fulmen.fit(..., resume_hparams='config')."
        )


def resume_schedule(
    slot: Slot,
    record: Mapping[str, Any],
    schedules: Schedules,
    *,
    length: int | None,
    position: int,
    from_config: bool,
) -> Schedule | None:
    """The slot's schedule, `position` steps in, on an optimizer whose saved state is loaded."""
    groups, saved = slot.optimizer.param_groups, record["schedule"]
    loaded = [{key: copy.deepcopy(value) for key, value in group.items() if key != "params"} for group in groups]
    if from_config:
        for group, settings in zip(groups, slot.configured, strict=False):
            parameters = group["params"]
            group.clear()
            group.update(settings, params=parameters)
    elif saved is None and record["settings"] is not None:
        return None  # A constant rate, loaded with the optimizer.
    for group, rate in zip(groups, slot.base_rates, strict=False):
        group.pop("initial_lr", None)
        if rate is not None:
            set_rate(group, rate)

    schedule = build_schedule(slot, length, schedules.module, _finished_warmup(saved, position))
    if schedule is None:
        return None
    is_unchanged = not from_config and saved is not None and (saved["length"] == length or schedule.reduce_on_plateau)
    if is_unchanged:
        for group, settings in zip(groups, loaded, strict=True):
            group.update(settings)
        schedule.scheduler.load_state_dict(saved["state"])
        schedule.last_position = saved["last_position"]
        return schedule
    # Only stepping tells where an arbitrary scheduler would stand.
    schedules.advance_quietly(schedule, position)
    if schedule.reduce_on_plateau and saved is not None:
        _carry_plateau(schedule, saved["state"], record["base_rates"][0])
    return schedule


def _finished_warmup(saved: Mapping[str, Any] | None, position: int) -> int | None:
    """A warmup given as a share would otherwise grow with a longer run, and begin again."""
    steps = saved["state"]["steps"] if saved and "after" in saved["state"] else None
    return steps if steps is not None and steps <= position else None


def _carry_plateau(schedule: Schedule, state: Mapping[str, Any], saved_base_rate: float) -> None:
    """A plateau cannot be replayed, so what it has seen and how far it has cut are carried over."""
    state, scheduler = state.get("after", state), schedule.scheduler
    plateau: Any = scheduler.after if isinstance(scheduler, Warmup) else scheduler
    if "num_bad_epochs" not in state or state["mode"] != plateau.mode:
        return
    plateau.load_state_dict(
        {
            **plateau.state_dict(),
            **{key: state[key] for key in ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")},
        }
    )
    cut = float(state["_last_lr"][0]) / saved_base_rate if saved_base_rate else 1.0
    for group, rate in zip(scheduler.optimizer.param_groups, current_rates(scheduler.optimizer), strict=True):
        set_rate(group, rate * cut)
