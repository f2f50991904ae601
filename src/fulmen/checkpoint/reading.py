"""Reads a checkpoint, be it one file or a folder of shards."""

import contextlib
import pickle
import shutil
import tempfile
import warnings
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import fsspec
import torch
from torch import Tensor

from fulmen._support.names import uncompiled
from fulmen._support.sharding import is_sharded
from fulmen.checkpoint import format as checkpoint_format
from fulmen.checkpoint import migrate, portable

_META = "meta.pt"  # Lightning's name for all that is not sharded.
_WEIGHTS = "state_dict."
_IN_SHARDS = "in shards, laid out like "


def read(path: Path, *, like: Mapping[str, Tensor] | None = None, weights_only: bool | None = True) -> dict[str, Any]:
    """Read a checkpoint onto the CPU, in today's format. A file's tensors are mapped, and read only when used.

    A folder's tensors come whole, or as this rank's shards if `like` has a sharded module's weights.
    """
    with portable.leaving_sealed():
        if path.is_dir():
            checkpoint = _read_shards(path, like, weights_only)
        else:
            checkpoint = _load(path, map_location="cpu", mmap=True, weights_only=weights_only is not False)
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


def _read_shards(path: Path, like: Mapping[str, Tensor] | None, weights_only: bool | None) -> dict[str, Any]:
    import torch.distributed.checkpoint as dcp  # Slow to import.

    from fulmen.checkpoint import shards

    checkpoint = torch.load(path / _META, map_location="cpu", weights_only=weights_only is not False)
    stored: Mapping[str, Any] = shards.Reader(path).read_metadata().state_dict_metadata
    layouts = {uncompiled(name): tensor for name, tensor in (like or {}).items() if isinstance(tensor, Tensor)}

    def blank(key: str, name: str) -> Tensor | None:
        if not hasattr(stored[key], "size"):
            return None  # A module's extra state.
        if name in layouts and layouts[name].shape == stored[key].size:
            return torch.empty_like(layouts[name], dtype=stored[key].properties.dtype)
        return torch.empty(stored[key].size, dtype=stored[key].properties.dtype)

    wanted = {key: blank(key, key.removeprefix(_WEIGHTS)) for key in stored if key.startswith(_WEIGHTS)}
    states = checkpoint_format.own_part(checkpoint).pop("optimizer_outlines", None)
    places = {
        f"optimizer_{index}.{parameter}.{key}": (values, key, value.removeprefix(_IN_SHARDS))
        for index, state in enumerate(states or ())
        for parameter, values in state["state"].items()
        for key, value in values.items()
        if isinstance(value, str) and value.startswith(_IN_SHARDS)
    }
    wanted |= {key: blank(key, name) for key, (_, _, name) in places.items()}
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="torch.distributed is disabled")
            planner = shards.Planner(weights_only is not False)
            dcp.load(wanted, storage_reader=shards.Reader(path), planner=planner, no_dist=like is None)
    except dcp.CheckpointException as error:  # It is no `Exception`.
        raise RuntimeError(f"a shard of {path.name} does not load") from error
    for stored_key, (values, key, _) in places.items():
        values[key] = wanted.pop(stored_key)
    checkpoint["state_dict"] = OrderedDict((key.removeprefix(_WEIGHTS), value) for key, value in wanted.items())
    return checkpoint if states is None else {**checkpoint, "optimizer_states": states}


def read_without_tensors(path: Path) -> dict[str, Any]:
    """Read a checkpoint for its plain values. A file's tensors are only mapped, and a folder's shards left out."""
    return read(path / _META if path.is_dir() else path)


def outline(state: dict[str, Any], names: list[str]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Split an optimizer's state into its sharded tensors and the rest. `names` are its parameters', in order."""
    shards: dict[str, Tensor] = {}
    outlined = {}
    for parameter, values in state["state"].items():
        sharded = {key: value for key, value in values.items() if is_sharded(value)}
        shards |= {f"{parameter}.{key}": value for key, value in sharded.items()}
        outlined[parameter] = values | dict.fromkeys(sharded, _IN_SHARDS + names[parameter])
    return {**state, "state": outlined}, shards
