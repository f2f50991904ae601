"""Lets a call try folders until it has the right one. Whether a run is its own shows only once it has begun."""

import contextlib
import pickle
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from lightning.pytorch import LightningModule, Trainer

from fulmen._support import lightning
from fulmen.engine.progress import Progress
from fulmen.run import signals
from fulmen.run.evidence.examiner import OtherRun
from fulmen.run.evidence.weights import Draws, WeightEvidence
from fulmen.run.parts import RunParts
from fulmen.run.recipe import recipe_of

T = TypeVar("T")


def in_own_folder(parts: RunParts, module: LightningModule, train: object, val: object, work: Callable[[], T]) -> T:
    """Open the folder and call `work`. If the folder's run is another one, `on_change` says what comes next."""
    trainer, folder = parts
    folder.begin_call(recipe_of(module, trainer, train, val, folder.requested), WeightEvidence(Draws.now()))
    while True:
        try:
            with parts.opened(module), _from_spawned_ranks(parts):
                return work()
        except OtherRun as other:
            differences = other.differences
        folder.pass_over(differences)
        _start_afresh(trainer)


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
