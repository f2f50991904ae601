"""This file seeds the generators that a dataset or a `collate_fn` holds for itself, as albumentations' transforms do.

A worker gets a copy of them, so without seeding every worker of every epoch would draw the same numbers.
"""

import contextlib
import functools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from fulmen._support import lightning, rng
from fulmen.data.contents import contents_of, generators_in, seed_generator


class OwnGenerators:
    """This finds the generators that some objects hold. It is false if there is none.

    Example:
        own = OwnGenerators(dataset)
        with own.set_aside():
            own.seed(run_seed, index)
            sample = dataset[index]
    """

    def __init__(self, *holders: object) -> None:
        self._generators = [one for one in generators_in(*holders) if not isinstance(one, random.SystemRandom)]
        self._inside: list[Callable[[], object]] = []  # They restore the states that `going_on` last left.

    def __bool__(self) -> bool:
        return bool(self._generators)

    def seed(self, *place: object) -> None:
        """Give each generator a seed of its own that follows from `place`."""
        for index, generator in enumerate(self._generators):
            seed_generator(generator, rng.derive_seed("own generator", *place, index))

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """Put the generators back afterwards, since a hook, a sampler or the model may draw from them too."""
        undo = [_note_state(generator) for generator in self._generators]
        try:
            yield
        finally:
            for put_back in undo:
                put_back()

    @contextlib.contextmanager
    def going_on(self) -> Iterator[None]:
        """Do as `set_aside` does, but have the generators go on from where this context last left them."""
        with self.set_aside():
            for put_back in self._inside:
                put_back()
            yield
            self._inside = [_note_state(generator) for generator in self._generators]


def _note_state(generator: Any) -> Callable[[], object]:
    """Return a function that gives the generator the state that it has now."""
    if isinstance(generator, random.Random):
        return functools.partial(generator.setstate, generator.getstate())
    if isinstance(generator, np.random.Generator):
        return functools.partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    return functools.partial(generator.set_state, generator.get_state())


def loaders_to_seed(parts: Sequence[object]) -> list[DataLoader[Any]]:
    """List the plain loaders, also those inside others, whose workers would copy a generator."""
    holders = [part for part in parts if type(part) is not DataLoader or part.num_workers]
    loaders = (one for one in contents_of(*holders) if isinstance(one, DataLoader) and one.num_workers)
    return [loader for loader in loaders if OwnGenerators(loader.dataset, loader.collate_fn)]


@contextlib.contextmanager
def seeding_workers(loaders: Sequence[DataLoader[Any]], rank: int, epoch_seed: int) -> Iterator[None]:
    """Have the workers that start inside this context seed their copies. `epoch_seed` is alike on all ranks."""
    with contextlib.ExitStack() as stack:
        for loader in loaders:
            start = functools.partial(_start_worker, loader.collate_fn, loader.worker_init_fn, rank, epoch_seed)
            stack.enter_context(lightning.overriding(loader, worker_init_fn=start))
        yield


def _start_worker(
    collate_fn: object, then: Callable[[int], None] | None, rank: int, epoch_seed: int, number: int
) -> None:
    """Seed the copies, and then call the user's `worker_init_fn`, which may seed them otherwise.

    The workers of a stream may take their parts of one permutation, so they must go on drawing alike. A stream's
    generators are left alone, but for those of its transforms, which get one seed for all workers.
    """
    worker = get_worker_info()
    assert worker is not None
    if not isinstance(worker.dataset, IterableDataset):
        OwnGenerators(worker.dataset, collate_fn).seed(rank, worker.seed)
    else:
        attributes = list(vars(worker.dataset).values())
        of_stream = generators_in(worker.dataset)
        for index, generator in enumerate(generators_in(*filter(callable, attributes))):
            if not any(generator is value for value in attributes):
                seed_generator(generator, rng.derive_seed(epoch_seed, index))
        for index, generator in enumerate(generators_in(collate_fn)):
            if not any(generator is other for other in of_stream):
                seed_generator(generator, rng.derive_seed(rank, worker.seed, index))
    if then:
        then(number)
