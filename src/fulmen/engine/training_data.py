"""This file has Lightning set the training loaders up, and reads an epoch's batches from the current position."""

import contextlib
import itertools
import math
from collections.abc import Generator, Iterator
from typing import Any

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, SequentialSampler

from fulmen._support import lightning, messages, rng
from fulmen._support.batch import duplicate
from fulmen._support.config import limit
from fulmen.data.batch_loader import BatchLoader
from fulmen.data.changes import DataChanges
from fulmen.data.datasets import can_seek
from fulmen.data.lengths import is_stream, most_batches
from fulmen.data.loader import LoadedBatch, Loader, Position, kind_of
from fulmen.data.passes import Passes
from fulmen.data.plain_ranks import in_step, unless_duplicated
from fulmen.data.replayed import ReplayedLoader, as_loader
from fulmen.engine.batch import Batch
from fulmen.engine.epoch_end import EpochEnd
from fulmen.engine.forward.delivery import Delivery
from fulmen.engine.model_readers import POINTER, watching_for_reads
from fulmen.engine.progress import Progress
from fulmen.engine.trainer_run import TrainerRun


class TrainingData:
    """Lightning asks for the loaders and adds samplers to them. Only this class reads them."""

    def __init__(self, run: TrainerRun, progress: Progress) -> None:
        self._run, self._trainer, self._progress = run, run.module.trainer, progress
        self.seed = 0  # The run's.
        self.parts: list[Any] = []  # The user's loaders.
        self.changes = DataChanges()
        self._loader: Loader | None = None
        self._source: object = None  # What Lightning had set up when `_loader` was made.
        self._first_epoch = 0  # The one for which the run has got it.
        self._length: int | None = None
        self._are_ranks_compared = False
        self._spare: Any = None  # On several ranks, a copy of an early batch of the epoch, or of an earlier one.

    @property
    def loader(self) -> Loader:
        assert self._loader is not None
        return self._loader

    def has_batches(self) -> bool:
        return self._loader is not None and self._trainer.num_training_batches > 0

    def set_up(self, seed: int, first_epoch: int) -> None:
        """Get the loaders. With reloads, a resumed run asks for them as the epoch of the latest reload did."""
        self.seed = seed
        with self.within_the_run():
            epoch = self._trainer.current_epoch
            if (every := lightning.epochs_between_reloads(self._trainer)) and epoch > first_epoch:
                first_epoch = epoch - (epoch - first_epoch) % every
                self._seed_loading(first_epoch)
                lightning.reload_as_of(self._trainer, first_epoch)
            elif every:
                self._seed_loading(epoch)
            self._take(lightning.set_up_training_data(self._trainer), first_epoch)
            self.begin_epoch()

    def within_the_run(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which a finished run reloads as its last epoch did. The user may have no later data."""
        trainer, progress = self._trainer, self._progress
        is_over = progress.epoch >= limit(trainer.max_epochs) or progress.step >= limit(trainer.max_steps)
        if is_over and progress.epoch and progress.epoch_stage == "new" and lightning.epochs_between_reloads(trainer):
            return lightning.as_in_epoch(trainer, progress.epoch - 1)
        return contextlib.nullcontext()

    def begin_epoch(self) -> None:
        """Reload the loaders if that is due, and tell them the epoch."""
        if lightning.epochs_between_reloads(self._trainer):
            self._seed_loading(self._progress.epoch)
        self._take(lightning.set_up_training_data(self._trainer), self._progress.epoch)
        if self._loader is not None:
            self._loader.set_epoch(self._progress.epoch)

    def _take(self, source: CombinedLoader | None, first_epoch: int) -> None:
        """Read from these loaders, if they are new. `first_epoch` is the one in which the run first got them."""
        if source is None or source is self._source:
            return
        self.close()
        if self._source is not None:
            self._progress.data_end = "unknown"
        self._source, self.parts, self._first_epoch = source, source.flattened, first_epoch
        if self._run.settings.prepare_loaders:
            self._run.settings.prepare_loaders(self.parts)
        rank, replicas = self._run.data_rank, self._trainer.world_size // self._run.ranks.copies
        self._loader = as_loader(source, seed=self.seed, rank=rank, replicas=replicas, first_epoch=first_epoch)
        self._length, self._are_ranks_compared = sized_len(self._loader), False
        self.changes.follow(self.parts)

    def _seed_loading(self, epoch: int) -> None:
        """Seed for a `train_dataloader` that is called anew in later epochs, and may draw a subset each time."""
        rng.seed_host(rng.derive_seed(self.seed, "loaders", epoch))

    def follow_changes(self) -> None:
        """Take any new loaders, as from a tuner, and measure the epoch again if need be. All ranks must call this."""
        self._take(lightning.training_loaders(self._trainer), self._progress.epoch)
        before, self._length = self._length, sized_len(self.loader)
        if any(self._run.ranks.exchange(self._length != before)):
            lightning.measure_training_data(self._trainer)
        stated, real = self._progress.real_length or (None, 0)
        if real and stated == self._length:
            lightning.set_training_length(self._trainer, int(min(real, self._most_batches())))

    def note_real_length(self) -> None:
        """At the end of an epoch that did not have the expected length, expect the next one to be like it."""
        progress, most = self._progress, self._trainer.limit_train_batches
        if progress.has_other_length and self._length and (isinstance(most, int) or most == 1):
            progress.real_length = [self._length, progress.batches_done]

    def _most_batches(self) -> float:
        return most_batches(self._trainer.limit_train_batches, self._trainer.num_training_batches)

    def resume(self) -> list[str]:
        """Fit a checkpoint's position to the data as it is now, and return what has changed."""
        progress = self._progress
        if progress.data is None:
            return []
        if progress.epoch_stage == "training" and progress.batches_done:
            progress.batches_done = self.loader.batches_behind(progress.data)
        has_reloads = lightning.epochs_between_reloads(self._trainer)
        if has_reloads and progress.epoch_stage == "new" and self._first_epoch == progress.epoch:
            return []  # An unbroken run gets new loaders here too.
        if not self.loader.understands(progress.data):
            self._run.settings.report_change(
                f"The run had {kind_of(progress.data)} and now has {self.loader.kind}, so it does not go on from the "
                "same sample."
            )
        return self.loader.changes_since(progress.data)

    def batches(self) -> Generator[Batch, None, None]:
        """Yield the rest of the epoch. A loader of unknown length is read one batch ahead, to know the last one."""
        progress, expected = self._progress, self._trainer.num_training_batches
        most = self._most_batches() if self.loader.may_misstate_length else expected
        epoch, marked = (
            progress.epoch,
            EpochEnd(progress, self._read, self.parts, never_ends=self.loader.never_ends).mark(expected, most),
        )
        for index, (loaded, is_last) in enumerate(marked, progress.batches_done):
            yield self._as_batch(loaded, epoch, index, is_last)

    def _read(self, after: Position | None, done: int) -> Iterator[LoadedBatch]:
        """Give the epoch's batches that follow the first `done`, which end at `after`. All ranks must call this."""
        loader, ranks, expected = self.loader, self._run.ranks, self._trainer.num_training_batches
        batches = self._profiled(self._watched(self._open(after, done)))
        if not isinstance(loader, ReplayedLoader) or ranks.size == ranks.copies:
            return batches
        if not self._are_ranks_compared and lightning.shares_out_loaders(self._trainer):
            self._are_ranks_compared, batches = True, unless_duplicated(batches, loader, ranks)
        if math.isinf(expected) or not loader.may_misstate_length:
            return batches
        first = 0 if loader.has_stream or self._progress.real_length else int(expected) - 1
        return in_step(batches, ranks, done=done, first_to_compare=first, position=after or loader.start())

    def _streams(self) -> list[Any]:
        """Return what the data has of the user's streams. `Rollouts` are none, as fulmen decides when they are read."""
        ours = [part.whole_dataset for part in self.parts if isinstance(part, BatchLoader) and not part.never_ends]
        plain = [part for part in self.parts if not isinstance(part, Loader) and is_stream(part)]
        return [one for one in ours if isinstance(one, IterableDataset)] + plain

    def _watched(self, batches: Iterator[LoadedBatch]) -> Iterator[LoadedBatch]:
        if self._progress.data_reads_model or not self._streams():
            return batches
        return watching_for_reads(batches, self._run.module, self._note_model_read)

    def _note_model_read(self) -> None:
        self._progress.data_reads_model = True
        if not all(map(can_seek, self._streams())):
            messages.info(f"train: the stream calls the model, and so cannot be read again for a resume. {POINTER}")

    def refuse_inexact_resume(self) -> None:
        """Refuse to go on with a stream that has called the model, unless it has saved its own state."""
        settings = self._run.settings
        if not self._progress.data_reads_model or all(map(can_seek, self._streams())):
            return
        problem = "train: the stream calls the model, so what it gave before the checkpoint cannot be read again."
        if not (settings.is_branch or settings.goes_on_anyway):
            raise ValueError(f"{problem} {POINTER} To go on with other samples, call fit with on_change='warn'.")
        if settings.goes_on_anyway:
            settings.report_change(f"{problem} The run will not match an unbroken one.")

    def _open(self, after: Position | None, done: int) -> Iterator[LoadedBatch]:
        progress = self._progress
        if after is not None or not done:
            return self.loader.read(progress.epoch, after, is_mid_epoch=done > 0)
        # The checkpoint is from a loop that saved no position. Lightning has loaded any state that the loaders have.
        batches = self.loader.read(progress.epoch, None, is_mid_epoch=False)
        if all(hasattr(part, "load_state_dict") and not isinstance(part, Loader) for part in self.parts):
            return batches
        if not all(map(_has_fixed_order, self.parts)):
            self._run.settings.report_change(
                f"The checkpoint is from batch {progress.batches_done} of an epoch, and does not have that epoch's "
                "order. If the loader shuffles, this epoch repeats some samples and skips others. A checkpoint from "
                "an epoch's end has no such gap."
            )
        return itertools.islice(batches, progress.batches_done, None)

    def _profiled(self, batches: Iterator[LoadedBatch]) -> Iterator[LoadedBatch]:
        profiler, label = lightning.profiler_of(self._trainer), "[_TrainingEpochLoop].train_dataloader_next"
        while True:
            profiler.start(label)
            try:
                loaded = next(batches, None)
            except Exception as error:
                error.add_note(f"The run was at step {self._progress.step}, in epoch {self._progress.epoch}.")
                raise
            finally:
                profiler.stop(label)
            if loaded is None:
                return
            yield loaded

    def _as_batch(self, loaded: LoadedBatch, epoch: int, index: int, is_last: bool) -> Batch:
        seed = rng.derive_seed(self.seed, "batch", epoch, index)
        batch = Batch(index, loaded.data, seed, loaded.is_filler, ends_epoch=is_last, position=loaded.position)
        batch.is_window_bound = loaded.ends_window
        batch.is_in_passes, batch.origins = type(loaded.data) is Passes, loaded.origins
        if self._run.ranks.size > 1:
            self._fill_if_missing(batch)
        return batch

    def _fill_if_missing(self, batch: Batch) -> None:
        """Turn a batch that is None into a filler, since hooks and forward may wait for all ranks."""
        candidates = batch.data.batches if batch.is_in_passes else [batch.data]
        if found := [one for one in candidates if one is not None]:
            if self._spare is None or not batch.index:
                self._spare = duplicate(found[0])  # A step may change its batch.
        elif self._spare is not None:
            spare = duplicate(self._spare)
            batch.data = Passes([], [spare]) if batch.is_in_passes else spare
            batch.is_filler = True

    def transfer(self, batch: Batch) -> Delivery | None:
        """Move a batch to the device, through the user's transfer hooks. It returns the passes, if there are any."""
        transfer = self._run.transfer
        if transfer.has_hooks:
            transfer.seed = batch.seed
            rng.seed_on(self._run.module.device, rng.derive_seed(batch.seed, "transfer", self._run.data_rank))
        batch.data = lightning.transfer_batch(self._trainer, batch.data)
        return transfer.take_delivery()

    def close(self) -> None:
        """End the workers. Those that are left to the garbage collector take seconds each."""
        self._spare = None
        if self._loader is not None:
            self._loader.close()


def _has_fixed_order(loader: object) -> bool:
    """Say whether a loader is known to give its samples in the same order each time."""
    return isinstance(loader, DataLoader) and all(
        type(one) in (BatchSampler, SequentialSampler) or (type(one) is DistributedSampler and not one.shuffle)
        for one in rng.samplers_of(loader)
    )
