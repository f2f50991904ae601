"""This file holds what the engine tells a run's folder about each update."""

from collections.abc import Sequence

from fulmen.run_folder.incidents import UpdateReport
from fulmen.run_folder.updates import UpdateRow


class Journal:
    """The engine calls these on all ranks, with the same values. The stock Trainer's journal keeps nothing."""

    keeps_updates = False

    def add_updates(self, rows: Sequence[UpdateRow]) -> None:
        """Called with the latest updates, as soon as their values are on the host."""

    def add_incident(self, report: UpdateReport) -> None:
        """Called with the report on an update that has been dropped."""

    def flush(self) -> None:
        """Called before a save, and when the run ends."""
