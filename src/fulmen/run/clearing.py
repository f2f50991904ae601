"""This file deletes a run, for `on_change="overwrite"`. Only the files that fulmen has written go."""

import fnmatch
import posixpath
from pathlib import Path

from fulmen.checkpoint import names
from fulmen.run_folder.incidents import INCIDENTS
from fulmen.run_folder.status import STATUS
from fulmen.run_folder.storage import Storage
from fulmen.run_folder.updates import UPDATES

_FILES = (names.WEIGHTS, "summary.md", "metrics.csv", "config.yaml", names.WITNESSES, "best-*.ckpt", UPDATES, INCIDENTS)
_IN_TENSORBOARD = ("events.out.tfevents.*", "hparams.yaml")


def clear(run_dir: Path, mirror: Storage | None) -> None:
    """Delete the run in a folder and in its mirror. The mirror's goes first, or it would be fetched again."""
    for storage in filter(None, (mirror, Storage(run_dir))):
        with storage.explained("Could not delete the run in"):
            _clear(storage)


def _clear(storage: Storage) -> None:
    """Delete a run's files.

    The checkpoints go oldest first and the status last, so a kill meanwhile leaves a run that is still compared.
    """
    own = _matching(storage, "", _FILES) + _matching(storage, "tensorboard", _IN_TENSORBOARD)
    own += _matching(storage, "more_checkpoints", ("*.ckpt",))
    stored = {name.removesuffix(".next"): name for name in storage.entries("checkpoints")}
    own += [f"checkpoints/{stored[name]}" for name in names.in_order(stored)]
    for name in [*own, *_matching(storage, "", (STATUS,))]:
        storage.remove(name)
    for name in ("tensorboard", "more_checkpoints", "checkpoints"):
        if not storage.entries(name):
            storage.remove(name)


def _matching(storage: Storage, folder: str, patterns: tuple[str, ...]) -> list[str]:
    found = [name for name in storage.entries(folder) if any(fnmatch.fnmatchcase(name, one) for one in patterns)]
    return [posixpath.join(folder, name) for name in found]
