"""The benchmarks that start ranks of their own still run. No time is judged here."""

import subprocess
import sys

import pytest

from tests.helpers import ROOT


@pytest.mark.slow
@pytest.mark.parametrize("name", ["scaling", "algorithms", "reading"])
def test_a_benchmark_prints_its_table(name):
    command = [sys.executable, ROOT / "benchmarks" / f"{name}.py", "--rounds", "1", "--device", "cpu"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "two" in done.stdout and "median of 1 paired rounds" in done.stdout
