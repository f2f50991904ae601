"""This file does one update's work: from a state and new data to the next state.

It writes only inside its run's folder.
"""

import dataclasses
import math
import random
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor

from fulmen._support import config, messages, rng
from fulmen._support.names import listing
from fulmen.checkpoint.weights import copied_weights, made_whole
from fulmen.continual import report, witness
from fulmen.continual.memory import Memory
from fulmen.continual.mixing import UpdateData
from fulmen.continual.samples import Packed, Packer, Unpacked
from fulmen.continual.settings import Settings
from fulmen.continual.state import State
from fulmen.data.datamodule import DataModule
from fulmen.module import Module
from fulmen.run.fit import fit_with
from fulmen.run.parts import RunParts
from fulmen.run_folder.record import Record

_MOST_REPLAY = 0.9
_MOST_GROWTH = 1e4  # Of the loss, from the first step to the final weights.


@dataclasses.dataclass(frozen=True)
class Learning:
    """`Learning` trains one update from the state `base`, and scores every task afterwards."""

    module: Module
    settings: Settings
    packer: Packer
    base: State
    task: str | int
    train: Any
    val: Any

    def run(self, parts: RunParts, identity: Mapping[str, str]) -> State:
        module, seed = self.module, self.settings.fit_options.seed
        memory, validation = self._next_memory(), self._next_validation()  # First, as they may refuse the data.
        data = self._data(rng.derive_seed(seed, identity["data"]))
        module.task_id = self.task
        if seed is not None:
            rng.seed_all(seed)
        module.on_update_start()
        result, notes = fit_with(parts, module, data), module.on_update_end()
        record, weights = parts.folder.record, made_whole(copied_weights(module))
        _refuse_a_failed_run(record, result.metrics, weights)
        memory = self._without_nonfinite(memory) if record.skipped_updates else memory  # Else NaN is a mask.
        tasks = {str(task): self._evaluate(result.trainer, task, kept, data.batch_size) for task, kept in validation}
        update = {
            **identity,
            "task_id": self.task,
            "train_size": len(self.train),
            "val_size": 0 if self.val is None else len(self.val),
            "memory_size": len(memory.samples),
            "memory_fraction": self._replay_fraction(),
            "steps": record.steps_completed,
            "seconds": record.seconds,
            "finished_at": datetime.now(UTC).isoformat(timespec="seconds"),
            "stop_reason": result.stop_reason,
            "metrics": _finite(result.metrics),
            **report.scores(module, tasks, self.base.history, fresh=None if self.val is None else str(self.task)),
            "notes": config.plain(notes),
            "witness": witness.take(module, self.settings, self.train),
        }
        return State(weights, [*self.base.history, update], memory, validation)

    def _data(self, seed: int) -> UpdateData:
        settings = self.settings
        return UpdateData(
            settings.for_training.over(self.train),
            settings.for_memory.over(Unpacked(self.base.memory.samples, self.packer)),
            None if self.val is None else settings.for_testing.over(self.val),
            fraction=self._replay_fraction(),
            mixing_seed=seed,
            collate_val=settings.test_collate,
            collate_fn=settings.train_collate,
            batch_size=settings.batch_size,
            num_workers=settings.num_workers,
        )

    def _replay_fraction(self) -> float:
        if not (self.settings.memory_size and self.base.memory.samples):
            return 0.0
        past, given = sum(update["train_size"] for update in self.base.history), self.settings.memory_fraction
        return min(_MOST_REPLAY, past / (past + len(self.train))) if given is None else given

    def _next_memory(self) -> Memory:
        settings = self.settings
        if not settings.memory_size:
            return self.base.memory
        return self.base.memory.after(
            self.train,
            self.packer,
            size=settings.memory_size,
            policy=settings.policy,
            seed=settings.fit_options.seed or 0,
            label_of=settings.label_of,
        )

    def _without_nonfinite(self, memory: Memory) -> Memory:
        """Drop the samples that are not finite, which would spoil batches of every later update."""
        kept = [packed for packed in memory.samples if self.packer.is_finite(packed)]
        if len(kept) < len(memory.samples):
            messages.warn(f"{len(memory.samples) - len(kept)} samples with NaN or infinity are left out of the memory.")
        return dataclasses.replace(memory, samples=kept)

    def _next_validation(self) -> list[tuple[str | int, list[Packed]]]:
        tasks, val = self.base.validation, self.val
        if val is not None:
            indices = sorted(random.Random(0).sample(range(len(val)), min(len(val), self.settings.max_val_samples)))
            others = [(task, kept) for task, kept in tasks if str(task) != str(self.task)]
            tasks = [*others, (self.task, list(self.packer.read(val, indices)))]
        return tasks[-self.settings.max_val_tasks :]

    def _evaluate(
        self, trainer: Trainer, task: str | int, kept: list[Packed], batch_size: int | str
    ) -> dict[str, float]:
        dataset = self.settings.for_testing.over(Unpacked(kept, self.packer))
        data = DataModule(val=dataset, batch_size=batch_size, collate_fn=self.settings.test_collate, seed=0)
        trainer.loggers, self.module.validated_task_id = [], task  # The run's curves have no place for these.
        try:
            metrics: dict[str, float] = dict(*trainer.validate(self.module, data, verbose=False))
        finally:
            self.module.validated_task_id = None
        if spoilt := metrics.keys() - _finite(metrics).keys():
            messages.warn(f"On task {task!r}, {listing(sorted(spoilt))} is not finite, and is left out of the report.")
        return _finite(metrics)


def _finite(metrics: Mapping[str, float]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if math.isfinite(value)}


def _refuse_a_failed_run(record: Record, metrics: Mapping[str, float], weights: Mapping[str, Any]) -> None:
    if 2 * record.skipped_updates > record.steps_completed:
        raise FloatingPointError(
            f"{record.skipped_updates} of {record.steps_completed} steps were not finite, or a callback skipped "
            "them, so the update is not kept. Look at the data and the learning rate."
        )
    losses = [abs(value) for name, value in metrics.items() if name.startswith(("train_loss", "val_loss"))]
    if record.first_loss is not None and max(losses, default=0) > _MOST_GROWTH * max(1, record.first_loss):
        raise FloatingPointError(
            f"The loss grew from {record.first_loss:.3g} to {max(losses):.3g}, so the update is not kept. Lower the "
            "learning rate, or pass gradient_clip_val."
        )
    if broken := [name for name, tensor in weights.items() if isinstance(tensor, Tensor) and tensor.isnan().any()]:
        raise FloatingPointError(f"The update left NaN in {listing(broken)}, so it is not kept.")
