"""This file lets a call try folders until it has the right one.

Whether a run is its own shows only once it has begun.
"""

import contextlib
import pickle
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from lightning.pytorch import LightningModule, Trainer

from fulmen._support import lightning
from fulmen.engine.engine import engine_for
from fulmen.engine.progress import Progress
from fulmen.run import signals
from fulmen.run.checkpointer import RunCheckpointer
from fulmen.run.evidence.examiner import OtherRun
from fulmen.run.evidence.undoing import Undo
from fulmen.run.evidence.weights import Draws, WeightEvidence, note_runs_behind, runs_behind
from fulmen.run.parts import RunParts
from fulmen.run.recipe import recipe_of
from fulmen.run.setup import RunSetup

T = TypeVar("T")


def in_own_folder(parts: RunParts, module: LightningModule, train: object, val: object, work: Callable[[], T]) -> T:
    """Open the folder and call `work`. If the folder's run is another one, `on_change` says what comes next."""
    trainer, folder = parts
    folder.begin_call(recipe_of(module, trainer, train, val, folder.requested), WeightEvidence(Draws.now()))
    runs = runs_behind(module)
    while True:
        try:
            with (
                signals.leaving_last(trainer),
                parts.opened(module),
                _from_spawned_ranks(parts),
                _undone_if_other(parts, module, [train, val], runs),
            ):
                return work()
        except OtherRun as other:
            differences, has_used_data = other.differences, other.has_used_data
        if has_used_data and folder.options.on_change != "error":
            raise ValueError(
                f"{folder.path} has another run: {differences[0].text}. Finding that out has taken batches from the "
                "training data, which is an iterator and cannot start again. Choose another run_dir."
            )
        folder.pass_over(differences)
        _start_afresh(trainer)


@contextlib.contextmanager
def _undone_if_other(
    parts: RunParts, module: LightningModule, data: list[Any], runs: set[str | None]
) -> Iterator[None]:
    """Leave no trace in the user's objects if the folder's run is another. `runs` have made the module's weights."""
    trainer, folder = parts
    may_be_other = (folder.start and folder.record.evidence) or folder.is_taken
    if may_be_other and folder.options.on_change != "warn" and not signals.has_spawned_ranks(trainer):
        callbacks = [one for one in lightning.callbacks_of(trainer) if not isinstance(one, RunSetup | RunCheckpointer)]
        folder.undo = Undo(trainer, module, callbacks, [one for one in data if one is not None and one is not module])
    try:
        yield
    except OtherRun:
        if folder.undo:
            folder.undo.apply()
        raise
    except BaseException:
        if engine_for(module, trainer).loop:
            note_runs_behind(module, {*runs, folder.record.id})
        raise
    else:
        note_runs_behind(module, {*runs, folder.record.id})
    finally:
        folder.undo = None


def _start_afresh(trainer: Trainer) -> None:
    Progress().write_to(trainer)
    trainer.should_stop, trainer.ckpt_path = False, None
    lightning.forget_failed_fit(trainer)


@contextlib.contextmanager
def _from_spawned_ranks(parts: RunParts) -> Iterator[None]:
    """Raise the `OtherRun` of spawned ranks here too. torch passes on only its text, so they leave it in a file."""
    if not signals.has_spawned_ranks(parts.trainer):
        yield
        return
    with tempfile.TemporaryDirectory() as temporary:
        path = parts.folder.verdict_path = Path(temporary, "verdict")
        try:
            yield
        except Exception:
            if path.exists():
                raise OtherRun(pickle.loads(path.read_bytes())) from None
            raise
