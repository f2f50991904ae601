"""A run whose disk is slower than its epochs skips checkpoints, and is safe to kill at any moment all the same."""

import threading
from pathlib import Path

import lightning
import pytest
import torch

import fulmen
from fulmen._support import files
from fulmen.checkpoint import write_queue, writer
from fulmen.checkpoint.names import oldest_first
from fulmen.checkpoint.write_queue import Write, WriteQueue
from tests.helpers import assert_same, batches, classifier, classify, loader, sgd
from tests.run.stops import FLAGS

DATA = batches([4])
SCORES = [9.0, 8.0, 9.0, 7.0, 9.0, 9.0, 9.0, 9.0, 6.0, 9.0, 9.0, 9.0, 9.0, 9.0]


def scripted(self, batch, stage):
    return classify(self, batch, stage) if stage == "fit" else {"loss": torch.tensor(SCORES[self.current_epoch])}


def fit(run_dir, **options):
    module, options = classifier(forward=scripted, optim=sgd()), {"max_epochs": len(SCORES), **FLAGS, **options}
    return fulmen.fit(module, loader(DATA), loader(DATA), run_dir=run_dir, monitor="val_loss", logger=False, **options)


def saved(run_dir):
    return {path.name: torch.load(path)["state_dict"] for path in oldest_first(Path(run_dir, "checkpoints"))}


class FlushAt(lightning.Callback):
    def __init__(self, epochs):
        self.epochs = epochs

    def on_train_epoch_start(self, trainer, _):
        if trainer.current_epoch in self.epochs:
            writer.flush(trainer.strategy.checkpoint_io)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("keep_last", [1, 2, None])
def test_only_what_nothing_keeps_is_skipped_and_the_newest_always_has_its_best(keep_last, monkeypatch):
    fit("blocking", keep_last=keep_last, plugins=[fulmen.CheckpointWriter(blocking=True)])
    written, orphans = [], []

    def watched(change):
        def call(*paths):
            change(*paths)
            if paths[-1].suffix == ".ckpt":
                written.extend(paths[1:])
                newest = oldest_first(paths[-1].parent)[-1]
                if not newest.with_name(torch.load(newest)["fulmen"]["run"]["best_name"]).exists():
                    orphans.append(newest.name)

        return call

    monkeypatch.setattr(write_queue, "_SECONDS_OF_REST", 60)  # Only a flush ends the rest.
    for name in ("commit", "remove"):
        monkeypatch.setattr(files, name, watched(getattr(files, name)))
    fit("run", keep_last=keep_last, callbacks=FlushAt({9}))  # Then a checkpoint waits whose best is outdated.
    assert_same(saved("run"), saved("blocking"), exactly=True)
    assert orphans == []
    assert len(written) == len(SCORES) if keep_last is None else len(written) < len(SCORES) - 2


class Disk:
    """Its writes wait until `is_free` is set."""

    def __init__(self):
        self.is_busy, self.is_free, self.written = threading.Event(), threading.Event(), []

    def write(self, snapshot, path):
        self.is_busy.set()
        assert self.is_free.wait(60)
        if snapshot.get("fails"):
            raise OSError("full")
        self.written.append(path.name)
        path.touch()


def test_a_large_snapshot_leaves_no_room_for_another():
    for size, has_room in ((2**20, True), (40 * 2**20, False)):
        queue = WriteQueue((disk := Disk()).write)
        queue.add(Path("a"), Write({}, size, None))
        disk.is_busy.wait(60)
        found = queue.has_room()
        disk.is_free.set()
        queue.flush()
        assert found == has_room


def test_the_writer_waits_when_there_is_no_room(monkeypatch):
    monkeypatch.setattr(write_queue, "_MOST_BYTES", 100)
    monkeypatch.setattr(write_queue, "_SECONDS_OF_REST", 60)
    io = fulmen.CheckpointWriter()
    for number in range(5):
        writer.announce(io, path := Path(f"{number}.ckpt").absolute(), needs=None)
        io.save_checkpoint({"a": torch.ones(100)}, path)
        assert len(list(Path().glob("*.ckpt"))) >= number
    io.teardown()


def test_after_a_failure_nothing_is_written_or_removed_and_it_is_raised():
    Path("old").touch()
    queue = WriteQueue((disk := Disk()).write)
    queue.add(Path("a"), Write({"fails": True}, 1, None))
    disk.is_busy.wait(60)
    queue.add(Path("b"), Write({}, 1, Path("a")))
    queue.remove(Path("old"))
    disk.is_free.set()
    with pytest.raises(OSError, match="full"):
        queue.flush()
    assert [path.name for path in Path().iterdir()] == ["old"]


def test_a_name_that_is_saved_again_after_its_removal_stays():
    queue = WriteQueue((disk := Disk()).write)
    queue.add(Path("a"), Write({}, 1, None))
    disk.is_busy.wait(60)
    queue.remove(Path("a"))
    queue.add(Path("a"), Write({}, 1, None))
    disk.is_free.set()
    queue.flush()
    assert Path("a").exists()
