"""This file builds the output of `fulmen ls`, which has one row for each run."""

import itertools
import json
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from prettytable import PrettyTable
from wcwidth import wcswidth

from fulmen._support.names import unknown
from fulmen._support.text import printable
from fulmen.browsing.comparing import Found, as_text, differing_settings, sort_key
from fulmen.browsing.seeds import Spread, without_seeds

_NARROWEST = 8
_GAP = 2  # Spaces between two columns.


def columns_of(runs: Sequence[Found], also: Sequence[str] = ()) -> dict[str, list[Any]]:
    """Return each column's values by its title. `also` names logged values to show beside each run's monitor."""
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
            if any(value is not None for value in values):
                columns[f"{moment} {name}"] = values
    tests = dict.fromkeys(name for status in statuses if status for name in status.test)
    columns |= {
        name: [status and status.test.get(name) for status in statuses] for name in tests if name not in columns
    }
    columns["time"] = [status and status.seconds for status in statuses]
    return columns | differing_settings(statuses)


def columns_of_groups(groups: Sequence[Sequence[Found]], also: Sequence[str] = ()) -> dict[str, list[Any]]:
    """Return the columns with one row for each group of seeds. Its logged values are spreads."""
    single = columns_of([run for group in groups for run in group], also)
    ends = list(itertools.accumulate(map(len, groups)))
    columns: dict[str, list[Any]] = {}
    for name in list(single)[: list(single).index("time") + 1]:
        parts = [single[name][end - len(group) : end] for group, end in zip(groups, ends, strict=True)]
        if name in ("run", "status"):
            columns[name] = [part[0] for part in parts]
        elif name in ("step", "time"):
            columns[name] = [spread and round(spread.mean) for spread in map(Spread.of, parts)]
        else:
            columns[name] = list(map(Spread.of, parts))
        if name == "status":
            columns["seeds"] = list(map(len, groups))
    return columns | differing_settings([without_seeds(group[0]).status for group in groups])


def order_by(columns: dict[str, list[Any]], name: str, *, reverse: bool) -> list[int]:
    """Return the rows' indices, sorted by a column. Runs without a value come last.

    A logged value's name alone means its best, or else its last. "best" alone means the first such column.
    """
    fitting = [name, f"best {name}", f"last {name}", *(one for one in columns if one.startswith(f"{name} "))]
    if (key := next((one for one in fitting if one in columns), None)) is None:
        raise unknown(f"--sort {name}", "column", name, columns)
    values = [value.mean if isinstance(value, Spread) else value for value in columns[key]]
    known = [index for index, value in enumerate(values) if value is not None and value == value]
    others = sorted(set(range(len(values))) - set(known))
    return sorted(known, key=lambda index: sort_key(values[index]), reverse=reverse) + others


def as_json(runs: Sequence[Found], order: Sequence[int], groups: Sequence[Sequence[Found]] | None = None) -> str:
    settings, rows = differing_settings([run.status for run in runs]), []
    for index in order:
        storage, status, problem = runs[index]
        row: dict[str, Any] = {"run": storage.shown, "status": "damaged", "problem": problem}
        if status:
            row = {"run": storage.shown, "status": status.state, "step": status.step, "seconds": status.seconds}
            row |= {"monitor": status.monitor, "best": status.best, "last": status.last, "test": status.test}
            if groups:
                statuses = [run.status for run in groups[index]]
                row |= {"runs": [run.storage.shown for run in groups[index]], "seeds": len(statuses)}
                row |= {kind: _spreads([getattr(one, kind) for one in statuses]) for kind in ("best", "last", "test")}
            row["settings"] = {name: values[index] for name, values in settings.items()}
        rows.append(row)
    finite = json.loads(json.dumps(rows, default=str), parse_constant=lambda _: None)  # JSON has no NaN.
    return json.dumps(finite, indent=1)


def _spreads(by_run: Sequence[dict[str, float]]) -> dict[str, Any]:
    found = {name: Spread.of([own.get(name) for own in by_run]) for own in by_run for name in own}
    return {name: spread._asdict() for name, spread in found.items() if spread}


def as_table(runs: Sequence[Found], columns: dict[str, list[Any]], order: Sequence[int], width: float) -> str:
    """Return the table as text no wider than `width`. A damaged run has its problem in place of its values."""
    cells = [[printable(name), *(_cell(name, values[index]) for index in order)] for name, values in columns.items()]
    widths = _fitted([max(map(wcswidth, column)) for column in cells], list(columns).index("time") + 1, width)
    table = PrettyTable(header=False, border=False)
    table.left_padding_width, table.right_padding_width = 0, _GAP  # The constructor takes a 0 for "not given".
    for number, size in enumerate(widths):
        table.add_column(str(number), [_shortened(cell, size, keeps_end=number == 0) for cell in cells[number]], "l")
    header, *rows = table.get_string().split("\n")
    lines, start = [header], sum(widths[:2]) + 2 * _GAP
    for index, row in zip(order, rows, strict=True):
        if problem := runs[index].problem:  # It spans all columns after the name and the status.
            row = _left(row, start) + _shortened(printable(problem), width - start, keeps_end=True)
        lines.append(row)
    if left_out := len(cells) - len(widths):
        lines.append(_shortened(f"{left_out} more column(s) do not fit. See --json.", width, keeps_end=False))
    return "\n".join(line.rstrip() for line in lines)


def _cell(name: str, value: Any) -> str:
    if name == "time" and value is not None:
        return str(timedelta(seconds=round(value)))
    if isinstance(value, Spread):
        return f"{value.mean:.4g}" if value.std is None else f"{value.mean:.4g} ± {value.std:.2g}"
    return (
        f"{value:.4g}"
        if isinstance(value, float) and name.startswith(("best ", "last ", "test"))
        else printable(as_text(value))
    )


def _fitted(widths: list[int], fixed: int, room: float) -> list[int]:
    """Narrow the widest of the name and the settings, and then drop the last columns, until the table fits."""
    widths = [min(width, 200) for width in widths]
    while len(widths) > 2 and sum(widths) + _GAP * (len(widths) - 1) > room:
        widest = max([0, *range(fixed, len(widths))], key=widths.__getitem__)
        narrowest = 2 * _NARROWEST if len(widths) > fixed + 3 else _NARROWEST
        if widths[widest] > narrowest:
            widths[widest] -= 1
        else:
            widths.pop()
    return widths


def _shortened(text: str, width: float, *, keeps_end: bool) -> str:
    """Cut a text to `width` cells of the terminal, with an ellipsis where something is missing."""
    if wcswidth(text) <= width:
        return text
    room = max(0, int(width) - 1)
    return "…" + _left(text[::-1], room)[::-1] if keeps_end else _left(text, room) + "…"


def _left(text: str, width: int) -> str:
    """Return as much of a text's start as fits in `width` cells. Some characters take two."""
    text = text[:width]
    while wcswidth(text) > width:
        text = text[:-1]
    return text
