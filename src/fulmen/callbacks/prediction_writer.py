"""This file writes predictions to files: each sample once, in data set order, in bounded memory."""

import itertools
import json
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from safetensors.torch import save_file
from torch import Tensor

from fulmen._support import config, files, lightning, messages
from fulmen._support.names import listing
from fulmen._support.ranks import Ranks
from fulmen.callbacks._shared.reader import Reader
from fulmen.engine.callback import Callback, Context

Columns = dict[str, Any]  # Tensors, and NumPy arrays of texts.
_PLACE = " place"  # Sorts the samples: the index in the data set where it is known, else the order of arrival.
_MOST_ROWS_IN_A_BATCH = 2**24
_MOST_BYTES_OF_TEXT = 90_000_000  # safetensors allows 100 MB for a file's header, where the texts are.
_FILE = re.compile(r"predictions(-loader\d+)?-\d+\.safetensors")


class PredictionWriter(Callback):
    """During `predict`, this callback writes `folder/predictions-00000.safetensors` and so on.

    Each sample is there once, in the dataset's order. The files of an earlier call move to `folder/earlier-1`, and so
    on. With several loaders the names begin with `predictions-loader<i>`.

    Args:
        keys: Keys of what forward returns, or of the batch. Each has one row per sample, all of one shape, or is a list
            with a text for each. Texts go in a file's metadata, where
            `json.loads(safe_open(path, "pt").metadata()[key])` reads them.
        folder: It is made if it is not there.
        rows_per_file: This also bounds the memory that writing takes. A file has fewer if their texts exceed 90 MB.

    Example:
        trainer = lightning.Trainer(callbacks=[fulmen.callbacks.PredictionWriter(["features"], "features")])
        trainer.predict(module, data, return_predictions=False)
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
        if Context(module).is_filler or (columns := self._columns(read)) is None:
            return
        count = len(columns[self.keys[0]])
        indices = lightning.predicted_indices(lightning.loaders_of(trainer)[dataloader_idx], batch_idx)
        first = (batch_idx * trainer.world_size + trainer.global_rank) * _MOST_ROWS_IN_A_BATCH
        places = first + torch.arange(count) if indices is None else torch.tensor(indices)
        if any(len(column) != len(places) for column in columns.values()):
            raise read.error(f"needs one row per sample in {listing(self.keys)}, and the batch has {len(places)}.")
        shapes = {key: list(column.shape[1:]) for key, column in columns.items()}
        if spill.shapes not in (None, shapes):
            raise read.error(f"earlier rows had the shapes {spill.shapes}. Pad all batches to the same shape.")
        spill.shapes = shapes
        spill.add({**columns, _PLACE: places})

    def _columns(self, read: Reader) -> Columns | None:
        texts = {key: np.array(value, dtype=object) for key in self.keys if _is_texts(value := read(key))}
        keys = [key for key in self.keys if key not in texts]
        found = read.rows(*keys)
        return None if found is None else {key: rows.cpu() for key, rows in zip(keys, found, strict=True)} | texts

    def on_predict_end(self, trainer: Trainer, module: LightningModule) -> None:
        ranks = Ranks(trainer.world_size)
        if trainer.is_global_zero:
            self._move_earlier_files()
        for loader, spill in enumerate(self._spills):
            stem = f"predictions-loader{loader}" if len(self._spills) > 1 else "predictions"
            self._write(spill, ranks, stem)
        self.on_exception()
        trainer.strategy.barrier()

    def _move_earlier_files(self) -> None:
        if earlier := [path for path in self.folder.iterdir() if _FILE.fullmatch(path.name)]:
            folders = (self.folder / f"earlier-{number}" for number in itertools.count(1))
            (kept := next(folder for folder in folders if not folder.exists())).mkdir()
            for path in earlier:
                path.rename(kept / path.name)
            messages.info(f"The predictions of an earlier call are now in {kept}.")

    def on_exception(self, *_: object) -> None:
        for spill in self._spills:
            spill.scratch.cleanup()
        self._spills = []

    def _write(self, spill: "_Spill", ranks: Ranks, stem: str) -> None:
        spill.flush()
        places = torch.cat(ranks.all_gather(torch.cat([torch.empty(0, dtype=torch.long), *spill.places]))).unique()
        if not len(places):
            return
        numbers = itertools.count()
        for wanted in places.split(self.rows_per_file):
            if parts := [part for theirs in ranks.gather(spill.rows_between(wanted[0], wanted[-1])) for part in theirs]:
                columns = _joined(parts)
                found, order = columns.pop(_PLACE).sort(stable=True)
                rows = order[torch.searchsorted(found, wanted)]  # The first of each: a sampler may pad with repeats.
                for fitting in _within_header_limit(_picked(columns, rows)):
                    with files.replacing(self.folder / f"{stem}-{next(numbers):05}.safetensors") as partial:
                        _save(fitting, partial)


class _Spill:
    """`_Spill` keeps one rank's rows of one loader in temporary files."""

    def __init__(self, folder: Path, rows_per_file: int) -> None:
        self.scratch = tempfile.TemporaryDirectory(prefix=".predicting-", dir=folder)
        self.rows_per_file = rows_per_file
        self.shapes: dict[str, list[int]] | None = None
        self.places: list[Tensor] = []  # Per file.
        self._waiting: list[Columns] = []
        self._rows = 0

    def add(self, columns: Columns) -> None:
        self._waiting.append(columns)
        self._rows += len(columns[_PLACE])
        if self._rows >= self.rows_per_file:
            self.flush()

    def flush(self) -> None:
        if self._rows:
            columns = _joined(self._waiting)
            torch.save(
                {key: one if isinstance(one, Tensor) else list(map(str, one)) for key, one in columns.items()},
                Path(self.scratch.name, str(len(self.places))),
            )
            self.places.append(columns[_PLACE])
        self._waiting, self._rows = [], 0

    def rows_between(self, first: Tensor, last: Tensor) -> list[Columns]:
        return [
            _picked(_load(Path(self.scratch.name, str(number))), wanted)
            for number, places in enumerate(self.places)
            if (wanted := (first <= places) & (places <= last)).any()
        ]


def _is_texts(value: object) -> bool:
    return (
        isinstance(value, list | tuple | np.ndarray) and len(value) > 0 and all(isinstance(one, str) for one in value)
    )


def _joined(parts: list[Columns]) -> Columns:
    joins: Any = {key: torch.cat if isinstance(column, Tensor) else np.concatenate for key, column in parts[0].items()}
    return {key: join([part[key] for part in parts]) for key, join in joins.items()}


def _picked(columns: Columns, rows: Tensor) -> Columns:
    return {key: column[rows if isinstance(column, Tensor) else rows.numpy()] for key, column in columns.items()}


def _texts_of(columns: Columns) -> dict[str, str]:
    return {key: json.dumps(list(column)) for key, column in columns.items() if not isinstance(column, Tensor)}


def _within_header_limit(columns: Columns) -> Iterator[Columns]:
    """Yield the rows in halves of halves, until each part's texts fit into one file."""
    count = len(next(iter(columns.values())))
    if count == 1 or len(json.dumps(_texts_of(columns))) <= _MOST_BYTES_OF_TEXT:
        yield columns
        return
    for rows in torch.arange(count).chunk(2):
        yield from _within_header_limit(_picked(columns, rows))


def _save(columns: Columns, path: Path) -> None:
    tensors = {key: column.contiguous() for key, column in columns.items() if isinstance(column, Tensor)}
    save_file(tensors, path, metadata=_texts_of(columns) or None)


def _load(path: Path) -> Columns:
    spilled = torch.load(path, mmap=True, weights_only=True)
    return {key: one if isinstance(one, Tensor) else np.array(one, dtype=object) for key, one in spilled.items()}
