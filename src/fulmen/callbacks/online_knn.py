"""This file scores features by nearest neighbours, against a queue of the latest training samples."""

from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from fulmen._support import config, lightning, messages
from fulmen.callbacks._shared.queue import Queue
from fulmen.callbacks._shared.reader import Reader
from fulmen.callbacks._shared.scoring import Accuracy, ScoringCallback, StepOutput
from fulmen.engine.callback import Context


class OnlineKNN(ScoringCallback):
    """This callback logs `val_<name>_acc`: how often a sample has the label of its nearest training samples.

    Samples with a negative label are left out. The queue of training samples is in the module's checkpoints, but not in
    model.safetensors.

    Args:
        name: It is part of all that the callback logs.
        input, target: The keys of the features and the class numbers, in what forward returns or in the batch.
        queue_length: How many of the latest training samples are kept, over all ranks.
        k: How many neighbours vote. A tie goes to the lowest class.
        distance: "cosine" or "euclidean".
        metrics: torchmetrics in place of the accuracy. They get each class's share of the votes.
        num_classes: The width of the votes, for metrics that need a fixed one. Default: as in the queue.
        chunk_size: At most this many rows of the queue are compared with a batch at a time.
        temperature: Each vote is weighed by `exp(similarity / temperature)`. For "euclidean", the similarity is minus
            the distance. With None, all votes count alike.

    Example:
        knn = fulmen.callbacks.OnlineKNN("knn", input="features", target="label", temperature=0.07)
    """

    def __init__(
        self,
        name: str,
        input: str,
        target: str,
        queue_length: int = 8192,
        k: int = 20,
        *,
        distance: str = "cosine",
        metrics: Any = None,
        num_classes: int | None = None,
        chunk_size: int = 4096,
        temperature: float | None = None,
    ) -> None:
        super().__init__(name, {"acc": Accuracy()} if metrics is None else metrics)
        self.input = input
        self.target = target
        self.k = config.whole_number(k, f"{self}.k")
        self.distance = config.choice(distance, f"{self}.distance", ("cosine", "euclidean"))
        self.num_classes = config.optional_count(num_classes, f"{self}.num_classes")
        self.chunk_size = config.whole_number(chunk_size, f"{self}.chunk_size")
        self.temperature = None if config.is_none(temperature) else config.number(temperature, f"{self}.temperature")
        if self.temperature is not None and self.temperature <= 0:
            raise ValueError(f"{self}.temperature: must be above 0, got {temperature!r}. None gives equal votes.")
        self._queue = Queue(name, config.whole_number(queue_length, f"{self}.queue_length", minimum=self.k))
        self._known: tuple[Tensor, Tensor, int] | None = None  # During a pass: features, labels, classes.

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        super().setup(trainer, module, stage)
        if lightning.is_fresh_fit(trainer, stage):
            self._queue.clear(Context(module))

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, state: object, batch: object, *_: object
    ) -> None:
        readers = [read for read in self.readers(module, state, batch) if read]
        if found := [rows for rows in map(self._read, readers) if rows]:
            features, labels = found[0] if len(found) == 1 else map(torch.cat, zip(*found, strict=True))
            self._queue.append(Context(module), readers[0], features=features, labels=labels)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._queue.merged(Context(module))

    def on_save_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._queue.save_into(Context(module), checkpoint)

    def begin_evaluation(self, module: LightningModule, stage: str) -> None:
        super().begin_evaluation(module, stage)
        self._known = None
        if queue := self._queue.merged(Context(module)):
            usable = queue["features"].isfinite().all(1) & (queue["labels"] >= 0)
            if len(labels := queue["labels"][usable]):
                classes = max(self.num_classes or 0, int(labels.max()) + 1)
                if self.num_classes not in (None, classes):
                    raise ValueError(
                        f"{self}.num_classes: is {self.num_classes}, and training had class {classes - 1}."
                    )
                self._known = (self._prepared(queue["features"][usable]), labels, classes)
        if self._known is None and not module.trainer.sanity_checking:
            messages.warn_once(f"{self} has seen no labelled training batch yet, so it logs nothing.")

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._known = None

    def on_test_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.on_validation_end(trainer, module)

    def output_of(self, module: LightningModule, read: Reader, stage: str) -> StepOutput | None:
        if (found := self._read(read)) is None or self._known is None:
            return None
        known, labels, classes = self._known
        if found[0].shape[1] != known.shape[1]:
            raise read.error(f"{self.input!r} had {known.shape[1]} features in training.")
        distances, rows = self._nearest(self._prepared(found[0]), known)
        weights = torch.ones_like(distances) if self.temperature is None else (-distances / self.temperature).softmax(1)
        votes = known.new_zeros(len(rows), classes).scatter_add_(1, labels[rows], weights)
        return StepOutput({"preds": votes / weights.sum(1, keepdim=True), "target": found[1]}, {}, len(rows))

    def _read(self, read: Reader) -> tuple[Tensor, Tensor] | None:
        if (found := read.rows(self.input, self.target)) is None or not len(found[0]):
            return None
        features, labels = found
        if features.ndim != 2 or labels.ndim != 1 or labels.is_floating_point():
            raise read.error(f"needs {self.input!r} as [samples, features] and {self.target!r} as class numbers.")
        return features, labels.to(features.device, torch.long)

    def _prepared(self, features: Tensor) -> Tensor:
        features = features.to(torch.promote_types(features.dtype, torch.float32))
        return F.normalize(features) if self.distance == "cosine" else features

    def _nearest(self, queries: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
        distances, rows = queries.new_empty(len(queries), 0), queries.new_empty(len(queries), 0, dtype=torch.long)
        for start in range(0, len(known), self.chunk_size):
            chunk = known[start : start + self.chunk_size]
            found = -queries @ chunk.T if self.distance == "cosine" else torch.cdist(queries, chunk)
            found, indices = found.topk(min(self.k, len(chunk)), largest=False)
            distances, rows = torch.cat([distances, found], 1), torch.cat([rows, indices + start], 1)
            distances, best = distances.topk(min(self.k, distances.shape[1]), largest=False)
            rows = rows.gather(1, best)
        return distances, rows
