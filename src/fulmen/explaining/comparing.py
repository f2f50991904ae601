"""This file compares a replay with what the run has recorded, and says how far its report can be trusted."""

import math
from collections.abc import Sequence

import numpy as np

from fulmen.engine.diagnosis.incidents import is_same_number
from fulmen.engine.diagnosis.verdict import report_on
from fulmen.engine.logging.update_log import total_loss
from fulmen.explaining.replay import Replay
from fulmen.run_folder.incidents import UpdateReport
from fulmen.run_folder.updates import UpdateRow

_ROUNDING = 1e-3
_NEIGHBOURS = 25  # On each side.
_CAUSES = (
    "Another kind of device draws other random numbers. Otherwise the module, the data, a plain loader's num_workers "
    "or the callbacks differ from the run's, and this report is not about its update."
)


def report_of(replay: Replay, step: int, recorded: np.ndarray, incidents: Sequence[UpdateReport]) -> UpdateReport:
    """Write the report. One NaN is like any other, so the updates on the way and the run's own report count too."""
    if (findings := replay.findings) is None:
        raise ValueError(f"step: training has ended before step {step}. Give explain the run's data and callbacks.")
    row = replay.row
    loss, norm = (row.loss, row.grad_norm) if row else (total_loss(findings.losses), findings.worst.grad_norm)
    is_exact, remark = _compared(replay.rows, recorded, step)
    if row and row.is_skipped:
        remark += " The update was skipped, so it changed no weight."
    near = recorded["loss"][(abs(recorded["step"] - step) <= _NEIGHBOURS) & np.isfinite(recorded["loss"])]
    if math.isfinite(loss) and len(near) > 2:
        remark += f" The updates around it have a median loss of {np.median(near):.4g}."
    has_bad_loss = bool(findings.losses) and not math.isfinite(loss)
    report = report_on(findings, step, loss, norm, has_bad_loss=has_bad_loss, is_exact=is_exact, remark=remark)
    own = next((one for one in incidents if one.step == step), None)
    if own and is_exact and not math.isfinite(loss) and not _has_same_samples(own, report):
        remark = f"When the run examined this update, its samples gave other losses. {_CAUSES}"
        return report_on(findings, step, loss, norm, has_bad_loss=has_bad_loss, is_exact=False, remark=remark)
    return report


def _compared(rows: Sequence[UpdateRow], recorded: np.ndarray, step: int) -> tuple[bool, str]:
    """Say whether all updates have given the recorded values, and put that in words."""
    known = {int(one["number"]): one for one in recorded[recorded["step"] >= (rows[0].step if rows else step)]}
    pairs = [(row, known[row.number]) for row in rows if row.number in known]
    values = [(row, own, getattr(row, name), float(own[name])) for row, own in pairs for name in ("loss", "grad_norm")]
    differing = [one for one in values if not is_same_number(*one[2:])]
    far = [(row, own) for row, own, now, before in differing if not math.isclose(now, before, rel_tol=_ROUNDING)]
    if far and (far[-1][0].step == step or not math.isfinite(pairs[-1][0].loss)):
        row, own = far[0]
        parting = (
            f"At step {row.step} the run itself had a loss of {own['loss']:.6g} and a gradient norm of "
            f"{own['grad_norm']:.6g}, and now they are {row.loss:.6g} and {row.grad_norm:.6g}."
        )
        return False, f"{parting} {_CAUSES}"
    if not pairs or pairs[-1][0].step != step:
        return False, "The run has no record of this update to compare with."
    if differing:
        return False, "Run again, the update gave the run's own loss and gradient norm, but for rounding."
    return True, "Run again, the update gave the run's own loss and gradient norm, to the bit."


def _has_same_samples(own: UpdateReport, again: UpdateReport) -> bool:
    """Say whether the same samples fail. Their losses may differ, as an incident sees what its window has changed."""
    shared = own.samples.keys() & again.samples.keys()
    return all(math.isfinite(own.samples[name]) == math.isfinite(again.samples[name]) for name in shared)
