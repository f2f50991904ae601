"""`time_workers` finds how many workers load a dataset fastest."""

import dataclasses
import itertools
import os
import socket
import sys
import time
from typing import Any

from prettytable import PrettyTable

from fulmen._support import messages, rng
from fulmen._support.ranks import Ranks
from fulmen.data.batch_loader import BatchLoader
from fulmen.data.batching import Batching
from fulmen.data.loaders import has_one_reader, loader_for

_WORTH_A_PROCESS = 1.15  # More workers must be this much faster.
_MOST_BATCHES = 200


def _own_cores() -> set[int]:
    return os.sched_getaffinity(0) if sys.platform == "linux" else set(range(os.cpu_count() or 1))


def count_ranks_on_own_cores(ranks: Ranks) -> int:
    """Count the ranks that share this one's cores. Slurm gives each its own. All ranks must call this."""
    host, cores = socket.gethostname(), _own_cores()
    return sum(other == host and not cores.isdisjoint(theirs) for other, theirs in ranks.all_gather((host, cores)))


def time_workers(dataset: Any, batching: Batching, *, ranks_on_these_cores: int, seconds: float) -> int:
    """Time more and more workers, up to this rank's share of the cores, and return the best number."""
    if has_one_reader(dataset):
        messages.info("num_workers: a stream is not timed, since reading it may use it up. Using 0.")
        return 0
    most = max(1, len(_own_cores()) // ranks_on_these_cores)
    candidates = sorted({0, most, *(2**power for power in range(most.bit_length()))})
    table = PrettyTable(["workers", "samples a second"], align="r")
    best, best_speed, deadline = 0, 0.0, time.monotonic() + seconds
    for workers in candidates:
        if workers and time.monotonic() >= deadline:
            break
        endless = dataclasses.replace(batching, num_workers=workers, steps_per_epoch=10**9)
        with rng.set_aside():
            speed = _samples_a_second(loader_for(dataset, endless), seconds / len(candidates))
        table.add_row([workers, f"{speed:,.0f}"])
        if speed > best_speed * _WORTH_A_PROCESS:
            best, best_speed = workers, speed
        elif workers >= 4 * max(1, best):
            break
    messages.info(f"num_workers: {best}\n{table}")
    return best


def _samples_a_second(loader: BatchLoader, seconds: float) -> float:
    batches, round_size = iter(loader), max(1, loader.num_workers)
    for _ in range(round_size):  # Starting workers is paid only once in an epoch, so it is not timed.
        next(batches)
    started = time.perf_counter()
    for count in itertools.count(1):
        next(batches)
        elapsed = time.perf_counter() - started
        # Workers deliver side by side, so only whole rounds give their true speed.
        if count % round_size == 0 and (elapsed >= seconds / 2 or count >= _MOST_BATCHES):
            break
    return count * loader.batching.batch_size / elapsed
