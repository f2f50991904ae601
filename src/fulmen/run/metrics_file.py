"""This file writes metrics.csv, which has each step once however often the run is resumed."""

import contextlib
import csv
import functools
import io
import itertools
import marshal
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from fulmen._support import config, files, messages
from fulmen._support.text import as_column_name, from_column_name
from fulmen.run.folder import RunFolder


class MetricsFile(Logger):
    """`MetricsFile` logs to the run's metrics.csv.

    Lightning's `CSVLogger` would delete the file of an earlier start.
    """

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
            numbered = enumerate(self._read())
            kept = itertools.takewhile(lambda one: one[0] < own_rows or int(one[1]["step"]) <= last_step, numbered)
            self._rewrite(row for _, row in kept)
            self.rows_with_own_step = own_rows

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self.folder.when_confirmed(functools.partial(self._log, metrics, step))

    def _log(self, metrics: Mapping[str, float], step: int | None) -> None:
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
            self._rewrite(itertools.chain(itertools.islice(self._read(), self._row_count - joins_last_row), [row]))
            return
        line, start = self._line(row), self._last_row_start if joins_last_row else self._size
        with self.path.open("r+b") as file:
            file.seek(start)
            file.write(line)
            if start + len(line) < self._size:
                file.truncate()
        self._last_row_start, self._size = start, start + len(line)
        self._last_row = row
        if not joins_last_row:
            self._row_count += 1

    def _is_as_written(self) -> bool:
        try:
            return self.path.stat().st_size == self._size
        except FileNotFoundError:
            messages.warn_once(f"{self.path} was deleted during the run. It starts again without the earlier rows.")
            return False

    def _read(self) -> Iterator[dict[str, Any]]:
        """Yield the file's rows, one by one. If it has other lines too, a copy of it is kept under another name."""
        if not self.path.exists():
            return
        with self.path.open(encoding="utf-8-sig", errors="replace", newline="\n") as file:
            reader, has_warned = csv.DictReader(_whole_lines(file)), False
            reader.fieldnames = [from_column_name(name) for name in reader.fieldnames or ()]
            for given in reader:
                row = {name: value for name, value in given.items() if value}
                step = re.sub(r"\.0*$", "", row.get("step", "").strip())  # A spreadsheet saves 3 as 3.0.
                if re.fullmatch(r"-?\d+", step) and None not in row:
                    yield row | {"step": step}
                elif row and not has_warned:
                    has_warned, kept = True, files.set_aside(self.path, "unreadable")
                    messages.warn(f"Some lines of {self.path} are not rows with a step. See {kept.name}.")

    def _rewrite(self, rows: Iterable[dict[str, Any]]) -> None:
        """Write the file anew. The header needs all rows' names, so they wait in a temporary file, not in memory."""
        names, self._last_row, self._row_count = set[str](), {}, 0
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=self.path.parent) as waiting:
            for row in rows:
                marshal.dump(row, waiting)
                names.update(row)
                self._last_row, self._row_count = row, self._row_count + 1
            self._columns = ["step", "epoch", *sorted(names - {"step", "epoch"})]
            waiting.seek(0)
            with files.replacing(self.path) as partial, partial.open("wb") as file:
                file.write(self._line({name: as_column_name(name) for name in self._columns}))
                self._last_row_start = file.tell()
                for _ in range(self._row_count):
                    self._last_row_start = file.tell()
                    file.write(self._line(marshal.load(waiting)))
                self._size = file.tell()

    def _line(self, row: Mapping[str, Any]) -> bytes:
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerow([row.get(name, "") for name in self._columns or ()])
        return text.getvalue().encode()


def _whole_lines(file: Iterable[str]) -> Iterator[str]:
    """Yield the lines up to one that a kill has cut, or in which a power cut has left zeros."""
    commas = None
    for line in file:
        line, zero, _ = line.partition("\0")
        commas = line.count(",") if commas is None else commas
        if line.endswith("\n") or line.count(",") >= commas:
            yield line
        if zero:
            return
