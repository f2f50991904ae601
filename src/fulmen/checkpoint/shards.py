"""This file reads a folder of shards without running code.

torch unpickles its index, and all that is no tensor, unchecked.
"""

import functools
import io
import pickle
import warnings
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta

from fulmen._support.names import uncompiled
from fulmen.checkpoint import outlines
from fulmen.checkpoint.owned import source_of
from fulmen.checkpoint.snapshot import map_leaves
from fulmen.checkpoint.stored import Stored

_INDEX = ".metadata"
_WEIGHTS = "state_dict."
_IN_AN_INDEX = {
    "torch.distributed.checkpoint.metadata": (
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("TensorStorageMetadata", "BytesStorageMetadata", "ChunkStorageMetadata"),
    ),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "torch": ("Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))),
    "pathlib": ("Path", "PosixPath"),
    "pathlib._local": ("Path", "PosixPath"),
}


def complete(checkpoint: dict[str, Any], path: Path, *, weights_only: bool) -> dict[str, Any]:
    """Add to the unsharded part of a checkpoint what its shards hold. Each tensor of theirs is `Stored`."""
    reader = _Reader(path)
    index: dict[str, Any] = reader.read_metadata().state_dict_metadata

    @functools.cache
    def stored(place: outlines.Place) -> Any:
        entry = index[place.key]
        if not hasattr(entry, "size"):  # A module's extra state.
            return _load(reader, place.key, weights_only, None)
        fill = functools.partial(_load, reader, place.key, weights_only)
        return Stored(entry.size, entry.properties.dtype, place.layout, fill)

    checkpoint = map_leaves(outlines.with_places(checkpoint), outlines.Place, stored)
    names = {key: key.removeprefix(_WEIGHTS) for key in index if key.startswith(_WEIGHTS)}
    checkpoint["state_dict"] = OrderedDict(
        (name, stored(outlines.Place(key, source_of(uncompiled(name))))) for key, name in names.items()
    )
    return checkpoint


def verify(path: Path) -> None:
    """Raise unless every shard is there and has the right checksum. Only one tensor's shard is in memory at a time."""
    for entry in _Reader(path).read_metadata().storage_data.values():
        with (path / entry.relative_path).open("rb") as file:
            file.seek(entry.offset)
            with zipfile.ZipFile(io.BytesIO(file.read(entry.length))) as archive:
                if archive.testzip():
                    raise ValueError(f"wrong checksum in {entry.relative_path}")


def _load(reader: "_Reader", key: str, weights_only: bool, into: torch.Tensor | None) -> Any:
    """Read one entry. A rank reads its shard without the others."""
    wanted = {key: into}
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="torch.distributed is disabled")
            dcp.load(wanted, storage_reader=reader, planner=_Planner(weights_only), no_dist=True)
    except dcp.CheckpointException as error:  # It is no `Exception`.
        raise RuntimeError(f"a shard of {Path(reader.path).name} does not load") from error
    return wanted[key]


class _IndexUnpickler(pickle.Unpickler):
    """`_IndexUnpickler` refuses every class that torch's index of shards does not need."""

    def find_class(self, module: str, name: str) -> Any:
        if name not in _IN_AN_INDEX.get(module, ()):
            raise pickle.UnpicklingError(f"the index of its shards names {module}.{name}, which no index has")
        return super().find_class(module, name)


class _Reader(dcp.FileSystemReader):
    """`_Reader` reads shards as torch does, but their index only once and without running code."""

    def read_metadata(self, *_: Any, **__: Any) -> Metadata:
        return self._index

    @functools.cached_property
    def _index(self) -> Metadata:
        with Path(self.path, _INDEX).open("rb") as file:
            metadata: Metadata = _IndexUnpickler(file).load()
        metadata.storage_meta = metadata.storage_meta or StorageMeta()
        return metadata


class _Planner(dcp.DefaultLoadPlanner):
    """`_Planner` loads a flat dict."""

    def __init__(self, weights_only: bool) -> None:
        super().__init__(flatten_state_dict=False)
        self._weights_only = weights_only

    def load_bytes(self, read_item: dcp.ReadItem, value: io.BytesIO) -> None:
        self.original_state_dict[read_item.dest_index.fqn] = torch.load(value, weights_only=self._weights_only)
