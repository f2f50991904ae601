"""`DataModule` shares the data among the ranks itself, so every rank must be given all of it."""

from typing import Any

from lightning.fabric.utilities.data import sized_len
from torch.utils.data import IterableDataset

from fulmen._support import messages, rng
from fulmen._support.compare import digest
from fulmen._support.ranks import Ranks
from fulmen.data import hugging_face
from fulmen.data.datasets import ADVICE, sample_at
from fulmen.data.mixture import Mixture


def check_same_data(dataset: Any, split: str, ranks: Ranks) -> None:
    """Refuse data that has been split among the ranks already. All ranks must call this.

    Differing samples alone may be harmless, as with made-up data, so they only get a warning.
    """
    if ranks.size == 1:
        return
    if isinstance(dataset, Mixture):
        for name, source in dataset.sources.items():
            check_same_data(source, f"Mixture.{name}", ranks)
    size, samples = sized_len(dataset), None
    if size and not isinstance(dataset, IterableDataset):
        first, second = (_digest_of_samples(dataset, size) for _ in range(2))
        samples = first if first == second else None  # Else it draws from a generator of its own.
    is_split = hugging_face.is_split_by_node(dataset)
    sizes, digests, splits = zip(*ranks.exchange((size, samples, is_split)), strict=True)
    differ = None not in digests and len(set(digests)) > 1
    if any(splits) or len(set(sizes)) > 1 or (differ and hugging_face.is_dataset(dataset)):
        raise ValueError(f"{split}: the ranks were given different parts of the data. {ADVICE}")
    if differ:
        messages.warn_once(f"{split}: the ranks hold different samples. {ADVICE}", topic=ADVICE)


def _digest_of_samples(dataset: Any, size: int) -> str:
    with rng.set_aside():
        rng.seed_host(0)
        return digest([sample_at(dataset, index) for index in (0, size // 2, size - 1)])
