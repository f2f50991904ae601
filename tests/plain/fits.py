"""Ways to train a plain module, for tests that compare them."""

import shutil
from pathlib import Path

import fulmen
from fulmen.checkpoint.names import oldest_first
from tests.helpers import assert_same, trainer
from tests.run.stops import FLAGS, ending_of


def fit(module, *data, run_dir="run", **options):
    return fulmen.fit(module, *data, run_dir=run_dir, **{"seed": 1, **FLAGS, **options})


def stock_fit(module, *data, **flags):
    stock = trainer(**flags)
    stock.fit(module, *data)
    return stock


def assert_resumes_exactly(train, every=3):
    """`train(**options)` returns a module and its `Result`. Copies of its folder resume from earlier checkpoints."""

    def outcome(run_dir):
        module, result = train(run_dir=run_dir, save_every=1, keep_last=None)
        return ending_of(module, result.trainer), Path(run_dir, "metrics.csv").read_text()

    (expected, rows), paths = outcome("whole"), oldest_first(Path("whole/checkpoints"))
    assert len(paths) > 2
    for index in range(0, len(paths) - 1, every):
        copy = Path(shutil.copytree("whole", f"from_{index}"))
        for later in paths[index + 1 :]:
            (copy / "checkpoints" / later.name).unlink()
        ending, resumed_rows = outcome(copy)
        assert_same(ending, expected, exactly=True)
        assert resumed_rows == rows, paths[index].name
