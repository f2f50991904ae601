"""This file chooses a run's loggers, and takes them back to the checkpoint that a run resumes from."""

import contextlib
import functools
import os
from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only

from fulmen._support import lightning
from fulmen.run.folder import RunFolder
from fulmen.run.metrics_file import MetricsFile
from fulmen.run_folder.record import Record


class RunTensorBoard(TensorBoardLogger):
    """`RunTensorBoard` writes events into the folder that the run has chosen by the time it begins."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        super().__init__(self.save_dir, name="", version="", default_hp_metric=False, flush_secs=1)
        self._has_saved = False
        self._earlier_files: set[Path] | None = None  # Those that were there before this start opened its own.

    @property
    def save_dir(self) -> str:
        return str(self.folder.path / "tensorboard")

    @property
    def root_dir(self) -> str:
        return self.save_dir

    @property
    def experiment(self) -> Any:
        if self._earlier_files is None:
            self._earlier_files = set(Path(self.save_dir).glob("events.*"))
        return super().experiment

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        self.folder.when_confirmed(functools.partial(self._log, metrics, step))

    def _log(self, metrics: Mapping[str, Any], step: int | None) -> None:
        """Write a row's numbers as one event. Each event costs as much as a small model's step."""
        from tensorboard.compat.proto.summary_pb2 import Summary

        numbers = {name: value for name, value in metrics.items() if type(value) in (int, float)}
        if numbers:
            values = [Summary.Value(tag=name, simple_value=value) for name, value in numbers.items()]
            self.experiment._get_file_writer().add_summary(Summary(value=values), step)
        super().log_metrics({name: value for name, value in metrics.items() if name not in numbers}, step)

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        self.folder.when_confirmed(functools.partial(super().log_hyperparams, *args, **kwargs))

    @rank_zero_only
    def discard(self) -> None:
        """Delete the file that this start has opened. Lightning has it opened before any hook can refuse the call."""
        if self._earlier_files is None:
            return
        self.experiment.close()
        for path in set(Path(self.save_dir).glob(f"events.*.{os.getpid()}.*")) - self._earlier_files:
            path.unlink()
        with contextlib.suppress(OSError):
            Path(self.save_dir).rmdir()
        lightning.forget_experiment(self)
        self._earlier_files, self._has_saved = None, False

    def save(self) -> None:
        """Save only at the first call. Lightning calls this after each row, and would wait for the writer's thread."""
        if not self._has_saved:
            self._has_saved = True
            self.folder.when_confirmed(super().save)


def with_own_loggers(given: list[Logger], folder: RunFolder) -> list[Logger]:
    """Return the user's loggers and then the run's, so that `self.logger` is the user's first one."""
    # This cannot wait for a hook, since a CSVLogger deletes metrics.csv before any hook runs.
    if any(isinstance(logger, CSVLogger) and Path(logger.log_dir).resolve() == folder.path for logger in given):
        raise ValueError("CSVLogger: the run writes metrics.csv there itself. Leave it out, or give it a name.")
    if find_spec("tensorboard") and not any(isinstance(logger, TensorBoardLogger) for logger in given):
        return [*given, RunTensorBoard(folder), MetricsFile(folder)]
    return [*given, MetricsFile(folder)]


def discard_events(loggers: Iterable[Logger]) -> None:
    for logger in loggers:
        if isinstance(logger, RunTensorBoard):
            logger.discard()


def rewind_loggers(loggers: Iterable[Logger], record: Record) -> None:
    """Forget what a run logged after the checkpoint that it goes on from."""
    for logger in loggers:
        if isinstance(logger, MetricsFile):
            logger.rewind(record.last_row, record.own_rows)
        elif isinstance(logger, TensorBoardLogger) and not record.own_rows:
            _purge(logger, record.last_row + 1)


@rank_zero_only
def _purge(logger: TensorBoardLogger, step: int) -> None:
    """Make TensorBoard hide the events from `step` on that earlier starts of the run have written."""
    logger.finalize("restarted")
    if len(list(Path(logger.log_dir).glob("events.*"))) > 1:
        for _ in range(2):  # Its reader takes the first such mark that it meets for the run's beginning.
            type(logger.experiment)(logger.log_dir, purge_step=step).close()
