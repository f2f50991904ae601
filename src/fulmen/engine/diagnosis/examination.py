"""This file runs a window again, and then its samples one by one.

First each rank runs its own batches, as often as it did in training. Then all ranks run the same samples, which their
owner sends them. So a forward that communicates finds all ranks there.
"""

import contextlib
import dataclasses
import math
import pickle
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor

from fulmen._support.batch import duplicate, join, size_of
from fulmen._support.names import uncompiled
from fulmen.checkpoint.weights import is_callback_owned
from fulmen.data.origins import Name
from fulmen.engine.batch import Batch, Pass
from fulmen.engine.counting import trial
from fulmen.engine.diagnosis.probe import Outcome, Probe, probing
from fulmen.engine.diagnosis.samples import Sample, samples_of
from fulmen.engine.diagnosis.tracing import Spot, nonfinite_in, tensors_in
from fulmen.engine.logging import means
from fulmen.engine.logging.means import Term
from fulmen.engine.training import Training


class Score(NamedTuple):
    """`Score` holds what one sample has given."""

    name: Name
    loss: float
    grad_norm: float
    has_failed: bool  # Its loss or gradient is not finite, or forward raises on it.
    is_suspect: bool  # In its batch, it had the first values that were not finite.
    is_alone: bool = True  # Otherwise it could not be run alone, and has its batch's values.


@dataclasses.dataclass
class Findings:
    """`Findings` holds all that an examination has seen. It is the same on all ranks."""

    losses: dict[Any, list[Term]]  # Those of the whole window.
    worst: Outcome  # That of the pass that fared worst.
    squares: dict[str, float]  # The squared norm of each layer's gradient.
    bad_state: dict[str, list[str]]  # The tensors that were not finite before, under what they belong to.
    has_bad_input: bool = False  # Whether the worst pass fails only because of values in its data.
    overflowing_scale: float | None = None  # fp16's loss scale, if the worst pass fails only because of that.
    scores: list[Score] = dataclasses.field(default_factory=list)
    is_complete: bool = True  # Whether every sample has a score.


class _Parcel(NamedTuple):
    """`_Parcel` holds a pass as its owner sends it to the other ranks."""

    data: Any
    seed: int
    batch_index: int
    samples: list[Sample]


def examine(training: Training, batches: Sequence[Batch], seconds: float) -> Findings:
    """Examine a window's batches, on weights that it has not changed. All ranks must call this, with equally many.

    After `seconds` by rank 0's clock, no further sample is begun.
    """
    ranks, deadline, bad_state = training.ranks, time.monotonic() + seconds, _bad_state(training)
    own = [(batch, one) for batch in batches for one in batch.passes]
    with probing(training) as probe:
        mine = [probe.run(one, batch.index, is_traced=True) for batch, one in own]
        ratings = [
            (_badness(outcome, one), number, outcome)
            for number, ((_, one), outcome) in enumerate(zip(own, mine, strict=True))
            if not one.is_filler
        ]
        everyones = ranks.all_gather((ratings, probe.squares_by_layer(), bad_state))
        # Ranks that have the same samples, as under tensor parallelism, count once.
        passes = [(*rating, rank) for rank in range(0, ranks.size, ranks.copies) for rating in everyones[rank][0]]
        passes.sort(key=lambda one: one[0], reverse=True)
        squares = Counter[str]()
        for _, theirs, their_state in everyones:
            squares.update(theirs)
            bad_state = {kind: sorted({*names, *their_state[kind]}) for kind, names in bad_state.items()}
        losses = means.joined(outcome.losses for _, _, outcome, _ in passes)  # type: ignore[misc]
        findings = Findings(losses, passes[0][2] if passes else Outcome(), dict(squares), bad_state)
        together = _Together(training, probe, deadline)
        for place, (_, number, outcome, rank) in enumerate(passes):
            if together.is_late:
                break
            if not (parcel := together.fetch(rank, lambda number=number: own[number])):  # type: ignore[misc]
                findings.is_complete = False
                continue
            if not place and outcome.has_failed:
                findings.has_bad_input, findings.worst = together.without_bad_input(parcel, outcome)
                findings.overflowing_scale = together.without_loss_scale(parcel, outcome)
            findings.scores += together.score(parcel, outcome)
        findings.is_complete &= not together.is_late
    return findings


def look_at_data(training: Training, batches: Sequence[Batch]) -> list[Name]:
    """Name the samples that have values which are not finite, without running any. All ranks must call this."""
    passes = [(batch, one) for batch in batches for one in batch.passes if not one.is_filler and nonfinite_in(one.data)]
    mine = [name for batch, one in passes for name, data, _ in samples_of(training, batch, one) if nonfinite_in(data)]
    return [name for theirs in training.ranks.all_gather(mine) for name in theirs]


class _Badness(NamedTuple):
    """`_Badness` sorts highest for the pass in which the trouble began. Layers may spread it to other ranks' passes."""

    has_failed: bool
    has_bad_input: bool
    began_in_some_rows: bool
    has_bad_loss: bool
    was_traced: bool
    loss: float


def _badness(outcome: Outcome, one: Pass) -> _Badness:
    spot = outcome.in_forward or outcome.in_backward
    has_own_rows = bool(spot and 0 < len(spot.rows) < one.size)
    has_bad_input = outcome.has_failed and bool(nonfinite_in(one.data))
    loss = outcome.loss if math.isfinite(outcome.loss) else -math.inf
    return _Badness(outcome.has_failed, has_bad_input, has_own_rows, outcome.has_bad_loss, bool(spot), loss)


def _bad_state(training: Training) -> dict[str, list[str]]:
    """Name the weights and the optimizer states that have NaN or +inf. A mask or a forbidden transition has -inf."""
    named = [*training.module.named_parameters(), *training.module.named_buffers()]
    weights = {uncompiled(name): one for name, one in named if not is_callback_owned(name)}
    states = {one: own for managed in training.optimizers for one, own in managed.optimizer.state.items()}
    return {
        "weights": [name for name, one in weights.items() if _is_spoilt(one)],
        "optimizer": [name for name, one in weights.items() if nonfinite_in(states.get(one))],
    }


def _is_spoilt(tensor: Tensor) -> bool:
    if isinstance(tensor, torch.nn.Parameter):
        return not torch.nn.parameter.is_lazy(tensor) and bool(nonfinite_in(tensor, may_be_mask=True))
    return bool(nonfinite_in(tensor)) and bool(tensor.isnan().any())  # An observer's range begins at infinity.


class _Together:
    """`_Together` runs the same data on all ranks. Rank 0's results hold for all, so all take the same path."""

    def __init__(self, training: Training, probe: Probe, deadline: float) -> None:
        self._training, self._ranks, self._probe, self._deadline = training, training.ranks, probe, deadline
        self.is_late = False

    def fetch(self, rank: int, find: Callable[[], tuple[Batch, Pass]]) -> _Parcel | None:
        """Return one of that rank's passes, or None if it cannot be sent. Only that rank calls `find`."""
        parcel, message = None, None
        if rank == self._ranks.own:
            batch, one = find()
            with contextlib.suppress(Exception):
                data = one.data if one.kept is None else one.kept
                parcel = _Parcel(data, one.seed, batch.index, samples_of(self._training, batch, one))
                if self._ranks.size > 1:  # A slice would take all of its tensor along.
                    message = pickle.dumps(move_data_to_device(duplicate(parcel), "cpu"))
        if self._ranks.size == 1:
            return parcel
        message = self._ranks.broadcast(message, rank)
        return move_data_to_device(pickle.loads(message), self._training.module.device) if message else None

    def _run(self, parcel: _Parcel, data: Any, *, is_traced: bool = False) -> Outcome:
        self._probe.rewind()
        mine = self._probe.run(Pass(0, data, parcel.seed), parcel.batch_index, is_traced=is_traced)
        everyones = self._ranks.exchange((mine, time.monotonic() > self._deadline))
        outcome, self.is_late = everyones[0]
        if self._probe.is_sharded:
            outcome.grad_norm = math.hypot(*(theirs.grad_norm for theirs, _ in everyones))
        return outcome

    def without_bad_input(self, parcel: _Parcel, outcome: Outcome) -> tuple[bool, Outcome]:
        """Say whether a pass is sound once its data is finite. A NaN may well stand for a label that is masked."""
        if not nonfinite_in(parcel.data):
            return False, outcome
        mended = duplicate(parcel.data)
        for tensor in tensors_in(mended):
            if tensor.is_floating_point():
                tensor.detach().nan_to_num_(0, 0, 0)
        again = self._run(parcel, mended, is_traced=True)
        if not again.has_failed:
            return True, outcome
        first, then = outcome.in_forward, again.in_forward
        if first and then and first.layer is None and first.rows != then.rows:
            return True, outcome  # The zeros have made a fault of their own.
        return False, again

    def without_loss_scale(self, parcel: _Parcel, outcome: Outcome) -> float | None:
        """Return fp16's loss scale if a pass is sound without it. The samples then run without it too."""
        scale, self._probe.loss_scale = self._probe.loss_scale, 1
        if scale > 1 and not outcome.has_bad_loss and not self._run(parcel, parcel.data).has_failed:
            return scale
        self._probe.loss_scale = scale
        return None

    def score(self, parcel: _Parcel, whole: Outcome) -> list[Score]:
        """Run each sample alone, without dropout or a batch's statistics. If that tells nothing, run it in pairs."""
        samples, outcomes = parcel.samples, list[Outcome]()
        if len(samples) > 1 and all(sample.data is not None for sample in samples):
            flags = self._training.flags.read()
            trial.calm(self._training.module, all_layers=False)
            if not whole.is_global:
                outcomes = self._each(parcel, [sample.data for sample in samples])
            if len(samples) > 2 and not self.is_late and all(one.has_failed for one in outcomes):
                outcomes = self._in_pairs(parcel)
            self._training.flags.set(flags)
        spot: Spot | None = whole.in_forward or whole.in_backward
        are_rows = len(samples) == size_of(parcel.data) and all(sample.is_row for sample in samples)
        suspects = spot.rows if spot and are_rows and len(spot.rows) < len(samples) else []
        fail_for_being_alone = all(one.has_failed and (one.error or not whole.has_failed) for one in outcomes)
        if fail_for_being_alone:
            is_alone = len(samples) == 1
            return [
                Score(name, whole.loss, whole.grad_norm, whole.has_failed and is_alone, row in suspects, is_alone)
                for row, (name, *_) in enumerate(samples)
            ]
        return [
            Score(sample.name, one.loss, one.grad_norm, one.has_failed, row in suspects)
            for row, (sample, one) in enumerate(zip(samples, outcomes, strict=False))
        ]

    def _each(self, parcel: _Parcel, batches: list[Any]) -> list[Outcome]:
        outcomes = []
        for data in batches:
            if self.is_late:
                break
            outcomes.append(self._run(parcel, data))
        return outcomes

    def _in_pairs(self, parcel: _Parcel) -> list[Outcome]:
        """Run each sample with each of its neighbours, and give it the better outcome. Only a bad one spoils both."""
        alone = [sample.data for sample in parcel.samples]
        try:
            pairs = [join(pair, [1, 1], [1, 1]) for pair in zip(alone, [*alone[1:], alone[0]], strict=True)]
        except (ValueError, RuntimeError, TypeError):
            return []
        outcomes = self._each(parcel, pairs)
        return [
            min(outcomes[row - 1], own, key=lambda one: (one.has_failed, one.loss)) for row, own in enumerate(outcomes)
        ]
