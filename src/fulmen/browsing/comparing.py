"""This file finds runs under folders, and the settings in which they differ."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fulmen.checkpoint import names
from fulmen.run_folder.status import Status, is_run, read_status
from fulmen.run_folder.storage import Storage

# What people set comes first, and stands for any later setting that only repeats it.
_SECTIONS = ("config", "hparams", "models", "optim", "module", "seed", "data", "trainer")
_HASHED = ("networks", "shapes", "forward")  # Hard to read, so they are left out where another setting explains them.
_IGNORED = ("trainer.enable_", "Trainer.", "scale.")  # The second repeats "trainer", with the defaults.


class Found(NamedTuple):
    """`Found` holds one run that a search has found."""

    storage: Storage
    status: Status | None
    problem: str = ""  # Why it has no status.


def find_runs(folders: Iterable[str]) -> list[Found]:
    found: dict[str, Found] = {}
    for storage in map(Storage, folders):
        with storage.explained("Could not read"):
            runs = list(_runs_under(storage))
        if not runs:
            raise ValueError(f"{storage}: there is no run in or under it.")
        found |= {run.storage.root: run for run in runs}
    return list(found.values())


def _runs_under(storage: Storage, above: tuple[Path, ...] = ()) -> Iterator[Found]:
    """Yield the runs in or under a folder. `above` has the real paths of the local folders that have led here."""
    try:
        entries = storage.entries()
        if is_run(storage, entries) or ("checkpoints" in entries and _has_lost_its_config(storage, entries)):
            yield Found(storage, read_status(storage))
            return
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        yield Found(storage, None, str(error) if isinstance(error, ValueError) else storage.describe(error))
        return
    if storage.is_local:
        above = (*above, Path(storage.root).resolve())
    for name in sorted((name for name in entries if name[0] != "."), key=sort_key):
        inner = storage.inside(name)
        if entries[name] or (storage.is_local and _is_link_onwards(Path(inner.root), above)):
            yield from _runs_under(inner, above)


def _is_link_onwards(path: Path, above: Sequence[Path]) -> bool:
    """Say whether a path is a link to a folder, other than one that leads back to where the search has been."""
    try:
        return path.is_dir() and not any(folder.is_relative_to(path.resolve()) for folder in above)
    except PermissionError:
        return False


def _has_lost_its_config(storage: Storage, entries: Mapping[str, bool]) -> bool:
    """Say whether a folder with checkpoints is a run. Lightning's own have hparams.yaml beside theirs."""
    return "hparams.yaml" not in entries and bool(names.in_order(storage.entries("checkpoints")))


def differing_settings(statuses: Sequence[Status | None]) -> dict[str, list[Any]]:
    """Return each run's values of the settings that differ, by their shortest clear names.

    A missing section is no difference.
    """
    sections = [{**status.recipe, **status.settings} if status else {} for status in statuses]
    tables = [dict(flattened(one, "")) for one in sections]
    columns: dict[str, list[Any]] = {}
    seen = set()
    for name in sorted({name: None for table in tables for name in table}, key=_rank):
        section, values = name.partition(".")[0], [table.get(name) for table in tables]
        texts = tuple(repr(value) for value, own in zip(values, sections, strict=True) if section in own)
        if section in _HASHED and any(_follows(values, other) for other in columns.values()):
            continue
        if len(set(texts)) > 1 and (name.rpartition(".")[2], texts) not in seen and not name.startswith(_IGNORED):
            seen.add((name.rpartition(".")[2], texts))
            columns[name] = values
    return {_short(name, columns): values for name, values in columns.items()}


def _follows(values: Sequence[Any], causes: Sequence[Any]) -> bool:
    """Say whether runs with the same cause always have the same value."""
    return len(set(zip(map(repr, causes), map(repr, values), strict=True))) == len(set(map(repr, causes))) < len(causes)


def _rank(name: str) -> int:
    section = name.partition(".")[0]
    return _SECTIONS.index(section) if section in _SECTIONS else len(_SECTIONS)


def flattened(settings: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        yield from flattened(value, f"{prefix}{name}.") if isinstance(value, dict) else [(f"{prefix}{name}", value)]


def _short(name: str, among: Iterable[str]) -> str:
    parts, others = name.split("."), [f".{other}" for other in among if other != name]
    endings = (".".join(parts[-count:]) for count in range(1, len(parts) + 1))
    taken = ("type", "run", "status", "step", "time", "default")
    return next((e for e in endings if e not in taken and not any(o.endswith(f".{e}") for o in others)), name)


def sort_key(value: Any) -> tuple[bool, Any]:
    """Return a key that puts numbers before texts, and a-2 before a-10."""
    if isinstance(value, int | float):
        return False, value
    return True, [
        int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]{1,18})", as_text(value)))
    ]


def as_text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    if value is None:
        return "-"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
