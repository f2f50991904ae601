"""Makes the epoch values of `self.log` cover all ranks, also where the user has not asked for `sync_dist`."""

from lightning.pytorch import Trainer

from fulmen._support import lightning
from fulmen._support.ranks import Ranks

_JOINS = {"sum": sum, "max": max, "min": min}


def join_over_ranks(trainer: Trainer, ranks: Ranks) -> None:
    """Set each name's epoch value from all ranks' sums. All ranks must call this, but may have logged other names."""
    if ranks.size == 1:
        return
    everyone = ranks.exchange(lightning.unsynced_sums(trainer))
    joined = {}
    for key, (reduction, _, _) in everyone[ranks.own].items():
        _, sums, weights = zip(*(theirs[key] for theirs in everyone[:: ranks.copies] if key in theirs), strict=True)
        if reduction in _JOINS:
            joined[key] = _JOINS[reduction](sums)  # type: ignore[operator]
        elif reduction == "mean" and sum(weights):
            joined[key] = sum(sums) / sum(weights)
    lightning.set_epoch_values(trainer, joined)
