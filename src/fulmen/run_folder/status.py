"""fulmen.json: how a run stands, for readers that open no checkpoint. A folder of format 1 has other files for it."""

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
from fulmen.run_folder.storage import Storage

FORMAT = 2  # Of the whole folder. It only adds this file and some keys to format 1.
STATUS = "fulmen.json"
HEARTBEAT = 60  # Seconds between a live run's writes to its mirror, at most.
_FORMAT_IN_CONFIG = re.compile(r"^fulmen:\r?\n  format: (\d+)\r?$", re.M)


@dataclass
class Status:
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
    recipe: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)  # Those beside the recipe: the seed, limits and so on.
    mirror: dict[str, Any] | None = None  # In a mirror: who wrote it and when, and its whole checkpoints.

    def to_json(self) -> str:
        return json.dumps(vars(self), indent=1)


def is_run(storage: Storage, entries: dict[str, bool]) -> bool:
    return STATUS in entries or bool("config.yaml" in entries and _FORMAT_IN_CONFIG.search(storage.text("config.yaml")))


def check_format(storage: Storage) -> None:
    if found := _FORMAT_IN_CONFIG.search(storage.text("config.yaml")):
        require_readable(f"The run folder {storage}", int(found[1]), FORMAT)


def written_status(storage: Storage) -> Status | None:
    """None without a whole fulmen.json. It is not synced, so a power cut may leave it empty."""
    try:
        found = json.loads(storage.read(STATUS) or b"")
    except ValueError:
        return None
    if not (isinstance(found, dict) and isinstance(found.get("format"), int)):
        return None
    require_readable(f"The run folder {storage}", found["format"], FORMAT)
    return Status(**{one.name: found[one.name] for one in dataclasses.fields(Status) if one.name in found})


def read_status(storage: Storage) -> Status:
    """With `state` as it is now."""
    status = written_status(storage) or _from_other_files(storage)
    if status.mirror is not None:
        is_live = status.state == "running" and time.time() - status.mirror["time"] < 3 * HEARTBEAT
    else:
        is_live = storage.is_local and is_locked(Path(storage.root))
    if status.state != "finished":
        status.state = "running" if is_live else "stopped"
    return status


def checkpoints_of(storage: Storage, status: Status) -> dict[str, str]:
    """Oldest first, each with the name that it is stored under. A mirror may hold others, half copied."""
    if status.mirror is not None:
        return {name: status.mirror["checkpoints"][name] for name in names.in_order(status.mirror["checkpoints"])}
    return {name: name for name in names.in_order(storage.entries("checkpoints"))}


def read_config(storage: Storage) -> dict[str, Any]:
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


def _unescaped(value: Any) -> Any:
    """The file is written for OmegaConf, which would take `${...}` in any text for a reference."""
    if isinstance(value, dict):
        return {key: _unescaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_unescaped, value))
    return re.sub(r"(\\*)\1\\\$\{", r"\1${", value) if isinstance(value, str) else value


def _from_other_files(storage: Storage) -> Status:
    config = read_config(storage)
    own, saved, summary = (
        config.pop("fulmen"),
        names.in_order(storage.entries("checkpoints")),
        storage.text("summary.md"),
    )
    hparams = {name: value for name, value in own.get("hparams", {}).items() if name != "system.working_dir"}
    recipe = {"config": config, "optim": own.get("optim", {}), "hparams": hparams, "monitor": own.get("monitor")}
    status = Status(own["format"], monitor=own.get("monitor"), recipe=recipe)
    status.settings = {"seed": own.get("seed"), "trainer": own.get("trainer", {})}
    status.step = names.order_of(saved[-1])[0] if saved else 0
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in summary.partition("## Optim")[0].splitlines()]
    table = {row[0].replace("\\", ""): row[1:] for row in rows if row and not row[0].startswith("--")}
    if table.get("steps") == [str(status.step)]:  # Otherwise the run has gone on since.
        days, *clock = re.match(r"(?:(\d+) days?, )?(\d+):(\d+):(\d+)", table["training time"][0]).groups("0")  # type: ignore[union-attr]
        status.state, status.seconds = "finished", sum(map(int.__mul__, map(int, (days, *clock)), (86400, 3600, 60, 1)))
        metrics = list(table)[list(table).index("metric") + 1 :]
        for column, moment in enumerate(table["metric"]):
            setattr(status, moment, {name: float(table[name][column]) for name in metrics if table[name][column]})
    return status
