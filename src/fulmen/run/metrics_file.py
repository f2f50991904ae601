"""metrics.csv: one row per step, each once however often the run is resumed."""

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger, TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only

from fulmen._support import config, files, messages
from fulmen.run_folder.record import Record


def rewind_loggers(loggers: Iterable[Logger], record: Record) -> None:
    """Forget what a run logged after the checkpoint that it goes on from."""
    for logger in loggers:
        if isinstance(logger, MetricsFile):
            logger.rewind(record.last_row, record.own_rows)
        elif isinstance(logger, TensorBoardLogger) and not record.own_rows:
            _purge(logger, record.last_row + 1)


@rank_zero_only
def _purge(logger: TensorBoardLogger, step: int) -> None:
    """TensorBoard hides the events from `step` on that came before a writer with this setting."""
    logger.finalize("restarted")
    if len(list(Path(logger.log_dir).glob("events.*"))) > 1:
        type(logger.experiment)(logger.log_dir, purge_step=step).close()


class MetricsFile(Logger):
    """Lightning's `CSVLogger` deletes the file of an earlier start."""

    def __init__(self, run_dir: Path) -> None:
        super().__init__()
        self.path = run_dir / "metrics.csv"
        self._columns: list[str] | None = None  # None: the file has not been read yet.
        self._last_row: dict[str, Any] = {}
        self._last_row_start = self._size = self._row_count = 0
        self.rows_with_own_step = 0  # How many there are, if the user gives some their x.

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str:
        return str(self.path.parent)

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """They are in config.yaml."""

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
        try:
            yield
        except OSError as error:
            self._columns = None
            messages.warn_once(f"Rows are missing from {self.path}, which could not be written: {error.strerror}.")

    def _write(self, metrics: Mapping[str, float], step: int | None) -> None:
        if self._columns is not None and not (self.path.exists() and self.path.stat().st_size == self._size):
            self._columns = None
            if not self.path.exists():
                messages.warn_once(f"{self.path} was deleted during the run. It starts again without the earlier rows.")
        if self._columns is None:
            self._rewrite(self._read())
        row: dict[str, Any] = {name: config.plain(value) for name, value in metrics.items()}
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
        self._last_row, self._row_count = row, self._row_count + (not joins_last_row)

    def _read(self) -> list[dict[str, Any]]:
        """A file with lines that are no rows of ours is kept under another name."""
        text = self.path.read_text("utf-8-sig", "replace") if self.path.exists() else ""
        lines = text.partition("\0")[0].splitlines(keepends=True)  # A power cut leaves zeros for unsynced lines.
        if lines and not lines[-1].endswith("\n") and lines[-1].count(",") < lines[0].count(","):
            lines.pop()  # A kill has cut it.
        rows = [{n: value for n, value in row.items() if value} for row in csv.DictReader(lines) if any(row.values())]
        for row in rows:
            row["step"] = re.sub(r"\.0*$", "", row.get("step", "").strip())  # As a spreadsheet writes it.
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
