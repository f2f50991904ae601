"""This file reads a checkpoint, be it one file or a folder of shards."""

import contextlib
import functools
import pickle
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import fsspec
import torch
from torch import Tensor

from fulmen._support.names import uncompiled
from fulmen.checkpoint import migrate, portable
from fulmen.checkpoint.snapshot import map_leaves
from fulmen.checkpoint.stored import Stored

UNSHARDED = "meta.pt"  # Lightning's name for all that is not sharded.


def read(path: Path, *, like: Mapping[str, Tensor] | None = None, weights_only: bool | None = True) -> dict[str, Any]:
    """Read a checkpoint in today's format. A file's tensors are mapped, and read only when used.

    A folder's tensors come whole, or as this rank's shards if `like` has a sharded module's weights.
    """
    checkpoint = read_lazily(path, weights_only=weights_only)
    if not path.is_dir():
        return checkpoint
    layouts = {uncompiled(name): tensor for name, tensor in (like or {}).items()}
    return map_leaves(checkpoint, Stored, functools.cache(lambda one: one.read(layouts.get(one.layout))))


def read_lazily(path: Path, *, weights_only: bool | None = True) -> dict[str, Any]:
    """Read a checkpoint without holding its tensors in memory. A file's are mapped, and a folder's are `Stored`."""
    is_safe = weights_only is not False
    with portable.leaving_sealed():
        checkpoint = _load(
            path / UNSHARDED if path.is_dir() else path, map_location="cpu", mmap=True, weights_only=is_safe
        )
        if path.is_dir():
            from fulmen.checkpoint import shards  # Slow to import.

            checkpoint = shards.complete(checkpoint, path, weights_only=is_safe)
    migrate.upgrade(checkpoint)
    portable.unpack_weights(checkpoint)
    return checkpoint


def load(source: Any, map_location: Any, weights_only: bool | None) -> dict[str, Any]:
    """Load a path, a URL or an open file, in today's format. It runs no code unless `weights_only` is False."""
    with contextlib.ExitStack() as stack:
        if isinstance(source, str | Path) and "://" in str(source):  # A web server need not let us seek.
            copy = stack.enter_context(tempfile.TemporaryFile())
            with fsspec.open(
                str(source), "rb", expand=False, **({"block_size": 0} if "http" in str(source)[:4] else {})
            ) as file:
                shutil.copyfileobj(file, copy)
            source = copy
            copy.seek(0)
        elif isinstance(source, str | Path):
            source = Path(source).expanduser()
            if source.is_dir():
                return read(source, weights_only=weights_only)
        checkpoint = _load(source, map_location=map_location, weights_only=weights_only is not False)
    migrate.upgrade(checkpoint)
    return checkpoint


def _load(source: Any, **options: Any) -> dict[str, Any]:
    """Call `torch.load`. Objects among the hparams of a checkpoint that Lightning wrote are left out, not refused."""
    try:
        return torch.load(source, **options)
    except pickle.UnpicklingError:
        if not isinstance(source, Path) or (checkpoint := portable.load_without_hparams(source, options)) is None:
            raise
        return checkpoint


def read_without_tensors(path: Path) -> dict[str, Any]:
    """Read a checkpoint for its plain values. A file's tensors are only mapped, and a folder's shards left out."""
    return read(path / UNSHARDED if path.is_dir() else path)
