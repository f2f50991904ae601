"""This file makes the epoch values of `self.log` cover all ranks, also where the user has not asked for `sync_dist`."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torchmetrics import Metric

from fulmen._support import lightning
from fulmen._support.ranks import Ranks

_JOINS: dict[str, Any] = {"sum": sum, "max": max, "min": min}


def join_over_ranks(trainer: Trainer, ranks: Ranks) -> None:
    """Set each name's epoch value from all ranks' sums. All ranks must call this, but may have logged other names."""
    if ranks.size == 1:
        return
    everyone = ranks.exchange(lightning.unsynced_sums(trainer))
    joined = {}
    for key, any_ones in {key: own for theirs in everyone for key, own in theirs.items()}.items():
        found = [theirs[key] for theirs in everyone[:: ranks.copies] if key in theirs] or [any_ones]
        reduction, sums = any_ones["options"]["reduce_fx"], [one["value"] for one in found]
        if reduction in _JOINS:
            joined[key] = _JOINS[reduction](sums)
        elif reduction == "mean" and (weight := sum(one["weight"] for one in found)):
            joined[key] = sum(sums) / weight
        if key in joined and key not in everyone[ranks.own]:
            lightning.log_nothing(trainer, any_ones)
    lightning.set_epoch_values(trainer, joined)


def in_step(module: LightningModule, ranks: Ranks, name: str, value: object, options: dict[str, Any]) -> dict[str, Any]:
    """Return the options for a call of `self.log`, so that `sync_dist` never joins one name with another.

    A value that a step logs for the epoch needs no `sync_dist`, as `join_over_ranks` sees to it. For any other the
    ranks first compare the name.
    """
    if ranks.size == 1 or not options.get("sync_dist") or isinstance(value, Metric):
        return options
    if options.get("sync_dist_group") or options.get("rank_zero_only"):
        return options
    hook, reduction = getattr(module, lightning.CURRENT_HOOK) or "", options.get("reduce_fx", "mean")
    is_for_epoch = "epoch" not in hook and not lightning.logs_on_step(module, options.get("on_step"))
    if is_for_epoch and getattr(reduction, "__name__", reduction) in ("mean", *_JOINS):
        return {**options, "sync_dist": False}
    ranks.announce(f"logs {name!r} with sync_dist=True")
    return options
