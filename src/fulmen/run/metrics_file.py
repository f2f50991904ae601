"""Writes metrics.csv, which has each step once however often the run is resumed."""

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from fulmen._support import config, files, messages
from fulmen.run.folder import RunFolder


class MetricsFile(Logger):
    """Logs to the run's metrics.csv. Lightning's `CSVLogger` would delete the file of an earlier start."""

    def __init__(self, folder: RunFolder) -> None:
        super().__init__()
        self.folder = folder
        self._columns: list[str] | None = None  # It is None until the file has been read.
        self._last_row: dict[str, Any] = {}
        self._last_row_start = self._size = self._row_count = 0
        self.rows_with_own_step = 0  # The number of rows, once the user has logged a "step" of their own.

    @property
    def path(self) -> Path:
        return self.folder.path / "metrics.csv"

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str:
        return str(self.path.parent)

    def log_hyperparams(self, *_: object, **__: object) -> None:
        """Do nothing, since config.yaml has them."""

    @rank_zero_only
    def rewind(self, last_step: int, own_rows: int) -> None:
        """Drop the rows that a run wrote after the checkpoint it is resumed from. The first `own_rows` stay."""
        with self._never_failing():
            rows = self._read()
            later = itertools.takewhile(lambda row: int(row["step"]) <= last_step, rows[own_rows:])
            self._rewrite([*rows[:own_rows], *later])
            self.rows_with_own_step = own_rows

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        with self._never_failing():
            self._write(metrics, step)
            if self.rows_with_own_step or "epoch" not in metrics:  # Lightning adds it unless "step" was logged.
                self.rows_with_own_step = self._row_count

    @contextlib.contextmanager
    def _never_failing(self) -> Iterator[None]:
        """Turn a failure to write into a warning, since training must not end over its log."""
        try:
            yield
        except OSError as error:
            self._columns = None
            messages.warn_once(f"Rows are missing from {self.path}, which could not be written: {error.strerror}.")

    def _write(self, metrics: Mapping[str, float], step: int | None) -> None:
        """Append a row, or add to the last one if it has this step. Only a new column rewrites the whole file."""
        if self._columns is None or not self._is_as_written():
            self._rewrite(self._read())
        row: dict[str, Any] = {
            name: value if type(value) is float else config.plain(value) for name, value in metrics.items()
        }
        row["step"] = str(self._last_row.get("step", 0) if step is None else step)
        joins_last_row = row["step"] == self._last_row.get("step")
        row = self._last_row | row if joins_last_row else row
        if not row.keys() <= set(self._columns or ()):
            rows = self._read()
            self._rewrite([*(rows[:-1] if joins_last_row else rows), row])
            return
        with self.path.open("r+b") as file:
            self._last_row_start = file.seek(self._last_row_start) if joins_last_row else file.seek(0, io.SEEK_END)
            file.write(self._lines([row]).encode())
            self._size = file.truncate()
        self._last_row = row
        if not joins_last_row:
            self._row_count += 1

    def _is_as_written(self) -> bool:
        try:
            return self.path.stat().st_size == self._size
        except FileNotFoundError:
            messages.warn_once(f"{self.path} was deleted during the run. It starts again without the earlier rows.")
            return False

    def _read(self) -> list[dict[str, Any]]:
        """Return the file's rows. If it has other lines too, the file is kept under another name."""
        text = self.path.read_text("utf-8-sig", "replace") if self.path.exists() else ""
        lines = text.partition("\0")[0].splitlines(keepends=True)  # A power cut leaves zeros for unsynced lines.
        if lines and not lines[-1].endswith("\n") and lines[-1].count(",") < lines[0].count(","):
            lines.pop()  # A kill has cut it.
        rows = [{n: value for n, value in row.items() if value} for row in csv.DictReader(lines) if any(row.values())]
        for row in rows:
            row["step"] = re.sub(r"\.0*$", "", row.get("step", "").strip())  # A spreadsheet saves 3 as 3.0.
        usable = [row for row in rows if re.fullmatch(r"-?\d+", row["step"]) and None not in row]
        if len(usable) < len(rows):
            kept = files.set_aside(self.path, "unreadable")
            messages.warn(f"{len(rows) - len(usable)} lines of {self.path} are not rows with a step. See {kept.name}.")
        return usable

    def _rewrite(self, rows: list[dict[str, Any]]) -> None:
        self._columns = ["step", "epoch", *sorted({name for row in rows for name in row} - {"step", "epoch"})]
        self._last_row = rows[-1] if rows else {}
        before_last = self._lines([{name: name for name in self._columns}, *rows[:-1]])
        self._last_row_start = len(before_last.encode())
        self.path.parent.mkdir(parents=True, exist_ok=True)
        files.write_text(self.path, before_last + self._lines(rows[-1:]))
        self._size, self._row_count = self.path.stat().st_size, len(rows)

    def _lines(self, rows: Iterable[Mapping[str, Any]]) -> str:
        text = io.StringIO()
        csv.DictWriter(text, self._columns or (), lineterminator="\n").writerows(rows)
        return text.getvalue()
