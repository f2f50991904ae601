"""This file names a run's checkpoints, and orders them by those names."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

WEIGHTS = "model.safetensors"
WITNESSES = "witnesses.jsonl"
_NAME = re.compile(r"epoch=(\d+)-step=(\d+)(?:-v(\d+))?\.ckpt")


def name_for(epoch: int, step: int, taken: Collection[str]) -> str:
    """Return the name for this moment, with a version if the plain one is taken."""
    name, version = f"epoch={epoch}-step={step}.ckpt", 0
    while name in taken:
        version += 1
        name = f"epoch={epoch}-step={step}-v{version}.ckpt"
    return name


def order_of(name: str) -> tuple[int, ...]:
    """Return the step, the epoch and the version in a checkpoint's name."""
    match = _NAME.fullmatch(name)
    assert match is not None
    return int(match[2]), int(match[1]), int(match[3] or 0)


def in_order(names: Iterable[str]) -> list[str]:
    """Return those names that are a run's checkpoints, oldest first."""
    return sorted(filter(_NAME.fullmatch, names), key=order_of)


def oldest_first(folder: Path) -> list[Path]:
    return [folder / name for name in in_order(path.name for path in folder.glob("*.ckpt"))]
