"""Where in the run training stands, and putting Lightning's loops and the loader back there."""

from dataclasses import dataclass
from typing import Any

from lightning.pytorch import Trainer

from fulmen._support import lightning, messages, rng
from fulmen.engine.glue import ReplayedLoader
from fulmen.engine.glue import ResumableLoader


@dataclass
class Position:
    """The last finished batch, and what is still owed for it."""

    epoch: int
    batches_done: int
    total_batches: int
    logger_step: int
    is_last_batch: bool
    awaits_validation: bool = True  # If one is scheduled there.
    epoch_is_closed: bool = False
    all_have_epoch: bool = True  # False in an epoch begun at format 1, when only a sampler got `set_epoch`.
    is_timed_validation: bool = False  # Whether the clock, or `validate_every`, has called for one there.

    def ends_window(self, trainer: Trainer) -> bool:
        return self.is_last_batch or self.batches_done % trainer.accumulate_grad_batches == 0

    @classmethod
    def after(cls, trainer: Trainer, batch_idx: int, before: "Position | None") -> "Position":
        """Asked in `on_train_batch_end`."""
        total, step = trainer.fit_loop.total_batch_idx + 1, lightning.logger_step(trainer)
        position = cls(trainer.current_epoch, batch_idx + 1, total, step, is_last_batch(trainer, batch_idx))
        position.logger_step += position.ends_window(trainer)
        position.all_have_epoch = before is None or before.all_have_epoch or before.epoch != position.epoch
        return position

    def write_into(self, loop_state: dict[str, Any]) -> None:
        lightning.rewrite_loop_state(
            loop_state,
            epochs_done=self.epoch + self.epoch_is_closed,
            batches_done=0 if self.epoch_is_closed else self.batches_done,
            total_batches=self.total_batches,
            logger_step=self.logger_step,
            is_last=self.is_last_batch and not self.epoch_is_closed,
        )


def is_last_batch(trainer: Trainer, batch_idx: int) -> bool:
    return trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches


def training_loaders(trainer: Trainer) -> list[Any]:
    """The user's own, without our wrapper."""
    found = lightning.loaders_of(trainer)
    return [part for loader in found for part in (loader.parts if isinstance(loader, ReplayedLoader) else [loader])]


def set_epoch(trainer: Trainer, *, everywhere: bool = True) -> None:
    """Lightning tells only a loader's sampler. `DataModule`'s loaders see to it themselves."""
    for loader in training_loaders(trainer):
        holders = [getattr(loader, "sampler", None), getattr(getattr(loader, "batch_sampler", None), "sampler", None)]
        if everywhere and not isinstance(loader, ResumableLoader):
            holders = [loader, getattr(loader, "dataset", None), *rng.samplers_of(loader)]
        for holder in holders:
            if callable(getattr(holder, "set_epoch", None)):
                holder.set_epoch(trainer.current_epoch)  # type: ignore[union-attr]


def resumable_loader(trainer: Trainer) -> ResumableLoader | None:
    loader = trainer.train_dataloader
    return loader if isinstance(loader, ResumableLoader) else None


def prepare_loader(trainer: Trainer, position: Position, in_data: dict[str, Any] | None, first_epoch: int) -> list[str]:
    """Called as training starts. Returns what has changed about the data."""
    changes, every = [], trainer.reload_dataloaders_every_n_epochs  # type: ignore[attr-defined]
    if every and (since := (trainer.current_epoch - first_epoch) % every) and not restores_itself(trainer):
        lightning.reload_as_of(trainer, trainer.current_epoch - since)
    loader = resumable_loader(trainer) if in_data is not None else None
    if loader is not None and in_data is not None:
        changes += loader.changes_since(in_data)
    if not position.epoch_is_closed:
        set_epoch(trainer, everywhere=position.all_have_epoch)
    return changes


def go_to(trainer: Trainer, position: Position, in_data: dict[str, Any] | None) -> None:
    """After `prepare_loader`. If the batches have another size now, `batches_done` is adjusted to it."""
    loader = resumable_loader(trainer) if in_data is not None else None
    has_batches_left = not (position.epoch_is_closed or position.is_last_batch)
    if loader is not None and in_data is not None:
        batches_done = loader.seek(in_data, is_mid_epoch=has_batches_left)
        if has_batches_left:
            position.batches_done = batches_done
    if position.epoch_is_closed:
        lightning.resume_at_epoch_start(trainer)
        return
    set_epoch(trainer, everywhere=position.all_have_epoch)  # A loader's own state may have had another.
    if has_batches_left and loader is not None:
        lightning.reopen_train_loader(trainer)
    elif has_batches_left and not restores_itself(trainer):
        lightning.reopen_train_loader(trainer, skip=position.batches_done)
        messages.warn(
            f"Resuming after batch {position.batches_done} of an epoch, with a loader that cannot return to its "
            "order: if it shuffles, this epoch repeats some samples and skips others. fulmen.fit and "
            "fulmen.DataModule resume exactly."
        )
    ends_window = position.ends_window(trainer)
    lightning.resume_within_epoch(
        trainer, position.batches_done, ends_window=ends_window, validate_first=position.awaits_validation
    )


def restores_itself(trainer: Trainer) -> bool:
    """Lightning has given such loaders their state."""
    loaders = lightning.loaders_of(trainer)
    return all(hasattr(loader, "load_state_dict") and not isinstance(loader, ResumableLoader) for loader in loaders)
