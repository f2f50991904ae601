"""This file writes updates.bin and incidents.jsonl, which have each update once however often the run is resumed."""

import contextlib
import functools
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from lightning.pytorch import LightningModule

from fulmen._support import files, messages
from fulmen.engine.engine import loop_of
from fulmen.engine.journal import Journal
from fulmen.engine.training import Training
from fulmen.run.folder import RunFolder
from fulmen.run.loggers import RunTensorBoard
from fulmen.run.metrics_file import MetricsFile
from fulmen.run_folder import status, updates
from fulmen.run_folder.incidents import INCIDENTS, UpdateReport, read_incidents
from fulmen.run_folder.storage import Storage
from fulmen.run_folder.updates import UPDATES, UpdateRow

_SECONDS_BETWEEN_WRITES = 1


class RunJournal(Journal):
    """`RunJournal` serves one fit.

    Only rank 0 writes, and only once the folder's run has turned out to be this call's.
    """

    keeps_updates = True

    def __init__(self, folder: RunFolder, module: LightningModule) -> None:
        self._folder, self._module, self._trainer = folder, module, module.trainer
        self._is_writer = module.trainer.is_global_zero
        self._follows_resume = folder.start is not None
        self._source = self._parents_folder() if folder.is_branching else folder.path  # It has the earlier rows.
        self._unwritten = bytearray()
        self._next_write: float | None = None  # It is None until the files have been rewound.

    @functools.cached_property
    def _training(self) -> Training:
        return loop_of(self._module).training

    def _parents_folder(self) -> Path | None:
        parent = self._folder.record.parent or {}
        path = Path(parent["checkpoint"]).parent.parent
        found = status.written_status(Storage(path))
        return path if found and found.id == parent["id"] else None

    def rewind(self, step: int, number: int) -> None:
        """Keep what was written before this step, which follows this many updates. A branch takes its parent's."""
        if not self._is_writer:
            return
        self._next_write = 0
        with self._never_failing():
            source = Storage(self._source) if self._source and number else None
            rows = updates.parse(source.read(UPDATES) if source else None)
            reports = [one for one in read_incidents(source) if one.step < step] if source else []
            with files.replacing(self._folder.path / UPDATES) as partial:
                partial.write_bytes(updates.HEADER + rows[rows["number"] < number].tobytes())
            if reports:
                files.write_text(self._folder.path / INCIDENTS, "".join(f"{one.to_json()}\n" for one in reports))
            else:
                files.remove(self._folder.path / INCIDENTS)

    def add_updates(self, rows: Sequence[UpdateRow]) -> None:
        if not self._is_writer:
            return
        for row in rows:
            self._unwritten += row.packed(follows_resume=self._follows_resume)
            self._follows_resume = False
        training = self._training
        if training.moment.is_logging_step and training.adapter.is_plain and training.updater.history:
            self._log_norm(training.updater.history.grad_norm, training.moment.number)
        if self._next_write is not None and (rows[-1].is_skipped or time.monotonic() >= self._next_write):
            self.flush()

    def _log_norm(self, norm: float | None, number: int) -> None:
        """Give a plain module's gradient norm to the run's own loggers. The user's get what Lightning would send."""
        if norm is None or not {"step", "grad_norm"}.isdisjoint(self._training.run.user_log.names):
            return
        for logger in self._trainer.loggers:
            if isinstance(logger, MetricsFile | RunTensorBoard):
                logger.log_metrics({"grad_norm": norm, "epoch": self._trainer.current_epoch}, step=number)

    def add_incident(self, report: UpdateReport) -> None:
        if self._is_writer:
            self._folder.when_confirmed(functools.partial(self._append_incident, report))

    def _append_incident(self, report: UpdateReport) -> None:
        with self._never_failing(), (self._folder.path / INCIDENTS).open("a", encoding="utf-8") as file:
            file.write(f"{report.to_json()}\n")

    def flush(self) -> None:
        if not self._unwritten or self._next_write is None:
            return
        self._next_write = time.monotonic() + _SECONDS_BETWEEN_WRITES
        with self._never_failing(), (self._folder.path / UPDATES).open("ab") as file:
            if not (size := file.tell()):
                file.write(updates.HEADER)
            elif part_of_a_row := (size - len(updates.HEADER)) % updates.ROW.size:  # A full disk has left it.
                file.truncate(size - part_of_a_row)
            content, self._unwritten = self._unwritten, bytearray()
            file.write(content)

    @contextlib.contextmanager
    def _never_failing(self) -> Iterator[None]:
        """Turn a failure to write into a warning, since training must not end over its log."""
        try:
            yield
        except OSError as error:
            messages.warn_once(f"Some updates are missing from the journal in {self._folder.path}: {error.strerror}.")
