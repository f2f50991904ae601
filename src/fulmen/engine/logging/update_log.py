"""This file keeps each update's loss and gradient norm for the journal, without a wait for the device of its own."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fulmen._support.ranks import Ranks
from fulmen.engine.journal import Journal
from fulmen.engine.logging import means
from fulmen.engine.logging.means import Term, Terms
from fulmen.engine.optimization.update import Moment, Update
from fulmen.run_folder.updates import UpdateRow


class _Waiting(NamedTuple):
    """`_Waiting` holds an update whose values may still be on the device, and whose losses may be only this rank's."""

    moment: Moment
    losses: dict[Any, list[Term]]
    norms: list[tuple[float | Tensor, float | Tensor]]  # Each with its divisor.
    is_skipped: bool


class UpdateLog:
    """`UpdateLog` passes updates on to the journal: at once if they have waited for the device, or else later."""

    def __init__(self, ranks: Ranks, journal: Journal) -> None:
        self._ranks, self._journal = ranks, journal
        self._waiting: list[_Waiting] = []
        self.grad_norm: float | None = None  # That of the latest update that was applied and has been read.

    def wants(self, moment: Moment) -> bool:
        """Say whether anyone will see the values of this moment's update."""
        return self._journal.keeps_updates or moment.is_logging_step or moment.ends_epoch

    def add(self, update: Update, moment: Moment, *, is_read: bool) -> None:
        """Log one update.

        `is_read` says that the update has all ranks' losses, on the host. It must be alike on all ranks.
        """
        norms, is_skipped = update._norms.values(), update.status != "applied"
        if is_read and not self._waiting:
            self._journal.add_updates([self._row(moment, update._losses, norms, is_skipped)])
        elif self.wants(moment):
            losses = {name: list(terms) for name, terms in update._losses.items()}
            self._waiting.append(_Waiting(moment, losses, list(norms), is_skipped))

    def read(self, also: Iterable[Terms] = ()) -> None:
        """Pass on the updates that are waiting. The terms in `also` share the one wait. All ranks must call this."""
        if not self._waiting:
            return
        waiting, self._waiting = self._waiting, []
        norms = [{"": [Term(*pair) for pair in one.norms]} for one in waiting]
        means.fetch([*(one.losses for one in waiting), *norms, *also])
        by_update = zip(*self._ranks.all_gather([one.losses for one in waiting]), strict=True)
        rows = [
            self._row(one.moment, means.joined(by_rank), own[""], one.is_skipped)
            for one, by_rank, own in zip(waiting, by_update, norms, strict=True)
        ]
        self._journal.add_updates(rows)

    def _row(
        self, moment: Moment, losses: Mapping[Any, Sequence[Term]], norms: Iterable[tuple[Any, Any]], is_skipped: bool
    ) -> UpdateRow:
        sizes = [float(norm) / float(divisor) for norm, divisor in norms]
        row = UpdateRow(moment.step, moment.number, total_loss(losses), math.hypot(*sizes), is_skipped)
        if sizes and not is_skipped:
            self.grad_norm = row.grad_norm
        return row


def has_bad_loss(losses: Mapping[Any, Sequence[Term]]) -> bool:
    """Say whether any term that counts is not finite."""
    return any(weight and not math.isfinite(value) for terms in losses.values() for value, weight in terms)


def total_loss(losses: Mapping[Any, Sequence[Term]]) -> float:
    """Return the sum of each loss's mean, or NaN if there is no loss."""
    found = [total.mean for total in map(means.total_of, losses.values()) if total.weight]
    return sum(sorted(found)) if found else math.nan
