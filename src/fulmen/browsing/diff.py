"""This file shows, for `fulmen diff`, how two runs' settings and provenance differ, and where they part."""

import json
from typing import Any, NamedTuple

import numpy as np
from prettytable import PrettyTable

from fulmen._support.text import printable
from fulmen.browsing.comparing import as_text, flattened
from fulmen.run_folder import updates
from fulmen.run_folder.status import read_config, read_status
from fulmen.run_folder.storage import Storage

Differences = dict[str, list[Any]]  # By a setting's full name, each run's value.


class Comparison(NamedTuple):
    """`Comparison` holds all the ways in which two runs differ."""

    runs: list[str]
    recipe: Differences
    provenance: Differences
    first_step: int | None  # That of the first update that both have made, with other values.
    at_first_step: Differences
    shared_updates: int


def compare(first: Storage, second: Storage) -> Comparison:
    recipes, provenances, rows = [], [], []
    for storage in (first, second):
        with storage.explained("Could not read"):
            storage.entries()
        status, described = read_status(storage), read_config(storage)["fulmen"]
        settings = {name: value for name, value in status.settings.items() if name != "paths"}
        recipe = {name: value for name, value in status.recipe.items() if name not in ("Trainer", "scale")}
        recipes.append({**recipe, **settings, "paths": status.settings.get("paths", {})})
        newest = (described.get("provenance") or [{}])[-1]
        provenances.append({name: value for name, value in newest.items() if name != "from_step"})
        rows.append(updates.parse(storage.read(updates.UPDATES)))
    _, *places = np.intersect1d(rows[0]["number"], rows[1]["number"], return_indices=True)
    ours, theirs = (own[place] for own, place in zip(rows, places, strict=True))
    are_same = (ours["flags"] ^ theirs["flags"]) & updates.SKIPPED == 0
    for name in ("loss", "grad_norm"):
        are_same &= (ours[name] == theirs[name]) | (np.isnan(ours[name]) & np.isnan(theirs[name]))
    step, values = None, {}
    if not are_same.all():
        at = are_same.argmin()
        step = int(ours["step"][at])
        values = {name: [float(ours[name][at]), float(theirs[name][at])] for name in ("loss", "grad_norm")}
    names = [first.shown, second.shown]
    return Comparison(names, _differences(*recipes), _differences(*provenances), step, values, len(ours))


def _differences(first: dict[str, Any], second: dict[str, Any]) -> Differences:
    ours, theirs = dict(flattened(first, "")), dict(flattened(second, ""))
    pairs = {name: [ours.get(name), theirs.get(name)] for name in ours | theirs}
    return {name: pair for name, pair in pairs.items() if repr(pair[0]) != repr(pair[1])}


def as_json(comparison: Comparison) -> str:
    text = json.dumps(comparison._asdict(), default=str)
    finite = json.loads(text, parse_constant=lambda _: None)  # JSON has no NaN.
    return json.dumps(finite, indent=1)


def as_table(comparison: Comparison) -> str:
    table = PrettyTable(header=False, align="l", max_width=60)
    table.add_row(["", *map(printable, comparison.runs)], divider=True)
    for name, pair in (comparison.recipe | comparison.provenance).items():
        table.add_row([printable(name), *(printable(as_text(value)) for value in pair)])
    for name, pair in comparison.at_first_step.items():
        table.add_row([f"{name} at step {comparison.first_step}", *map(repr, pair)])
    lines = [table.get_string()] if len(table.rows) > 1 else []
    if not (comparison.recipe or comparison.provenance):
        lines.append("The runs have the same settings and provenance.")
    if comparison.first_step is not None:
        lines.append(f"The runs part at step {comparison.first_step}.")
    elif comparison.shared_updates:
        lines.append(f"The {comparison.shared_updates} updates that both have made are the same, to the bit.")
    else:
        lines.append("There is no update that both have recorded.")
    return "\n".join(lines)
