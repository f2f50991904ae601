"""Defines `RunFolder`, the one owner of a run's folder and of its record."""

import contextlib
import dataclasses
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fulmen._support import files, messages, rng
from fulmen._support.locks import LOCK
from fulmen._support.ranks import Ranks
from fulmen.checkpoint import format as checkpoint_format
from fulmen.checkpoint.folder import Found, newest_whole, read_outline
from fulmen.checkpoint.names import WEIGHTS, oldest_first
from fulmen.run import branching, downloads, mirror, siblings, status_file
from fulmen.run.options import KEEP_LAST, Options
from fulmen.run.recipe import Recipe
from fulmen.run_folder import migrate, status
from fulmen.run_folder.record import Record
from fulmen.run_folder.storage import Storage

_SECONDS_TO_SEE_A_FILE = 5  # A network mount may take that long to show another node's file.


class RunFolder:
    """Knows where a run lives, which checkpoint it starts from, and what it has recorded.

    The run's loggers and callbacks ask this object for the path each time, so they follow when `open` chooses a
    sibling. Making one writes nothing.

    Example:
        with folder.open(recipe, is_writer=trainer.is_global_zero):
            trainer.ckpt_path = folder.start
            ...
    """

    def __init__(self, options: Options) -> None:
        self.requested = options  # As the call gave them.
        self.options = options  # With the folder and the mirror that are in use.
        self.record = Record(seed=rng.run_seed() if options.seed is None else options.seed)
        self.limits: dict[str, float] = {}  # The Trainer's, once it is built.
        self.is_trial = False  # Under `fast_dev_run` nothing is chosen, fetched, resumed or saved.
        self.is_open = False
        self.start: Path | None = None  # The checkpoint that the next fit loads.
        self.is_branching = False  # Whether that checkpoint is another run's.
        self.owes_end_hooks = False  # Whether the next fit is only to call `on_train_end`.
        self.status: status_file.StatusFile | None = None  # Rank 0 has one while it trains.
        self._fit_lock: files.FolderLock | None = None  # A fit takes this if the folder is not open.

    @property
    def path(self) -> Path:
        return self.options.run_dir

    @contextlib.contextmanager
    def open(self, recipe: Recipe | None, *, is_writer: bool) -> Iterator[Found | None]:
        """Choose the folder, fetch it from its mirror, lock it, and yield its newest checkpoint.

        Every rank calls this, perhaps before there is a process group. The lock and the copying to the mirror last
        as long as the block.

        Args:
            recipe: What `on_change` chooses the folder by. With None it is the one that was asked for.
            is_writer: Whether this process is rank 0, which alone locks and copies.
        """
        if recipe and not self.is_trial:
            self.options = siblings.choose_folder(self.requested, recipe, self.limits)
        storage = Storage(self.options.mirror) if self.options.mirror and not self.is_trial else None
        if storage:
            downloads.fetch_if_newer(storage, self.path)
        with contextlib.ExitStack() as stack:
            self.is_open = True
            stack.callback(setattr, self, "is_open", False)
            if is_writer:
                stack.enter_context(_locked(self.path))
            found = [self.find_start()]
            if storage and is_writer:
                stack.enter_context(mirror.mirroring(storage, self.path))
            yield found.pop()  # In a variable here, its file would stay mapped and fill the disk after it is deleted.

    def find_start(self) -> Found | None:
        """Set `start` and `record` from the folder's newest checkpoint, which is returned, or from `branch_from`."""
        if self.is_trial:
            return None
        storage, options = Storage(self.path), self.options
        status.check_format(storage)
        written, found = status.written_status(storage), newest_whole(options.checkpoints)
        if found:
            start, record = found.path, _record_of(found, storage)
        elif (self.path / WEIGHTS).exists():
            raise ValueError(f"{self.path} has a finished run's {WEIGHTS} but no checkpoint. Choose another run_dir.")
        elif options.branch_from:
            start, record = branching.find_parent(options.branch_from, self.record.seed, self.limits)
        else:
            start, record = None, Record(seed=self.record.seed if options.seed is None else options.seed)
        claimed_id = written.id if written else None
        self.record = dataclasses.replace(record, id=record.id or claimed_id or uuid.uuid4().hex)
        self.start, self.is_branching = start, found is None and start is not None
        return found

    def reason_to_stay_finished(self) -> str | None:
        """Return why this call has nothing to train, or None if it has."""
        return self.record.reason_to_stay_finished(self.limits)

    def begin_fit(self, ranks: Ranks, resumed_from: str | Path | None, *, is_writer: bool) -> None:
        """Make the ranks agree on the folder and the seed, and lock the folder if `open` has not. All ranks call it."""
        paths = ranks.exchange(self.path)  # A name with the time in it, or a temporary folder, differs between ranks.
        self.options = dataclasses.replace(self.options, run_dir=paths[0])
        if other := next((path for path in paths if path != self.path), None):
            messages.warn(
                f"run_dir differs between the ranks ({self.path}, {other}), and all use the first. To resume this run "
                "or to get its result again, give every rank that path."
            )
        if is_writer and not self.is_open:
            self._fit_lock = files.FolderLock(self.path)
        if ranks.size > 1:
            self._require_shared(ranks, resumed_from)
        self.record.begin_fit(ranks.exchange(self.record.seed)[0], self._keep_last(), self.limits)

    def begin_status(self, recipe: dict[str, Any], settings: dict[str, Any]) -> None:
        """Write fulmen.json for a run that begins to train. Only rank 0 calls this."""
        self.status = status_file.StatusFile(self.path, self.record, recipe, settings)

    def end_fit(self, *, is_writer: bool) -> None:
        """Say in fulmen.json how the fit has ended, and free the lock that `begin_fit` took."""
        if self.status:
            self.status.update(state="finished" if self.record.stop_reason else "stopped")
        elif is_writer and (self.is_open or self._fit_lock):  # Without the lock, the file is another run's.
            status_file.write_stopped(self.path)
        if self._fit_lock:
            self._fit_lock.release()
        self.is_branching, self.status, self._fit_lock = False, None, None

    def reload_record(self) -> None:
        """Take the record from the newest checkpoint, because spawned ranks train in other processes."""
        paths = [path for path in oldest_first(self.options.checkpoints) if path.name not in self.record.damaged]
        if not paths:
            raise ValueError("The run made no step. Check the training data, max_epochs and limit_train_batches.")
        self.record = Record.of(read_outline(paths[-1]))

    def _keep_last(self) -> int | None:
        """Return how many checkpoints to keep. The default never deletes what an earlier call asked to keep."""
        given, earlier = self.options.keep_last, self.record.keep_last
        if given is KEEP_LAST and self.record.kept:
            return None if earlier is None else max(earlier, int(KEEP_LAST))
        return None if given is None else int(given)

    def _require_shared(self, ranks: Ranks, resumed_from: str | Path | None) -> None:
        """Raise unless all ranks see rank 0's lock file and have found the same checkpoint."""
        starts = ranks.exchange(Path(resumed_from).name if resumed_from else None)
        deadline = time.monotonic() + _SECONDS_TO_SEE_A_FILE
        while not (is_visible := (self.path / LOCK).exists()) and time.monotonic() < deadline:
            time.sleep(0.1)
        if not all(ranks.exchange(is_visible)) or len(set(starts)) > 1:
            raise ValueError(
                f"run_dir: not every rank sees {self.path} and its checkpoints. Put it on a file system that all nodes "
                "share, and give every rank the same path."
            )


@contextlib.contextmanager
def _locked(run_dir: Path) -> Iterator[None]:
    """Lock a folder. A call that is refused before its first step leaves no new folder behind."""
    is_new = {path.name for path in run_dir.glob("*")} <= {status.STATUS}
    with files.FolderLock(run_dir):
        try:
            yield
        finally:
            # Lightning has opened the TensorBoard logger before any hook can refuse the call.
            if is_new and {path.name for path in run_dir.iterdir()} <= {LOCK, "tensorboard", status.STATUS}:
                files.remove(run_dir / "tensorboard")
                files.remove(run_dir / status.STATUS)


def _record_of(found: Found, storage: Storage) -> Record:
    """Return the record of a folder's newest checkpoint, corrected for files that are damaged or gone."""
    part = checkpoint_format.own_part(found.checkpoint)
    if "run" not in part:
        raise ValueError(
            f"{found.path} is not from fulmen.fit. Choose another run_dir, and load its weights with "
            "Module.load_from_checkpoint."
        )
    migrate.complete_record(part["run"], storage)
    record = Record.of(found.checkpoint)
    record.note_damaged(found.damaged)
    if record.best_name and (record.best_name in record.damaged or not found.path.with_name(record.best_name).exists()):
        messages.warn(f"The best checkpoint, {record.best_name}, is gone or damaged. Its score is forgotten.")
        record.forget_best()
    return record
