"""This file packs samples as bytes and a JSON outline, which need no pickle and are safe from in-place transforms."""

import hashlib
import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors.numpy import load_file, save_file
from torch.utils._pytree import tree_leaves

from fulmen._support import rng


class Packed(NamedTuple):
    """`Packed` holds one sample: its structure as JSON, and its arrays' bytes."""

    outline: bytes
    content: bytes


class Packer:
    """`Packer` packs and unpacks samples.

    It remembers the classes of named tuples and mappings, which no file can hold.
    """

    def __init__(self) -> None:
        self._classes: dict[str, Any] = {}

    def read(self, dataset: Any, indices: Iterable[int]) -> Iterator[Packed]:
        """Read the same bytes each time, even if the dataset draws random numbers."""
        with rng.set_aside():
            for index in indices:
                rng.seed_host(index)
                yield self.pack(dataset[index])

    def pack(self, sample: Any) -> Packed:
        content = bytearray()
        outline = self._outline(sample, content, "sample")
        return Packed(json.dumps(outline).encode(), bytes(content))

    def _outline(self, value: Any, content: bytearray, path: str) -> Any:
        start = len(content)
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            dense = torch.empty(value.numel(), dtype=value.dtype, device="cpu").copy_(value.detach().reshape(-1))
            content += dense.view(torch.uint8).numpy().tobytes()
            return ["tensor", str(value.dtype).removeprefix("torch."), value.shape, start, len(content)]
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
            content += value.tobytes()
            return [
                "array" if isinstance(value, np.ndarray) else "scalar",
                value.dtype.str,
                value.shape,
                start,
                len(content),
            ]
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, Mapping):
            kind = "dict"
            if type(value) not in (dict, defaultdict):
                self._classes[kind := f"dict {type(value).__name__}"] = type(value)
            pairs = ([self._outline(part, content, f"{path}[{pair[0]!r}]") for part in pair] for pair in value.items())
            return [kind, *pairs]
        if isinstance(value, list | tuple):
            kind = "list" if isinstance(value, list) else "tuple"
            if hasattr(value, "_fields"):
                self._classes[kind := f"tuple {type(value).__name__}"] = type(value)
            return [kind, *(self._outline(item, content, f"{path}[{index}]") for index, item in enumerate(value))]
        raise ValueError(
            f"{path} is a {type(value).__name__}, which cannot be stored. A sample may nest tuples, lists and dicts of "
            "tensors, arrays, numbers and strings; make anything else from those in a transform."
        )

    def unpack(self, packed: Packed) -> Any:
        return self._rebuild(json.loads(packed.outline), packed.content)

    def is_finite(self, packed: Packed) -> bool:
        leaves = tree_leaves(Packer().unpack(packed))  # With plain containers, which `tree_leaves` looks into.
        return all(torch.as_tensor(leaf).isfinite().all() for leaf in leaves if not isinstance(leaf, str | int | None))

    def _rebuild(self, outline: Any, content: bytes) -> Any:
        if not isinstance(outline, list):
            return outline
        kind, *parts = outline
        if kind.startswith("dict"):
            fields = {self._rebuild(key, content): self._rebuild(item, content) for key, item in parts}
            return self._classes.get(kind, dict)(fields)
        if kind.startswith(("list", "tuple")):
            items = [self._rebuild(part, content) for part in parts]
            return self._classes[kind](*items) if kind in self._classes else items if kind == "list" else tuple(items)
        dtype, shape, start, stop = parts
        own = bytearray(content[start:stop])
        if kind == "tensor":
            dtype = getattr(torch, dtype)
            return (torch.frombuffer(own, dtype=dtype) if own else torch.empty(0, dtype=dtype)).view(shape)
        array = np.frombuffer(own, dtype).reshape(shape)
        return array if kind == "array" else array[()]


class Unpacked(torch.utils.data.Dataset):
    """`Unpacked` gives packed samples as a dataset, with a new copy at each reading."""

    def __init__(self, samples: Sequence[Packed], packer: Packer) -> None:
        self.samples = samples
        self.packer = packer

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Any:
        return self.packer.unpack(self.samples[index])


def fingerprint(packer: Packer, datasets: Iterable[Any]) -> str:
    """Hash every sample's content. This also finds what cannot be stored, before any training."""
    digest = hashlib.sha256()
    for dataset in datasets:
        digest.update(b"dataset")
        for packed in packer.read(dataset, range(len(dataset))):
            digest.update(packed.outline)
            digest.update(packed.content)
    return digest.hexdigest()


def save_samples(sets: Sequence[Sequence[Packed]], path: Path) -> None:
    """Write sets of samples as three arrays in all, since a safetensors header has a limited size."""
    parts = [part for samples in sets for packed in samples for part in packed]
    arrays: dict[str, np.ndarray] = {
        "bytes": np.frombuffer(b"".join(parts), np.uint8),
        "lengths": np.array([len(part) for part in parts], np.int64),
        "counts": np.array([len(samples) for samples in sets], np.int64),
    }
    save_file(arrays, path)


def load_samples(path: Path) -> list[list[Packed]]:
    arrays = load_file(path)
    bounds = itertools.pairwise([0, *arrays["lengths"].cumsum().tolist()])
    parts = (arrays["bytes"][start:stop].tobytes() for start, stop in bounds)
    return [[Packed(next(parts), next(parts)) for _ in range(count)] for count in arrays["counts"]]
