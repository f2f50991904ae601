"""The two files of a run that are for people: config.yaml and summary.md."""

import re
from collections.abc import Iterable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule

from fulmen._support import config, files, messages
from fulmen._support.environment import Unresolved, replaced
from fulmen._support.names import listing
from fulmen._support.text import printable
from fulmen.engine.optimization.table import COLUMNS
from fulmen.run_folder.record import Record
from fulmen.run_folder.status import FORMAT

_OURS = {  # How each of the run's own files is known.
    "config.yaml": r"^fulmen:\r?\n  format: ",
    "summary.md": r"\A# Run summary",
    "metrics.csv": r"\Astep,epoch\b",
}
_REASONS = {
    "max_epochs": "it reached max_epochs",
    "max_steps": "it reached max_steps",
    "max_time": "it reached max_time",
    "early_stopping": "the monitored value stopped improving (early stopping)",
    "callback": "a callback asked it to",
}


def write_config(run_dir: Path, users_config: dict[str, Any], run: dict[str, Any]) -> None:
    from omegaconf import OmegaConf  # Slow to import.

    content = config.plain(_literal({**users_config, "fulmen": {"format": FORMAT, **run}}))
    files.write_text(run_dir / "config.yaml", OmegaConf.to_yaml(content))


def hparams_of(module: LightningModule) -> dict[str, Any]:
    references = {text: Unresolved(reference) for text, reference in module._references.items()}  # type: ignore[union-attr, operator]
    return replaced(config.plain(dict(module.hparams)), references)


def set_users_files_aside(run_dir: Path, *, is_begun: bool, names: Iterable[str] = _OURS) -> None:
    """Files that have the names of the run's own, but are not. Once a run has begun, metrics.csv is its."""
    paths = [
        run_dir / name for name in names if (run_dir / name).is_file() and not (is_begun and name == "metrics.csv")
    ]
    theirs = [path for path in paths if not re.search(_OURS[path.name], path.read_text("utf-8-sig", "replace"), re.M)]
    if kept := [f"{path.name} as {files.set_aside(path, 'user').name}" for path in theirs]:
        messages.warn(f"{run_dir} has files of yours under names that the run writes. It keeps {listing(kept)}.")


def _literal(value: Any) -> Any:
    """OmegaConf would take `${...}` in any text for a reference."""
    value = str(value) if isinstance(value, Path) else value
    if isinstance(value, dict):
        return {key: _literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_literal(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if type(value) is str else value


def write_summary(run_dir: Path, record: Record, stop_reason: str, weights_hash: str) -> None:
    threads = " then ".join(map(str, record.threads))
    facts: list[list[Any]] = [
        ["stopped because", _REASONS[stop_reason]],
        ["epochs", record.epochs_completed],
        ["steps", record.steps_completed],
        ["skipped updates", record.skipped_updates],
        ["training time", timedelta(seconds=round(record.seconds))],
        ["seed", record.seed],
        ["final weights", f"{record.best_name}, the best by {record.monitor}" if record.best_name else "the last"],
        ["hash of the weights", f"{weights_hash} (threads per process: {threads})" if threads else weights_hash],
    ]
    facts += [["branched from", f"{record.parent['checkpoint']}"]] if record.parent else []
    moments = (
        {"best": record.best_metrics, "last": record.last_metrics}
        if record.best_name
        else {"last": record.last_metrics}
    )
    names = sorted({name for metrics in moments.values() for name in metrics})
    values = [[name, *(f"{at[name]:.6g}" if name in at else "" for at in moments.values())] for name in names]
    sections = {
        "# Run summary": markdown_table(facts, ["", ""]),
        "## Metrics": markdown_table(values, ["metric", *moments]),
        "## Optimizers": markdown_table(record.optimizer_rows, COLUMNS),
    }
    files.write_text(run_dir / "summary.md", "\n".join(f"{title}\n\n{table}\n" for title, table in sections.items()))


def markdown_table(rows: Iterable[Sequence[Any]], headers: Sequence[str]) -> str:
    from tabulate import tabulate  # Slow to import.

    cells = [[_as_text(cell) for cell in row] for row in rows]
    return tabulate(cells, [_as_text(header) for header in headers], tablefmt="github", disable_numparse=bool(cells))


def _as_text(cell: Any) -> str:
    """A regex's `|` must not begin a column, nor its `*` an emphasis."""
    return re.sub(r"[\\|*`<\[&$~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(" ".join(str(cell).splitlines())))
