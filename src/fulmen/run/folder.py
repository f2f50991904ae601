"""This file defines `RunFolder`, the one owner of a run's folder and of its record."""

import contextlib
import dataclasses
import uuid
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from fulmen._support import files, messages, rng
from fulmen._support.locks import LOCK
from fulmen._support.ranks import Ranks
from fulmen.checkpoint import format as checkpoint_format
from fulmen.checkpoint.folder import Found, newest_whole, read_outline
from fulmen.checkpoint.names import WEIGHTS, oldest_first
from fulmen.run import branching, clearing, downloads, mirror, siblings, status_file
from fulmen.run.evidence.sketch import Difference
from fulmen.run.evidence.undoing import Undo
from fulmen.run.evidence.weights import Draws, WeightEvidence
from fulmen.run.options import KEEP_LAST, Options
from fulmen.run.recipe import Recipe
from fulmen.run.trackers import Trackers
from fulmen.run_folder import migrate, status
from fulmen.run_folder.record import Record
from fulmen.run_folder.storage import Storage

Search = Callable[[], list[str]]  # It finds where the run starts, and returns the names of damaged checkpoints.


class RunFolder:
    """`RunFolder` knows where a run lives, which checkpoint it starts from, and what it has recorded.

    The run's loggers and callbacks ask this object for the path each time, so they follow when `open` chooses a
    sibling. Making one writes nothing.

    Example:
        with folder.open(is_writer=trainer.is_global_zero, by_first_rank=lambda search: search()):
            trainer.ckpt_path = folder.start
            ...
    """

    def __init__(self, options: Options) -> None:
        self.requested = options  # As the call gave them.
        self.options = options  # With the folder and the mirror that are in use.
        self._seed = rng.run_seed() if options.seed is None else options.seed  # That of a new run.
        self.record = Record(seed=self._seed)
        self.recipe: Recipe | None = None  # That of the current call.
        self.initial_weights = WeightEvidence(Draws.now())
        self.final_sums: list[float] | None = None  # Of the weights that `fit` has left in the module.
        self.undo: Undo | None = None  # While the run is unconfirmed, this can give the user's objects back.
        self.is_unconfirmed = False  # The folder's run may yet turn out to be another. Nothing is written so far.
        self.is_taken = False  # Another process holds the lock, so this one only looks whether the run is its own.
        self.differences: list[str] = []  # Those in the evidence, under `on_change="warn"`.
        self.trackers = Trackers()
        self.verdict_path: Path | None = None  # Spawned ranks say there why the run is another.
        self._passed: dict[Path, siblings.PassedOver] = {}
        self._postponed: list[Callable[[], object]] = []
        self.limits: dict[str, float] = {}  # The Trainer's, once it is built.
        self.is_trial = False  # Under `fast_dev_run` nothing is chosen, fetched, resumed or saved.
        self.is_open = False
        self.start: Path | None = None  # The checkpoint that the next fit loads.
        self.is_branching = False  # Whether that checkpoint is another run's.
        self._lost_best: str | None = None  # The best checkpoint's name, if it is gone and training would not redo it.
        self.owes_end_hooks = False  # Whether the next fit is only to call `on_train_end`.
        self.status: status_file.StatusFile | None = None  # Rank 0 has one while it trains.
        self._fit_lock: files.FolderLock | None = None  # A fit takes this if the folder is not open.

    @property
    def path(self) -> Path:
        return self.options.run_dir

    def begin_call(self, recipe: Recipe, initial_weights: WeightEvidence) -> None:
        """Take what a call of `fit` is compared by."""
        self.recipe, self.initial_weights, self._passed, self.differences = recipe, initial_weights, {}, []

    def pass_over(self, differences: list[Difference]) -> None:
        """Note that the run in the folder that was last open is not this call's."""
        self._passed[self.path] = siblings.PassedOver(self.record.id, differences)

    @contextlib.contextmanager
    def open(self, *, is_writer: bool, by_first_rank: Callable[[Search], list[str]]) -> Iterator[None]:
        """Choose the folder, fetch it from its mirror, lock it, and find its newest checkpoint.

        Every rank calls this, perhaps before there is a process group. The lock and the copying to the mirror last
        as long as the block. `is_writer` says that this process is rank 0, which alone locks and copies.
        `by_first_rank` has one rank fetch and verify the checkpoints, and gives the others its result.
        """
        assert self.recipe is not None
        starts_again = False
        if not self.is_trial:
            self.options, starts_again = siblings.choose_folder(self.requested, self.recipe, self.limits, self._passed)
        storage = Storage(self.options.mirror) if self.options.mirror and not self.is_trial else None
        has_searched = False

        def search() -> list[str]:
            nonlocal has_searched
            has_searched = True
            if storage and starts_again:
                downloads.require_same_run(storage, self.path)
            elif storage:
                downloads.fetch_if_newer(storage, self.path)
            if is_writer:
                self._lock(stack)
            if starts_again and is_writer:
                clearing.clear(self.path, storage)
            return self.find_start(is_empty=starts_again)

        with contextlib.ExitStack() as stack:
            self.is_open, self.is_unconfirmed, self.is_taken, self._postponed = True, True, False, []
            stack.callback(vars(self).update, is_open=False, is_unconfirmed=False, _postponed=[])
            damaged = by_first_rank(search)
            if not has_searched:
                self.find_start(is_empty=starts_again, known_damaged=damaged)
            if storage and is_writer and not self.is_taken:
                stack.enter_context(mirror.mirroring(storage, self.path, self._may_be_copied, damaged))
            yield

    def _may_be_copied(self) -> bool:
        """Spawned ranks confirm the run in their own processes, so this one cannot wait for that."""
        return not self.is_unconfirmed or self.verdict_path is not None

    def _lock(self, stack: contextlib.ExitStack) -> None:
        try:
            stack.enter_context(_locked(self.path))
        except files.InUseError:
            if self.options.on_change != "new":
                raise
            self.is_taken = True

    def when_confirmed(self, write: Callable[[], object], *, first: bool = False) -> None:
        """Write now, or else as soon as the folder's run has turned out to be this call's."""
        if self.is_unconfirmed:
            self._postponed.insert(0 if first else len(self._postponed), write)
        else:
            write()

    def confirm(self) -> None:
        self.is_unconfirmed, postponed, self._postponed = False, self._postponed, []
        self.undo = None
        for write in postponed:
            write()

    def find_start(self, *, is_empty: bool = False, known_damaged: Collection[str] | None = None) -> list[str]:
        """Set `start` and `record` from the folder's newest checkpoint, or from `branch_from`.

        It returns the names of newer checkpoints that are damaged. With `known_damaged` it verifies none itself. With
        `is_empty`, whatever is in the folder is passed over, since rank 0 is deleting it.
        """
        if self.is_trial:
            return []
        storage, options = Storage(self.path), self.options
        status.check_format(storage)
        written = None if is_empty else status.written_status(storage)
        found = None if is_empty else newest_whole(options.checkpoints, known_damaged)
        self._lost_best, damaged = None, found.damaged if found else []
        if found:
            start, record = found.path, _record_of(found, storage)
            self._forget_lost_best(found, record)
        elif (self.path / WEIGHTS).exists() and not is_empty:
            raise ValueError(f"{self.path} has a finished run's {WEIGHTS} but no checkpoint. Choose another run_dir.")
        elif options.branch_from:
            start, record, damaged = branching.find_parent(options.branch_from, self._seed, self.limits, known_damaged)
            if options.seed not in (None, record.seed):
                raise ValueError(
                    f"seed: a branch goes on with its parent's seed, {record.seed}, and this call has {options.seed}. "
                    "Leave seed out. To start from the weights alone, use fulmen.Run(...).load_into(module)."
                )
        else:
            start, record = None, Record(seed=self._seed)
        run_id = record.id or (written.id if written else None) or uuid.uuid4().hex
        passed_over = record.passed_over | siblings.notes_on(self._passed)
        self.record = dataclasses.replace(record, id=run_id, passed_over=passed_over)
        self.start, self.is_branching = start, found is None and start is not None
        return damaged

    def _forget_lost_best(self, found: Found, record: Record) -> None:
        """Forget a best checkpoint that is gone. If newer ones are damaged, a newer best has replaced it."""
        name = record.best_name
        if name and (name in record.damaged or not found.path.with_name(name).exists()):
            self._lost_best = None if found.damaged else name
            record.forget_best()

    def require_best(self) -> None:
        """Refuse to train on without the best checkpoint, since worse weights could then end as the best."""
        if not self._lost_best:
            return
        problem = f"The best checkpoint, {self.options.checkpoints / self._lost_best}, is gone or damaged."
        if self.options.on_change != "warn":
            raise ValueError(f"{problem} Restore it, or pass on_change='warn' to take the best from here on.")
        messages.warn(f"{problem} Its score is forgotten.")

    def reason_to_stay_finished(self) -> str | None:
        """Return why this call has nothing to train, or None if it has."""
        return self.record.reason_to_stay_finished(self.limits)

    def can_examine_finished(self) -> bool:
        """Say whether a finished run has evidence to compare. Lightning restores no run that is past `max_epochs`."""
        return bool(self.record.evidence) and self.record.epochs_within_limit <= self.limits["max_epochs"]

    def begin_fit(self, ranks: Ranks, resumed_from: str | Path | None, *, is_writer: bool) -> None:
        """Make the ranks agree on the folder and the seed, and lock the folder if `open` has not. All ranks call it."""
        paths = ranks.exchange(self.path)  # A name with the time in it, or a temporary folder, differs between ranks.
        self.options = dataclasses.replace(self.options, run_dir=paths[0])
        if other := next((path for path in paths if path != self.path), None):
            messages.warn(
                f"run_dir differs between the ranks ({self.path}, {other}), and all use the first. To resume this run "
                "or to get its result again, give every rank that path."
            )
        self.is_taken = ranks.exchange(self.is_taken)[0]
        if is_writer and not self.is_open:
            self._fit_lock = files.FolderLock(self.path)
        if ranks.size > 1:
            self._require_shared(ranks, resumed_from)
        self.record.id = ranks.exchange(self.record.id)[0]
        self.record.begin_fit(ranks.exchange(self.record.seed)[0], self._keep_last(), self.limits)

    def begin_status(self, recipe: dict[str, Any], settings: dict[str, Any]) -> None:
        """Write fulmen.json for a run that begins to train. Only rank 0 calls this."""
        self.status = status_file.StatusFile(self.path, self.record, recipe, settings)

    def end_fit(self, *, is_writer: bool) -> None:
        """Say in fulmen.json how the fit has ended, and free the lock that `begin_fit` took."""
        has_lock = is_writer and (self.is_open or self._fit_lock) and not self.is_taken
        if self.status:
            self.status.update(state="finished" if self.record.stop_reason else "stopped")
        elif has_lock and not self.record.kept:  # Without the lock, the file is another run's.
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
        if len(set(starts)) > 1 or not all(ranks.exchange(files.appears(self.path / LOCK))):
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
    """Return the record of a folder's newest checkpoint, with the damaged files noted."""
    part = checkpoint_format.own_part(found.checkpoint)
    if "run" not in part:
        raise ValueError(
            f"{found.path} is not from fulmen.fit. Choose another run_dir, and load its weights with "
            "Module.load_from_checkpoint."
        )
    migrate.complete_record(part["run"], storage)
    record = Record.of(found.checkpoint)
    record.note_damaged(found.damaged)
    return record
