"""Fails when Lightning moves a private name that fulmen uses."""

import ast
import inspect
import re
from pathlib import Path

import lightning
import pytest

from fulmen._support import lightning as ours
from tests.helpers import ROOT

OURS = set(Path(ours.__file__).parent.glob("*.py"))


def private_attributes(path):
    nodes = ast.walk(ast.parse(path.read_text()))
    return {node.attr for node in nodes if isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr)}


@pytest.fixture(scope="module")
def defined_by_lightning():
    source = "\n".join(path.read_text() for path in Path(inspect.getfile(lightning)).parent.rglob("*.py"))
    return set(re.findall(r"(?:def |\.)(_[a-z]\w*)(?:\(| = |: )", source))


def test_every_private_name_is_still_there(defined_by_lightning):
    used = {ours.CURRENT_HOOK}.union(*map(private_attributes, OURS))
    assert len(used) > 20
    assert used - defined_by_lightning == set()


def test_no_other_file_imports_a_private_name():
    for path in set((ROOT / "src").rglob("*.py")) - OURS:
        assert not re.findall(r"from lightning\S* import .*\b_\w+|trainer\._\w+", path.read_text()), path
