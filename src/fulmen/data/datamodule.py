"""`DataModule` makes loaders that give the same batches whatever the workers and ranks, from any point of a run."""

import dataclasses
import inspect
import os
from collections.abc import Callable, Iterable
from typing import Any, Never

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import LightningDataModule
from torch.utils.data import default_convert

from fulmen._support import config, messages, rng
from fulmen._support.names import listing, unknown
from fulmen._support.ranks import Ranks
from fulmen.data.agreement import check_same_data
from fulmen.data.batch_loader import BatchLoader, Bookmark
from fulmen.data.batching import Batching, ReadyBatch
from fulmen.data.datasets import check_dataset, datasets_in, several
from fulmen.data.loaders import has_one_reader, loader_for
from fulmen.data.mixture import Mixture
from fulmen.data.passes import check_sizes
from fulmen.data.rollouts import Rollouts
from fulmen.data.sampled import check_samplers
from fulmen.data.sampler_passes import SamplerPasses
from fulmen.data.workers import count_ranks_on_own_cores, time_workers


class DataModule(LightningDataModule):
    """A DataModule turns datasets into loaders that resume exactly and count every evaluation sample once.

    Every rank must be given all the data. The order of the samples, and what each one draws, depend only on the seed,
    the epoch and the position. So the number of workers does not matter, and 2 ranks with batches of 8 see the samples
    that 1 rank with batches of 16 sees. Evaluation draws the same numbers every time. On a GPU, batches are pinned.

    Args:
        train, val, test, predict: Each is optional, and is anything with a length and indices, or an `IterableDataset`.
            The last three may be lists of datasets. `val` and `test` may be dicts of them, whose values are then logged
            as `val_loss/<name>` and so on.
        batch_size: The samples of a batch on each device. With None, each item is a batch already, and `collate_fn`
            gets that one item. "auto" calls `find_batch_size`.
        num_workers: The loading processes of each device. "auto" calls `find_num_workers`. What "auto" finds is equal
            on all ranks, is kept at a resume, and becomes the attribute of that name.
        max_batch_size: The most that "auto" may choose.
        steps_per_epoch: The batches of an epoch. The data then runs on from one epoch into the next, endlessly.
        shuffle, drop_last: These apply to the training data. Above 10 million samples, the shuffled order is computed
            index by index, in constant memory.
        collate_fn: It makes a batch of a list of samples. If it returns None, that batch adds nothing, but still counts
            towards accumulation. It is seeded for each batch, so without a `global_batch_size` its draws depend on the
            number of ranks.
        seed: The order and each sample's draws follow from it. None takes the run's.
        seed_samples: Each sample draws from torch's, Python's and NumPy's generators with a seed of its own. False is
            faster for data with no randomness, and lets a dataset's `__getitems__` be used.
        sampler, batch_sampler: One of torch's kind, over the whole training set and without a `DistributedSampler`. It
            replaces `shuffle`. It is seeded alike on all ranks, and its `set_epoch` is called. Each rank gets rows of a
            sampler's batch, or whole batches of a batch sampler. With the latter, `batch_size` is only the default for
            evaluation, and `drop_last` drops the last batches if there is not one for every rank. A resume runs through
            a sampler that has a length and no `set_epoch` once for each earlier epoch. An endless one needs
            `steps_per_epoch` or a length.
        eval_batch_size, eval_collate_fn: These serve validation, test and predict. The defaults are training's.
        global_batch_size: The samples of every update, on any number of devices; see below. `batch_size` must be a
            number that divides it. It is refused beside `batch_sampler`, `accumulate_grad_batches`, and a `frequency`
            on an optimizer with a closure.

    Under `global_batch_size`, an update is a fixed number of passes of `batch_size` samples, which the ranks share.
    Each pass is collated and moved alone, has its own seed, and starts from the buffers that the update began with.
    Afterwards the buffers, the module's tensor attributes and its layers' numbers are as the first pass left them.
    Hooks see one batch for each update, so `batch_idx`, `val_check_interval` and `steps_per_epoch` count updates, and
    `global_step` rises with each. They get a rank's passes joined: tensors that differ in shape become a list of rows,
    and other objects a list with one for each pass. Validation and testing run in passes too, so their losses and the
    metrics that keep counts or sums are the same on any ranks. `predict` takes ordinary batches.

    An `IterableDataset` other than `Shards` is read whole by every rank, which keeps its own rows, and by one worker at
    most. `shuffle` does not apply, and its `set_epoch` is called. Give a WebDataset `nodesplitter=None`. At a resume, a
    stream with `state_dict` and `load_state_dict` goes straight to its place. Any other is read again up to there, and
    so are a shuffled Hugging Face stream and litData's. A stream that calls the model's trainable layers is not read
    ahead, and resumes only if it has a `state_dict`.

    If a stream or a sampler gives more or fewer batches than its `len` says, an epoch goes on to the real end, and a
    schedule with an inferred length is fitted to that. Data that goes on for more than twice `len`, and more than 100
    batches past it, is taken to be endless, and an epoch has `len` batches. One that holds an iterator has at most as
    many. Plain loaders are treated alike.

    A hook may change a dataset or a `collate_fn` between two epochs, also its length. Workers start anew, and so see
    the change. Under `steps_per_epoch`, a stream is opened again at its place if anything that it holds has changed.

    Seeding takes time, so it is left out where it cannot change a sample. A `TensorDataset`, a Hugging Face dataset
    without a transform, and a `Subset` of these give a whole batch at once. For others, only the generators that they
    have been seen to use are seeded, and a batch that uses another is fetched again. Code that puts a generator back,
    as `fork_rng` does, is noticed in the first 32 samples only. Generators that the data holds itself, as
    albumentations' transforms do, are seeded too, whatever seed you gave them: for each sample in a dataset, for each
    batch in a `collate_fn`, and for each reading of a stream that has no `state_dict`.

    Example:
        data = fulmen.DataModule(train, val, batch_size=64, num_workers=2)
        fulmen.fit(module, data, run_dir="runs/first", max_epochs=10)
    """

    def __init__(
        self,
        train: Any = None,
        val: Any = None,
        test: Any = None,
        predict: Any = None,
        *,
        batch_size: int | str | None = 32,
        num_workers: int | str = 0,
        max_batch_size: int | None = None,
        steps_per_epoch: int | None = None,
        shuffle: bool = True,
        drop_last: bool = False,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        seed: int | None = None,
        seed_samples: bool = True,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Iterable[Any]] | None = None,
        eval_batch_size: int | None = None,
        eval_collate_fn: Callable[[list[Any]], Any] | None = None,
        global_batch_size: int | None = None,
        **misspelt: Never,
    ) -> None:
        super().__init__()
        if misspelt:  # They may come from a config file, and Python's own error suggests nothing.
            name = next(iter(misspelt))
            raise unknown(name, "option", name, list(inspect.signature(DataModule).parameters)[:-1])
        self.datasets = {"train": train, "val": val, "test": test, "predict": predict}
        for split, given in self.datasets.items():
            for key, dataset in datasets_in(given, split).items():
                check_dataset(dataset, f"{split}.{key}" if isinstance(key, str) else split)
                if isinstance(dataset, Mixture) and split != "train":
                    raise ValueError(f"{split}: a Mixture repeats and omits samples. Pass its sources as a dict.")
                if isinstance(dataset, Rollouts) and split != "train":
                    raise ValueError(f"{split}: Rollouts are only for training. To score the model, give it prompts.")
        if several(train):
            raise ValueError("train: expected one dataset. Join several with torch.utils.data.ConcatDataset.")
        self.batch_size: Any = None if config.is_none(batch_size) else config.count_or_auto(batch_size, "batch_size")
        self.num_workers: Any = config.count_or_auto(num_workers, "num_workers", minimum=0)
        self.max_batch_size = config.optional_count(max_batch_size, "max_batch_size")
        self.steps_per_epoch = config.optional_count(steps_per_epoch, "steps_per_epoch")
        self.shuffle, self.drop_last = config.flag(shuffle, "shuffle"), config.flag(drop_last, "drop_last")
        self.collate_fn = collate_fn
        self.seed = config.optional_count(seed, "seed", minimum=0)
        self.seed_samples = config.flag(seed_samples, "seed_samples")
        self.sampler, self.batch_sampler = sampler, batch_sampler
        self.eval_batch_size = config.optional_count(eval_batch_size, "eval_batch_size")
        self.eval_collate_fn = eval_collate_fn
        check_samplers(train, sampler, batch_sampler, self.batch_size)
        self.global_batch_size = config.optional_count(global_batch_size, "global_batch_size")
        check_sizes(self.global_batch_size, self.batch_size, batch_sampler)
        if isinstance(train, Rollouts) and (self.global_batch_size or self.batch_size == "auto"):
            name = "global_batch_size" if self.global_batch_size else "batch_size='auto'"
            raise ValueError(
                f"{name}: it cannot go with Rollouts, whose samples each rank makes for itself during the run. Give "
                "batch_size a number, and use accumulate_grad_batches or micro_batch_size."
            )
        if isinstance(train, Mixture) and not (self.steps_per_epoch or sized_len(train)):
            raise ValueError("steps_per_epoch: a Mixture with a stream or Shards never ends, so it needs one.")
        if isinstance(self.batch_size, int) and self.batch_size > (self.max_batch_size or self.batch_size):
            raise ValueError(f"batch_size: {self.batch_size} is above max_batch_size={self.max_batch_size}.")
        self._automatic = {name for name in ("batch_size", "num_workers") if getattr(self, name) == "auto"}
        self._compared: set[str] = set()  # The splits that the ranks have compared.
        self._seed_in_use: int | None = None
        self._bookmark = Bookmark()  # It outlives a training loader, as Lightning may ask for one in each epoch.
        self._sampler_passes: SamplerPasses | None = None
        self._find_batch_size: Callable[[DataModule], int] | None = None  # A Module lends it for a run.
        if val is None:
            self.val_dataloader = None  # type: ignore[assignment]  # How Lightning learns that there is none.

    def __str__(self) -> str:
        """List the datasets' sizes. Lightning's version builds the loaders, and fails on any that is no DataLoader."""
        sizes = {split: datasets_in(given, split).values() for split, given in self.datasets.items()}
        parts = [
            f"{split}: {listing(sized_len(one) or 'a stream' for one in own)}" for split, own in sizes.items() if own
        ]
        return f"DataModule({'; '.join(parts)})"

    def train_dataloader(self) -> Any:
        return self._loaders("train")

    def val_dataloader(self) -> Any:
        return self._loaders("val")

    def test_dataloader(self) -> Any:
        return self._loaders("test")

    def predict_dataloader(self) -> Any:
        return self._loaders("predict")

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self._seed_in_use, "batch_size": self.batch_size, "num_workers": self.num_workers}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._seed_in_use = state_dict["seed"]
        if None not in (self.seed, self._seed_in_use) and self.seed != self._seed_in_use:
            messages.warn(f"The data's seed was {self._seed_in_use}, and the resumed run keeps that one.")
        for name in self._automatic:
            setattr(self, name, state_dict[name])

    def first_dataset(self) -> Any:
        """Return the dataset to tune on: the training set, or else the first that there is."""
        for split, given in self.datasets.items():
            for dataset in datasets_in(given, split).values():
                return dataset
        raise ValueError("The DataModule has no dataset.")

    def require(self, split: str) -> Any:
        """Return what was given for a split, or refuse if nothing was."""
        if self.datasets[split] is None:
            raise ValueError(f"The DataModule has no {split} dataset. Pass one: DataModule({split}=...).")
        return self.datasets[split]

    def _loaders(self, split: str) -> BatchLoader | list[BatchLoader]:
        datasets = datasets_in(self.require(split), split)
        self._settle()
        if self.trainer and self.trainer.distributed_sampler_kwargs and split not in self._compared:
            self._compared.add(split)
            for dataset in datasets.values():
                check_same_data(dataset, split, Ranks(self.trainer.world_size))
        loaders = {key: self._loader(dataset, split) for key, dataset in datasets.items()}
        for key, loader in loaders.items():
            loader.name = key if isinstance(key, str) else None
        return loaders[None] if None in loaders else list(loaders.values())

    def _settle(self) -> None:
        """Decide all that the ranks must agree on. This waits until now because the model must be on its device."""
        ranks = Ranks(self.trainer.world_size if self.trainer else 1)
        if self._seed_in_use is None:
            self._seed_in_use = ranks.exchange(self._run_seed() if self.seed is None else self.seed)[0]
        is_running = self.trainer is not None and self.trainer.state.status == "running"
        if self.global_batch_size and is_running and not self._has_module():
            raise ValueError("global_batch_size: only fulmen's loop trains in passes. Use fulmen.fit, or leave it out.")
        if self.batch_size == "auto":
            if self._find_batch_size is None:
                raise ValueError("batch_size='auto' needs fulmen.fit, a fulmen.Module, or find_batch_size.")
            self.batch_size = min(ranks.exchange(self._find_batch_size(self)))
        if self.num_workers == "auto":
            batching = dataclasses.replace(self._batching("train", workers=0), rank=0, replicas=1, pin_memory=False)
            sharing = count_ranks_on_own_cores(ranks)
            found = time_workers(self.first_dataset(), batching, ranks_on_these_cores=sharing, seconds=20)
            self.num_workers = max(ranks.exchange(found))

    def _run_seed(self) -> int:
        if self.global_batch_size:  # Only under DDP does Lightning seed again with what `seed_everything` was given.
            return int(os.environ.get("PL_GLOBAL_SEED", rng.run_seed()))
        return rng.run_seed()

    def _has_module(self) -> bool:
        """Say whether fulmen's engine is running on it."""
        return self._find_batch_size is not None

    def _current_epoch(self) -> int | None:
        return self.trainer.current_epoch if self.trainer else None

    def _loader(self, dataset: Any, split: str) -> BatchLoader:
        return self._loader_of(dataset, self._batching(split), split)

    def _batching(self, split: str, workers: int | None = None) -> Batching:
        trainer, is_train = self.trainer, split == "train"
        share = (trainer and trainer.distributed_sampler_kwargs) or {"rank": 0, "num_replicas": 1}
        size = self.batch_size if is_train else self.eval_batch_size or self.batch_size
        collate = self.collate_fn if is_train else self.eval_collate_fn or self.collate_fn
        in_passes = self.global_batch_size and split != "predict"
        return Batching(
            size or 1,
            rng.derive_seed(self._seed_in_use, split),
            shuffle=is_train and self.shuffle,
            drop_last=is_train and self.drop_last,
            collate_fn=collate if size else ReadyBatch(collate or default_convert),
            seed_samples=self.seed_samples,
            steps_per_epoch=self.steps_per_epoch if is_train else None,
            num_workers=self.num_workers if workers is None else workers,
            pin_memory=trainer is not None and trainer.strategy.root_device.type == "cuda",
            rank=share["rank"],
            replicas=share["num_replicas"],
            is_training=is_train,
            global_batch_size=max(self.global_batch_size or 0, size) if in_passes else None,
        )

    def _loader_of(self, dataset: Any, batching: Batching, split: str) -> BatchLoader:
        is_stream = has_one_reader(dataset) and not isinstance(dataset, Rollouts)
        if is_stream and self.num_workers > 1 and not self._current_epoch():
            messages.info("A stream has one order, so one worker reads it, whatever num_workers is. See fulmen.Shards.")
        loader = loader_for(dataset, batching, self._passes_of_sampler(batching.seed) if split == "train" else None)
        loader.has_module = self._has_module
        if split == "train":
            loader.check_for_training()
            if not self._current_epoch():
                self._bookmark = Bookmark()
            loader.current_epoch, loader.bookmark = self._current_epoch, self._bookmark
        return loader

    def _passes_of_sampler(self, seed: int) -> SamplerPasses | None:
        """Return the sampler's passes. They outlive a loader, because they know how often it has been read."""
        sampler, kept = self.batch_sampler if self.sampler is None else self.sampler, self._sampler_passes
        if sampler is None:
            return None
        if not (kept and kept.sampler is sampler and kept.seed == seed):
            self._sampler_passes = SamplerPasses(sampler, seed, gives_batches=self.sampler is None)
        return self._sampler_passes


def begin_run(data: DataModule, find_batch_size: Callable[[DataModule], int], *, is_fresh: bool) -> None:
    """Tell the data that a Module runs on it. A fresh run does not take over the seed of an earlier one."""
    data._find_batch_size = find_batch_size
    if is_fresh:
        data._seed_in_use = None


def end_run(data: DataModule) -> None:
    """Tell the data that the Module's run is over."""
    data._find_batch_size = None
