"""Drawn LightningModules train as under Lightning's own Trainer, and resume to the bit."""

import shutil
from pathlib import Path

import pytest
import torch

import fulmen
from fulmen.checkpoint.names import oldest_first
from tests.helpers import QUIET, Rows, assert_same, slow, trainer
from tests.plain.drawn import build, draw
from tests.run.stops import FLAGS, ending_of

pytestmark = pytest.mark.filterwarnings("ignore")  # Lightning's advice on the drawn settings.


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("seed", [*range(60), *map(slow, range(60, 400))])
def test_a_drawn_module_trains_as_under_lightnings_trainer(seed):
    case, their_log, our_log = draw(seed), Rows(), Rows()
    theirs, data = build(case)
    stock = trainer(logger=their_log, **case.flags)
    stock.fit(theirs, *data)
    ours, data = build(case)
    result = fulmen.fit(ours, *data, run_dir="run", **QUIET | {"logger": our_log} | case.flags)

    assert (ours.calls, ours.validated) == (theirs.calls, theirs.validated)
    assert_same(ending_of(ours, result.trainer), ending_of(theirs, stock))
    assert [sorted(row) for row in our_log.rows] == [sorted(row) for row in their_log.rows]
    torch.testing.assert_close(our_log.rows, their_log.rows, rtol=1e-4, atol=1e-5)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("seed", [*range(10), *map(slow, range(10, 100))])
def test_a_drawn_module_resumes_to_the_bit_from_any_checkpoint(seed):
    case = draw(seed)

    def fit(run_dir):
        module, data = build(case, is_noisy=True)
        result = fulmen.fit(module, *data, run_dir=run_dir, seed=1, save_every=1, keep_last=None, **FLAGS, **case.flags)
        return ending_of(module, result.trainer), Path(run_dir, "metrics.csv").read_text(), module.calls

    expected, paths = fit("whole"), oldest_first(Path("whole/checkpoints"))
    for index in range(seed % 3, len(paths) - 1, 3):
        copy = Path(shutil.copytree("whole", f"from_{index}"))
        for later in paths[index + 1 :]:
            (copy / "checkpoints" / later.name).unlink()
        ending, *records = fit(copy)
        assert_same(ending, expected[0], exactly=True)
        assert tuple(records) == expected[1:], paths[index].name
