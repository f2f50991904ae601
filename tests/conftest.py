import logging
import os
import random
from collections import defaultdict

import pytest
import torch
from loguru import logger

from fulmen._support import messages
from tests import processes, start_up
from tests.helpers import loader_classes_put_back

torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"  # For the scripts that tests start: idle threads spin on the other test's core.
logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
start_up.remember_entry_points()


@pytest.hookimpl(tryfirst=True)  # `-m` must see the marks.
def pytest_collection_modifyitems(items):
    """A test with `quick_cases` keeps a seeded sample of its cases. The others become slow."""
    cases_by_test = defaultdict(list)
    for item in items:
        mark = item.get_closest_marker("quick_cases")
        if mark and not (item.get_closest_marker("slow") or item.get_closest_marker("gpu")):
            cases_by_test[item.nodeid.partition("[")[0], mark.args[0]].append(item)
    for (name, count), cases in cases_by_test.items():
        random.Random(name).shuffle(cases)
        for item in cases[count:]:
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    start_up.freeze_imports()


def pytest_sessionfinish():
    processes.end_kept_ranks()


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has its own working folder, seed and environment."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    messages.begin_run()
    environment = dict(os.environ)
    with loader_classes_put_back():
        yield
    torch.use_deterministic_algorithms(False)  # A Trainer leaves it on.
    os.environ.clear()
    os.environ.update(environment)


@pytest.fixture
def said():
    """What fulmen says, by level."""
    heard = {"INFO": [], "WARNING": []}
    sink = logger.add(lambda message: heard[message.record["level"].name].append(message.record["message"]))
    yield heard
    logger.remove(sink)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
