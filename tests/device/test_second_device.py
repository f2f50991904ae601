"""Mistakes of placement, and waits, which the CPU alone cannot show."""

import shutil
import sys

import pytest

from tests.device.moving import TESTS, run_with

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("c++") or sys.platform != "linux", reason="needs Linux and a C++ compiler"),
    pytest.mark.timeout(900),
]


@pytest.mark.parametrize("tests", [["tests/device/waits.py"], *TESTS.values()], ids=["waits", *TESTS])
def test_on_the_second_device(tests):
    assert " passed" in run_with("second", tests)
