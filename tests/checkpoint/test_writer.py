import errno
import resource
import signal
import threading
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import fulmen
from fulmen._support import files
from tests.helpers import assert_same, batches, classifier, loader, trainer
from tests.processes import on_ranks


@pytest.mark.parametrize("blocking", [False, True])
def test_under_the_stock_trainer(blocking):
    Path("saved").mkdir()
    Path("saved/.old.ckpt.partial").touch()
    module = classifier()
    run = trainer(
        max_epochs=3, callbacks=[ModelCheckpoint("saved")], plugins=[fulmen.CheckpointWriter(blocking=blocking)]
    )
    run.fit(module, loader(batches([4])))
    run.save_checkpoint("saved/after.ckpt")
    assert sorted(path.name for path in Path("saved").iterdir()) == ["after.ckpt", "epoch=2-step=3.ckpt"]
    assert_same(torch.load("saved/epoch=2-step=3.ckpt")["state_dict"], module, exactly=True)


def test_a_snapshot_is_written_and_the_old_file_goes_only_afterwards(monkeypatch):
    writer, live, may_sync, sync = fulmen.CheckpointWriter(), torch.zeros(3), threading.Event(), files.sync
    writer.save_checkpoint({"a": live}, "old.ckpt")
    writer.wait()
    save = torch.save
    monkeypatch.setattr(torch, "save", lambda *args, **kwargs: may_sync.wait(60) and save(*args, **kwargs))
    synced = []
    monkeypatch.setattr(files, "sync", lambda path: synced.append(path.name) or sync(path))
    writer.save_checkpoint({"a": live}, "new.ckpt")
    writer.remove_checkpoint("old.ckpt")
    live += 1
    assert [path.name for path in Path().glob("*.ckpt")] == ["old.ckpt"]
    may_sync.set()
    writer.teardown()
    assert [path.name for path in Path().iterdir()] == ["new.ckpt"]
    assert torch.load("new.ckpt")["a"].tolist() == [0, 0, 0]
    assert synced == [".new.ckpt.partial", Path.cwd().name]


def run_out_of_space():
    writer = fulmen.CheckpointWriter()
    writer.save_checkpoint({"a": torch.ones(3)}, "old.ckpt")
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, 2**16))
    writer.save_checkpoint({"a": torch.ones(2**16)}, "new.ckpt")
    writer.remove_checkpoint("old.ckpt")
    with pytest.raises(OSError, match=r"Could not write .*new\.ckpt") as caught:
        writer.teardown()
    return caught.value.errno


def test_a_failed_write_is_raised_and_the_earlier_file_still_loads():
    assert on_ranks(run_out_of_space, ranks=1) == [errno.EFBIG]
    assert [path.name for path in Path().iterdir()] == ["old.ckpt"]
    assert torch.load("old.ckpt")["a"].tolist() == [1, 1, 1]


def test_a_second_writer_on_a_folder_is_refused():
    first = fulmen.CheckpointWriter()
    first.save_checkpoint({}, "a.ckpt")
    with pytest.raises(RuntimeError, match="in use by another run"):
        fulmen.CheckpointWriter().save_checkpoint({}, "b.ckpt")
    first.teardown()


def test_storages_of_another_device_are_labelled_cpu(monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
    fulmen.CheckpointWriter(blocking=True).save_checkpoint({"a": torch.ones(2)}, "a.ckpt")
    places = []
    torch.load("a.ckpt", map_location=lambda storage, place: places.append(place) or storage)
    assert places == ["cpu"]
