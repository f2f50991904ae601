"""The version of fulmen's part of a checkpoint."""

from collections.abc import Mapping
from typing import Any

KEY = "fulmen"
VERSION = 2  # It only adds keys to version 1, and whoever reads one has a default for it.


class NewerFormatError(ValueError):
    """Not damage: nothing may skip it, or write over it."""


def part_to_fill(checkpoint: dict[str, Any]) -> dict[str, Any]:
    return checkpoint.setdefault(KEY, {"format": VERSION})


def own_part(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """What fulmen added to a checkpoint: nothing, if a plain LightningModule wrote it."""
    part = checkpoint.get(KEY, {})
    require_readable("The checkpoint", part.get("format", VERSION), VERSION)
    return part


def require_readable(what: str, version: int, newest: int) -> None:
    if version > newest:
        raise NewerFormatError(f"{what} has format {version}, and this fulmen reads up to {newest}. Upgrade fulmen.")
