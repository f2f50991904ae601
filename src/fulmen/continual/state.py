"""This file holds what carries over from one update to the next, and the folder that holds it.

An update becomes the state when `current.json` names its subfolder. Nothing that it names is ever changed.
"""

import hashlib
import json
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from fulmen._support import files
from fulmen.checkpoint.export import export
from fulmen.checkpoint.format import NewerFormatError, require_readable
from fulmen.checkpoint.names import WEIGHTS
from fulmen.continual.memory import Memory
from fulmen.continual.samples import Packed, load_samples, save_samples

FORMAT = 1
POINTER = "current.json"
_HISTORY, _MEMORY, _VALIDATION = "history.json", "memory.safetensors", "validation.safetensors"
_UPDATE, _UNFINISHED = re.compile(r"update-(\d+)"), re.compile(r"unfinished-[0-9a-f]+")
_FROM_THE_RUN = ("metrics.csv", "config.yaml")


@dataclass(frozen=True)
class State:
    """`State` holds all that an update starts from."""

    weights: Mapping[str, Any]
    history: list[dict[str, Any]] = field(default_factory=list)
    memory: Memory = field(default_factory=Memory)
    validation: list[tuple[str | int, list[Packed]]] = field(default_factory=list)  # By task, oldest first.

    @property
    def lineage(self) -> list[str]:
        return [update["id"] for update in self.history]


def unfinished(folder: Path, update_id: str) -> Path:
    return folder / f"unfinished-{update_id}"


def pointer_of(folder: Path) -> bytes | None:
    return (folder / POINTER).read_bytes() if (folder / POINTER).exists() else None


def has_state(folder: Path) -> bool:
    """Say whether a folder has a state, whole or damaged. A first commit that was cut short does not count."""
    was_committed = (folder / POINTER).exists() or (folder / WEIGHTS).exists()
    return was_committed or (any(folder.glob("update-*")) and not any(folder.glob("unfinished-*")))


def load(folder: Path) -> State:
    try:
        pointer = json.loads((folder / POINTER).read_bytes())
        require_readable(f"The state in {folder}", pointer["format"], FORMAT)
        update = folder / pointer["update"]
        for name in (WEIGHTS, _HISTORY, _MEMORY, _VALIDATION):
            if _checksum(update / name) != pointer["sha256"][name]:
                raise ValueError(f"{update.name}/{name} has changed since it was written")
    except (NewerFormatError, PermissionError):
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"{folder} holds no whole updater state ({error}). Check the path, or restore it from a backup. "
            "The very first update takes no input_state_folder."
        ) from error
    known = json.loads((update / _HISTORY).read_bytes())
    memory = Memory(load_samples(update / _MEMORY)[0], **known["memory"])
    validation = list(zip(known["validation"], load_samples(update / _VALIDATION), strict=True))
    return State(load_file(update / WEIGHTS), known["updates"], memory, validation)


def commit(folder: Path, state: State, report: str, run_dir: Path) -> None:
    update, memory = folder / f"update-{len(state.history) - 1:04}", state.memory
    known = {
        "format": FORMAT,
        "updates": state.history,
        "memory": {"seen": memory.seen, "seen_by_class": memory.seen_by_class},
        "validation": [task for task, _ in state.validation],
    }
    with files.replacing(update) as partial:
        partial.mkdir()
        export(state.weights, partial / WEIGHTS)
        save_samples([memory.samples], partial / _MEMORY)
        save_samples([samples for _, samples in state.validation], partial / _VALIDATION)
        files.write_text(partial / _HISTORY, json.dumps(known, indent=1))
        files.write_text(partial / "report.md", report)
        for path in filter(Path.exists, map(run_dir.joinpath, _FROM_THE_RUN)):
            shutil.copyfile(path, partial / path.name)
    checksums = {name: _checksum(update / name) for name in (WEIGHTS, _HISTORY, _MEMORY, _VALIDATION)}
    files.write_text(
        folder / POINTER, json.dumps({"format": FORMAT, "update": update.name, "sha256": checksums}, indent=1)
    )


def tidy(folder: Path) -> None:
    """Copy the newest weights to the top, and remove old updates. The one before stays, as someone may read it."""
    current = json.loads((folder / POINTER).read_bytes())["update"]
    with files.replacing(folder / WEIGHTS) as partial:
        shutil.copyfile(folder / current / WEIGHTS, partial)
    number = int(current.removeprefix("update-"))
    earlier = {int(found[1]): path for path in folder.iterdir() if (found := _UPDATE.fullmatch(path.name))}
    for old in sorted(other for other in earlier if other < number)[:-1]:
        files.remove(earlier[old])


def remove_unfinished(folder: Path, update_id: str | None = None) -> None:
    """Remove one unfinished run, or all. Each is renamed first, so a kill cannot leave half of one to resume."""
    for path in list(folder.iterdir()):
        if _UNFINISHED.fullmatch(path.name) and (update_id is None or path == unfinished(folder, update_id)):
            files.remove(path.rename(files.partial_path(path)))


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
