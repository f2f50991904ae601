"""This file names, records, writes and prunes a run's checkpoints. `checkpointer.py` decides when."""

import math

import torch
from lightning.pytorch import LightningModule, Trainer

from fulmen._support import lightning
from fulmen._support.ranks import Ranks
from fulmen._support.sharding import local_part
from fulmen.checkpoint import writer
from fulmen.checkpoint.folder import read_outline
from fulmen.checkpoint.names import oldest_first
from fulmen.checkpoint.weights import is_callback_owned
from fulmen.run.folder import RunFolder
from fulmen.run.trackers import RunCheckpoints, trackers_among


class Saver:
    """`Saver` saves the checkpoints of one fit.

    All ranks make one when training starts, and call it at the same moments.
    """

    def __init__(self, folder: RunFolder, trainer: Trainer, ranks: Ranks) -> None:
        self.folder, self.trainer, self.ranks = folder, trainer, ranks
        self._saves = 0
        self._offered = RunCheckpoints()
        self._on_disk: list[str] | None = None  # The checkpoints' names, from the first save on.
        self._nan_at_start = _names_with_nan(trainer.lightning_module, ranks)

    def save(self, *, is_best: bool) -> None:
        """Save a checkpoint, and remove those that the run no longer keeps. The write may finish later.

        The caller has brought the record's progress up to date.
        """
        folder, record, trainer = self.folder, self.folder.record, self.trainer
        if folder.is_trial:
            return
        self._saves += 1
        if self._saves == 2:  # A state that cannot be loaded should be refused now, not at a resume days later.
            self.flush()
            read_outline(folder.options.checkpoints / record.kept[-1])
        if spoilt := _names_with_nan(trainer.lightning_module, self.ranks) - self._nan_at_start:
            record.note_nan(spoilt)
        self._write(record.add_checkpoint(trainer.current_epoch, trainer.global_step, is_best=is_best))
        if folder.status and folder.status.is_older_than(1):
            folder.status.update()
        if record.keep_last and trainer.is_global_zero:
            self._remove_old()
        if trainer.is_global_zero:
            self._tell_trackers()

    def flush(self) -> None:
        """Return on all ranks once every checkpoint that the run keeps is on the disk."""
        writer.flush(self.trainer.strategy.checkpoint_io)
        self.trainer.strategy.barrier()

    def _write(self, name: str) -> None:
        options, best, trainer = self.folder.options, self.folder.record.best_name, self.trainer
        target = options.checkpoints / name
        writer.announce(trainer.strategy.checkpoint_io, target, needs=target.with_name(best) if best else None)
        trainer.save_checkpoint(target, weights_only=False)

    def _tell_trackers(self) -> None:
        """Offer the checkpoint to those with `log_model`. One that uploads each must find it on the disk."""
        self._offered.follow(self.folder.record, self.folder.options.checkpoints)
        for logger in trackers_among(self.trainer.loggers).values():
            if lightning.logged_checkpoints(logger) == "all":
                writer.flush(self.trainer.strategy.checkpoint_io)
            logger.after_save_checkpoint(self._offered)  # type: ignore[arg-type]

    def _remove_old(self) -> None:
        record, checkpoints = self.folder.record, self.folder.options.checkpoints
        if self._on_disk is None:  # The folder is listed only once, for what a kill has left behind.
            self._on_disk = [path.name for path in oldest_first(checkpoints)]
        names = dict.fromkeys([*self._on_disk, *record.kept])
        self._on_disk = [name for name in names if record.keeps(name)]
        for name in names:
            if not record.keeps(name):
                self.trainer.strategy.remove_checkpoint(checkpoints / name)


def _names_with_nan(module: LightningModule, ranks: Ranks) -> set[str]:
    """Return the names of the parameters and buffers that hold a NaN on any rank. All ranks must call this."""
    maxima = {}  # A maximum is NaN if any element is. All are queued before the first is read.
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        has_max = tensor.is_floating_point() and tensor.layout == torch.strided and tensor.element_size() > 1
        if has_max and not is_callback_owned(name) and (local := local_part(tensor).detach()).numel():
            maxima[name] = local.max()
    return set().union(*ranks.exchange({name for name, value in maxima.items() if math.isnan(value.item())}))
