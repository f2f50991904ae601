"""What one rank wants and all must do: a checkpoint, or a stop. It travels with each update's report."""

from typing import Any, NamedTuple

from fulmen._support.ranks import Ranks
from fulmen.engine.optimization.updater import UpdateResult


class Payload(NamedTuple):
    """What a rank tells the others at each update."""

    wants_checkpoint: bool
    has_sigterm: bool
    of_the_run: Any


class Requests:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._wants_checkpoint = self._has_sigterm = False

    def note_sigterm(self) -> None:
        """Under the stock Trainer."""
        self._has_sigterm = True

    def request_checkpoint(self) -> None:
        self._wants_checkpoint = True

    def payload(self, of_the_run: object) -> Payload:
        return Payload(self._wants_checkpoint, self._has_sigterm, of_the_run)

    def take_checkpoint_request(self, heard_at: UpdateResult | None = None) -> bool:
        """Whether any rank wants one: as they said at that update, or else by a collective."""
        if heard_at and self._ranks.size > 1:
            is_wanted = any(payload.wants_checkpoint for payload in heard_at.sync_payloads)
        else:
            is_wanted = any(self._ranks.exchange(self._wants_checkpoint))
        self._wants_checkpoint &= not is_wanted
        return is_wanted
