"""metrics.csv: one row per step, each once however often the run is resumed."""

import csv
import io
import itertools
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from fulmen._support import config, files


class MetricsFile(Logger):
    """Lightning's `CSVLogger` deletes the file of an earlier start."""

    def __init__(self, run_dir: Path) -> None:
        super().__init__()
        self.path = run_dir / "metrics.csv"
        self._columns: list[str] | None = None  # None: the file has not been read yet.
        self._last_row: dict[str, Any] = {}
        self._last_row_start = 0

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
    def rewind(self, last_step: int) -> None:
        """Drop the rows that a run wrote after the checkpoint it is resumed from."""
        self._rewrite(list(itertools.takewhile(lambda row: int(row["step"]) <= last_step, self._read())))

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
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
            file.truncate()
        self._last_row = row

    def _read(self) -> list[dict[str, Any]]:
        text = self.path.read_text(encoding="utf-8") if self.path.exists() else ""
        text = text.partition("\0")[0]  # What a power cut leaves of unsynced lines.
        rows = csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1]))  # A kill may have cut the last line.
        return [{name: value for name, value in row.items() if value != ""} for row in rows if row.get("step")]

    def _rewrite(self, rows: list[dict[str, Any]]) -> None:
        self._columns = ["step", "epoch", *sorted({name for row in rows for name in row} - {"step", "epoch"})]
        self._last_row = rows[-1] if rows else {}
        before_last = self._lines([{name: name for name in self._columns}, *rows[:-1]])
        self._last_row_start = len(before_last.encode())
        self.path.parent.mkdir(parents=True, exist_ok=True)
        files.write_text(self.path, before_last + self._lines(rows[-1:]))

    def _lines(self, rows: Iterable[Mapping[str, Any]]) -> str:
        text = io.StringIO()
        csv.DictWriter(text, self._columns or (), lineterminator="\n").writerows(rows)
        return text.getvalue()
