"""This file holds on to a window's batches, and examines them if its update is dropped."""

import collections
import math

from fulmen.engine.attribute_copy import holds_iterator
from fulmen.engine.batch import Batch
from fulmen.engine.diagnosis.examination import examine, look_at_data
from fulmen.engine.diagnosis.probe import probing
from fulmen.engine.diagnosis.tracing import tensors_in
from fulmen.engine.diagnosis.verdict import report_on, report_on_data
from fulmen.engine.logging import means
from fulmen.engine.logging.update_log import has_bad_loss, total_loss
from fulmen.engine.optimization.update import Update
from fulmen.engine.training import Training
from fulmen.engine.window import Window
from fulmen.run_folder.incidents import UpdateReport

_MOST_INCIDENTS = 5  # In a run, however often it resumes.
_SECONDS_FOR_SAMPLES = 30
_MOST_BYTES, _MOST_BATCHES = 2**26, 32  # Of a window's batches. A worker's batch keeps a file open for each tensor.
_BATCHES_BETWEEN_WEIGHINGS = 64


class Incidents:
    """`Incidents` examines the updates that are dropped.

    A healthy one only has its batches held, and none is copied.
    """

    def __init__(self, training: Training) -> None:
        self._training = training
        self._window: Window | None = None
        self._batches = collections.deque[Batch](maxlen=1)  # The window's latest ones.

    def hold(self, window: Window, batch: Batch) -> None:
        """Take a batch that is about to be trained on."""
        if window is not self._window:
            self.release()
            self._window = window
            if not batch.ends_window and (self._batches.maxlen == 1 or window.step % _BATCHES_BETWEEN_WEIGHINGS == 0):
                size = sum(tensor.numel() * tensor.itemsize for tensor in tensors_in(batch.data))
                self._batches = collections.deque(maxlen=max(1, min(_MOST_BATCHES, _MOST_BYTES // max(size, 1))))
        self._batches.append(batch)

    def before_update(self) -> None:
        """Do nothing. `fulmen.explain` looks at a window here, before it has changed any weight."""

    def release(self) -> None:
        self._batches.clear()
        self._window = None

    def examine(self, update: Update, problem: str) -> str:
        """Report on an update that is being dropped, and return the summary. All ranks must call this.

        `problem` completes "The update ...".
        """
        training, window = self._training, self._window
        if training.updater.guard.skipped > _MOST_INCIDENTS or training.is_trial:
            return ""
        if not (count := min(training.ranks.exchange(len(self._batches)))):
            return ""
        assert window is not None
        training.updater.accumulator.clear(one for one in training.optimizers if one.name in update.optimizers)
        remark = f"The update {problem}, so it was not applied."
        if count < window.length:
            remark += f" Only the last {count} of its {window.length} batches were at hand. fulmen.explain runs all."
        try:
            report = self._report(update, list(self._batches)[-count:], remark)
        except Exception as error:  # noqa: BLE001  # The run goes on without a report.
            return f"It could not be examined ({type(error).__name__}: {error})."
        training.journal.add_incident(report)
        return report.summary

    def _report(self, update: Update, batches: list[Batch], remark: str) -> UpdateReport:
        loss, norm = total_loss(update._losses), math.hypot(*update.grad_norms.values())
        if not self._can_run_again():
            remark += (
                " The module holds an iterator, which running it again would move, so only the data was looked at."
            )
            return report_on_data(look_at_data(self._training, batches), update.step, loss, norm, remark)
        findings = examine(self._training, batches, _SECONDS_FOR_SAMPLES)
        is_exact = is_same_number(loss, total_loss({key: findings.losses.get(key, []) for key in update._losses}))
        is_bad, remark = has_bad_loss(update._losses), f"{remark} It was run again right then."
        return report_on(findings, update.step, loss, norm, has_bad_loss=is_bad, is_exact=is_exact, remark=remark)

    def _can_run_again(self) -> bool:
        return not any(self._training.ranks.exchange(holds_iterator(self._training.module)))

    def recompute_loss(self) -> float | None:
        """Return the loss of the latest batch, with the weights as they are now. All ranks must call this."""
        ranks = self._training.ranks
        if not (all(ranks.exchange(bool(self._batches))) and self._can_run_again()):
            return None
        with probing(self._training) as probe:
            mine = [probe.run(one, self._batches[-1].index) for one in self._batches[-1].passes]
        outcomes = [outcome for theirs in ranks.all_gather(mine) for outcome in theirs]
        losses = means.joined(outcome.losses for outcome in outcomes)  # type: ignore[misc]
        return None if not losses or any(outcome.error for outcome in outcomes) else total_loss(losses)


def is_same_number(first: float, second: float) -> bool:
    return first == second or (math.isnan(first) and math.isnan(second))
