"""This file finds the newest checkpoint in a folder that loads, and tells damage from other faults."""

import pickle
import re
import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from fulmen._support import messages
from fulmen.checkpoint import format as checkpoint_format
from fulmen.checkpoint import reading
from fulmen.checkpoint.names import oldest_first

_DAMAGE = (OSError, RuntimeError, EOFError, KeyError, ValueError, pickle.PickleError, zipfile.BadZipFile, zlib.error)


class Found(NamedTuple):
    """`Found` holds a checkpoint that loads, with its path."""

    path: Path
    checkpoint: dict[str, Any]
    damaged: list[str]  # The names of newer checkpoints that do not load.


def is_whole(path: Path) -> bool:
    return read_if_whole(path) is not None


def read_if_whole(path: Path, *, verifies: bool = True) -> dict[str, Any] | None:
    """Verify a checkpoint's checksums, and read it lazily. For a damaged one, warn and return None."""
    try:
        if verifies:
            _verify(path)
        checkpoint = reading.read_lazily(path)
        if "state_dict" not in checkpoint:
            raise ValueError("it has no weights")
    except (PermissionError, checkpoint_format.NewerFormatError):
        raise
    except _DAMAGE as error:
        _explain_unsafe(path, error)
        messages.warn(f"{path} is damaged ({str(error).partition(chr(10))[0]}). It is skipped and left in place.")
        return None
    return checkpoint


def _verify(path: Path) -> None:
    """Raise for a wrong checksum. `torch.load` does not look at them."""
    if path.is_dir():
        from fulmen.checkpoint import shards  # Slow to import.

        shards.verify(path)
    with zipfile.ZipFile(path / reading.UNSHARDED if path.is_dir() else path) as archive:
        if part := archive.testzip():
            raise ValueError(f"wrong checksum in {part}")


def read_outline(path: Path) -> dict[str, Any]:
    """Read the plain values of a checkpoint that is known to be whole, and explain what `weights_only` refuses."""
    try:
        return reading.read_without_tensors(path)
    except pickle.UnpicklingError as error:
        _explain_unsafe(path, error)
        raise


def _explain_unsafe(path: Path, error: Exception) -> None:
    if unsafe := re.search(r"Unsupported global: GLOBAL (\S+)", str(error)):
        raise ValueError(
            f"{path} is whole, but holds a {unsafe[1]}, which weights_only refuses. Keep tensors and plain Python "
            "values in each state_dict, or allow it with torch.serialization.add_safe_globals([...]) before fit."
        ) from error


def newest_whole(folder: Path, known_damaged: Collection[str] | None = None) -> Found | None:
    """Return the newest checkpoint that loads, or None if the folder has none at all. Raise if all are damaged.

    If another rank has verified them, `known_damaged` has the names that it has found, and no checksum is read.
    """
    damaged: list[str] = []
    for path in reversed(oldest_first(folder)):
        is_known = path.name in (known_damaged or ())
        if not is_known and (checkpoint := read_if_whole(path, verifies=known_damaged is None)) is not None:
            return Found(path, checkpoint, damaged)
        damaged.append(path.name)
    if damaged:
        raise ValueError(
            f"None of the checkpoints in {folder} loads: {', '.join(damaged)}. Restore one from a backup, or "
            "choose another run_dir to start afresh."
        )
    return None
