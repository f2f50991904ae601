"""This file holds what the loop asks between two updates: whether to save, and whether to leave."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.exceptions import SIGTERMException

from fulmen._support import lightning, messages
from fulmen._support.ranks import Ranks


class RankStatus(NamedTuple):
    """`RankStatus` holds what a rank tells the others at each update, so that all decide alike."""

    wants_checkpoint: bool
    stop_signal: int  # 0 if none has come.
    seconds_since_save: float
    seconds_since_validation: float
    is_time_up: bool  # By `max_time`.


class Checkpointer(Protocol):
    """`Checkpointer` decides when to save and when to leave.

    The loop calls it on all ranks, after every hook of that moment.
    """

    @property
    def stop_signal(self) -> int: ...

    @property
    def seconds_since_save(self) -> float: ...

    def after_update(self, statuses: Sequence[RankStatus]) -> None: ...

    def after_validation(self) -> None: ...

    def after_epoch(self) -> None: ...

    def before_failure(self) -> None:
        """Called when all ranks are about to raise, and the run's state is still whole."""


class Requests:
    """`Requests` holds callbacks' requests for a checkpoint. One rank's request holds for all."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self.wants_checkpoint = False

    def take(self, statuses: Sequence[RankStatus] = ()) -> bool:
        """Say whether any rank wants one. Without an update's `statuses`, all ranks must call this."""
        if statuses and self._ranks.size > 1:
            is_wanted = any(status.wants_checkpoint for status in statuses)
        else:
            is_wanted = any(self._ranks.exchange(self.wants_checkpoint))
        self.wants_checkpoint &= not is_wanted
        return is_wanted


class StockCheckpointer:
    """`StockCheckpointer` serves the stock Trainer: it saves only when a callback asks, and raises after a SIGTERM."""

    seconds_since_save = 0.0

    def __init__(self, module: LightningModule, requests: Requests) -> None:
        self._module, self._requests = module, requests
        self._has_sigterm = False  # On this rank.
        self._must_leave = False  # On all ranks.

    def note_sigterm(self) -> None:
        self._has_sigterm = True

    @property
    def stop_signal(self) -> int:
        return self._has_sigterm or self._module.trainer.received_sigterm

    def after_update(self, statuses: Sequence[RankStatus]) -> None:
        trainer = self._module.trainer
        self._save_if_requested(statuses)
        self._must_leave |= any(status.stop_signal for status in statuses)
        if not (trainer.is_last_batch or trainer.global_step == trainer.max_steps):  # Else the epoch ends first.
            self._leave_if_told()

    def after_validation(self) -> None:
        self._save_if_requested()

    def after_epoch(self) -> None:
        self._save_if_requested()
        self._leave_if_told()

    def before_failure(self) -> None:
        """Do nothing, as nobody has asked for a checkpoint."""

    def _leave_if_told(self) -> None:
        if self._must_leave or self._module.trainer.received_sigterm:
            lightning.pass_on_sigterm(self._module.trainer)
            raise SIGTERMException

    def _save_if_requested(self, statuses: Sequence[RankStatus] = ()) -> None:
        if self._requests.take(statuses):
            trainer = self._module.trainer
            folder = getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.default_root_dir
            trainer.save_checkpoint(path := Path(folder, "requested.ckpt"), weights_only=False)
            messages.info(f"A callback asked for a checkpoint at step {trainer.global_step}: {path}")
