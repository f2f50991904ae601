"""Each rank reads a plain loader by itself. These functions see that the ranks' batches differ, and end together."""

import itertools
from collections.abc import Iterator

from fulmen._support.compare import digest
from fulmen._support.ranks import Ranks
from fulmen.data.fingerprints import fingerprint, is_dummy
from fulmen.data.loader import LoadedBatch, Position
from fulmen.data.replayed import ReplayedLoader

_BATCHES_TO_COMPARE = 3


def unless_duplicated(batches: Iterator[LoadedBatch], loader: ReplayedLoader, ranks: Ranks) -> Iterator[LoadedBatch]:
    """Return the batches, or refuse if one of the user's loaders gives all ranks the same. All must call this.

    It reads ahead only as long as the ranks' batches are alike.
    """
    head: list[LoadedBatch] = []
    suspects, with_data = set(loader.unshared_parts()), set[int]()
    for _ in range(_BATCHES_TO_COMPARE):
        loaded = next(batches, None)
        mine = None
        if loaded is not None:
            head.append(loaded)
            by_part = loader.by_part(loaded.data)
            mine = {number: (_hash_of(by_part[number]), is_dummy(by_part[number])) for number in suspects}
        everyones = ranks.exchange(mine)
        if all(theirs is None for theirs in everyones):
            break
        found = [theirs or {} for theirs in everyones]
        suspects = {n for n in found[0] if all(theirs.get(n) == found[0][n] for theirs in found)}
        with_data |= {number for number in suspects if not found[0][number][1]}
        if not suspects:
            break
    if suspects & with_data:
        raise ValueError(
            "train: every rank gets the same batches, so each would train on all of the data. Only a dataset with "
            "indices is shared out by a plain loader. Pass fulmen.DataModule(stream, batch_size=...), which gives each "
            "rank its share, with batch_size=None for ready batches. If this is what you mean, pass "
            "use_distributed_sampler=False."
        )
    return itertools.chain(head, batches)


def _hash_of(batch: object) -> str:
    """Hash all of a batch, since the excerpts of two different ones may be alike. Some tensors allow only those."""
    try:
        return fingerprint(batch) + digest(batch)
    except RuntimeError:
        return fingerprint(batch)


def in_step(
    batches: Iterator[LoadedBatch], ranks: Ranks, *, done: int, first_to_compare: int, position: Position
) -> Iterator[LoadedBatch]:
    """Give this rank's batches and then fillers, until all ranks' batches have ended.

    The ranks wait for each other at each batch, so that a filler is another rank's batch as it was read. That one is
    the same after a resume, which matters where layers communicate.

    Args:
        batches: The epoch's, after the first `done`, which end at `position`.
        first_to_compare: Before the batch with this index, the ranks take it that each has one.
    """
    for index in itertools.count(done):
        loaded = next(batches, None)
        if index >= first_to_compare:
            have_one = ranks.exchange(loaded is not None)
            if any(have_one) and not all(have_one):
                filler = ranks.broadcast(loaded and loaded.data, source=have_one.index(True))
                loaded = loaded or LoadedBatch(filler, True, {**position, "batches": index + 1})
        if loaded is None:
            return
        position = loaded.position
        yield loaded
