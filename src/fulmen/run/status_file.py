"""This file keeps a run's fulmen.json up to date."""

import contextlib
import time
import uuid
from pathlib import Path
from typing import Any

from fulmen._support import files
from fulmen.run_folder.record import Record
from fulmen.run_folder.status import STATUS, Status, read_status, written_status
from fulmen.run_folder.storage import Storage


def note_progress(status: Status, record: Record) -> None:
    status.step, status.seconds, status.monitor = record.steps_completed, record.seconds, record.monitor
    status.epochs, status.passed_over = record.epochs_completed, record.passed_over
    status.best = record.best_metrics if record.best_name else {}
    status.last = record.last_metrics


def write(run_dir: Path, status: Status) -> None:
    """Replace fulmen.json without a sync, which would stall training. Checkpoints have all that a resume needs."""
    with contextlib.suppress(OSError):
        (partial := files.partial_path(run_dir / STATUS)).write_text(status.to_json())
        partial.replace(run_dir / STATUS)


def write_claim(run_dir: Path, recipe: dict[str, Any], seed: int | None) -> None:
    """Mark a new folder as taken by a run with this recipe, before that run has begun."""
    write(run_dir, Status(id=uuid.uuid4().hex, state="running", recipe=recipe, settings={"seed": seed}))


def write_finished(run_dir: Path, record: Record, metrics: dict[str, float], *, is_mirrored: bool) -> None:
    """Mark the run as finished. A folder without fulmen.json gets one only if a mirror needs it."""
    status = read_status(Storage(run_dir)) if is_mirrored else written_status(Storage(run_dir))
    if status:
        note_progress(status, record)
        status.id = record.id
        status.state, status.final, status.mirror = "finished", metrics, None
        write(run_dir, status)


def write_stopped(run_dir: Path) -> None:
    """Mark a folder as stopped that a call has claimed, and then left before its first step."""
    if (status := written_status(Storage(run_dir))) and status.state == "running":
        status.state = "stopped"
        write(run_dir, status)


class StatusFile:
    """`StatusFile` holds the status that rank 0 writes while it trains."""

    def __init__(self, run_dir: Path, record: Record, recipe: dict[str, Any], settings: dict[str, Any]) -> None:
        self.run_dir, self.record = run_dir, record
        self.status = Status(id=record.id, state="running", recipe=recipe, settings=settings)
        self._written = 0.0
        self.update()

    def is_older_than(self, seconds: float) -> bool:
        return time.monotonic() - self._written > seconds

    def update(self, **now: object) -> None:
        """Write the record's progress, with any newer values from `now` over it."""
        note_progress(self.status, self.record)
        vars(self.status).update(now)
        write(self.run_dir, self.status)
        self._written = time.monotonic()
