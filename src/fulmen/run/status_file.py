"""Keeping fulmen.json up to date."""

import contextlib
import json
import time
from pathlib import Path
from typing import Any

from fulmen._support import files
from fulmen.run_folder.record import Record
from fulmen.run_folder.status import STATUS, Status, read_status, written_status
from fulmen.run_folder.storage import Storage


def note_progress(status: Status, record: Record) -> None:
    status.step, status.seconds, status.monitor = record.steps_completed, record.seconds, record.monitor
    status.epochs = record.epochs_completed
    status.best, status.last = record.best_metrics if record.best_name else {}, record.last_metrics


def write(run_dir: Path, status: Status) -> None:
    """Without a sync, which would stall training. Checkpoints and config.yaml have all that matters."""
    with contextlib.suppress(OSError):
        (partial := files.partial_path(run_dir / STATUS)).write_text(status.to_json())
        partial.replace(run_dir / STATUS)


def as_stored(recipe: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(recipe))


def write_finished(run_dir: Path, record: Record, metrics: dict[str, float], *, is_mirrored: bool) -> None:
    """A finished folder of format 1 stays as it is, unless a mirror needs the file."""
    if status := written_status(Storage(run_dir)) or (is_mirrored and read_status(Storage(run_dir))):
        note_progress(status, record)
        status.id = record.id
        status.state, status.final, status.mirror = "finished", metrics, None
        write(run_dir, status)


def write_stopped(run_dir: Path) -> None:
    """For a folder that a call has claimed, and then left before its first step."""
    if (status := written_status(Storage(run_dir))) and status.state == "running":
        status.state = "stopped"
        write(run_dir, status)


class StatusFile:
    """Rank 0's, while it trains."""

    def __init__(self, run_dir: Path, record: Record, recipe: dict[str, Any], settings: dict[str, Any]) -> None:
        self.run_dir, self.record = run_dir, record
        self.status = Status(id=record.id, state="running", recipe=recipe, settings=settings)
        self._written = 0.0
        self.update()

    def is_older_than(self, seconds: float) -> bool:
        return time.monotonic() - self._written > seconds

    def update(self, **now: Any) -> None:
        """From the record, and then from `now`."""
        note_progress(self.status, self.record)
        vars(self.status).update(now)
        write(self.run_dir, self.status)
        self._written = time.monotonic()
