"""`Run` opens a run without its module or its data."""

import csv
import io
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from fulmen._support.text import from_column_name
from fulmen.run_folder import updates
from fulmen.run_folder.incidents import UpdateReport, read_incidents
from fulmen.run_folder.status import checkpoints_of, read_config, read_status
from fulmen.run_folder.storage import Storage

if TYPE_CHECKING:
    import numpy as np
    from torch import nn

M = TypeVar("M", bound="nn.Module")


class Run:
    """`Run` opens a run's folder or its mirror, also while it trains.

    Each attribute is read anew, and nothing is written.

    Args:
        path: A folder, or an fsspec URL.

    Example:
        run = fulmen.Run("runs/a")
        print(run.status, run.metrics["val_loss"])
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._storage = Storage(path)
        with self._storage.explained("Could not read"):
            self._storage.entries()
        read_status(self._storage)

    def __repr__(self) -> str:
        return f"Run({self._storage.shown!r})"

    @property
    def status(self) -> str:
        """One of "running", "stopped" and "finished"."""
        return read_status(self._storage).state

    @property
    def config(self) -> dict[str, Any]:
        """The contents of config.yaml: your `config`, and under "fulmen" the options, recipes and provenance.

        The provenance has the versions of Python and the main packages, the devices, and the script's git commit. Its
        `dirty` means that a tracked file had changed, or that the script was not tracked.
        """
        return read_config(self._storage)

    @property
    def metrics(self) -> dict[str, float]:
        """What was logged for the final weights; before the run's end, for those that would be final now.

        The scores of `result.trainer.test` are among them.
        """
        status = read_status(self._storage)
        if status.final is not None:
            return status.final | status.test
        if status.mirror is not None or not checkpoints_of(self._storage, status):
            return (status.best or status.last) | status.test
        from fulmen.run_folder.final import read_final

        return read_final(self._storage).metrics | status.test

    @property
    def history(self) -> dict[str, list[tuple[int, float]]]:
        """Every logged value: `{name: [(step, value), ...]}`."""
        return history_of(self._storage)

    @property
    def updates(self) -> "np.recarray":
        """A NumPy record array with one row for each update, and the fields `step`, `loss`, `grad_norm` and `skipped`.

        A branch has its parent's rows too. Several losses are added up, and several optimizers have one norm. An fp16
        overflow counts as skipped. Under manual optimization the losses are those given to `manual_backward`, and the
        norm is taken after any clipping.

        Example:
            updates = fulmen.Run("runs/a").updates
            print(updates.step[updates.skipped], updates.grad_norm.max())
        """
        import numpy as np  # Slow to import.

        rows = updates.parse(self._storage.read(updates.UPDATES))
        columns = [rows["step"], rows["loss"], rows["grad_norm"], rows["flags"] & updates.SKIPPED != 0]
        return np.rec.fromarrays(columns, names="step,loss,grad_norm,skipped")  # type: ignore[call-overload]

    @property
    def incidents(self) -> list[UpdateReport]:
        """The reports on the first five updates that were skipped, as not finite or at a callback's word.

        The run makes each when it happens. It runs the update's batches again with hooks on every layer, and then their
        samples, for up to 30 seconds. Training goes on with the bits that it would have had anyway, but what the step
        changes outside the module, such as a global counter, is not put back. If the module holds an iterator, nothing
        is run again, and only the data is searched for NaN. An update holds at most 32 batches and 64 MB for this, so
        the report on a longer one sees its last batches.
        """
        return read_incidents(self._storage)

    @property
    def checkpoints(self) -> list[Any]:
        """Their paths, oldest first; URLs if the run is not local."""
        storage = self._storage
        names = [f"checkpoints/{name}" for name in checkpoints_of(storage, read_status(storage)).values()]
        return [Path(storage.path(name)) if storage.is_local else storage.inside(name).shown for name in names]

    def load_into(self, module: M, only: str | None = None) -> M:
        """Load the final weights, and return the module. One error names all that are missing or do not fit.

        Args:
            module: Any torch module with the networks under the run's keywords. It may lack some of them. Or a bare
                network, which gets the weights of the one in the run that has the same names.
            only: A regex that chooses submodules by name, as `modules` does in `optim`. For a bare network it says
                which of the run's is meant, if several fit.

        Example:
            fulmen.Run("runs/a").load_into(module, only="backbone")
        """
        from fulmen.optim.selector import parse_patterns
        from fulmen.run_folder import final

        patterns = () if only is None else parse_patterns(only, "only")
        final.load_into(module, final.read_final(self._storage), patterns)
        return module


def history_of(storage: Storage) -> dict[str, list[tuple[int, float]]]:
    text = storage.text("metrics.csv").partition("\0")[0]
    rows = csv.reader(io.StringIO(text[: text.rfind("\n") + 1], newline=""))  # The last line may be half written.
    names = list(map(from_column_name, next(rows, [])))
    columns: list[list[tuple[int, float]]] = [[] for _ in names]
    try:
        for row in filter(None, rows):
            step = int(float(row[0]))
            for column, cell in zip(columns[1:], row[1:], strict=False):
                if cell:
                    column.append((step, float(cell)))
    except (ValueError, OverflowError, csv.Error) as error:
        raise ValueError(f"{storage}/metrics.csv is damaged in line {rows.line_num}: {error}") from None
    return {name: column for name, column in zip(names, columns, strict=True) if column}
