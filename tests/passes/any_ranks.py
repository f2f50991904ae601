"""Configurations with `global_batch_size`. Each must end with the same bits on any ranks, also if those change.

python -m tests.passes.any_ranks FIRST_SEED COUNT
"""

import contextlib
import logging
import random
import sys
import tempfile
import warnings

import torch
import torch.distributed as dist
from loguru import logger
from torch.utils.data import default_collate

from tests import configurations
from tests.processes import flags_for, on_ranks


def mixup(samples):
    x, y = default_collate(samples)
    return torch.lerp(x, x.flip(0), random.random() / 4), y


def draw(seed):
    config, choose = configurations.draw(seed), random.Random(f"passes {seed}")
    sources = [None] * 4 + [name for name in configurations.SOURCES if name != "tokens"]
    options = {"global_batch_size": 4 * choose.choice([1, 2, 3, 4, 5, 7]), "collate_fn": choose.choice([None, mixup])}
    config |= {"strategy": None, "accumulation": 1, "flags": {"deterministic": True}, "data_options": options}
    config |= {"data": choose.choice(configurations.DATA[:4]), "source": choose.choice(sources)}
    config |= {"size": choose.choice([44, 62, 70]), "val_size": 23, "has_fractions": choose.random() < 0.5}
    if "shards" in str(
        config["source"]
    ):  # Lanes that share a shard might end with one sample, which BatchNorm refuses.
        config["drop_last"] = True
    if config["validation"]:  # An epoch may have only one batch.
        config["validation"] = {"check_val_every_n_epoch": 2}
    return config


def run_all(seeds, ranks, folder, stop):
    """`stop` is the number of the configuration's stop to make, or None to finish."""
    logger.disable("fulmen")
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    found = {}
    for seed in seeds:
        config = draw(seed)
        config["flags"] |= {"devices": ranks} | ({"strategy": flags_for("ddp")["strategy"]} if ranks > 1 else {})
        if stop is None or stop < len(config["stops"]):
            with contextlib.suppress(InterruptedError, SystemExit):
                try:
                    found[seed] = configurations.run(
                        config, f"{folder}/{seed}", stop if stop is None else config["stops"][stop]
                    )
                except Exception as error:
                    error.add_note(f"seed {seed} on {ranks} rank(s): {config}")
                    raise
        if ranks > 1 and dist.is_initialized():
            dist.barrier()
    return found


def differing(seeds, unbroken_on, changing_on):
    """What differs from the run on one rank. `changing_on` has the ranks until each of three stops, and after."""

    def launch(ranks, folder, stop=None):
        return on_ranks(run_all, seeds, ranks, folder, stop, ranks=ranks, timeout=30 * len(seeds))[0]

    expected, runs = launch(1, "one"), {f"on {ranks}": launch(ranks, f"on-{ranks}") for ranks in unbroken_on}
    for stop, ranks in zip((0, 1, 2, None), changing_on, strict=True):
        runs[f"on {changing_on}"] = launch(ranks, "changing", stop)
    problems = []
    for name, found in runs.items():
        for seed in seeds:
            try:
                torch.testing.assert_close(found[seed][0], expected[seed][0], rtol=0, atol=0, equal_nan=True)
                assert found[seed][1] == expected[seed][1], "the stop reason, best checkpoint or metrics.csv differs"
            except AssertionError as error:
                problems.append(f"seed {seed} {name}: {error}\n{draw(seed)}")
    return problems


def main(first, count):
    problems = []
    for start in range(first, first + count, 10):
        choose, seeds = random.Random(start), range(start, min(start + 10, first + count))
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            found = differing(seeds, [choose.randint(2, 4)], choose.sample([1, 2, 3, 4], 4))
        print(*found, f"up to seed {seeds[-1]}: {len(found)} differ", sep="\n", flush=True)
        problems += found
    return problems


if __name__ == "__main__":
    from tests.passes.any_ranks import main as importable  # Other processes must find its functions by name.

    sys.exit(bool(importable(*map(int, sys.argv[1:]))))
