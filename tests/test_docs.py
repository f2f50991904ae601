import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from fulmen._support import batch_types
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.mark.parametrize("page", list(filter(blocks_of, PAGES)), ids=lambda page: page.name)
def test_the_code_of_a_page_runs_from_top_to_bottom(page, monkeypatch):
    monkeypatch.setattr(batch_types, "_registered", dict(batch_types._registered))
    names = {"__name__": "page"}
    for block in blocks_of(page):
        exec(compile(block, page.name, "exec"), names)
    assert "fulmen" in names or "ModelParallelStrategy" in names


@pytest.mark.slow
def test_a_notebooks_cell_finds_its_run_again():
    imports, *_, cell = blocks_of(ROOT / "docs/guides/many-runs.md")
    cells = [imports, cell, cell, cell.replace("0.01", "0.02"), cell]
    script = f"""
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell()
for cell in {cells!r}:
    shell.run_cell(cell).raise_error()
    print("folder", getattr(getattr(shell.user_ns.get("result"), "run_dir", None), "name", ""))
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True, env={**os.environ, "IPYTHONDIR": "."})
    assert re.findall(r"folder (\S+)", printed) == ["interactive", "interactive", "interactive-2", "interactive"]


@pytest.mark.slow
def test_the_first_example_prints_little_and_silences_nothing_else():
    after = """
import logging, warnings
assert not any("LeafSpec" in str(one) for one in warnings.filters)
assert not logging.getLogger("lightning.pytorch.utilities.rank_zero").filters
"""
    Path("first.py").write_text(blocks_of(ROOT / "README.md")[0] + after)
    printed = subprocess.check_output([sys.executable, "first.py"], stderr=subprocess.STDOUT, text=True)
    assert len(printed.splitlines()) <= 18 and "fulmen:first.py:" in printed
    assert not re.search(r"Tip:|site-packages|Warning|fulmen\.\w|callbacks_", printed), printed


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return [re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings]


def test_every_link_leads_somewhere():
    broken = []
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            if not path.exists() or (anchor and anchor not in anchors_of(path)):
                broken.append(f"{page.name}: {target}#{anchor}")
    assert broken == []
