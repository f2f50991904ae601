"""`Shards` is a stream in parts that are read in parallel."""

import copy
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from fulmen._support import config, messages
from fulmen._support.batch import fields_of
from fulmen._support.compare import digest
from fulmen._support.text import without_credentials
from fulmen.data import hugging_face
from fulmen.data.datasets import ADVICE
from fulmen.data.own_generators import OwnGenerators


class Shards(IterableDataset):
    """Shards are a stream for `DataModule` whose parts ranks and workers read in parallel. They resume exactly.

    The shards are dealt to lanes, anew in each epoch if the DataModule has `shuffle`. A lane reads its shards one after
    another and makes its own batches, and the lanes take turns. A rank has up to 12 lanes, so it holds that many
    shuffle buffers, and further workers have nothing to do. Their number is fixed when the run begins, from the numbers
    of shards and ranks. Under `global_batch_size` there is one lane for each pass instead, and the order does not
    depend on the ranks. With fewer shards than ranks, several lanes keep different samples of the same shard.

    An epoch has every sample once. Each lane's last batch may be short, unless `drop_last`, and a rank that runs out
    early runs filler batches. The length is unknown, so a schedule needs `max_steps`. With `steps_per_epoch`, a lane
    that runs out goes on with the shards that the next lane had, and batches are always full.

    A resume opens no shard that is used up, and reads the others from their start up to their place. On another number
    of ranks nothing is lost or repeated, but ranks beyond the number of lanes get no data. A new `shuffle_buffer` holds
    from each lane's next buffer on, and a new `shuffle` from the next epoch, unless there is `steps_per_epoch`.

    Args:
        source: A list, of files for example, or a Hugging Face `IterableDataset`. A changed list is refused at a
            resume. A path counts by its last two parts, so a corpus may move. A Hugging Face stream with `skip`, `take`
            or `interleave_datasets` counts as one shard, because its parts would give other samples.
        read: For a list, `read(item)` yields one item's samples, the same ones at every call. It may draw from the
            global generators or from one that it holds, since both are seeded by the place in the shard.
        shuffle_buffer: How many samples each lane shuffles at a time.

    Example:
        def read(path):
            with path.open() as file:
                yield from map(json.loads, file)

        corpus = fulmen.Shards(sorted(Path("corpus").glob("*.jsonl")), read, shuffle_buffer=1000)
    """

    def __init__(
        self, source: Any, read: Callable[[Any], Iterable[Any]] | None = None, *, shuffle_buffer: int = 0
    ) -> None:
        self.shuffle_buffer = config.whole_number(shuffle_buffer, "Shards.shuffle_buffer", minimum=0)
        if hugging_face.is_stream(source):
            if read is not None:
                raise ValueError("Shards.read: a Hugging Face stream reads itself. Use its .map, and leave read out.")
            if hugging_face.is_split_by_node(source):
                raise ValueError(f"Shards.source: the stream has been split by node. {ADVICE}")
            self.items: list[Any] = list(range(source.num_shards))
            self.read: Callable[[Any], Iterable[Any]] = functools.partial(source.shard, source.num_shards)
            if source.num_shards > 1 and (steps := hugging_face.steps_across_shards(source)):
                self.items, self.read = [source], copy.deepcopy
                messages.info(
                    f"Shards: with {steps[0]} the stream counts as one shard, which every lane reads. It is faster to "
                    "choose files than to skip or take, and to use fulmen.Mixture than to interleave."
                )
            names: list[Any] = [source.num_shards, *hugging_face.files_of(source)]
        elif isinstance(source, str | os.PathLike | IterableDataset | set | dict) or not isinstance(source, Iterable):
            raise ValueError(
                f"Shards.source: expected a list or a Hugging Face IterableDataset, got {type(source).__name__}. For a "
                "folder, pass sorted(Path(folder).glob('*.jsonl'))."
            )
        elif not callable(read):
            raise ValueError("Shards.read: a list needs a function that yields one item's samples. Pass read=...")
        else:
            self.items, self.read = list(source), read
            names = self.items
        if not self.items:
            raise ValueError("Shards.source: the list is empty. Check its path and its pattern.")
        self.identity = f"{len(self.items)} shards with hash {digest(_name_of(names))[:8]}"

    def __iter__(self) -> Iterator[Any]:
        """Give all samples, in the list's order."""
        refuse_other_workers(self)
        return (sample for item in self.items for sample in self.read(item))

    def name_of(self, index: int) -> tuple[int | str, ...]:
        """Return what the names of a shard's samples begin with: its path or number, or else its place in the list."""
        item = self.items[index]
        if isinstance(item, str | os.PathLike):
            return (without_credentials(os.fspath(item)),)
        return (item if isinstance(item, int) else index,)

    def open(self, index: int, number: int) -> Iterable[Any]:
        """Return the samples of one shard, for the pass with this number."""
        samples = self.read(self.items[index])
        if isinstance(samples, str | bytes | dict) or hasattr(samples, "columns"):
            raise ValueError(f"read returned a {type(samples).__name__}. It must yield the samples, one by one.")
        return samples


class WholeStream(Shards):
    """This makes a single shard of any other stream. Lanes read copies of it, because reading may move it on."""

    def __init__(self, stream: Any) -> None:
        self.items, self.shuffle_buffer, self.identity = [stream], 0, "a stream"

    def name_of(self, index: int) -> tuple[int | str, ...]:
        return ()

    def open(self, index: int, number: int) -> Iterable[Any]:
        stream = copy.deepcopy(self.items[index])
        if hasattr(stream, "set_epoch"):
            stream.set_epoch(number)
        OwnGenerators(stream).seed(number)  # Otherwise each copy would draw what the one before it drew.
        return stream


def refuse_other_workers(stream: object) -> None:
    """Refuse to be read by several workers of a plain `DataLoader`."""
    if (worker := get_worker_info()) and worker.num_workers > 1:
        raise ValueError(f"Every worker would read all of this {type(stream).__name__}. Give it to fulmen.DataModule.")


def _name_of(item: object) -> object:
    """Name a shard by the last two parts of its paths, since a corpus may move."""
    if isinstance(item, str | os.PathLike):
        return os.fspath(item).split("/")[-2:]
    if isinstance(item, range | slice):
        return repr(item)
    return [_name_of(field) for _, field in fields_of(item)] or item
