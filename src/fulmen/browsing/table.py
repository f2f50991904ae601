"""`fulmen ls`: one row for each run."""

import json
import math
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from wcwidth import wcswidth

from fulmen._support.names import unknown
from fulmen._support.text import printable
from fulmen.browsing.comparing import Found, as_text, differing_settings, sort_key

_NARROWEST = 8
_GAP = "  "


def columns_of(runs: Sequence[Found], also: Sequence[str] = ()) -> dict[str, list[Any]]:
    """`also` are logged values to show beside each run's monitor."""
    statuses = [run.status for run in runs]
    columns: dict[str, list[Any]] = {
        "run": [run.storage.shown for run in runs],
        "status": [run.status.state if run.status else "damaged" for run in runs],
        "step": [status and status.step for status in statuses],
    }
    main = [s.monitor or next((n for n in ("val_loss", "train_loss") if n in s.last), None) for s in statuses if s]
    for name in filter(None, dict.fromkeys([*main, *also])):
        for moment in ("best", "last"):
            values = [status and getattr(status, moment).get(name) for status in statuses]
            columns |= {f"{moment} {name}": values} if any(value is not None for value in values) else {}
    columns["time"] = [status and status.seconds for status in statuses]
    return columns | differing_settings(statuses)


def order_by(columns: dict[str, list[Any]], name: str, *, reverse: bool) -> list[int]:
    """Runs without a value come last. A value's name alone means its best, or else its last; "best" the first such."""
    fitting = [name, f"best {name}", f"last {name}", *(one for one in columns if one.startswith(f"{name} "))]
    if (key := next((one for one in fitting if one in columns), None)) is None:
        raise unknown(f"--sort {name}", "column", name, columns)
    values = columns[key]
    known = [index for index, value in enumerate(values) if value is not None and value == value]
    return sorted(known, key=lambda index: sort_key(values[index]), reverse=reverse) + sorted(
        {*range(len(values))} - {*known}
    )


def as_json(runs: Sequence[Found], order: Sequence[int]) -> str:
    settings, rows = differing_settings([run.status for run in runs]), []
    for index in order:
        storage, status, problem = runs[index]
        row: dict[str, Any] = {"run": storage.shown, "status": "damaged", "problem": problem}
        if status:
            row = {"run": storage.shown, "status": status.state, "step": status.step, "seconds": status.seconds}
            row |= {"monitor": status.monitor, "best": status.best, "last": status.last}
            row["settings"] = {name: values[index] for name, values in settings.items()}
        rows.append(row)
    return json.dumps(_finite(rows), indent=1, default=str)


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict | list):
        return {k: _finite(one) for k, one in value.items()} if isinstance(value, dict) else list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def as_table(runs: Sequence[Found], columns: dict[str, list[Any]], order: Sequence[int], width: float) -> str:
    cells = [[printable(name), *(_cell(name, values[index]) for index in order)] for name, values in columns.items()]
    widths = _fitted(
        [max(map(wcswidth, column)) for column in cells], len(list(columns)[: [*columns].index("time") + 1]), width
    )
    lines = []
    for number, row in enumerate(zip(*cells[: len(widths)], strict=True)):
        padded = [
            _padded(cell, size, keeps_end=not at) for at, (cell, size) in enumerate(zip(row, widths, strict=True))
        ]
        if number and (problem := runs[order[number - 1]].problem):
            room = width - sum(widths[:2]) - 2 * len(_GAP)
            padded[2:] = [_padded(printable(problem), max(1, int(min(room, len(printable(problem))))), keeps_end=True)]
        lines.append(_GAP.join(padded).rstrip())
    if left_out := len(cells) - len(widths):
        lines.append(
            _padded(f"{left_out} more column(s) do not fit. See --json.", int(width), keeps_end=False).rstrip()
        )
    return "\n".join(lines)


def _cell(name: str, value: Any) -> str:
    if name == "time" and value is not None:
        return str(timedelta(seconds=round(value)))
    return (
        f"{value:.4g}"
        if isinstance(value, float) and name.startswith(("best ", "last "))
        else printable(as_text(value))
    )


def _fitted(widths: list[int], fixed: int, room: float) -> list[int]:
    """The widest of the name and the settings give way first, and then the last columns are dropped."""
    widths = [min(width, 200) for width in widths]
    while len(widths) > 2 and sum(widths) + len(_GAP) * (len(widths) - 1) > room:
        widest = max([0, *range(fixed, len(widths))], key=widths.__getitem__)
        if widths[widest] > _NARROWEST * (1 + (len(widths) > fixed + 3)):
            widths[widest] -= 1
        else:
            widths.pop()
    return widths


def _padded(text: str, width: int, *, keeps_end: bool) -> str:
    if wcswidth(text) > width:
        text = text[-width:] if keeps_end else text[:width]
        while wcswidth(text) >= width:
            text = text[1:] if keeps_end else text[:-1]
        text = f"…{text}" if keeps_end else f"{text}…"
    return text + " " * (width - wcswidth(text))
