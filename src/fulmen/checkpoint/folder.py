"""A run's checkpoints: their names, their order, and the newest one that loads."""

import pickle
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from fulmen._support import messages
from fulmen.checkpoint import format as checkpoint_format
from fulmen.checkpoint import reading
from fulmen.checkpoint.names import oldest_first

_DAMAGE = (OSError, RuntimeError, EOFError, KeyError, ValueError, pickle.PickleError, zipfile.BadZipFile, zlib.error)


class Found(NamedTuple):
    path: Path
    checkpoint: dict[str, Any]
    damaged: list[str]  # Names of newer ones.


def read_if_whole(path: Path) -> dict[str, Any] | None:
    """None, and a warning, for a damaged one."""
    try:
        if path.is_file():
            with zipfile.ZipFile(path) as archive:
                if part := archive.testzip():  # `torch.load` does not look at the checksums.
                    raise ValueError(f"wrong checksum in {part}")
        checkpoint = reading.read(path)
        if "state_dict" not in checkpoint:
            raise ValueError("it has no weights")
    except (PermissionError, checkpoint_format.NewerFormatError):
        raise
    except _DAMAGE as error:
        _explain_unsafe(path, error)
        messages.warn(f"{path} is damaged ({str(error).partition(chr(10))[0]}). It is skipped and left in place.")
        return None
    checkpoint_format.own_part(checkpoint)
    return checkpoint


def read_outline(path: Path) -> dict[str, Any]:
    """A checkpoint that this process has just written, without reading its tensors."""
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


def newest_whole(folder: Path) -> Found | None:
    """None only if there is no checkpoint at all."""
    damaged: list[str] = []
    for path in reversed(oldest_first(folder)):
        if (checkpoint := read_if_whole(path)) is not None:
            return Found(path, checkpoint, damaged)
        damaged.append(path.name)
    if damaged:
        raise ValueError(
            f"None of the checkpoints in {folder} loads: {', '.join(damaged)}. Restore one from a backup, or "
            "choose another run_dir to start afresh."
        )
    return None
