"""This file calls the collector of `Rollouts` for one round, between two updates."""

import collections
import functools
import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch.callbacks import Timer
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor

from fulmen._support import lightning, rng
from fulmen._support.batch import duplicate
from fulmen._support.config import limit
from fulmen.data.rounds import Round, RoundLoader
from fulmen.engine.parallel.base import has_collective_layers
from fulmen.engine.training import Training

_REDUCTIONS: dict[object, Callable[[list[float]], float]] = {"sum": math.fsum, "max": max, "min": min}
_REDUCTIONS |= {torch.sum: math.fsum, torch.max: max, torch.min: min}


class _Logged(NamedTuple):
    """`_Logged` holds one call of `module.log`."""

    value: float
    weight: float | None  # Its `batch_size`.
    reduction: Callable[[list[float]], float] | None  # None stands for the mean.
    is_on_bar: bool


class Collecting:
    """`Collecting` serves one fit. All ranks collect each round together, and all raise if one does."""

    def __init__(self, training: Training, mark_start: Callable[[], None]) -> None:
        """`mark_start` makes the present moment the one that a save inside this window goes back to."""
        self._training, self._module, self._ranks = training, training.module, training.ranks
        self._mark_start = mark_start

    def serve(self, loader: object) -> None:
        """Give the loader its collector, if it is one of `Rollouts`."""
        if not isinstance(loader, RoundLoader):
            return
        trainer = self._training.trainer
        if self._ranks.size > 1 and has_collective_layers(self._module):
            raise ValueError(
                "Rollouts: under FSDP2 or with SyncBatchNorm each forward waits for all ranks, and their collectors "
                "call it unequally often. Use DDP, with plain BatchNorm if any."
            )
        has_timer = any(isinstance(one, Timer) for one in lightning.callbacks_of(trainer))
        is_endless = math.isinf(trainer.num_training_batches) and math.isinf(limit(trainer.max_steps))
        if is_endless and not has_timer and trainer.max_epochs != -1:
            raise ValueError(
                "Rollouts: the rounds never end, so neither would an epoch. Pass max_steps or max_time to the run, or "
                "steps_per_epoch to the DataModule."
            )
        loader.collect, loader.device = functools.partial(self._collect, loader), self._module.device

    def _collect(self, loader: RoundLoader, number: int) -> Round:
        self._mark_start()
        logged = collections.defaultdict[str, list[_Logged]](list)
        samples: Any = []
        failure: Exception | None = None
        try:
            samples = self._call(loader, number, logged)
        except Exception as error:  # noqa: BLE001  # The other ranks must hear of it before it is raised.
            error.add_note(f"This came from collecting round {number} of the Rollouts.")
            failure = error
        mine = (len(samples), failure and f"{type(failure).__name__}: {failure}", dict(logged))
        counts, failures, everyones = map(list, zip(*self._ranks.all_gather(mine), strict=True))
        try:
            if failure:
                raise failure
            if text := next(filter(None, failures), None):
                raise RuntimeError(f"Rollouts: rank {failures.index(text)} has failed in round {number}: {text}")
            loader.check_round(number, counts)
        except Exception:
            if all(self._ranks.exchange(loader.can_be_saved)):
                self._training.checkpointer.before_failure()
            raise
        if not min(counts):
            spare = move_data_to_device(duplicate(Round(number, samples, counts).first(2)), "cpu")
            spare = self._ranks.broadcast(spare, counts.index(max(counts)))
            samples = samples if len(samples) else spare
        self._log(everyones, counts)
        self._mark_start()
        return Round(number, samples, counts)

    def _call(self, loader: RoundLoader, number: int, logged: dict[str, list[_Logged]]) -> Any:
        training, module, rollouts = self._training, self._module, loader.rollouts
        modes = {layer: layer.training for layer in module.modules()}
        rng.seed_on(module.device, rng.derive_seed(training.seed, "round", number, training.run.data_rank))
        try:
            with (
                torch.no_grad(),
                training.runner.as_in_forward(),
                lightning.standing_in(module, log=functools.partial(_note, logged)),
            ):
                samples = rollouts.samples_in(rollouts.collect(module, number), number)
        finally:
            for layer, mode in modes.items():  # A collector may well call `eval()`, and leave it at that.
                if layer.training != mode:
                    layer.train(mode)
        loader.check_savable(number, samples)
        return samples

    def _log(self, everyones: list[dict[str, list[_Logged]]], counts: list[int]) -> None:
        """Write one row for the round. In a mean, the calls of each rank together weigh as much as its samples."""
        trainer, log = self._training.trainer, self._training.run.callback_log
        names = dict.fromkeys(name for theirs in everyones for name in theirs)
        for name in names:
            by_rank = [(theirs[name], count) for theirs, count in zip(everyones, counts, strict=True) if name in theirs]
            calls = [call for own, _ in by_rank for call in own]
            weights = [call.weight or (count or 1) / len(own) for own, count in by_rank for call in own]
            if calls[0].reduction:
                value = calls[0].reduction([call.value for call in calls])
            elif len(calls) == 1:
                value = calls[0].value
            else:
                value = sum(call.value * weight for call, weight in zip(calls, weights, strict=True)) / sum(weights)
            log.add(trainer, name, value, None)
            if calls[0].is_on_bar:
                trainer.progress_bar_metrics[name] = value
        if names:
            lightning.write_logger_step(trainer, self._training.progress.logger_step)
            log.flush(trainer)


def _note(
    logged: dict[str, list[_Logged]],
    name: str,
    value: Any,
    prog_bar: bool = False,
    *_: Any,
    reduce_fx: Any = "mean",
    batch_size: float | None = None,
    **__: Any,
) -> None:
    """Stand in for `module.log` while the collector runs."""
    if not (value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, numbers.Real | np.bool_)):
        raise ValueError(f"module.log({name!r}): in collect it takes one number, got {value!r:.80}.")
    logged[name].append(_Logged(float(value), batch_size, _REDUCTIONS.get(reduce_fx), prog_bar))
