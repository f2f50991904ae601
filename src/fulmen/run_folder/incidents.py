"""This file defines the report on one update, and reads those that a run has kept in incidents.jsonl."""

import contextlib
import dataclasses
import json
import statistics
import textwrap
from dataclasses import dataclass
from typing import Any, Literal

from fulmen._support.text import printable
from fulmen.run_folder.storage import Storage

INCIDENTS = "incidents.jsonl"
Cause = Literal["input", "forward", "backward"]
_SAMPLES_TO_SHOW = 8
_WIDTH = 80


@dataclass(frozen=True)
class UpdateReport:
    """A report says what happened in one update. `fulmen.explain` returns one, and `Run.incidents` lists a run's own.

    Attributes:
        step, loss, grad_norm: These are the update's. `step` is `global_step` before it.
        samples: `{sample's name: loss}`, worst first. Each sample runs alone, with dropout and BatchNorm in eval mode.
            If the loss needs several, as a `GlobalLoss` does, each runs with a neighbour.
        blamed: The samples that fail or stand far out. It is empty if none does, or if the weights were bad already.
        cause: Where the first value arose that is not finite: "input", "forward" or "backward". None if all are finite.
        layer: The layer in which it arose, or None for the input and the step's own code. If all is finite, it is the
            layer with the largest share of the gradient.
        is_exact: Whether the update gave the run's own loss and gradient norm again, to the bit. An incident compares
            the loss alone.
        summary, remark: The findings in a few sentences, and how far they can be trusted.

    A sample's name is its index in the dataset, or its position in a stream. From `Shards` it is `(shard, position)`,
    and from a `Mixture` `(source, index)` or `(source, shard, position)`. It is a text such as "batch 12, row 3" for
    several loaders, for a loader that is no `DataLoader`, and for a stream that a plain loader's workers or ranks
    share. A `collate_fn` that sorts or drops samples is followed only where the data has indices.

    Example:
        report = fulmen.Run("runs/a").incidents[0]
        print(report.step, report.blamed, report.layer)
    """

    step: int
    samples: dict[Any, float]
    cause: Cause | None
    layer: str | None
    is_exact: bool
    blamed: list[Any]
    loss: float
    grad_norm: float
    summary: str
    remark: str = ""

    def __str__(self) -> str:
        from prettytable import PrettyTable  # Slow to import.

        facts = PrettyTable(header=False, align="l")
        rows = {
            "update": f"step {self.step}, with a loss of {self.loss:.6g} and a gradient norm of {self.grad_norm:.6g}",
            "what was found": self.summary,
            "about this report": self.remark,
        }
        facts.add_rows([[name, textwrap.fill(printable(text), _WIDTH)] for name, text in rows.items() if text])
        samples = PrettyTable(["sample, worst first", "its loss alone, in eval mode", ""], align="l")
        mark = "to blame" if self.cause else "stands out"
        for name, loss in list(self.samples.items())[:_SAMPLES_TO_SHOW]:
            samples.add_row([printable(shown_name(name)), f"{loss:.6g}", mark if name in self.blamed else ""])
        if rest := list(self.samples.values())[_SAMPLES_TO_SHOW:]:
            samples.add_row([f"{len(rest)} more, with a median of", f"{statistics.median(rest):.6g}", ""])
        return f"{facts}\n{samples}" if self.samples else str(facts)

    def to_json(self) -> str:
        """Return one line. JSON has only texts as keys, so the samples become pairs."""
        return json.dumps({**vars(self), "samples": list(self.samples.items())}, default=str)

    @classmethod
    def from_json(cls, line: str) -> "UpdateReport":
        found = json.loads(line)
        found["samples"] = {_with_tuples(name): loss for name, loss in found["samples"]}
        found["blamed"] = list(map(_with_tuples, found["blamed"]))
        return cls(**{field.name: found[field.name] for field in dataclasses.fields(cls)})


def shown_name(name: Any) -> str:
    """Return a sample's name for a message: "17", or for one from a shard or a source "17 of a.tar"."""
    if isinstance(name, tuple) and len(name) > 1 and isinstance(name[0], str):
        return " of ".join(map(str, reversed(name)))
    return str(name)


def _with_tuples(name: Any) -> Any:
    if isinstance(name, dict):
        return str(name)
    return tuple(map(_with_tuples, name)) if isinstance(name, list) else name


def read_incidents(storage: Storage) -> list[UpdateReport]:
    """Return a run's reports, oldest first. A line that a kill has cut is left out."""
    reports = []
    for line in storage.text(INCIDENTS).splitlines():
        with contextlib.suppress(ValueError, LookupError, TypeError):
            reports.append(UpdateReport.from_json(line))
    return reports
