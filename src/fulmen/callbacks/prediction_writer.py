"""Predictions to files: each sample once, in data set order, in bounded memory."""

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from lightning.pytorch import LightningModule, Trainer
from safetensors.torch import load_file, save_file
from torch import Tensor

from fulmen._support import config, files, lightning
from fulmen._support.ranks import Ranks
from fulmen.callbacks._shared.reader import Reader
from fulmen.engine.callback import Callback, Context

_PLACE = " place"  # Sorts the samples: the index in the data set where it is known, else the order of arrival.
_MOST_ROWS_IN_A_BATCH = 2**24
_FILE = re.compile(r"predictions(-loader\d+)?-\d+\.safetensors")


class PredictionWriter(Callback):
    """During `predict`, writes `folder/predictions-00000.safetensors` and so on, in place of earlier ones.

    With several loaders the names begin with `predictions-loader<i>`.

    Args:
        keys: Of the state, or of a mapping batch. Each has one row per sample.
        folder: Made if it is not there.
        rows_per_file: Also bounds the memory that writing takes.
    """

    def __init__(self, keys: str | Sequence[str], folder: str | Path, *, rows_per_file: int = 65536) -> None:
        self.keys = [keys] if isinstance(keys, str) else list(keys)
        if not self.keys:
            raise ValueError("PredictionWriter.keys: name at least one key of the state.")
        self.folder = Path(folder).expanduser()
        self.rows_per_file = config.whole_number(rows_per_file, "PredictionWriter.rows_per_file")
        self._spills: list[_Spill] = []

    def on_predict_start(self, trainer: Trainer, module: LightningModule) -> None:
        writers = [callback for callback in lightning.callbacks_of(trainer) if isinstance(callback, PredictionWriter)]
        if sum(writer.folder.resolve() == self.folder.resolve() for writer in writers) > 1:
            raise ValueError(f"Two PredictionWriters write to {self.folder}. Give each its own folder.")
        self.folder.mkdir(parents=True, exist_ok=True)
        self._spills = [_Spill(self.folder, self.rows_per_file) for _ in lightning.loaders_of(trainer)]

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        module: LightningModule,
        state: object,
        batch: object,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        read, spill = Reader("PredictionWriter", state, batch), self._spills[dataloader_idx]
        if Context(module).is_filler or (found := read.rows(*self.keys)) is None:
            return
        indices = lightning.predicted_indices(lightning.loaders_of(trainer)[dataloader_idx], batch_idx)
        first = (batch_idx * trainer.world_size + trainer.global_rank) * _MOST_ROWS_IN_A_BATCH
        places = first + torch.arange(len(found[0])) if indices is None else torch.tensor(indices)
        if len(places) != len(found[0]):
            raise read.error(f"needs one row per sample in {self.keys[0]!r}, and the batch has {len(places)}.")
        columns = {key: tensor.cpu() for key, tensor in zip(self.keys, found, strict=True)}
        shapes = {key: list(column.shape[1:]) for key, column in columns.items()}
        if spill.shapes not in (None, shapes):
            raise read.error(f"earlier rows had the shapes {spill.shapes}. Pad all batches to the same shape.")
        spill.shapes = shapes
        spill.add({**columns, _PLACE: places})

    def on_predict_end(self, trainer: Trainer, module: LightningModule) -> None:
        ranks, written = Ranks(trainer.world_size), set()
        for loader, spill in enumerate(self._spills):
            written |= self._write(spill, ranks, "predictions" + f"-loader{loader}" * (len(self._spills) > 1))
        for path in self.folder.iterdir() if trainer.is_global_zero else ():
            if _FILE.fullmatch(path.name) and path not in written:
                path.unlink()
        self.on_exception()
        trainer.strategy.barrier()

    def on_exception(self, *_: object) -> None:
        for spill in self._spills:
            spill.scratch.cleanup()
        self._spills = []

    def _write(self, spill: "_Spill", ranks: Ranks, stem: str) -> set[Path]:
        spill.flush()
        places = torch.cat(ranks.all_gather(torch.cat([torch.empty(0, dtype=torch.long), *spill.places]))).unique()
        written = set()
        for number, wanted in enumerate(places.split(self.rows_per_file) if len(places) else ()):
            if parts := [part for theirs in ranks.gather(spill.rows_between(wanted[0], wanted[-1])) for part in theirs]:
                columns = _joined(parts)
                found, order = columns.pop(_PLACE).sort(stable=True)
                rows = order[torch.searchsorted(found, wanted)]  # The first of each: a sampler may pad with repeats.
                written.add(path := self.folder / f"{stem}-{number:05}.safetensors")
                with files.replacing(path) as partial:
                    save_file({key: column[rows].contiguous() for key, column in columns.items()}, partial)
        return written


class _Spill:
    """One rank's rows of one loader, in temporary files."""

    def __init__(self, folder: Path, rows_per_file: int) -> None:
        self.scratch = tempfile.TemporaryDirectory(prefix=".predicting-", dir=folder)
        self.rows_per_file = rows_per_file
        self.shapes: dict[str, list[int]] | None = None
        self.places: list[Tensor] = []  # Per file.
        self._waiting: list[dict[str, Tensor]] = []
        self._rows = 0

    def add(self, columns: dict[str, Tensor]) -> None:
        self._waiting.append(columns)
        self._rows += len(columns[_PLACE])
        if self._rows >= self.rows_per_file:
            self.flush()

    def flush(self) -> None:
        if self._rows:
            columns = _joined(self._waiting)
            save_file(columns, Path(self.scratch.name, str(len(self.places))))
            self.places.append(columns[_PLACE])
        self._waiting, self._rows = [], 0

    def rows_between(self, first: Tensor, last: Tensor) -> list[dict[str, Tensor]]:
        return [
            {key: column[wanted] for key, column in load_file(Path(self.scratch.name, str(number))).items()}
            for number, places in enumerate(self.places)
            if (wanted := (first <= places) & (places <= last)).any()
        ]


def _joined(parts: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {key: torch.cat([part[key] for part in parts]).contiguous() for key in parts[0]}
