"""This file checks that a checkpoint's optimizers fit this run's.

Lightning loads them by position and checks nothing.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from fulmen._support.names import listing, uncompiled
from fulmen.engine.optimization.optimizer import ManagedOptimizer

_KERNEL_KEYS = ("fused", "foreach", "capturable")  # They belong to this machine, not to the run.


def match_states(
    optimizers: Sequence[ManagedOptimizer], saved: Sequence[Mapping[str, Any]], states: list[Any], regroup: bool
) -> None:
    """Put torch's `states` in the order of `optimizers`, or refuse them. `saved` are fulmen's records of them."""
    by_name = {record["name"]: (record, state) for record, state in zip(saved, states, strict=True)}
    if set(by_name) != {managed.name for managed in optimizers}:
        raise _mismatch_error(
            f"it has optimizers {listing(by_name)}, and this run has {listing(s.name for s in optimizers)}"
        )
    for index, managed in enumerate(optimizers):
        record, state = by_name[managed.name]
        if record["type"] != type(managed.optimizer).__name__:
            raise _mismatch_error(
                f"its {managed.name} is {record['type']}, and this run's is {type(managed.optimizer).__name__}"
            )
        groups = managed.names_by_group()
        record = {**record, "groups": [list(map(uncompiled, names)) for names in record["groups"]]}
        if not managed.entry and len(groups) < len(record["groups"]):  # A finetuning callback will add the others.
            record = {"groups": record["groups"][: len(groups)]}
        if groups != record["groups"]:
            state = _regrouped(managed, groups, record, state, regroup)
        for mine, theirs in zip(managed.optimizer.param_groups, state["param_groups"], strict=False):
            theirs.update({key: mine[key] for key in _KERNEL_KEYS if key in mine})
        states[index] = state


def _regrouped(
    managed: ManagedOptimizer, groups: list[list[str]], record: Mapping[str, Any], state: Any, allowed: bool
) -> Any:
    """Return the saved state with this run's parameter groups. Refuse it if the parameters themselves differ."""
    saved_groups = zip(record["groups"], state["param_groups"], strict=False)
    keys = {name: key for names, group in saved_groups for name, key in zip(names, group["params"], strict=True)}
    if changed := sorted(keys.keys() ^ {name for names in groups for name in names}):
        raise _mismatch_error(f"these parameters are in {managed.name} on one side only: {listing(changed)}")
    if not allowed:
        raise _mismatch_error(
            f"{managed.name} divides its parameters into other groups, which needs resume_hparams='config'"
        )
    mine = zip(managed.optimizer.param_groups, groups, strict=True)
    return {
        **state,
        "param_groups": [{**group, "params": [keys[name] for name in names]} for group, names in mine],
    }


def _mismatch_error(difference: str) -> ValueError:
    return ValueError(
        f"The checkpoint does not fit this run: {difference}. Put the config back, or load only its weights "
        "(Module.load_from_checkpoint) and train in a new folder."
    )
