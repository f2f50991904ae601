"""This file keeps the objects among a `fulmen.Module`'s hparams, which its checkpoints otherwise have only as texts."""

import contextlib
import enum
import pickle
import sys
from collections.abc import Mapping
from functools import reduce
from pathlib import PurePath
from typing import Any

import torch
from torch import Tensor, nn

from fulmen._support import config
from fulmen._support.batch import fields_of


def objects_in(hparams: Mapping[str, Any]) -> dict[str, Any]:
    """Describe the hparams that would not come back as they were. An enum or a dtype is named, and the rest pickled."""
    found: dict[str, Any] = {}
    for name, value in hparams.items():
        if isinstance(value, enum.Enum):
            found[name] = {"module": type(value).__module__, "name": f"{type(value).__qualname__}.{value.name}"}
        elif isinstance(value, torch.dtype):
            found[name] = {"module": "torch", "name": str(value).removeprefix("torch.")}
        elif _has_object(value) and not (isinstance(value, nn.Module) and list(value.parameters())):
            found[name] = None
            with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):  # A lambda, say.
                found[name] = pickle.dumps(value)
    return found


def restored(name: str, saved: Any, *, runs_code: bool) -> Any:
    """Return one of `objects_in` as it was. Only an enum or a dtype can come back without running code."""
    if isinstance(saved, dict):
        with contextlib.suppress(KeyError, AttributeError):
            value = reduce(getattr, saved["name"].split("."), sys.modules[saved["module"]])
            if isinstance(value, enum.Enum | torch.dtype):
                return value
    elif saved is not None and runs_code:
        return pickle.loads(saved)
    way = " If you trust the file, pass weights_only=False." if isinstance(saved, bytes) else ""
    raise ValueError(f"The checkpoint's hparam {name!r} was an object. Give it again, as {name}=...{way}")


def _has_object(value: Any) -> bool:
    if isinstance(value, enum.Enum):
        return True
    value = config.unwrap(value)
    if isinstance(value, dict | list | tuple):
        return any(_has_object(field) for _, field in fields_of(value))
    return isinstance(config.plain(value), str) and not isinstance(value, str | PurePath | Tensor | torch.device)
