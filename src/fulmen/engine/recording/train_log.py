"""What training records: means since the last row, means of the epoch, metrics and rates."""

import math
from collections.abc import Callable, Collection, Iterable
from typing import Any

from lightning.pytorch import Trainer

from fulmen._support import lightning
from fulmen._support.ranks import Ranks
from fulmen.engine.recording.means import Means, Totals, means_of
from fulmen.engine.recording.metrics import StageMetrics
from fulmen.engine.recording.publish import publish


class TrainLog:
    def __init__(
        self, trainer: Trainer, ranks: Ranks, taken: Collection[str], gauges: Callable[[], dict[str, float]]
    ) -> None:
        """`taken` are the names that `self.log` uses. `gauges` gives the current rates and the like."""
        self.trainer: Any = trainer
        self.ranks = ranks
        self.taken = taken
        self.gauges = gauges
        self.update = Means()  # Since the last update.
        self.row = Means()  # Since the last row.
        self.epoch = Means()

    def loss_is_finite(self, loss_names: Iterable[str]) -> bool:
        """Since the last update. The sums must have been fetched."""
        totals = self.update.totals
        return all(math.isfinite(totals[name][0]) for name in loss_names if name in totals)

    def close_update(self, *, keep: bool) -> None:
        """Without `keep` the update's values are left out, so that one NaN does not spoil an epoch's mean."""
        totals: Totals = self.update.totals if keep else dict.fromkeys(self.update.totals, (0.0, 0))
        self.row.merge(totals)
        self.epoch.merge(totals)
        self.update.totals = {}

    def row_is_due(self) -> bool:
        """Asked during an update, before `global_step` rises."""
        every = self.trainer.log_every_n_steps
        return every > 0 and (self.trainer.global_step + 1) % every == 0

    def write_row(self, per_rank: Iterable[Totals]) -> None:
        self.row = Means()
        lightning.send_to_loggers(self.trainer, publish(self.trainer, means_of(per_rank) | self.gauges(), self.taken))

    def show_epoch_so_far(self, metrics: StageMetrics | None = None) -> None:
        """For a callback that monitors a training value between rows."""
        mine = (self.epoch.on_host(), metrics.updated() if metrics else set())
        epochs, updated = zip(*self.ranks.exchange(mine), strict=True)
        scalars = metrics.scalars(set().union(*updated), "train") if metrics else {}
        publish(self.trainer, means_of(epochs) | scalars, self.taken)

    def end_epoch(self, metrics: StageMetrics | None) -> None:
        """Callbacks get the epoch's means. Loggers get them as `<name>_epoch`, to keep their curves whole."""
        mine = (self.row.on_host(), self.epoch.on_host(), metrics.updated() if metrics else set())
        rows, epochs, updated = zip(*self.ranks.exchange(mine), strict=True)
        row, epoch = means_of(rows), means_of(epochs)
        values = row | self.gauges() if row else {}
        values |= {f"{name}_epoch": mean for name, mean in epoch.items() if name not in self.taken}
        values |= metrics.scalars(set().union(*updated), "train") if metrics else {}
        lightning.send_last_row_to_loggers(self.trainer, publish(self.trainer, values, self.taken))
        publish(self.trainer, epoch, self.taken)
        self.row = Means()

    def state_dict(self) -> dict[str, Any]:
        return {"update": self.update.on_host(), "row": self.row.on_host(), "epoch": self.epoch.on_host()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.update, self.row, self.epoch = Means(state["update"]), Means(state["row"]), Means(state["epoch"])
