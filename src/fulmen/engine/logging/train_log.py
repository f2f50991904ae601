"""This file holds what training records: the means since the last row and over the epoch, and its metrics."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor

from fulmen._support import lightning
from fulmen._support.metrics import StageMetrics
from fulmen._support.ranks import Ranks
from fulmen.checkpoint.schema import LogState
from fulmen.engine.forward.output import StepOutput
from fulmen.engine.logging import means
from fulmen.engine.logging.means import Term, Terms, Total
from fulmen.engine.logging.publish import publish

_NOTHING = Total()


class TrainLog:
    """`TrainLog` keeps the means of the losses and logged values, for the loggers' next row and for the epoch.

    Each window's terms of all ranks are added to both, so they are the same on every rank.
    """

    def __init__(
        self,
        trainer: Trainer,
        ranks: Ranks,
        metrics: StageMetrics | None,
        optimizers: Iterable[str] = (),
        *,
        prefix: str = "train",
        taken: Collection[str] = (),
    ) -> None:
        """`optimizers` are the names that losses may have. `taken` are the names that `self.log` uses."""
        self.trainer = trainer
        self.ranks = ranks
        self.metrics = metrics or None
        self.prefix = prefix
        self.taken = taken
        self.is_silent = False  # A plain module logs for itself. Its means then serve only the updates.
        self._loss_names = {name: means.loss_name(prefix, name) for name in (None, *optimizers)}
        self._window: Terms = {}
        self.unread: list[Terms] = []  # This rank's terms of earlier windows, which nobody has waited for.
        self._row: dict[str, Total] = {}
        self._epoch: dict[str, Total] = {}

    def begin_epoch(self) -> None:
        """Forget the previous epoch. Its own end would be too early, as the hooks there may read the values."""
        self._epoch = {}
        if self.metrics is not None:
            self.metrics.reset()

    # A pass

    def begin_pass(self) -> None:
        if self.metrics is not None:
            self.metrics.note_counts()

    def record(self, output: StepOutput, *, updates_metrics: bool = True) -> None:
        means.add_terms(self._window, output, self.prefix)
        if self.metrics is not None:
            self.metrics.update_from(output.states() if updates_metrics else [])
            self.metrics.note_counts()  # For the batch's next pass.

    def metric_inputs(self, output: StepOutput) -> dict[str, Any]:
        """Return what `update_metrics` needs of a phase's state, once the later phases have added theirs."""
        if self.metrics is None or not output.num_items:
            return {}
        return {key: value if key in self.metrics.input_keys() else None for key, value in output.state.items()}

    def update_metrics(self, inputs: dict[str, Any], *, has_all_phases: bool) -> None:
        """Update the metrics with all phases' `metric_inputs`. One that needs a dropped phase's state sits it out."""
        if self.metrics is not None and inputs:
            self.metrics.note_counts()
            self.metrics.update_from([inputs if has_all_phases else dict.fromkeys(self.metrics.input_keys()) | inputs])

    # A window

    def take_window(self) -> Terms:
        """Return this rank's terms since the last update, for `add_window` or `add_unread_window`."""
        terms, self._window = self._window, {}
        return terms

    def losses_in(self, terms: Terms) -> dict[str | None, list[Term]]:
        """Pick the losses out, by optimizer. Beside named losses, a shared one counts towards every optimizer's."""
        found = {key: terms[name] for key, name in self._loss_names.items() if name in terms}
        if None in found and len(found) > 1:
            return {key: found.get(key, []) + found[None] for key in self._loss_names if key is not None}
        return found

    def add_window(self, terms: Terms, *, counts: bool = True) -> None:
        """Add all ranks' terms. Those that do not count add only their names, so that one NaN spoils no mean."""
        for name, own in terms.items():
            total = means.total_of(own) if counts else _NOTHING
            for totals in (self._row, self._epoch):
                before = totals.get(name, _NOTHING)
                totals[name] = Total(before.sum + total.sum, before.weight + total.weight)

    def add_unread_window(self, terms: Terms) -> None:
        """Keep this rank's terms on the device until someone needs a mean. The sums do not depend on when that is."""
        self.unread.append(terms)

    def _read_windows(self) -> None:
        """Fetch the terms that are still on the device, and add those of all ranks. All ranks must call this."""
        if self.unread:
            windows, self.unread = self.unread, []
            means.fetch(windows)
            for per_rank in zip(*self.ranks.all_gather(windows), strict=True):
                self.add_window(means.joined(per_rank))

    # Publishing. All ranks must call each of these.

    def write_row(self, gauges: dict[str, float]) -> None:
        """Send the loggers the means since the last row, and `gauges`, which are logged as they stand."""
        self._read_windows()
        row, self._row = self._means_of(self._row), {}
        lightning.send_to_loggers(self.trainer, self._publish(row | gauges))

    def show_epoch_so_far(self, gauges: dict[str, float], *, with_metrics: bool) -> None:
        """Show callbacks the epoch's means so far, for one that monitors a training value between two rows."""
        self._read_windows()
        scalars = self._metric_results() if with_metrics else {}
        self._publish(self._means_of(self._epoch) | scalars | gauges)

    def end_epoch(self, gauges: dict[str, float]) -> None:
        """Publish the epoch's means. Loggers get them as `<name>_epoch`, which keeps their curves whole."""
        self._read_windows()
        row, epoch, self._row = self._means_of(self._row), self._means_of(self._epoch), {}
        values = row | gauges if row else {}
        values |= {f"{name}_epoch": mean for name, mean in epoch.items() if name not in self.taken}
        lightning.send_to_loggers(self.trainer, self._publish(values | self._metric_results()))
        self._publish(epoch)

    def _means_of(self, totals: dict[str, Total]) -> dict[str, float]:
        return means.with_final_names({name: total.mean for name, total in totals.items()}, self._epoch)

    def _publish(self, values: dict[str, float]) -> dict[str, Tensor]:
        return {} if self.is_silent else publish(self.trainer, values, self.taken)

    def _metric_results(self) -> dict[str, float]:
        if self.metrics is None:
            return {}
        return self.metrics.scalars(set().union(*self.ranks.exchange(self.metrics.updated())), "train", self.ranks)

    def state_dict(self) -> LogState:
        """Return the sums of the row and of the epoch, without an open window. All ranks must call this."""
        self._read_windows()
        return {"row": _as_lists(self._row), "epoch": _as_lists(self._epoch)}

    def load_state_dict(self, state: LogState) -> None:
        self._row = {name: Total(*total) for name, total in state["row"].items()}
        self._epoch = {name: Total(*total) for name, total in state["epoch"].items()}


def _as_lists(totals: dict[str, Total]) -> dict[str, Sequence[float]]:
    return {name: list(total) for name, total in totals.items()}
