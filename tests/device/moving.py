"""For the plugins that run ordinary tests on another device, and the tests that they are worth running."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import lightning

ROOT = Path(__file__).parents[2]
# Tests that name the CPU, or compare a tensor on the device with one on the CPU, are left out.
TESTS = {
    "updates and algorithms": [
        "tests/test_one_large_batch.py",
        "tests/algorithms/test_any_split.py::test_one_process",
        "tests/algorithms/test_schedule_free.py",
        "tests/any_devices/test_global_batch.py::test_an_update_is_one_large_batch",
        "tests/any_devices/test_global_batch.py::test_a_global_loss_spans_the_update_and_as_many_samples_in_validation",
    ],
    "callbacks and runs": [
        "tests/callbacks/test_contract.py",
        "tests/callbacks/test_watchers.py",
        "tests/callbacks/test_steering.py",
        "tests/run/test_frozen.py",
        "tests/run/test_branches.py",
        "tests/data/test_mixture.py",
    ],
}


def move_trainers(flags_of_device):
    """Every Trainer of one device gets these flags."""
    build = lightning.Trainer.__init__

    @functools.wraps(build)
    def init(self, **flags):
        is_single = flags.get("strategy", "auto") == "auto" and flags.get("devices", "auto") in ("auto", 1)
        build(self, **flags | (flags_of_device() if is_single else {}))

    lightning.Trainer.__init__ = init


def run_with(plugin, tests):
    """In a process of its own, as a device cannot be taken away again."""
    options = ["-q", "--tb=short", "--show-capture=no", "-p", "no:cacheprovider", "-m", "not slow"]
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-p",
        f"tests.device.{plugin}",
        *options,
        "-k",
        "not rank and not ddp and not fsdp",
    ]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST")}
    done = subprocess.run([*command, *tests], cwd=ROOT, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-3000:]
    return done.stdout
