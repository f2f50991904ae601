"""Several training loaders as one, so that they can be replayed together."""

from collections.abc import Iterator
from typing import Any

from lightning.pytorch.utilities import CombinedLoader

from fulmen._support import lightning


class JoinedLoaders:
    """Gives the batches that Lightning would: one of each loader, in the loaders' own list or dict."""

    def __init__(self, combined: CombinedLoader) -> None:
        self.combined = combined
        self.loaders = combined.flattened

    def __len__(self) -> int:
        try:
            lengths = [len(loader) for loader in self.loaders]
        except NotImplementedError as error:
            raise TypeError("A loader has no length.") from error
        return min(lengths) if lightning.mode_of(self.combined) == "min_size" else max(lengths)

    def __iter__(self) -> Iterator[Any]:
        return (batch for batch, _, _ in self.combined)

    def __getitem__(self, key: Any) -> Any:
        return self.combined.iterables[key]
