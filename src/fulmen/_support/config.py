"""This file turns configs, as people write them, into plain Python values."""

import argparse
import dataclasses
import enum
import math
import os
import re
import sys
import types
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fulmen._support.names import unknown


def _resolved(value: Any, *, throw_on_missing: bool) -> Any:
    omegaconf = sys.modules.get("omegaconf")  # Slow to import, and whoever has such a config has imported it.
    if omegaconf and omegaconf.OmegaConf.is_config(value):
        return omegaconf.OmegaConf.to_container(value, resolve=True, throw_on_missing=throw_on_missing)
    return value


def unwrap(config: Any) -> Any:
    """Return a config with dicts, lists and numbers in place of OmegaConf's and NumPy's. Other objects stay."""
    config = _resolved(config, throw_on_missing=True)
    if isinstance(config, Mapping):
        return {key: unwrap(value) for key, value in config.items()}
    if type(config) in (list, tuple):
        return type(config)(unwrap(item) for item in config)
    return config.tolist() if isinstance(config, np.generic | np.ndarray) else config


def plain(value: Any) -> Any:
    """Convert a value to what YAML and `torch.load(weights_only=True)` both read. Other objects become text."""
    value = _resolved(value, throw_on_missing=False)
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, np.generic | np.ndarray | torch.Tensor):
        return plain(value.tolist())
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return plain(vars(value))
    if isinstance(value, Mapping):
        return {key if type(key) is int else str(key): plain(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):  # Its order differs from one process to the next.
        return sorted(map(plain, value), key=repr)
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [plain(item) for item in value]
    if hasattr(value, "__qualname__"):
        return f"{value.__module__}.{value.__qualname__}"
    if dataclasses.is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return re.sub(r" at 0x[0-9a-f]+", "", str(value))  # An address would differ in every process.


def read_number(text: str) -> int | float | None:
    """Return the number that `text` spells, or None if it spells none."""
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return None


def number(value: Any, path: str, minimum: float = -math.inf) -> int | float:
    """Read a setting as a number, also from text. `path` names the setting in an error."""
    found = read_number(value) if isinstance(value, str) else unwrap(value)
    if isinstance(found, bool) or not isinstance(found, int | float) or math.isnan(found):
        raise ValueError(f"{path}: expected a number, got {value!r}.")
    if found < minimum:
        raise ValueError(f"{path}: must be at least {minimum}, got {value!r}.")
    return found


def whole_number(value: Any, path: str, minimum: int = 1) -> int:
    found = number(value, path, minimum)
    if not float(found).is_integer():
        raise ValueError(f"{path}: expected a whole number, got {value!r}.")
    return int(found)


def flag(value: Any, path: str) -> bool:
    spelled = str(value).strip().lower()
    if spelled not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError(f"{path}: expected true or false, got {value!r}.")
    return spelled in ("true", "yes", "on", "1")


def choice(value: Any, path: str, valid: Sequence[str]) -> str:
    spelled = str(getattr(value, "value", value)).strip().lower()
    if spelled not in valid:
        raise unknown(path, f"value {value!r}", value, valid)
    return spelled


def is_none(value: Any) -> bool:
    """Say whether a setting is None, or the text "none" or "null". YAML reads `None` as text."""
    return value is None or (isinstance(value, str) and value.strip().lower() in ("none", "null"))


def optional_count(value: Any, path: str, minimum: int = 1) -> int | None:
    return None if is_none(value) else whole_number(value, path, minimum)


def folder(value: Any, path: str) -> Path:
    if not isinstance(value, str | os.PathLike) or not str(value).strip() or re.match(r"\w[\w+.-]+:/", str(value)):
        raise ValueError(f"{path}: expected the path of a local or mounted folder, got {value!r}.")
    found = Path(value).expanduser().resolve()
    if re.search("[\ud800-\udfff]", str(found)):  # Python spells bytes that are not UTF-8 as these.
        raise ValueError(f"{path}: {str(found)!a} is not UTF-8, which safetensors and TensorBoard need. Rename it.")
    return found


def optional_folder(value: Any, path: str) -> Path | None:
    return None if is_none(value) else folder(value, path)


def count_or_auto(value: Any, path: str, minimum: int = 1) -> int | str:
    if isinstance(value, str) and read_number(value) is None:
        return choice(value, path, ("auto",))
    return whole_number(value, path, minimum)


def limit(value: float | None) -> float:
    """Return one of Lightning's limits as a number. None and -1, which mean no limit, become infinity."""
    return math.inf if value is None or value == -1 else value
