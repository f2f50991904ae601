"""This file names fulmen's part of a checkpoint, and its version."""

from collections.abc import Mapping
from typing import Any

KEY = "fulmen"
VERSION = 3  # `migrate.upgrade` brings earlier ones up to it.


class NewerFormatError(ValueError):
    """`NewerFormatError` is raised for a file from a newer fulmen.

    That is no damage, so nothing may skip the file or write over it.
    """


def part_to_fill(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return fulmen's part of a checkpoint that is being saved, and create it if need be."""
    return checkpoint.setdefault(KEY, {"format": VERSION})


def own_part(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Return fulmen's part of a checkpoint. It is empty if a plain LightningModule wrote the checkpoint."""
    part = checkpoint.get(KEY, {})
    require_readable("The checkpoint", part.get("format", VERSION), VERSION)
    return part


def require_readable(what: str, version: int, newest: int) -> None:
    if version > newest:
        raise NewerFormatError(f"{what} has format {version}, and this fulmen reads up to {newest}. Upgrade fulmen.")
