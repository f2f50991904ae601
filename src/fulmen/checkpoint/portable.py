"""This file keeps a plain LightningModule's checkpoints readable by its own `load_from_checkpoint` and a safe resume.

The first needs a state dict with the module's own keys, and whatever objects the module has saved, such as a loss among
its hparams. The second loads with `weights_only`, which refuses objects. So an entry that holds any is **sealed**: it
is stored as `pickle.loads(data)`. An ordinary load gives the objects back. fulmen's gets only the bytes, and opens
them with no other classes than the running module saves itself.
"""

import contextlib
import io
import pickle
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fulmen.checkpoint import export
from fulmen.checkpoint import format as checkpoint_format
from fulmen.checkpoint.snapshot import is_loadable, on_cpu
from fulmen.checkpoint.weights import is_callback_owned

_READ_BY_LIGHTNING = ("state_dict", "optimizer_states", "lr_schedulers", "callbacks", "loops", checkpoint_format.KEY)
_HPARAMS = ("hyper_parameters", "hparams_type")
_OWNED = "callback_weights"
_allowing = threading.RLock()
_ALWAYS_ALLOWED = [np.zeros(1), np.float32(0), {0}, frozenset(), 1j]  # Examples of data that a list may gain.


@dataclass(frozen=True)
class Sealed:
    """`Sealed` holds a pickled value."""

    data: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.data,)


def pack(checkpoint: dict[str, Any], *, moves_weights: bool) -> None:
    """Seal what `weights_only` would refuse.

    With `moves_weights`, what callbacks own leaves the state dict, and an EMA's averages replace the live weights.
    """
    for key, value in checkpoint.items():
        if key not in _READ_BY_LIGHTNING and not is_loadable(value):
            checkpoint[key] = Sealed(_pickled(value))
    weights = checkpoint["state_dict"]
    if moves_weights and (owned := [name for name in weights if is_callback_owned(name)]):
        averages = {name: one for name, one in export.final_weights(weights).items() if one is not weights.get(name)}
        live = {name: weights[name] for name in averages if name in weights}
        checkpoint_format.part_to_fill(checkpoint)[_OWNED] = live | {name: weights.pop(name) for name in owned}
        weights.update({name: averages[name].to(one.dtype) for name, one in live.items()})


def unpack_weights(checkpoint: dict[str, Any]) -> None:
    """Put the live weights and what callbacks own back into the state dict."""
    if owned := checkpoint_format.own_part(checkpoint).pop(_OWNED, None):
        checkpoint["state_dict"].update(owned)


@contextlib.contextmanager
def leaving_sealed() -> Iterator[None]:
    """Let `torch.load(weights_only=True)` read a sealed entry as a `Sealed`. All threads share torch's list."""
    with _allowing, torch.serialization.safe_globals([(Sealed, "pickle.loads"), (Sealed, "_pickle.loads")]):
        yield


def unseal(checkpoint: dict[str, Any], present: Callable[[], Mapping[str, Any]]) -> None:
    """Open the sealed entries. `present` returns what the running module and data would save under the same keys."""
    if not (sealed := [key for key, value in checkpoint.items() if isinstance(value, Sealed)]):
        return
    examples = present()
    for key in sealed:
        if key.endswith(_HPARAMS):  # A resume does not apply these.
            checkpoint[key] = examples.get(key, {})
            continue
        reader = _Unpickler(_pickled([examples.get(key), _ALWAYS_ALLOWED, torch.zeros(1)]))
        reader.load()
        checkpoint[key] = _Unpickler(checkpoint[key].data, allowed=reader.found, key=key).load()


class _LeftOut:
    """`_LeftOut` stands for an object of any class, and runs nothing."""

    def __new__(cls, *_: object, **__: object) -> "_LeftOut":
        return super().__new__(cls)

    def __setstate__(self, _: object) -> None:
        """Drop the object's state."""


def load_without_hparams(path: Path, options: Mapping[str, Any]) -> dict[str, Any] | None:
    """Load a checkpoint of Lightning's that has objects among its hparams. Return None if it has any elsewhere."""
    try:
        unknown = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals([(_LeftOut, name) for name in unknown]):
            checkpoint = torch.load(path, **options)
    except (pickle.UnpicklingError, ValueError, RuntimeError):
        return None
    rest = {key: value for key, value in checkpoint.items() if not key.endswith(_HPARAMS)}
    is_lightnings = checkpoint_format.KEY not in rest and "optimizer_states" in rest
    return (
        rest
        if is_lightnings and not any(one is _LeftOut or type(one) is _LeftOut for one in tree_leaves(rest))
        else None
    )


def _pickled(value: object) -> bytes:
    _CpuPickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


class _CpuPickler(pickle.Pickler):
    """`_CpuPickler` writes each tensor from the CPU, in torch's own format, which loads without running code."""

    def reducer_override(self, value: object) -> Any:
        if type(value) not in (Tensor, nn.Parameter):
            return NotImplemented
        assert isinstance(value, Tensor)
        tensor = on_cpu(value.detach())
        torch.save(
            nn.Parameter(tensor, value.requires_grad) if type(value) is nn.Parameter else tensor, file := io.BytesIO()
        )
        return torch.load, (_Buffer(file.getvalue()),)


@dataclass(frozen=True)
class _Buffer:
    """`_Buffer` unpickles as an `io.BytesIO` with these contents."""

    data: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return io.BytesIO, (self.data,)


class _Unpickler(pickle.Unpickler):
    """`_Unpickler` notes the classes and functions that a pickle names. Given `allowed` ones, it refuses all others."""

    def __init__(self, data: bytes, allowed: set[tuple[str, str]] | None = None, key: str = "") -> None:
        super().__init__(io.BytesIO(data))
        self.found: set[tuple[str, str]] = set()
        self._allowed, self._key = allowed, key

    def find_class(self, module: str, name: str) -> Any:
        self.found.add((module, name))
        if self._allowed is not None and (module, name) not in self._allowed | _added_by_user():
            raise ValueError(
                f"The checkpoint's {self._key!r} holds a {module}.{name}, which this module does not save when it is "
                "new. If you trust the file, allow it with torch.serialization.add_safe_globals([...]) before fit."
            )
        if (module, name) == ("torch.serialization", "load"):
            return lambda file: torch.load(file, weights_only=True)
        return super().find_class(module, name)


def _added_by_user() -> set[tuple[str, str]]:
    added = [one[0] if isinstance(one, tuple) else one for one in torch.serialization.get_safe_globals()]
    return {(one.__module__, one.__qualname__) for one in added}
