import copy
import shutil
from pathlib import Path

import pytest
import torch

import fulmen
from fulmen.checkpoint import format as checkpoint_format
from fulmen.checkpoint import migrate, reading
from fulmen.run_folder.record import Record
from tests import test_formats
from tests.helpers import ROOT

FIXTURES = ROOT / "tests/fixtures"


def test_every_released_checkpoint_is_read_in_todays_format_and_upgraded_only_once():
    paths = sorted(FIXTURES.rglob("*.ckpt"))
    for path in paths:
        checkpoint = reading.read(path)
        part = checkpoint["fulmen"]
        assert part["format"] == reading.read_without_tensors(path)["fulmen"]["format"] == checkpoint_format.VERSION
        assert Record.of(checkpoint).recipe["devices"] == (2 if path.is_dir() else 1)
        before = repr(part)
        migrate.upgrade(checkpoint)
        assert repr(checkpoint["fulmen"]) == before
    assert len(paths) >= 19


def test_a_plain_checkpoint_stays_as_it_is_and_a_newer_one_is_refused():
    plain = {"state_dict": {}, "epoch": 1}
    migrate.upgrade(upgraded := copy.deepcopy(plain))
    assert upgraded == plain
    with pytest.raises(checkpoint_format.NewerFormatError):
        migrate.upgrade({"fulmen": {"format": checkpoint_format.VERSION + 1}})


def test_a_run_of_format_1_keeps_as_many_checkpoints_as_its_config_says():
    shutil.copytree(FIXTURES / "format-1/run", "run")
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace("keep_last: 1", "keep_last: null"))
    rows = torch.utils.data.TensorDataset(test_formats.X, test_formats.Y)
    module = test_formats.classifier(net=test_formats.linear(), optim=test_formats.OPTIM)
    data = fulmen.DataModule(rows, batch_size=4, shuffle=False)
    fulmen.fit(module, data, run_dir="run", max_steps=12, **test_formats.FLAGS)
    assert len(fulmen.Run("run").checkpoints) == 4
