"""`DataModule` shares the data among the ranks itself, so every rank must be given all of it."""

from typing import Any

from lightning.fabric.utilities.data import sized_len
from torch.utils.data import IterableDataset

from fulmen._support import rng
from fulmen._support.ranks import Ranks
from fulmen.data import hugging_face
from fulmen.data.datasets import ADVICE, sample_at
from fulmen.data.fingerprints import are_alike, excerpts_of
from fulmen.data.mixture import Mixture
from fulmen.data.own_generators import OwnGenerators


def check_same_data(dataset: Any, split: str, ranks: Ranks) -> None:
    """Refuse data that has been split among the ranks already. All ranks must call this."""
    if ranks.size == 1:
        return
    if isinstance(dataset, Mixture):
        for name, source in dataset.sources.items():
            check_same_data(source, f"Mixture.{name}", ranks)
    size, samples = sized_len(dataset), None
    if size and not isinstance(dataset, IterableDataset):
        first, second = (_excerpts(dataset, size) for _ in range(2))
        samples = first if are_alike(first, second) else None  # Else it draws in a way that no seed repeats.
    is_split = hugging_face.is_split_by_node(dataset)
    sizes, excerpts, splits = zip(*ranks.all_gather((size, samples, is_split)), strict=True)
    if any(splits) or len(set(sizes)) > 1:
        raise ValueError(f"{split}: the ranks were given different parts of the data. {ADVICE}")
    if None not in excerpts and not all(are_alike(theirs, excerpts[0]) for theirs in excerpts):
        raise ValueError(
            f"{split}: the ranks hold different samples. If the data is drawn or split at random, call "
            f"lightning.seed_everything(0) before it is made. {ADVICE}"
        )


def _excerpts(dataset: Any, size: int) -> list[Any]:
    own = OwnGenerators(dataset)
    with rng.set_aside(), own.set_aside():
        rng.seed_host(0)
        own.seed(0)
        return [one for index in (0, size // 2, size - 1) for one in excerpts_of(sample_at(dataset, index))]
