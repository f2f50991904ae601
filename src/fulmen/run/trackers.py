"""This file keeps a run one run in W&B and MLflow too, however often it is resumed, and hands them its checkpoints."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path

from lightning.pytorch.loggers import Logger, MLFlowLogger, WandbLogger

from fulmen._support import lightning
from fulmen.run_folder.record import Record


def trackers_among(loggers: Iterable[Logger]) -> dict[str, Logger]:
    """Return them by names that are the same at each start."""
    found: dict[str, Logger] = {}
    for logger in loggers:
        for kind in (WandbLogger, MLFlowLogger):
            if isinstance(logger, kind):
                found[f"{kind.__name__} {sum(name.startswith(kind.__name__) for name in found)}"] = logger
    return found


class Trackers:
    """`Trackers` points the trackers at the runs that a folder's record names, unless the user has chosen others."""

    def __init__(self) -> None:
        self._pointed: list[Logger] = []

    def join(self, loggers: Iterable[Logger], record: Record) -> None:
        """Point the trackers at the run's own, before Lightning opens them.

        Those of a folder that was passed over are let go.
        """
        for logger in self._pointed:
            lightning.point_tracker_at(logger, None)
        self._pointed = []
        for name, logger in trackers_among(loggers).items():
            if not lightning.has_tracker_run(logger):
                self._pointed.append(logger)
                lightning.point_tracker_at(logger, record.tracker_runs.get(name))


def note_runs(loggers: Iterable[Logger], record: Record) -> None:
    """Remember the trackers' runs. Only rank 0 has them."""
    record.note_tracker_runs({name: str(logger.version) for name, logger in trackers_among(loggers).items()})


@dataclasses.dataclass
class RunCheckpoints:
    """`RunCheckpoints` has what the trackers read from a `ModelCheckpoint` to upload its files, for `log_model`."""

    last_model_path: str = ""
    best_model_path: str = ""
    best_model_score: float | None = None
    current_score: float | None = None
    monitor: str | None = None
    mode: str | None = None
    save_top_k: int = 1

    def follow(self, record: Record, folder: Path) -> None:
        self.last_model_path = str(folder / record.kept[-1])
        self.best_model_path = str(folder / (record.final_name() or record.kept[-1]))
        self.best_model_score, self.monitor, self.mode = record.best_score, record.monitor, record.mode
        self.current_score = record.last_metrics.get(str(record.monitor))
