"""`RoundLoader` gives the batches of `Rollouts`: those of one round, again for each use, and then the next round's.

Its position has the round, the use, and how many of each rank's samples that use has taken. The round's samples and
the collector's state join it only in a checkpoint.
"""

import copy
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from fulmen._support import rng, values
from fulmen._support.batch import duplicate
from fulmen.data.batch_loader import BatchLoader
from fulmen.data.batching import Batching, ReadyBatch
from fulmen.data.columns import Columns
from fulmen.data.loader import LoadedBatch, Position
from fulmen.data.origins import Origins
from fulmen.data.rollouts import NEEDS_A_RUN, Rollouts, savable

_SHARE_FOR_COPIES = 0.02  # Of the run's time, for copying the collector's state in case it fails.
_SAMPLES_IN_AN_EXAMPLE = 8
_CPU = torch.device("cpu")


class Round(NamedTuple):
    """`Round` holds one round as one rank has it."""

    number: int
    samples: Any  # A sequence. On a rank that has collected none, it has two of another's, for its fillers.
    counts: list[int]  # Each rank's number of samples.

    def first(self, count: int) -> list[Any]:
        return [self.samples[row] for row in range(min(count, len(self.samples)))]


class RoundLoader(BatchLoader):
    """`RoundLoader` gives the batches of `Rollouts`, equally many on all ranks.

    One whose samples are used up gives fillers.
    """

    kind = "Rollouts"
    never_ends = True
    seeks_by_sample = False

    def __init__(self, rollouts: Rollouts, batching: Batching) -> None:
        super().__init__(rollouts, batching)
        self.rollouts = rollouts
        self.collect: Callable[[int], Round] | None = None  # The engine sets these two.
        self.device = _CPU
        self._newest: Round | None = None  # It may be one that no update has used yet.
        self._columns: Columns | None = None  # Its samples, stacked.
        self._is_collecting = False  # It stays set if the collector raises.
        self._state_before: Any = None  # The collector's before this round, if there was time to copy it.
        self._began, self._seconds_for_copies = time.monotonic(), 0.0

    @property
    def sample_count(self) -> None:
        return None

    @property
    def can_be_saved(self) -> bool:
        """Whether the collector's state between two rounds is known. One that has failed is halfway through a round."""
        return not self._is_collecting or self.rollouts.collector is None or self._state_before is not None

    def _batches_behind_at_new_size(self, position: Position) -> int:
        return position["batches"]

    def _can_stay_open(self) -> bool:
        return False

    def _open(self, epoch: int, after: Position | None, is_mid_epoch: bool, count: int | None) -> Iterator[LoadedBatch]:
        if self.collect is None:
            raise ValueError(NEEDS_A_RUN)
        if after is None:
            return self._batches(None, 0, 0)
        current = self._restored(after)
        if after.get("collector") is not None and (collector := self.rollouts.collector) is not None:
            state = values.from_saved(after["collector"], None, self.device)
            collector.load_state_dict(values.with_factories_of(collector.state_dict(), state))
        has_same_ranks = len(current.counts) == self.batching.replicas
        return self._batches(current, after["use"] if has_same_ranks else self.rollouts.reuse, after["taken"])

    def _batches(self, current: Round | None, use: int, taken: int) -> Iterator[LoadedBatch]:
        batching, size = self.batching, self.batching.batch_size
        for number in itertools.count(current.number if current else 0):
            if current is None or current.number != number:
                current, use, taken = self._next_round(number), 0, 0
            self._newest = current
            own = current.counts[batching.rank] if len(current.counts) > batching.rank else 0
            most = max(current.counts) // size * size if batching.drop_last else max(current.counts)
            is_stacked = batching.collate_fn is None and use < self.rollouts.reuse
            self._columns = Columns.of(current.samples) if is_stacked else None
            while use < self.rollouts.reuse:
                order = self._order(number, use, own)
                for start in range(taken, most, size):
                    is_last = start + size >= most
                    after = {"use": use + 1, "taken": 0} if is_last else {"use": use, "taken": start + size}
                    position = {"round": current, **after}
                    yield self._batch(current, order[start : start + size], (number, use, start), position, is_last)
                use, taken = use + 1, 0

    def _order(self, number: int, use: int, count: int) -> np.ndarray:
        batching = self.batching
        kept = count // batching.batch_size * batching.batch_size if batching.drop_last else count
        if not batching.shuffle:
            return np.arange(kept)
        return rng.permutation(count, batching.seed, number, use, batching.rank).numpy()[:kept]

    def _batch(
        self, current: Round, rows: np.ndarray, place: tuple[int, ...], position: Position, is_last: bool
    ) -> LoadedBatch:
        taken, is_filler = rows, not len(rows)
        if is_filler:  # It gets two samples, as BatchNorm refuses a single one.
            taken = np.array([0, len(current.samples) - 1][: self.batching.batch_size])
        if self._columns:
            data = self._columns.batch(taken)
        else:  # A `collate_fn` may change the samples, or hand their own tensors to forward.
            samples = [duplicate(current.samples[row]) for row in taken.tolist()]
            data = self.batching.collate(samples, (*place, self.batching.rank))
        source = f"round {current.number}" + (f" on rank {self.batching.rank}" if self.batching.replicas > 1 else "")
        origins = Origins(rows, (current.samples, rows), source)
        return LoadedBatch(data, is_filler, position, origins={None: origins}, ends_window=is_last)

    def read_alone(self, items: Any, row: int) -> Any:
        samples, rows = items
        return self.batching.collate([duplicate(samples[int(rows[row])])], (0,))

    def _next_round(self, number: int) -> Round:
        assert self.collect is not None
        self._copy_state()
        self._is_collecting = True
        found = self.collect(number)
        self._is_collecting, self._state_before = False, None
        return found

    def _copy_state(self) -> None:
        """Copy the collector's state unless that takes long, as for a large replay buffer. It changes no result."""
        now = time.monotonic()
        if self._seconds_for_copies <= _SHARE_FOR_COPIES * (now - self._began) + 0.01:
            self._state_before = copy.deepcopy(self.saved_state())
            self._seconds_for_copies += time.monotonic() - now

    def check_savable(self, number: int, samples: Any) -> None:
        """Raise now what the next save would, while the run can still be saved as it was before this round."""
        self.saved_round(Round(number, samples, []))
        if self._state_before is not None or not number:
            started = time.monotonic()
            self.saved_state()
            self._seconds_for_copies += time.monotonic() - started

    def check_round(self, number: int, counts: list[int]) -> None:
        """Refuse a round that gives no batch."""
        if not max(counts):
            raise ValueError(
                f"Rollouts: collect returned no sample in round {number}. If it filters its samples, have it go on "
                "until it has one."
            )
        if self.batching.drop_last and max(counts) < self.batching.batch_size:
            raise ValueError(
                f"Rollouts: the {max(counts)} samples of round {number} do not fill one batch of "
                f"{self.batching.batch_size}, and drop_last would drop them all. Lower batch_size, or leave it out."
            )

    # Checkpoints

    def saved_state(self) -> Any:
        if (collector := self.rollouts.collector) is None:
            return None
        fix = "For an environment, save the values that its state is made of."
        return savable(collector.state_dict(), f"{type(collector).__name__}.state_dict()", fix)

    def saved_round(self, current: Round) -> dict[str, Any]:
        samples = savable(
            current.samples, f"a sample of round {current.number}", "Use a dict, and make such objects in collate_fn."
        )
        return {"number": current.number, "samples": samples, "counts": current.counts}

    def to_save(self, position: Position | None) -> Position | None:
        """Add the round and the collector's state. A save inside a round's first window has that round already."""
        if position and not isinstance(position.get("round"), Round) and self._newest is None:
            return position  # It is a checkpoint's, and nothing has been read since.
        current = self._restored(position) if position and self.understands(position) else None
        if self._newest and (current is None or self._newest.number > current.number):
            sizes = {"kind": self.kind, "batches": 0, "global_size": self.global_size, "sample_count": None}
            current, position = self._newest, {**sizes, **(position or {}), "use": 0, "taken": 0}
        if current is None or position is None:
            return position
        state = self._state_before if self._is_collecting else self.saved_state()
        return {**position, "round": self.saved_round(current), "collector": state}

    def _restored(self, position: Position) -> Round:
        if isinstance(saved := position["round"], Round):
            return saved
        return Round(saved["number"], values.from_saved(saved["samples"], None, self.device), saved["counts"])

    def example(self, position: Position | None) -> Any:
        """Return a small batch of the round at this position, or None before the first."""
        if not (position and self.understands(position)):
            return None
        count = 1 if isinstance(self.batching.collate_fn, ReadyBatch) else _SAMPLES_IN_AN_EXAMPLE
        samples = duplicate(self._restored(position).first(min(count, self.batching.batch_size)))
        with rng.set_aside():
            return self.batching.collate(samples, (0,))
