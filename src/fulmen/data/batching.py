"""The settings in this file decide how samples become one rank's batches, whatever their source."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch.utils.data import default_collate

from fulmen._support import rng
from fulmen.data.own_generators import OwnGenerators

Place = tuple[int, ...]  # Where in the run something is read. Its seed is derived from that.


@dataclass(frozen=True)
class Batching:
    """`Batching` holds the settings of one loader on one rank."""

    batch_size: int
    seed: int
    shuffle: bool = False
    drop_last: bool = False
    collate_fn: Callable[[list[Any]], Any] | None = None
    seed_samples: bool = True
    steps_per_epoch: int | None = None
    num_workers: int = 0
    pin_memory: bool = False
    rank: int = 0
    replicas: int = 1
    is_training: bool = False
    global_batch_size: int | None = None
    in_new_worker: Callable[[int], None] | None = None  # It is called as a `worker_init_fn` is.

    @property
    def global_size(self) -> int:
        """The number of samples in a full batch over all ranks."""
        return self.global_batch_size or self.batch_size * self.replicas

    @property
    def passes(self) -> int:
        """The number of passes in a full batch over all ranks. Without `global_batch_size`, each rank has one."""
        return -(-self.global_size // self.batch_size)

    def batches_in(self, samples: int) -> int:
        """Count the batches that this many samples give."""
        return samples // self.global_size if self.drop_last else -(-samples // self.global_size)

    def share_of(self, count: int) -> range:
        """Return this rank's rows of a batch that has `count` samples over all ranks. It may have none."""
        if not self.global_batch_size:
            return even_share(count, self.rank, self.replicas)
        own = even_share(self.passes, self.rank, self.replicas)
        return range(count)[own.start * self.batch_size : own.stop * self.batch_size]

    def seed_for(self, *place: object) -> None:
        """Seed the global generators for what is read at this place, unless `seed_samples` is off."""
        if self.seed_samples:
            rng.seed_host(rng.derive_seed(self.seed, *place))

    def own_generators(self, holder: object) -> OwnGenerators:
        """Find the generators of a dataset or a `collate_fn` that are to be seeded. Evaluation leaves them alone."""
        return OwnGenerators(holder) if self.is_training else OwnGenerators()

    def collate(self, samples: list[Any], place: Place) -> Any:
        """Make a batch of the samples. The user's `collate_fn` draws from the seed of `place`."""
        if self.collate_fn is not None:
            self.seed_for("collate", *place)
            return self.collate_fn(samples)
        try:
            return default_collate(samples)
        except Exception as error:
            forms = list(dict.fromkeys(map(_form_of, samples)))
            if len(forms) > 1:
                error.add_note(
                    f"One sample of a batch is {forms[0]}, and another {forms[1]}. Make the dataset, or all sources "
                    "of a Mixture, give samples of one form, or give DataModule a collate_fn that pads or joins them."
                )
            raise


def _form_of(sample: Any) -> str:
    """Describe a sample's containers, types and shapes."""
    if isinstance(sample, Mapping):
        return "{" + ", ".join(f"{key}: {_form_of(value)}" for key, value in sample.items()) + "}"
    if isinstance(sample, tuple):
        return f"({', '.join(map(_form_of, sample))})"
    shape = [len(sample)] if isinstance(sample, list) else list(getattr(sample, "shape", ()))
    return f"{type(sample).__name__}{shape or ''}"


def even_share(count: int, rank: int, ranks: int) -> range:
    """Return one rank's part of `range(count)`. Earlier ranks get what is left over."""
    least, extra = divmod(count, ranks)
    start = rank * least + min(rank, extra)
    stop = start + least + 1 if rank < extra else start + least
    return range(start, stop)


@dataclass(frozen=True)
class ReadyBatch:
    """This is the `collate_fn` under `batch_size=None`, where a batch has one sample that is a batch already."""

    convert: Callable[[Any], Any]

    def __call__(self, samples: list[Any]) -> Any:
        return self.convert(samples[0])
