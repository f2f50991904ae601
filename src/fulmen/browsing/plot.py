"""`fulmen plot` draws runs' curves together, with one panel for each value."""

import math
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fulmen._support.names import listing
from fulmen._support.text import printable
from fulmen.browsing.comparing import Found, as_text, differing_settings
from fulmen.browsing.run import history_of
from fulmen.browsing.seeds import groups_of, without_seeds
from fulmen.run_folder import updates

_MOST_POINTS = 500  # Of a curve. A longer one is drawn as the means of that many stretches, over their range.
_MOST_PANELS = 24
_MARKS = {"skipped update": "x", "rollback": "<", "resume": "o"}
_STYLE = {"text.parse_math": False, "text.usetex": False, "axes.grid": True, "grid.alpha": 0.3, "font.size": 9}


def draw(runs: Sequence[Found], output: Path, values: re.Pattern[str] | None, *, averages_seeds: bool = False) -> None:
    try:
        import matplotlib
        from matplotlib.figure import Figure
        from matplotlib.lines import Line2D
    except ImportError:
        raise ValueError("plot needs matplotlib. Install it: pip install matplotlib") from None
    runs, curves = _readable(runs)
    names = _panels({name for own in curves for name in own}, values)
    events = [_events(run, own) for run, own in zip(runs, curves, strict=True)]
    labels = _labels(runs)
    if averages_seeds:
        groups = groups_of(runs)
        curves = [_averaged(list(map(_values_of, group))) for group in groups]
        runs, events = [without_seeds(group[0]) for group in groups], [{} for _ in groups]
        labels = [
            f"{label} ({len(group)} seeds)" if group[1:] else label
            for label, group in zip(_labels(runs), groups, strict=True)
        ]
    across = min(len(names), 2 if len(names) == 4 else 3)
    down = math.ceil(len(names) / across)
    legend_across = max(1, min(4, len(runs) + len(_MARKS), 52 * across // max(22, *map(len, labels))))
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        height = 2.8 * down + 0.3 + 0.2 * math.ceil(len(runs) / legend_across)
        figure = Figure(
            (max(4.2 * across, min(9, 0.08 * max(map(len, labels)))), height), dpi=120, layout="constrained"
        )
        colors = matplotlib.color_sequences["tab20"]
        handles: dict[int, Any] = {}
        for number, name in enumerate(names, start=1):
            panel = figure.add_subplot(down, across, number, title=_shortened(name, 50), xlabel="step")
            for index, own in enumerate(curves):
                if name in own:
                    steps, means, least, most = own[name]
                    color = colors[2 * index % 20 + index // 10 % 2]  # The strong ones first.
                    style = {"linestyle": ("-", "--", ":")[index // 20 % 3], "marker": "." if len(steps) < 30 else ""}
                    (handles[index],) = panel.plot(steps, means, color=color, linewidth=1.2, **style)  # type: ignore[arg-type]
                    # The band's edge shows a spike of a single step.
                    panel.fill_between(steps, least, most, color=color, alpha=0.2, linewidth=0.8)
                    _mark(panel, events[index], steps, means, color)
        order = sorted(handles)
        place: dict[str, Any] = {"loc": "outside lower center", "ncols": legend_across, "frameon": False}
        kinds = [kind for kind in _MARKS if any(len(own.get(kind, ())) for own in events)]
        keys = [Line2D([], [], marker=_MARKS[kind], linestyle="", color="black", fillstyle="none") for kind in kinds]
        figure.legend([handles[index] for index in order] + keys, [labels[index] for index in order] + kinds, **place)
        figure.savefig(output)


def _readable(runs: Sequence[Found]) -> tuple[list[Found], list[dict[str, tuple[np.ndarray, ...]]]]:
    """Return the runs that can be drawn, and their curves. Each damaged one gets a line, or an error if all are."""
    drawn, curves, problems = [], [], []
    for run in runs:
        if run.status is None:
            problems.append(f"{run.storage}: {run.problem}")
            continue
        try:
            curves.append({name: _thinned(points) for name, points in _values_of(run).items()})
            drawn.append(run)
        except ValueError as error:
            problems.append(str(error))
    if not drawn:
        raise ValueError(problems[0])
    for problem in problems:
        print(f"fulmen: left out {printable(problem)}", file=sys.stderr)
    return drawn, curves


def _values_of(run: Found) -> dict[str, Any]:
    """Return the logged values, with every update's gradient norm, and with its loss if none is logged."""
    found: dict[str, Any] = history_of(run.storage)
    rows = updates.parse(run.storage.read(updates.UPDATES))
    has_loss = any("loss" in name and not name.startswith(("val", "test")) for name in found)
    for name in ["grad_norm"] if has_loss else ["grad_norm", "loss"]:
        if (is_drawn := np.isfinite(rows[name]) & (rows["grad_norm"] > 0)).any():
            found[name] = np.stack([rows["number"][is_drawn], rows[name][is_drawn]], 1)
    return found


def _events(run: Found, curves: dict[str, tuple[np.ndarray, ...]]) -> dict[str, np.ndarray]:
    """Return the places on the x axis of each kind of event."""
    rows = updates.parse(run.storage.read(updates.UPDATES))
    counts = history_of(run.storage)["rollbacks"] if "rollbacks" in curves else []
    return {
        "skipped update": rows["number"][rows["flags"] & updates.SKIPPED != 0],
        "rollback": np.array(list({count: step for step, count in reversed(counts)}.values())),
        "resume": rows["number"][rows["flags"] & updates.RESUMED != 0],
    }


def _mark(panel: Any, events: dict[str, np.ndarray], steps: np.ndarray, values: np.ndarray, color: Any) -> None:
    """Put each event on the curve."""
    is_drawn = np.isfinite(values)
    for kind, places in events.items():
        if len(places) and is_drawn.any():
            shown = places[:: math.ceil(len(places) / _MOST_POINTS)]
            heights = np.interp(shown, steps[is_drawn], values[is_drawn])
            panel.plot(shown, heights, _MARKS[kind], color=color, fillstyle="none", markersize=7, gid=kind)


def _panels(known: set[str], wanted: re.Pattern[str] | None) -> list[str]:
    """Choose the values to draw, losses first. Epoch means and single groups' rates must be asked for."""
    if wanted:
        names = [name for name in known if wanted.search(name)]
    else:
        names = [
            n
            for n in known - {"epoch", "rollbacks"}
            if not (n.endswith("_epoch") and n[:-6] in known) and not re.match(r"lr_.*/", n)
        ]
    if not 0 < len(names) <= _MOST_PANELS:
        found = f"{len(names)} values are too many" if names else "there is no value to draw"
        raise ValueError(f"plot: {found}. Choose with --values. The runs have: {listing(sorted(known))}.")
    return sorted(names, key=lambda name: (name.startswith("lr_"), "loss" not in name, name))


def _thinned(points: list[tuple[int, float]] | np.ndarray) -> tuple[np.ndarray, ...]:
    """Return at most `_MOST_POINTS` steps, and the mean, least and greatest value near each."""
    table = points if isinstance(points, np.ndarray) else np.fromiter(points, np.dtype((float, 2)), len(points))
    steps, values = table.T
    values = np.where(np.isfinite(values), values, np.nan)
    starts = np.unique(np.linspace(0, len(steps), _MOST_POINTS, endpoint=False).astype(int))
    counts = np.diff(starts, append=len(steps))
    means = [np.add.reduceat(column, starts) / counts for column in (steps, values)]
    return *means, np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)


def _averaged(histories: Sequence[dict[str, list[tuple[int, float]]]]) -> dict[str, tuple[np.ndarray, ...]]:
    """Return each value's mean over some runs, on a band of one standard deviation, where all of them have it.

    The runs may have logged it at other steps, so each is interpolated.
    """
    curves: dict[str, tuple[np.ndarray, ...]] = {}
    for name in {name for history in histories for name in history}:
        own = [_thinned(history[name]) for history in histories if name in history]
        first, last = max(steps[0] for steps, *_ in own), min(steps[-1] for steps, *_ in own)
        shared = np.unique(np.concatenate([steps[(first <= steps) & (steps <= last)] for steps, *_ in own]))
        table = np.array([np.interp(shared, steps, means) for steps, means, *_ in own])
        mean, spread = table.mean(0), table.std(0, ddof=1) if len(own) > 1 else 0
        curves[name] = (shared, mean, mean - spread, mean + spread)
    return curves


def _labels(runs: Sequence[Found]) -> list[str]:
    settings = differing_settings([run.status for run in runs])
    texts = [
        ", ".join(f"{name}={_shortened(as_text(own[at]), 24)}" for name, own in settings.items())
        for at in range(len(runs))
    ]
    names = [run.storage.shown.rpartition("/")[2] for run in runs]
    names = names if len(set(names)) == len(names) else [run.storage.shown for run in runs]
    return [_shortened(f"{name}: {text}" if text else name, 110) for name, text in zip(names, texts, strict=True)]


def _shortened(text: str, width: int) -> str:
    shown = printable(text)
    return shown[: width - 1] + "…" if len(shown) > width else shown
