"""The modules of two public projects train unedited. `make projects` tries four more."""

import os
import subprocess

import pytest

from tests.helpers import PYTHONPATH, ROOT

PYTHON = ROOT / ".venv/projects/bin/python"


@pytest.mark.slow
@pytest.mark.skipif(not PYTHON.exists(), reason="make test-slow builds their environment")
@pytest.mark.parametrize("project", ["pytorch-forecasting", "gluonts"])
def test_it_trains_as_under_lightning_and_resumes_to_the_bit_after_kills(project):
    command, environment = [PYTHON, ROOT / "tools/projects.py", project], os.environ | {"PYTHONPATH": PYTHONPATH}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "the same bits" in done.stdout
