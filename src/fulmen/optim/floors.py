"""This file scales a scheduler's lowest rate for each group, as `lr_scale` and `layer_decay` scale its highest."""

from collections.abc import Sequence
from typing import Any

from torch.optim import lr_scheduler as lrs


class _ScaledFloor(lrs.LRScheduler):
    """`_ScaledFloor` gives each group its own multiple of `eta_min`, of which torch has only one for all."""

    eta_min: float
    scales: list[float]

    def get_lr(self) -> list[Any]:
        """Return the groups' rates. They are linear in the floor, so those with it and without it tell all others."""
        floor, with_floor = self.eta_min, super().get_lr()
        self.eta_min = 0.0
        try:
            without = super().get_lr()
        finally:
            self.eta_min = floor
        rates = list(with_floor)  # A group that was added later has no scale.
        for index, scale in enumerate(self.scales):
            rates[index] = without[index] + scale * (with_floor[index] - without[index])
        return rates


class CosineAnnealingLR(_ScaledFloor, lrs.CosineAnnealingLR):
    """`CosineAnnealingLR` follows torch's schedule of this name, with a floor for each group."""


class CosineAnnealingWarmRestarts(_ScaledFloor, lrs.CosineAnnealingWarmRestarts):
    """`CosineAnnealingWarmRestarts` follows torch's schedule of this name, with a floor for each group."""


_WITH_SCALES: dict[type, type] = {
    lrs.CosineAnnealingLR: CosineAnnealingLR,
    lrs.CosineAnnealingWarmRestarts: CosineAnnealingWarmRestarts,
}


def scale_floors(scheduler: Any, scales: Sequence[float]) -> None:
    """Multiply the floor of a scheduler that has just been built, and of any inside it, by each group's scale."""
    if all(scale == 1 for scale in scales):
        return
    if type(scheduler) in _WITH_SCALES and scheduler.eta_min:
        scheduler.__class__, scheduler.scales = _WITH_SCALES[type(scheduler)], list(scales)
    elif isinstance(scheduler, lrs.ReduceLROnPlateau) and scheduler.default_min_lr:  # It is None for a list of floors.
        for index, scale in enumerate(scales):
            scheduler.min_lrs[index] *= scale
    elif isinstance(scheduler, lrs.SequentialLR | lrs.ChainedScheduler):
        for inner in scheduler._schedulers:
            scale_floors(inner, scales)
