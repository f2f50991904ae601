"""`RankMe` logs the effective rank of embeddings (Garrido et al., 2023), which shows collapse without any label."""

from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from fulmen._support import config, lightning
from fulmen._support.metrics import Metrics
from fulmen.callbacks._shared.named import NamedCallback
from fulmen.callbacks._shared.queue import Queue
from fulmen.callbacks._shared.reader import Reader
from fulmen.engine.callback import Context


class RankMe(NamedCallback):
    """This callback logs the effective rank of some features, which falls towards 1 if they collapse.

    It logs `val_<name>` and `test_<name>`, over every sample of the evaluation.

    Args:
        name: It is part of what the callback logs.
        input: The features' key, in what forward returns or in the batch.
        queue_length: A run without validation logs `train_<name>` each epoch, over this many of the latest samples.

    Example:
        rank = fulmen.callbacks.RankMe("rank", input="features")
    """

    def __init__(self, name: str, input: str, *, queue_length: int = 8192) -> None:
        super().__init__(name)
        self.input = input
        self._queue = Queue(name, config.whole_number(queue_length, f"{self}.queue_length"))
        self._grams: dict[int | None, Tensor] = {}  # By loader. Their size does not grow with the samples.

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        super().setup(trainer, module, stage)
        metrics = getattr(module, "metrics", None)
        if self.name == "loss" or (isinstance(metrics, Metrics) and any(self.name in metrics[key] for key in metrics)):
            raise ValueError(f"{self}: the module logs under that name already. Choose another.")
        if lightning.is_fresh_fit(trainer, stage):
            self._queue.clear(Context(module))

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, state: object, batch: object, *_: object
    ) -> None:
        read = None if trainer.enable_validation else self.reader(module, state, batch)
        if read and (embeddings := self._read(read)) is not None:
            self._queue.append(Context(module), read, embeddings=embeddings)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        if not trainer.enable_validation and (queue := self._queue.merged(Context(module))):
            Context(module).log(f"train_{self.name}", _effective_rank(_gram(queue["embeddings"])))

    def on_save_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._queue.save_into(Context(module), checkpoint)

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._grams = {}

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        module: LightningModule,
        state: object,
        batch: object,
        _: int,
        dataloader_idx: int | None = None,
    ) -> None:
        if (read := self.reader(module, state, batch)) and (embeddings := self._read(read)) is not None:
            before = self._grams.get(dataloader_idx)
            if before is not None and len(before) != embeddings.shape[1]:
                raise read.error(f"{self.input!r} had {len(before)} features in the batches before.")
            self._grams[dataloader_idx] = _gram(embeddings) if before is None else before + _gram(embeddings)

    def on_validation_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        context, mine, self._grams = Context(module), {key: g.cpu().numpy() for key, g in self._grams.items()}, {}
        if trainer.sanity_checking:
            return
        totals: dict[int | None, Any] = {}
        for grams in context.all_gather(mine):
            totals |= {loader: totals.get(loader, 0) + torch.from_numpy(gram) for loader, gram in grams.items()}
        name = f"{'test' if trainer.testing else 'val'}_{self.name}"
        for loader, gram in totals.items():
            context.log(name, _effective_rank(gram), dataloader_idx=loader)

    def on_test_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.on_validation_start(trainer, module)

    def on_test_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self.on_validation_batch_end(*args, **kwargs)

    def on_test_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.on_validation_epoch_end(trainer, module)

    def _read(self, read: Reader) -> Tensor | None:
        found = read.rows(self.input)
        if found and found[0].ndim != 2:
            raise read.error(f"needs {self.input!r} as [samples, features].")
        return found[0] if found else None


def _gram(embeddings: Tensor) -> Tensor:
    """Compute the Gram matrix in 64 bits, because it squares the singular values."""
    wide = (embeddings.cpu() if embeddings.is_mps else embeddings).double()
    return wide.T @ wide


def _effective_rank(gram: Tensor) -> float:
    """Return the exponential of the entropy of the singular values' shares."""
    if not gram.isfinite().all():
        return float("nan")
    singular_values = torch.linalg.eigvalsh(gram).clamp(min=0).sqrt()
    total = singular_values.sum()
    return torch.special.entr(singular_values / total).sum().exp().item() if total else 0.0
