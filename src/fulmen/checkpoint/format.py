"""The version of fulmen's part of a checkpoint."""

from collections.abc import Mapping
from typing import Any

KEY = "fulmen"
VERSION = 1


class NewerFormatError(ValueError):
    """Not damage: nothing may skip it, or write over it."""


def part_to_fill(checkpoint: dict[str, Any]) -> dict[str, Any]:
    return checkpoint.setdefault(KEY, {"format": VERSION})


def own_part(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """What fulmen added to a checkpoint: nothing, if a plain LightningModule wrote it."""
    part = checkpoint.get(KEY, {})
    if part.get("format", VERSION) > VERSION:
        raise NewerFormatError(
            f"The checkpoint has format {part['format']}, and this fulmen reads up to {VERSION}. "
            "Upgrade fulmen to open it."
        )
    return part
