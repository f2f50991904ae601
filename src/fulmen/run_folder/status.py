"""This file reads fulmen.json, which says how a run stands to readers that open no checkpoint."""

import contextlib
import dataclasses
import json
import re
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from fulmen._support.locks import is_locked
from fulmen.checkpoint import names
from fulmen.checkpoint.format import require_readable
from fulmen.run_folder import migrate
from fulmen.run_folder.storage import Storage

FORMAT = 2  # The version of the folder's own files. Checkpoints have theirs.
STATUS = "fulmen.json"
HEARTBEAT = 60  # Seconds between a live run's writes to its mirror, at most.
_LARGEST_AMOUNT = 1e13  # Of steps or seconds. A `timedelta` holds little more.
_FORMAT_IN_CONFIG = re.compile(r"^fulmen:\r?\n  format: (\d+)\r?$", re.M)


@dataclass
class Status:
    """`Status` holds the content of fulmen.json."""

    format: int = FORMAT
    id: str | None = None
    state: str = "stopped"  # Or "running" or "finished", as last written. A killed run cannot say that it has stopped.
    step: int = 0
    epochs: int = 0
    seconds: float = 0.0
    monitor: str | None = None
    best: dict[str, float] = field(default_factory=dict)
    last: dict[str, float] = field(default_factory=dict)
    final: dict[str, float] | None = None  # Of the weights in model.safetensors, if those are the run's final ones.
    test: dict[str, float] = field(default_factory=dict)  # What `trainer.test` has found for the final weights.
    recipe: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)  # Those beside the recipe: the seed, limits and so on.
    passed_over: dict[str, Any] = field(default_factory=dict)  # The record's, for choosing among siblings.
    mirror: dict[str, Any] | None = None  # In a mirror: who wrote it and when, and its whole checkpoints.

    def to_json(self) -> str:
        return json.dumps(vars(self), indent=1)


def is_run(storage: Storage, entries: dict[str, bool]) -> bool:
    return STATUS in entries or bool("config.yaml" in entries and _FORMAT_IN_CONFIG.search(storage.text("config.yaml")))


def check_format(storage: Storage) -> None:
    """Refuse a folder that a newer fulmen has written."""
    if found := _FORMAT_IN_CONFIG.search(storage.text("config.yaml")):
        require_readable(f"The run folder {storage}", int(found[1]), FORMAT)


def written_status(storage: Storage) -> Status | None:
    """Return fulmen.json as written, or None if it is missing, cut or has a value of the wrong kind."""
    status = _parsed(storage)
    return None if status is None or _odd_field(status) else status


def _parsed(storage: Storage) -> Status | None:
    """Return None for a file that is missing or cut. It is not synced, so a power cut may empty it."""
    try:
        found = json.loads(storage.read(STATUS) or b"")
    except (ValueError, RecursionError):
        return None
    if not (isinstance(found, dict) and isinstance(found.get("format"), int)):
        return None
    require_readable(f"The run folder {storage}", found["format"], FORMAT)
    return Status(**{one.name: found[one.name] for one in dataclasses.fields(Status) if one.name in found})


def _odd_field(status: Status) -> str | None:
    """Name the first field whose value no run would write, or return None."""
    is_right = {
        "state": status.state in ("running", "stopped", "finished"),
        **{name: isinstance(getattr(status, name), str | None) for name in ("id", "monitor")},
        **{name: _is_amount(getattr(status, name)) for name in ("step", "epochs", "seconds")},
        **{name: _are_metrics(getattr(status, name)) for name in ("best", "last", "test")},
        "final": status.final is None or _are_metrics(status.final),
        **{name: isinstance(getattr(status, name), dict) for name in ("recipe", "settings", "passed_over")},
        "mirror": status.mirror is None or _is_mirror(status.mirror),
    }
    return next((name for name in is_right if not is_right[name]), None)


def _is_amount(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value < _LARGEST_AMOUNT


def _are_metrics(values: object) -> bool:
    return isinstance(values, dict) and all(isinstance(value, int | float) for value in values.values())


def _is_mirror(entry: object) -> bool:
    return isinstance(entry, dict) and _is_amount(entry.get("time")) and isinstance(entry.get("checkpoints"), dict)


def read_status(storage: Storage) -> Status:
    """Return a run's status with `state` as it is now, which for a killed run is not what it last wrote."""
    status = _parsed(storage) or Status(**migrate.status_fields(storage, read_config(storage)))
    if name := _odd_field(status):
        raise ValueError(f"{storage}/{STATUS} has a value of the wrong kind under {name!r}")
    if status.mirror is not None:
        is_live = status.state == "running" and time.time() - status.mirror["time"] < 3 * HEARTBEAT
    else:
        is_live = storage.is_local and is_locked(Path(storage.root))
    if status.state != "finished":
        status.state = "running" if is_live else "stopped"
    return status


def checkpoints_of(storage: Storage, status: Status) -> dict[str, str]:
    """Map the whole checkpoints, oldest first, to the names that they are stored under.

    A mirror may hold others too, which are half copied.
    """
    if status.mirror is not None:
        return {name: status.mirror["checkpoints"][name] for name in names.in_order(status.mirror["checkpoints"])}
    return {name: name for name in names.in_order(storage.entries("checkpoints"))}


def first_step_in(storage: Storage, log: str) -> str | None:
    """Return the step of a log's first row, or None if it has none."""
    with contextlib.suppress(FileNotFoundError), storage.fs.open(storage.path(log), "rb") as file:
        file.readline()
        return file.readline().partition(b",")[0].decode(errors="replace").strip() or None
    return None


def read_config(storage: Storage) -> dict[str, Any]:
    """Return the content of a run's config.yaml, or raise an error that says why there is none."""
    text = storage.text("config.yaml")
    if not (text or storage.entries()):
        raise ValueError(
            f"{storage} is no run: there is no such folder, or it is empty. Give the run's folder, not a file."
        )
    if not (found := _FORMAT_IN_CONFIG.search(text)):
        raise ValueError(f"{storage} is no run, or a damaged one: it has no config.yaml of fulmen's.")
    require_readable(f"The run folder {storage}", int(found[1]), FORMAT)
    try:
        return _unescaped(yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
    except yaml.YAMLError as error:
        raise ValueError(f"{storage}/config.yaml is damaged: {' '.join(str(error).split())}") from None


def _unescaped(config: dict[str, Any]) -> dict[str, Any]:
    """Undo the escapes that keep OmegaConf from taking `${...}` in a text for a reference."""
    from lightning_utilities import apply_to_collection  # `fulmen ls` seldom gets here, and should start fast.

    return apply_to_collection(config, str, lambda text: re.sub(r"(\\*)\1\\\$\{", r"\1${", text))
