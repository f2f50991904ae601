"""`TokenBatches` puts samples of like lengths together, so that little padding is needed."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch.utils.data import Sampler

from fulmen._support import config, rng

_ALIKE = 1.05  # Lengths within this ratio may change places, so that batches differ from epoch to epoch.


class TokenBatches(Sampler[list[int]]):
    """This batch sampler gives shuffled batches of samples of like lengths.

    Every epoch has as many batches, so schedules end with the run.

    Args:
        lengths: The length of every sample, in tokens.
        max_tokens: The most that a batch may have once it is padded to its longest sample.

    Example:
        batches = fulmen.TokenBatches([len(text) for text in texts], max_tokens=2048)
        data = fulmen.DataModule(texts, batch_sampler=batches, collate_fn=pad_sequence)
    """

    def __init__(self, lengths: Sequence[int], max_tokens: int) -> None:
        self.max_tokens = config.whole_number(max_tokens, "TokenBatches.max_tokens")
        self.lengths = np.asarray(lengths[:])  # A Hugging Face column is slow to read item by item.
        if self.lengths.ndim != 1 or not self.lengths.size or self.lengths.dtype.kind not in "iu":
            raise ValueError("TokenBatches.lengths: expected one whole number for each sample, and at least one.")
        if (wrong := np.flatnonzero((self.lengths < 0) | (self.lengths > self.max_tokens))).size:
            raise ValueError(
                f"TokenBatches: sample {wrong[0]} has {self.lengths[wrong[0]]} tokens, and max_tokens is "
                f"{self.max_tokens}; {wrong.size} sample(s) do not fit. Truncate them, or raise max_tokens."
            )
        widths = self.lengths.clip(min=1).astype(np.int64)
        self._groups = np.unique((np.log(widths) / np.log(_ALIKE)).astype(int), return_inverse=True)[1]
        longest = np.zeros(self._groups.max() + 1, dtype=np.int64)
        np.maximum.at(longest, self._groups, widths)
        falling = np.sort(longest[self._groups])[::-1]
        self._starts = [0]  # Where each batch starts, when the samples are sorted by falling group.
        while self._starts[-1] < len(falling):
            self._starts.append(self._starts[-1] + self.max_tokens // int(falling[self._starts[-1]]))
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __iter__(self) -> Iterator[list[int]]:
        chance = np.random.default_rng(rng.derive_seed(int(torch.randint(2**62, ())), self._epoch))
        order = chance.permutation(len(self.lengths))
        order = order[np.argsort(-self._groups[order], kind="stable")]
        return (order[self._starts[at] : self._starts[at + 1]].tolist() for at in chance.permutation(len(self)))
