"""This file reports every task's metrics after an update, with their average and how much was forgotten."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from lightning.pytorch import LightningModule
from prettytable import PrettyTable

from fulmen._support.monitor import infer_mode
from fulmen.run.reports import markdown_table

ByTask = Mapping[str, Mapping[str, float]]


def scores(module: LightningModule, tasks: ByTask, history: Sequence[Mapping[str, Any]], fresh: str | None) -> dict:
    """Return the tasks' metrics, their averages, and the mean fall from each earlier task's best.

    `fresh` is the task with a new validation set, which cannot have fallen.
    """
    average, forgetting = {}, {}
    for name in dict.fromkeys(name for metrics in tasks.values() for name in metrics):
        values = {task: metrics[name] for task, metrics in tasks.items() if name in metrics}
        average[name] = statistics.fmean(values.values())
        sign = {"max": 1, "min": -1}.get(infer_mode(module, name) or "")
        falls = [
            max(sign * (before - now) for before in earlier)
            for task, now in values.items()
            if sign and task != fresh and (earlier := _earlier_values(history, task, name))
        ]
        if falls:
            forgetting[name] = statistics.fmean(falls)
    return {"tasks": dict(tasks), "average": average, "forgetting": forgetting}


def _earlier_values(history: Sequence[Mapping[str, Any]], task: str, name: str) -> list[float]:
    """List a task's earlier values, back to the update that brought its present validation set."""
    values = []
    for update in reversed(history):
        if name in update["tasks"].get(task, ()):
            values.append(update["tasks"][task][name])
        if str(update["task_id"]) == task and update["val_size"]:
            break
    return values


def for_console(update: Mapping[str, Any]) -> str:
    headers, rows = _table(update)
    if not rows:
        return _title(update)
    table = PrettyTable(headers, align="r")
    table.add_rows(rows)
    return f"{_title(update)}\n{table}"


def as_markdown(update: Mapping[str, Any]) -> str:
    headers, rows = _table(update)
    return f"# Metrics by task\n\n{markdown_table(rows, headers)}\n"


def _title(update: Mapping[str, Any]) -> str:
    sizes = f"{update['train_size']:,} new samples, {update['memory_size']:,} remembered"
    return f"Updated on task {update['task_id']!r}: {sizes}"


def _table(update: Mapping[str, Any]) -> tuple[list[str], list[list[str]]]:
    names = list(update["average"])
    labelled = [(task if task.isprintable() else ascii(task), metrics) for task, metrics in update["tasks"].items()]
    labelled += [(f"({key})", update[key]) for key in ("average", "forgetting") if update[key]]
    rows = [[label, *(f"{values[name]:.4f}" if name in values else "" for name in names)] for label, values in labelled]
    return ["(task)", *names], rows
