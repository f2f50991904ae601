"""What a loop records: means since the last update, since the last row and of the epoch, and its metrics."""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from fulmen._support import lightning
from fulmen._support.metrics import StageMetrics
from fulmen._support.ranks import Ranks
from fulmen.engine.forward.output import StepOutput
from fulmen.engine.recording.means import Means, Terms, Totals, loss_name, means_of, name_of, sum_of
from fulmen.engine.recording.publish import publish


class TrainLog:
    def __init__(
        self,
        trainer: Trainer,
        ranks: Ranks,
        metrics: StageMetrics | None,
        optimizers: Iterable[str] = (),
        *,
        prefix: str = "train",
        taken: Collection[str] = (),
        in_passes: bool = False,
    ) -> None:
        """`optimizers` are the names that losses may have. `taken` are the names that `self.log` uses."""
        self.trainer = trainer
        self.ranks = ranks
        self.metrics = metrics or None
        self.prefix = prefix
        self.taken = taken
        self._loss_names = {name: loss_name(prefix, name) for name in (None, *optimizers)}
        self._in_passes = in_passes
        self._window, self._row, self._epoch = Terms() if in_passes else Means(), Means(), Means()
        self._unread: list[Totals] = []  # The terms of earlier windows, still on the device.

    def begin_epoch(self) -> None:
        """Not at the epoch's end: hooks there may read the values, and a checkpoint may be for mid-epoch."""
        self._epoch = Means()
        if self.metrics is not None:
            self.metrics.reset()

    def begin_batch(self) -> None:
        if self.metrics is not None:
            self.metrics.note_counts()

    def record(self, output: StepOutput, *, updates_metrics: bool = True) -> None:
        self._window.record(output, self.prefix)
        if self.metrics is not None:
            self.metrics.update_from(output.states() if updates_metrics else [])

    def metric_inputs(self, output: StepOutput) -> dict[str, Any]:
        """What `update_metrics` needs of a phase's state, once the later phases have added theirs."""
        if self.metrics is None or not output.num_items:
            return {}
        return {key: value if key in self.metrics.input_keys() else None for key, value in output.state.items()}

    def update_metrics(self, inputs: dict[str, Any], *, is_whole: bool) -> None:
        """Unless `is_whole`, a phase was dropped, and a metric that needs it passes over the batch."""
        if self.metrics is not None and inputs:
            self.metrics.note_counts()
            self.metrics.update_from([inputs if is_whole else dict.fromkeys(self.metrics.input_keys()) | inputs])

    def fetch(self, also: Sequence[Tensor]) -> list[float]:
        """Bring the window's sums to the host and return the values of `also`, in one wait for the device."""
        return self._window.fetch(also)

    def loss_is_finite(self) -> bool:
        """In this window. Call `fetch` first."""
        totals = sum_of([self._window.totals]) if self._in_passes else self._window.totals
        return all(math.isfinite(totals[name][0]) for name in self._loss_names.values() if name in totals)

    def unread_loss(self) -> Tensor | float:
        """The window's sum, wherever it is."""
        names = self._loss_names.values()
        return sum(total for key, (total, _) in self._window.totals.items() if name_of(key) in names)

    def take_terms(self) -> Totals:
        """Under `global_batch_size` the window's values leave, for `add_terms`."""
        if not self._in_passes:
            return {}
        terms, self._window.totals = self._window.on_host(), {}
        return terms

    def add_terms(self, per_rank: Iterable[Totals], *, keep: bool) -> tuple[Totals, Totals]:
        """Rank 0 counts the window for all. Returns its totals, and what the row gains."""
        whole = sum_of(per_rank)
        kept: Totals = whole if keep else dict.fromkeys(whole, (0.0, 0))
        for means in () if self.ranks.own else (self._row, self._epoch):
            means.merge(kept)
        return whole, kept

    def window_losses(self) -> Totals:
        totals = self._window.on_host() if self.ranks.size > 1 else self._window.totals
        return {name: totals[name] for name in self._loss_names.values() if name in totals}

    def by_optimizer(self, per_rank: Iterable[Totals]) -> dict[str | None, tuple[Any, float]]:
        """All ranks' `window_losses`. Beside named losses, a shared one counts towards every optimizer's."""
        totals = Means.joined(per_rank).totals
        found = {key: totals[name] for key, name in self._loss_names.items() if name in totals}
        if None in found and len(found) > 1:
            shared, count = found.pop(None)
            named = {key: found.get(key, (0.0, 0)) for key in self._loss_names if key is not None}
            return {key: (total + shared, items + count) for key, (total, items) in named.items()}
        return found

    def end_window(self, *, keep: bool) -> None:
        """Without `keep` the window's values are left out, so that one NaN does not spoil an epoch's mean."""
        totals: Totals = self._window.totals if keep else dict.fromkeys(self._window.totals, (0.0, 0))
        self._row.merge(totals)
        self._epoch.merge(totals)
        self._window.totals = {}

    def end_window_if(self, keep: Tensor) -> None:
        """Before `end_window_unread`, where only the device knows whether to keep it."""
        window = self._window.totals.items()
        self._window.totals = {name: (torch.where(keep, total, 0), keep * weight) for name, (total, weight) in window}

    def end_window_unread(self) -> None:
        """Without a wait. Terms can be added only on the host, so they are kept until someone needs the means."""
        if self._in_passes:
            self._unread.append(self._window.totals)
            self._window.totals = {}
        else:
            self.end_window(keep=True)

    def _read_windows(self) -> None:
        """A collective, if there are any. The sums do not depend on when it comes."""
        if not self._unread:
            return
        windows, self._unread = list(enumerate(self._unread)), []
        terms = Means({f"{at} {key}": term for at, window in windows for key, term in window.items()}).on_host()
        mine = [{key: terms[f"{at} {key}"] for key in window} for at, window in windows]
        for per_rank in zip(*self.ranks.all_gather(mine), strict=True):
            self.add_terms(per_rank, keep=True)

    def row_totals(self) -> Totals:
        self._read_windows()
        return self._row.on_host()

    def write_row(self, per_rank: Iterable[Totals], gauges: dict[str, float]) -> None:
        self._row = Means()
        lightning.send_to_loggers(self.trainer, publish(self.trainer, means_of(per_rank) | gauges, self.taken))

    def show_epoch_so_far(self, gauges: dict[str, float], *, with_metrics: bool) -> None:
        """For a callback that monitors a training value between rows. A collective."""
        _, epoch, scalars = self._over_ranks(self.metrics if with_metrics else None)
        publish(self.trainer, epoch | scalars | gauges, self.taken)

    def end_epoch(self, gauges: dict[str, float]) -> None:
        """Callbacks get the epoch's means. Loggers get them as `<name>_epoch`, to keep their curves whole."""
        row, epoch, scalars = self._over_ranks(self.metrics)
        values = row | gauges if row else {}
        values |= {f"{name}_epoch": mean for name, mean in epoch.items() if name not in self.taken}
        lightning.send_last_row_to_loggers(self.trainer, publish(self.trainer, values | scalars, self.taken))
        publish(self.trainer, epoch, self.taken)
        self._row = Means()

    def _over_ranks(self, metrics: StageMetrics | None) -> tuple[dict[str, float], ...]:
        """The row's means, the epoch's, and the metrics' results."""
        mine = (self.row_totals(), self._epoch.on_host(), metrics.updated() if metrics else set())
        rows, epochs, updated = zip(*self.ranks.exchange(mine), strict=True)
        return (
            means_of(rows),
            means_of(epochs),
            metrics.scalars(set().union(*updated), "train", self.ranks) if metrics else {},
        )

    def state_dict(self) -> dict[str, Totals]:
        return {"update": self._window.on_host(), "row": self.row_totals(), "epoch": self._epoch.on_host()}

    def load_state_dict(self, state: dict[str, Totals]) -> None:
        self._window.totals, self._row, self._epoch = dict(state["update"]), Means(state["row"]), Means(state["epoch"])
