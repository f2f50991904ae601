"""This file reads what a run folder of format 1 keeps in other places than today's. It imports no torch.

Such a folder has no fulmen.json, and its checkpoints do not say how many of them to keep. Nothing is rewritten.
"""

import re
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from fulmen.checkpoint import names
from fulmen.run_folder.storage import Storage

_DURATION = re.compile(r"(?:(\d+) days?, )?(\d+):(\d+):(\d+)")
_KEEP_LAST = re.compile(r"^  keep_last: (\d+|null)$", re.M)


def complete_record(run: dict[str, Any], storage: Storage) -> None:
    """Add `keep_last` from config.yaml to the record of an upgraded checkpoint that lacks it."""
    if "keep_last" not in run and (found := _KEEP_LAST.search(storage.text("config.yaml"))):
        run["keep_last"] = None if found[1] == "null" else int(found[1])


def is_whole_recipe(recipe: Mapping[str, Any]) -> bool:
    """Return whether a status has a recipe to compare calls with. One from `status_fields` is only for display."""
    return "data" in recipe


def comparable(saved: Mapping[str, Any], now: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a recipe of format 2 without the hashes of source, names of functions and attributes that it has too."""
    if "forward" not in saved:
        return saved
    data = {name: value for name, value in saved["data"].items() if name != "collate_fn"}
    for split in data.keys() & {"train", "val"}:
        data[split] = [{name: value for name, value in one.items() if name != "collate_fn"} for one in data[split]]
    settings = {name: value for name, value in saved["module"].items() if name in now["module"] and value != "str"}
    networks = {name: text.partition(", structure")[0] for name, text in saved["networks"].items() if text[0] != "0"}
    return {**saved, "data": data, "module": now["module"] | settings, "networks": networks}


def status_fields(storage: Storage, config: dict[str, Any]) -> dict[str, Any]:
    """Piece the fields of a `Status` together from config.yaml, summary.md and the checkpoints' names.

    This also serves a newer folder whose fulmen.json is lost.
    """
    own, saved = config.pop("fulmen"), names.in_order(storage.entries("checkpoints"))
    hparams = {name: value for name, value in own.get("hparams", {}).items() if name != "system.working_dir"}
    step = names.order_of(saved[-1])[0] if saved else 0
    fields = {
        "format": own["format"],
        "step": step,
        "monitor": own.get("monitor"),
        "recipe": {"config": config, "optim": own.get("optim", {}), "hparams": hparams, "monitor": own.get("monitor")},
        "settings": {"seed": own.get("seed"), "trainer": own.get("trainer", {})},
    }
    table = _rows_of_summary(storage.text("summary.md"))
    if table.get("steps") == [str(step)]:  # Otherwise the run has gone on since it wrote the summary.
        fields.update(state="finished", seconds=_seconds_in(table["training time"][0]))
        metrics = list(table)[list(table).index("metric") + 1 :]
        for column, moment in enumerate(table["metric"]):
            if moment in ("best", "last"):
                fields[moment] = {name: float(table[name][column]) for name in metrics if table[name][column]}
    return fields


def _rows_of_summary(summary: str) -> dict[str, list[str]]:
    """Return the rows of the summary's first two tables, each under its first cell."""
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in summary.partition("## Optim")[0].splitlines()]
    return {row[0].replace("\\", ""): row[1:] for row in rows if row and not row[0].startswith("--")}


def _seconds_in(text: str) -> int:
    if not (match := _DURATION.match(text)):
        raise ValueError(f"summary.md has the training time {text!r}")
    days, hours, minutes, seconds = map(int, match.groups("0"))
    return int(timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds).total_seconds())
