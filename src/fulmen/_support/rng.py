"""This file seeds and restores the global random generators: torch's, Python's and NumPy's."""

import contextlib
import hashlib
import os
import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator
from torch import nn
from torch.utils.data import Sampler


def derive_seed(*parts: object) -> int:
    """Return a 64-bit seed that depends on the parts alone, in any process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest())


def derive_seeds(seed: int, places: Iterable[int]) -> list[int]:
    """Return `derive_seed(seed, place)` for each place, in half the time."""
    text, hashed = b"(%d, %%d)" % seed, hashlib.blake2b
    return [int.from_bytes(hashed(text % place, digest_size=8).digest()) for place in places]


def permutation(size: int, *seed_parts: object) -> torch.Tensor:
    """Return a random order that follows from the parts. It draws on no global generator."""
    return torch.randperm(size, generator=torch.Generator().manual_seed(derive_seed(*seed_parts)), device="cpu")


def seed_host(seed: int) -> None:
    """Seed the CPU's generators. `torch.manual_seed` would seed every accelerator too, at a hundred times the cost."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed >> 32 ^ seed & 0xFFFFFFFF)


def seed_all(seed: int) -> None:
    seed_host(seed)
    torch.manual_seed(seed)


def seed_on(device: torch.device, seed: int) -> None:
    """Seed the host's generators and this device's."""
    seed_host(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def has_hidden_generator(layer: nn.Module) -> bool:
    """cuDNN's recurrent layers draw their dropout from a generator that torch can neither save nor restore."""
    is_drawing = isinstance(layer, nn.RNNBase) and layer.dropout > 0 and layer.num_layers > 1
    return is_drawing and not next(layer.parameters()).is_cpu


@contextlib.contextmanager
def left_as_found() -> Iterator[None]:
    """Undo a run's seeding of every generator, and of Lightning through the environment."""
    variables = {name: os.environ.get(name) for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS")}
    seed, on_gpus = torch.initial_seed(), torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else None
    try:
        with set_aside():
            yield
    finally:
        if on_gpus is None:
            torch.cuda.manual_seed_all(seed)
        else:
            torch.cuda.set_rng_state_all(on_gpus)
        for name, value in variables.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})


def run_seed(*, as_under_ddp: bool = False) -> int:
    """Return the last seed that torch was given, in the range that every generator takes.

    Under DDP, Lightning seeds again with what `seed_everything` was given. `as_under_ddp` prefers that one anywhere.
    """
    given = os.environ.get("PL_GLOBAL_SEED") if as_under_ddp else None
    return torch.initial_seed() % 2**32 if given is None else int(given)


def draw_seed() -> int:
    """Draw a seed from torch's global generator."""
    return int(torch.randint(2**62, (), device="cpu"))


def samplers_of(loader: object) -> list[Any]:
    """Return a loader's samplers, also those inside batch samplers and inside Lightning's distributed wrapper."""
    found: dict[int, Any] = {}
    waiting = [loader]
    while waiting:
        holder = waiting.pop()
        wrapped = getattr(getattr(holder, "dataset", None), "_sampler", None) if isinstance(holder, Sampler) else None
        for inner in (getattr(holder, "sampler", None), getattr(holder, "batch_sampler", None), wrapped):
            if inner is not None and id(inner) not in found:
                waiting.append(found.setdefault(id(inner), inner))
    return list(found.values())


def generators_of(*loaders: object) -> set[torch.Generator]:
    """Return the generators that the user has given to these loaders or their samplers."""
    holders = [holder for loader in loaders for holder in (loader, *samplers_of(loader))]
    return {found for holder in holders if isinstance(found := getattr(holder, "generator", None), torch.Generator)}


@contextlib.contextmanager
def in_states(generators: list[torch.Generator], states: list[torch.Tensor]) -> Iterator[None]:
    """Let the generators draw on from `states` during the block, update those, and give them their own back."""
    own = [generator.get_state() for generator in generators]
    for generator, state in zip(generators, states, strict=True):
        generator.set_state(state)
    try:
        yield
    finally:
        states[:] = [generator.get_state() for generator in generators]
        for generator, state in zip(generators, own, strict=True):
            generator.set_state(state)


def capture(device: torch.device | None = None) -> dict[str, Any]:
    state = {"torch": torch.get_rng_state(), "python": random.getstate(), "numpy": np.random.get_state()}
    if device is not None and device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def restore(state: dict[str, Any], device: torch.device | None = None) -> None:
    torch.set_rng_state(state["torch"])
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    if device is not None and device.type != "cpu":
        torch.get_device_module(device).set_rng_state(state[device.type], device)


@contextlib.contextmanager
def set_aside(device: torch.device | None = None) -> Iterator[None]:
    """Forget whatever is drawn or seeded during the block."""
    state = capture(device)
    try:
        yield
    finally:
        restore(state, device)


class HostApart:
    """Inside this context, loading may seed and draw as it likes. It does what `set_aside` does, in less time."""

    def __init__(self) -> None:
        self._scratch = np.random.MT19937(0)

    def __enter__(self) -> None:
        self._saved = (torch.get_rng_state(), random.getstate(), get_bit_generator())
        self._of_numpy: Any = np.random.get_state(legacy=False)
        set_bit_generator(self._scratch)  # Setting NumPy's state afterwards would take much longer.

    def __exit__(self, *_: object) -> None:
        torch.set_rng_state(self._saved[0])
        random.setstate(self._saved[1])
        set_bit_generator(self._saved[2])
        if self._of_numpy["has_gauss"]:  # A change of bit generator drops the normal that NumPy had cached.
            np.random.set_state(self._of_numpy)
