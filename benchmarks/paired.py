"""Timing contenders side by side: in turns, in one process, compared round by round."""

import argparse
import logging
import platform
import socket
import statistics
import time
import warnings
from pathlib import Path

import lightning
import torch
from loguru import logger

WARM_UP = 10  # Steps left out of each timing.


def arguments(description, rounds):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rounds", type=int, default=rounds)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser


def silence():
    logger.disable("fulmen")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    logging.getLogger("lightning.fabric").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore")


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def hardware(device="cpu"):
    if device == "cuda":
        name = torch.cuda.get_device_name()
    else:
        info = Path("/proc/cpuinfo")
        lines = [line for line in info.read_text().splitlines() if "model name" in line] if info.exists() else []
        name = f"{lines[0].split(': ')[1] if lines else platform.machine()}, {torch.get_num_threads()} thread(s)"
    return f"{name}; torch {torch.__version__}, Lightning {lightning.__version__}"


class TimedBatches:
    """Ready batches, and a clock: it sees every loop the same way, without start-up and shutdown."""

    def __init__(self, batches, steps):
        self.batches, self.steps = batches, steps

    def __len__(self):
        return WARM_UP + self.steps + 2  # Some loops read one batch ahead.

    def __iter__(self):
        for index in range(len(self)):
            if index in (WARM_UP, WARM_UP + self.steps):
                if torch.cuda.is_initialized():
                    torch.cuda.synchronize()
                self.started, self.ended = getattr(self, "ended", None), time.perf_counter()
            yield self.batches[index % len(self.batches)]

    @property
    def seconds_per_step(self):
        return (self.ended - self.started) / self.steps


def in_turns(contenders, rounds):
    """Each contender's times. The order rotates, so that drift and neighbours hit all alike."""
    names = list(contenders)
    times = {name: [] for name in names}
    for number in range(rounds):
        shift = number % len(names)
        for name in names[shift:] + names[:shift]:
            times[name].append(contenders[name]())
    return times


def ratio(times, name, other):
    return statistics.median(mine / theirs for mine, theirs in zip(times[name], times[other], strict=True))


def time_once(loop, workload, batches, device, **options):
    data = TimedBatches(batches, workload.steps)
    loop(workload, workload.fresh_network(device), data, **options)
    return data.seconds_per_step
