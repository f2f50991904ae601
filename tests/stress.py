"""Kills its own run at random moments, saves included, and checks that it ends bit-identical.

python -m tests.stress --kills 50
"""

import argparse
import os
import random
import tempfile
import time
from pathlib import Path

from loguru import logger
from safetensors.torch import load_file

import fulmen
from fulmen.checkpoint.folder import newest_whole
from tests import processes
from tests.helpers import assert_same
from tests.run.stops import Augmented, fit_in


def train(run_dir, epochs):
    """It saves at every step, so most of its time goes to writing."""
    logger.disable("fulmen")
    data = fulmen.DataModule(Augmented(78), Augmented(6), batch_size=4)
    options = {"save_every": 1, "accumulate_grad_batches": 2, "log_every_n_steps": 3, "monitor": "val_loss"}
    fit_in(run_dir, lambda: [data], max_epochs=epochs, **options)


def newest_step(run_dir):
    return max((int(path.stem.rpartition("=")[2]) for path in Path(run_dir).glob("checkpoints/*.ckpt")), default=0)


def stress(kills, seed=0):
    """Returns how many kills came in the middle of a write."""
    chance, epochs, during_writes = random.Random(seed), 2 * kills + 2, 0
    for _ in range(kills):
        with tempfile.TemporaryDirectory() as folder:
            step = newest_step("killed")
            (process,) = processes.start(train, "killed", epochs, ranks=1, folder=folder)
            while newest_step("killed") == step and process.is_alive():
                time.sleep(0.002)
            time.sleep(chance.uniform(0, 0.15))
            process.kill()
            assert processes.wait([process], folder) == [-9], "the run ended before it was killed"
            during_writes += any(Path("killed").rglob("*.partial"))
    for run_dir in ("killed", "whole"):
        processes.on_ranks(train, run_dir, epochs, ranks=1)
    killed, whole = (newest_whole(Path(name, "checkpoints")) for name in ("killed", "whole"))
    assert_same(killed.checkpoint["state_dict"], whole.checkpoint["state_dict"], exactly=True)
    assert_same(load_file("killed/model.safetensors"), load_file("whole/model.safetensors"), exactly=True)
    assert Path("killed/metrics.csv").read_text() == Path("whole/metrics.csv").read_text()
    assert sorted(os.listdir("killed/checkpoints")) == sorted(os.listdir("whole/checkpoints"))  # noqa: PTH208
    return during_writes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    count = parser.parse_args().kills
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        print(f"bit-identical after {count} kills, {stress(count)} of them during a write")
