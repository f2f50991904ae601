"""This file holds a callback that makes predictions of its own in validation and testing, and scores them."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torchmetrics import Metric

from fulmen._support.metrics import STAGES, parse_metrics
from fulmen._support.ranks import Ranks
from fulmen.callbacks._shared.named import NamedCallback
from fulmen.callbacks._shared.reader import Reader
from fulmen.engine.callback import Context
from fulmen.engine.callback_loop import parts_of_batch
from fulmen.engine.forward.output import StepOutput
from fulmen.engine.logging.evaluation import Evaluation
from fulmen.engine.parallel.passes import PassPlan


class Accuracy(Metric):
    """`Accuracy` counts right predictions without knowing the number of classes, unlike torchmetrics' own.

    A negative target is unlabelled.
    """

    higher_is_better = True
    full_state_update = False
    counts: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("counts", torch.zeros(2, dtype=torch.long), "sum")

    def update(self, preds: Tensor, target: Tensor) -> None:
        self.counts += torch.stack([(preds.argmax(1) == target).sum(), (target >= 0).sum()])

    def compute(self) -> Tensor:
        return self.counts[0] / self.counts[1]


class ScoringCallback(NamedCallback):
    """`ScoringCallback` scores what a subclass's `output_of` predicts for each batch of a validation or a test."""

    def __init__(self, name: str, metrics: Any) -> None:
        """`metrics` are for validation and testing, unless they are given by stage."""
        super().__init__(name)
        is_by_stage = isinstance(metrics, Mapping) and all(key in (*STAGES, "train") for key in metrics)
        by_stage = metrics if is_by_stage else {} if metrics is None else dict.fromkeys(("validate", "test"), metrics)
        named = {stage: {name: [given] if isinstance(given, Metric) else given} for stage, given in by_stage.items()}
        self.metrics = parse_metrics(named, f"{self}.metrics")
        self._evaluation: Evaluation | None = None

    def output_of(self, module: LightningModule, read: Reader, stage: str) -> StepOutput | None:
        raise NotImplementedError

    def readers(self, module: LightningModule, state: object, batch: object) -> list[Reader | None]:
        """Give a reader for the batch, or for each of its passes. It is None where there are no samples."""
        parts = parts_of_batch(module, state, batch)
        return [None if number is None else Reader(str(self), own, rows, number) for number, own, rows in parts]

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        super().setup(trainer, module, stage)
        for name in self.metrics:
            self.metrics[name].reset()
        Context(module).callbacks_metrics[self.name] = self.metrics

    def begin_evaluation(self, module: LightningModule, stage: str) -> None:
        self._evaluation = Evaluation(stage, self.metrics.of(stage), self.name)

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.begin_evaluation(module, "validate")

    def on_test_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.begin_evaluation(module, "test")

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        module: LightningModule,
        state: object,
        batch: object,
        _: int,
        dataloader_idx: int | None = None,
    ) -> None:
        assert self._evaluation is not None
        # Lightning gives no index for a single loader.
        self._evaluation.begin_batch(dataloader_idx, in_passes=PassPlan.of(trainer) is not None)
        for read in filter(None, self.readers(module, state, batch)):
            if output := self.output_of(module, read, "test" if trainer.testing else "validate"):
                self._evaluation.record(output)

    def on_validation_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self._evaluation and not trainer.sanity_checking:
            self._evaluation.finish(trainer, Ranks(trainer.world_size), ())

    def on_test_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self.on_validation_batch_end(*args, **kwargs)

    def on_test_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.on_validation_epoch_end(trainer, module)
