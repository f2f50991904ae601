"""This file writes the two files of a run that are for people: config.yaml and summary.md."""

import re
from collections.abc import Iterable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule
from lightning_utilities import apply_to_collection

from fulmen._support import config, files, messages, secrets
from fulmen._support.environment import Unresolved, replaced
from fulmen._support.names import listing
from fulmen._support.text import printable, without_credentials
from fulmen.engine.attributes import references_of
from fulmen.engine.optimization.table import COLUMNS
from fulmen.run.options import Options
from fulmen.run_folder.final import Final
from fulmen.run_folder.incidents import INCIDENTS, read_incidents
from fulmen.run_folder.record import Record
from fulmen.run_folder.status import FORMAT, written_status
from fulmen.run_folder.storage import Storage
from fulmen.run_folder.updates import UPDATES

_OURS = {  # The run's own files are recognised by these patterns.
    "config.yaml": r"^fulmen:\r?\n  format: ",
    "summary.md": r"\A# Run summary",
    "metrics.csv": r"\Astep,epoch\b",
    UPDATES: r"\Afulmen updates ",
    INCIDENTS: r'\A\{"step": \d+, "samples": ',
}
_LOGS = ("metrics.csv", UPDATES, INCIDENTS)
_TEST = "\n## Test\n\n"
_REASONS = {
    "max_epochs": "it reached max_epochs",
    "max_steps": "it reached max_steps",
    "max_time": "it reached max_time",
    "early_stopping": "the monitored value stopped improving (early stopping)",
    "callback": "a callback asked it to",
}


def write_config(
    options: Options, record: Record, module: LightningModule, flags: dict[str, Any], optim: dict[str, Any]
) -> None:
    """Write config.yaml: the user's config, and under "fulmen" all that describes the run."""
    from omegaconf import OmegaConf  # Slow to import.

    own = {
        "format": FORMAT,
        **{name: value for name, value in vars(options).items() if name != "config"},
        "seed": record.seed,
        "keep_last": record.keep_last,
        "mirror": without_credentials(options.mirror) if options.mirror else None,
        "trainer": flags,
        "optim": optim,
        "hparams": _hparams_of(module),
        "id": record.id,
        "parent": record.parent,
        "stretches": record.recipes,
        "provenance": record.provenance,
    }
    if "fulmen" in options.config:  # The run's own section takes its place.
        own["config"] = {"fulmen": options.config["fulmen"]}
    content = apply_to_collection({**options.config, "fulmen": own}, (str, Path), _escaped)
    files.write_text(options.run_dir / "config.yaml", OmegaConf.to_yaml(config.plain(content)))


def _hparams_of(module: LightningModule) -> dict[str, Any]:
    """Return the module's hparams, with references in place of the values that came from the environment."""
    references = {text: Unresolved(reference) for text, reference in references_of(module).items()}
    return secrets.as_references(replaced(config.plain(dict(module.hparams)), references))


def set_users_files_aside(run_dir: Path, *, is_begun: bool, names: Iterable[str] = _OURS) -> None:
    """Rename the user's files that have the names of the run's own. Once a run has begun, its logs are its own."""
    paths = [run_dir / name for name in names if (run_dir / name).is_file() and not (is_begun and name in _LOGS)]
    theirs = [path for path in paths if not re.search(_OURS[path.name], path.read_text("utf-8-sig", "replace"), re.M)]
    set_aside_as_users(run_dir, theirs)


def set_aside_as_users(run_dir: Path, paths: Iterable[Path]) -> None:
    """Rename these files of the user's, and say under which names they are kept."""
    if kept := [f"{path.name} as {files.set_aside(path, 'user').name}" for path in paths]:
        messages.warn(f"{run_dir} has files of yours under names that the run writes. It keeps {listing(kept)}.")


def _escaped(text: str | Path) -> str:
    """Escape `${...}`, which OmegaConf would take for a reference, unless the text is meant as one."""
    return text if isinstance(text, Unresolved) else re.sub(r"(\\*)\$\{", r"\1\1\\${", str(text))


def origin_of(final: Final) -> str:
    """Say which weights are final. The step counts updates, as in the checkpoints' names and in `fulmen ls`."""
    if final.chosen_by is None:
        return "the last"
    if final.step is None:
        return f"the best by {final.chosen_by}"
    return f"those of step {final.step}, the best by {final.chosen_by}"


def write_summary(run_dir: Path, record: Record, stop_reason: str, weights_hash: str, final: Final) -> None:
    threads = " then ".join(map(str, record.threads))
    facts: list[list[object]] = [
        ["stopped because", _REASONS[stop_reason]],
        ["epochs", record.epochs_completed],
        ["steps", record.steps_completed],
        ["skipped updates", record.skipped_updates],
        ["training time", timedelta(seconds=round(record.seconds))],
        ["seed", record.seed],
        ["final weights", origin_of(final)],
        ["hash of the weights", f"{weights_hash} (threads per process: {threads})" if threads else weights_hash],
    ]
    if rollbacks := record.last_metrics.get("rollbacks"):
        facts.insert(4, ["rollbacks", round(rollbacks)])
    if final.best_path:
        facts.append(["best checkpoint", final.best_path.name])
    if record.parent:
        facts.append(["branched from", record.parent["checkpoint"]])
    moments = {"best": final.metrics, "last": record.last_metrics}
    if not final.chosen_by:
        del moments["best"]
    names = sorted({name for metrics in moments.values() for name in metrics})
    values = [[name, *(f"{at[name]:.6g}" if name in at else "" for at in moments.values())] for name in names]
    sections = {
        "# Run summary": markdown_table(facts, ["", ""]),
        "## Metrics": markdown_table(values, ["metric", *moments]),
        "## Optimizers": markdown_table(record.optimizer_rows, COLUMNS),
    }
    if incidents := [[one.step, one.summary] for one in read_incidents(Storage(run_dir))]:
        sections["## Incidents"] = markdown_table(incidents, ["step", "why its update was skipped"])
    text = "\n".join(f"{title}\n\n{table}\n" for title, table in sections.items())
    status = written_status(Storage(run_dir))
    files.write_text(run_dir / "summary.md", text + _test_section(status.test if status else {}))


def add_test_scores(run_dir: Path, scores: dict[str, float]) -> None:
    """Replace the summary's last section, which has these, if the run has a summary."""
    if text := Storage(run_dir).text("summary.md"):
        files.write_text(run_dir / "summary.md", text.partition(_TEST)[0] + _test_section(scores))


def _test_section(scores: dict[str, float]) -> str:
    rows = [[name, f"{value:.6g}"] for name, value in sorted(scores.items())]
    return f"{_TEST}{markdown_table(rows, ['metric', 'final weights'])}\n" if rows else ""


def markdown_table(rows: Iterable[Sequence[object]], headers: Sequence[str]) -> str:
    from tabulate import tabulate  # Slow to import.

    cells = [[_as_text(cell) for cell in row] for row in rows]
    return tabulate(cells, [_as_text(header) for header in headers], tablefmt="github", disable_numparse=bool(cells))


def _as_text(cell: object) -> str:
    """Escape a cell, so that a regex's `|` begins no column and its `*` no emphasis."""
    return re.sub(r"[\\|*`<\[&$~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(" ".join(str(cell).splitlines())))
