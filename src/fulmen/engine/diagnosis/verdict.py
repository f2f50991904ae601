"""This file turns an examination's findings into a report: who is to blame, where it began, and how to say that."""

import math
import statistics
from collections.abc import Sequence

from fulmen._support.names import listing
from fulmen.engine.diagnosis.examination import Findings, Score
from fulmen.run_folder.incidents import Cause, UpdateReport, shown_name

_STANDS_OUT = 3  # A loss that is this many times as far above the median as the next one.
_FAR_LARGER = 10  # The same for a gradient's norm, which scatters more.
_MOST_TO_NAME = 5


def report_on(
    findings: Findings, step: int, loss: float, grad_norm: float, *, has_bad_loss: bool, is_exact: bool, remark: str
) -> UpdateReport:
    """Write the report on an update that has really had this loss and gradient norm."""
    scores, worst = sorted(findings.scores, key=_order), findings.worst
    cause: Cause | None = None
    if has_bad_loss or worst.error or not math.isfinite(grad_norm):
        cause = "input" if findings.has_bad_input else "forward" if has_bad_loss or worst.error else "backward"
        spot = worst.in_forward if cause == "forward" else worst.in_backward
        layer = spot.layer if spot and cause != "input" else None
        blamed, who = _blame_for_failure(findings, scores, cause)
        sentences = [who, _where(findings, cause)]
    else:
        layer = max(findings.squares, key=findings.squares.__getitem__, default=None)
        scores = _with_steepest_first(scores)
        blamed, who = _blame_for_size(scores)
        sentences = [who, _share_of(layer, findings.squares), _of_state(findings)]
    if not findings.is_complete:
        remark += f" Only {len(scores)} of its samples were run alone. fulmen.explain has time for all."
    if worst.lacks_gradient:
        remark += " Its gradient could not be taken again."
    samples: dict[object, float] = {}
    for score in scores:  # A sample may be drawn twice.
        samples.setdefault(_hashable(score.name), score.loss)
    names, summary = list(dict.fromkeys(map(_hashable, blamed))), " ".join(filter(None, sentences))
    return UpdateReport(step, samples, cause, layer, is_exact, names, loss, grad_norm, summary, remark.strip())


def report_on_data(names: list[object], step: int, loss: float, grad_norm: float, remark: str) -> UpdateReport:
    """Write the report on an update that cannot be run again. `names` are its samples that are not finite."""
    blamed = [] if math.isfinite(loss + grad_norm) else list(dict.fromkeys(map(_hashable, names)))
    summary = f"{_named(blamed)}: the data has NaN or an infinite value." if blamed else "No sample was found to blame."
    samples, cause = dict.fromkeys(blamed, math.nan), "input" if blamed else None
    return UpdateReport(step, samples, cause, None, False, blamed, loss, grad_norm, summary, remark)  # type: ignore[arg-type]


def _order(score: Score) -> tuple[bool, bool, float]:
    """Put the samples that fail first, and the others by their losses. One without items has NaN, and comes last."""
    return not score.has_failed, not score.is_suspect, -score.loss if score.loss == score.loss else math.inf


def _hashable(name: object) -> object:
    if isinstance(name, list | tuple):
        return tuple(map(_hashable, name))
    return name if isinstance(name, int | str) else str(name)


def _named(names: Sequence[object]) -> str:
    shown = [shown_name(name) for name in dict.fromkeys(map(_hashable, names))]
    more = f" and {len(shown) - _MOST_TO_NAME} more" if len(shown) > _MOST_TO_NAME else ""
    return f"{'Sample' if len(shown) == 1 else 'Samples'} {', '.join(shown[:_MOST_TO_NAME])}{more}"


# An update that is not finite


def _blame_for_failure(findings: Findings, scores: list[Score], cause: Cause) -> tuple[list[object], str]:
    if findings.bad_state["weights"] and cause != "input":
        return [], f"No sample is to blame. {_of_state(findings)}"
    if not findings.worst.has_failed:
        return [], (
            "No sample was found to blame: run again, each batch was sound. Look at hooks that change the gradients, "
            f"at the optimizer's closure, and at the device. {_of_state(findings)}"
        ).strip()
    if scale := findings.overflowing_scale:
        names, who = _blame_for_size(_with_steepest_first(scores))
        return names, f"The gradient overflows fp16 only because the loss is scaled by {scale:g}. {who}".strip()
    failed = [score for score in scores if score.has_failed]
    suspects = [score for score in scores if score.is_suspect]
    if len(failed) == len(scores) > 1 and cause != "input" and not suspects:
        return [], (
            "No sample is to blame, since each fails alone too. The weights may have grown too large, so look at the "
            f"updates before this one. {_of_state(findings)}"
        ).strip()
    if len(failed) == len(scores) and suspects:
        failed = suspects
    if names := [score.name for score in failed or suspects]:
        return names, f"{_named(names)} {'is' if len(set(map(_hashable, names))) == 1 else 'are'} to blame."
    if all(score.is_alone for score in scores):
        return [], "No sample fails alone, so it takes several of them together, or a random draw."
    return [], "The batch cannot be run sample by sample, so any of them may be to blame."


def _where(findings: Findings, cause: Cause) -> str:
    worst = findings.worst
    if cause == "input":
        return "The data itself has NaN or an infinite value, before any layer sees it."
    if worst.error:
        layer = worst.in_forward and worst.in_forward.layer
        return f"{f'The layer {layer}' if layer else 'The forward pass'} raises {worst.error}"
    if not (spot := worst.in_forward if cause == "forward" else worst.in_backward):
        return ""
    place = f"in the layer {spot.layer}" if spot.layer else "in the step's own code, outside its layers"
    if cause == "forward":
        return f"The first value that is not finite arises in the forward pass, {place}."
    return f"The loss is finite. The gradient stops being so in the backward pass, {place}, at {spot.operation}."


def _of_state(findings: Findings) -> str:
    if names := findings.bad_state["weights"]:
        return f"The weights were already not finite before this update: {listing(names[:_MOST_TO_NAME])}."
    if names := findings.bad_state["optimizer"]:
        return f"The optimizer's state was already not finite before this update, for {listing(names[:_MOST_TO_NAME])}."
    return ""


# An update that is finite


def _with_steepest_first(scores: list[Score]) -> list[Score]:
    """Move a sample to the head whose loss is ordinary, and whose gradient dwarfs that of the highest loss."""
    steepest = max(scores, key=lambda score: score.grad_norm, default=None)
    if steepest is None or not steepest.grad_norm > _FAR_LARGER * scores[0].grad_norm:
        return scores
    return [steepest, *(score for score in scores if score is not steepest)]


def _blame_for_size(scores: list[Score]) -> tuple[list[object], str]:
    scores = [score for score in scores if score.is_alone and math.isfinite(score.loss)]
    if len(scores) < 2:
        return [], ""
    first, loss = scores[0], statistics.median_low(score.loss for score in scores)
    norm = statistics.median_low(score.grad_norm for score in scores)
    if first.loss < max(score.loss for score in scores):
        comparison = f"its gradient norm is {first.grad_norm:.4g}, and the median sample's {norm:.4g}"
        return [first.name], f"{_named([first.name])} stands out: {comparison}."
    comparison = f"{first.loss:.4g}, and the median sample's {loss:.4g}"
    above = [score.loss - loss for score in scores[: len(scores) // 4 + 2]]
    gaps = [at for at in range(1, len(above)) if above[at - 1] > _STANDS_OUT * max(above[at], abs(loss) / 2)]
    if not gaps:
        return [], f"No sample stands out: the highest loss is {comparison}."
    names = [score.name for score in scores[: gaps[0]]]
    if len(names) == 1:
        return names, f"{_named(names)} stands out: its loss is {comparison}."
    return names, f"{_named(names)} stand out: the highest loss is {comparison}."


def _share_of(layer: str | None, squares: dict[str, float]) -> str:
    total = sum(squares.values())
    if layer is None or not 0 < total < math.inf:
        return ""
    return f"The layer {layer} has the largest share of the gradient, {squares[layer] / total:.0%}."
