"""This file holds what the engine keeps in a checkpoint, under `checkpoint["fulmen"]["training"]`.

It is nested by owner. What all ranks share stands once, and what each has for itself stands in `ranks`.
"""

from collections.abc import Sequence
from typing import Any, NotRequired, TypedDict

from torch import Tensor


class LogState(TypedDict):
    """`LogState` holds each logged name's weighted sum and weight, over all ranks."""

    row: dict[str, Sequence[float]]  # Since the last row.
    epoch: dict[str, Sequence[float]]


class GuardState(TypedDict):
    """`GuardState` counts the updates that were skipped."""

    skipped: int
    not_finite: int  # Those among the skipped ones.
    in_a_row: int


class SchedulesState(TypedDict):
    """`SchedulesState` holds what all of a network's schedules have in common."""

    limits: list[float | None]  # The user's settings that the schedules' lengths followed from.
    accumulation: NotRequired[int]  # The one that they have last followed, which a hook may have set.
    plateau_checks: dict[int, int]


class UpdaterState(TypedDict):
    """`UpdaterState` holds how far the optimization of one network has come, without torch's own states."""

    optimizers: list[dict[str, Any]]  # Each one's name, settings, counters and schedule.
    schedules: SchedulesState
    guard: GuardState
    log: LogState
    loss_scale: float | None
    grad_norm: NotRequired[float | None]  # That of the latest update that was applied.
    is_summed: bool  # Whether pending gradients are the sum over ranks, and not their mean.


class CallbackState(TypedDict):
    """`CallbackState` holds the optimization of a network that a callback trains."""

    updater: UpdaterState
    optimizer: dict[str, Any]  # torch's state.


class PendingState(TypedDict):
    """`PendingState` holds the gradients that optimizers with a `frequency` are still gathering."""

    normalizer: float | None
    items: dict[str, float]
    gradients: dict[str, list[Tensor | None]] | None  # None: they are rank 0's.


class ModuleState(TypedDict):
    """`ModuleState` holds what training has changed in the module, and its state dict lacks."""

    values: dict[str, Any]  # By the attribute's full name, as `_support/values.py` describes them.
    set_at_start: list[str]  # Those numbers and texts that the hooks before training have set, and nothing since.
    objects: dict[str, Any]  # The states of attributes that have a `state_dict`.
    left_out: NotRequired[dict[str, str]]  # What has changed and no checkpoint can hold, each with a phrase.


class EpochStart(TypedDict):
    """`EpochStart` holds what this epoch's start hooks found, so that a resume can call them on the same values."""

    scalars: dict[str, Any]
    objects: dict[str, Any]


class ShownState(TypedDict):
    """`ShownState` holds the values that callbacks can see."""

    values: dict[str, Tensor]
    earlier_names: list[str]  # Of those from before this epoch.
    callback_names: list[str]
    validation_names: list[str]  # Of those that validation logs.
    unwritten: dict[str, Tensor]  # What callbacks have logged since the last row.


class SharedState(TypedDict):
    """`SharedState` holds what is the same on all ranks."""

    seed: int | None  # None: the run takes the current one.
    progress: dict[str, Any]
    first_epoch: int
    model: UpdaterState
    callbacks: dict[str, CallbackState]
    shown: ShownState
    trainer_settings: NotRequired[dict[str, dict[str, Any]]]  # Each as it was given, and as hooks have left it.
    split_tests: dict[str, int]  # By `micro_batch_size`, on how many batches the split has been tested.
    global_phases: list[str | None]  # The phases that return a GlobalLoss.
    masks: dict[str, tuple[Tensor, Tensor]]  # Each pruned parameter's, with its unmasked values.
    passes: dict[str, Any] | None  # Under `global_batch_size`: their size, and what decides how kernels round.


class RankState(TypedDict):
    """`RankState` holds what one rank has for itself."""

    data: dict[str, Any] | None  # Its loader's position.
    data_changes: dict[str, dict[str, Any]]  # What hooks have set on datasets and samplers.
    model: PendingState
    callbacks: dict[str, PendingState]
    module: ModuleState
    metrics: dict[str, Any]
    user_log: dict[str, dict[str, Any]]  # The epoch's sums of `self.log`.
    micro_batch_sizes: dict[str, int | None]  # By stage, where "auto" chooses them.
    epoch_start: EpochStart | None
    counting: dict[str | None, dict[str, Any]]  # By phase, how the items of its loss are counted.
    set_by_forward: list[str]  # The attributes that a validation must leave as it found them.
    flags: dict[str, dict[str, bool]]  # The modes and `requires_grad` that have changed, by who changed them.


class TrainingState(TypedDict):
    """`TrainingState` holds all that the engine saves."""

    shared: SharedState
    ranks: list[RankState]
