"""A witness is what the code made of one checkpoint's weights: a loss and a gradient norm on known samples.

It can be known only after that checkpoint is saved, so a file of its own has it. There are two kinds. The "update" is
the first one after the checkpoint, which costs nothing. A "rehearsal" serves where the run ends or leaves.
"""

import contextlib
import json
import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer

from fulmen._support import files
from fulmen.checkpoint.names import WITNESSES
from fulmen.run.evidence.sketch import Difference

Values = dict[str, float]  # By a phrase for the user, such as "a loss".
_NORM = "a gradient norm"
_LINES_BETWEEN_CLEANINGS = 2000


class WitnessFile:
    """`WitnessFile` has a line for each checkpoint.

    It is appended to and never synced, as a lost line only leaves out a check.
    """

    def __init__(self, run_dir: Path) -> None:
        self._path = run_dir / WITNESSES
        self._added = 0

    def read(self) -> dict[str, dict[str, Any]]:
        """Return the witnesses by their checkpoints' names."""
        found = {}
        with contextlib.suppress(OSError):
            for line in self._path.read_bytes().splitlines():
                with contextlib.suppress(ValueError, KeyError, TypeError):
                    witness = json.loads(line)
                    found[witness["checkpoint"]] = witness
        return found

    def add(self, witness: Mapping[str, Any], checkpoints: Collection[str]) -> None:
        with contextlib.suppress(OSError), self._path.open("a") as file:
            file.writelines(json.dumps({"checkpoint": name, **witness}) + "\n" for name in checkpoints)
        self._added += len(checkpoints)

    @property
    def is_long(self) -> bool:
        return self._added > _LINES_BETWEEN_CLEANINGS

    def keep_only(self, checkpoints: Collection[str]) -> None:
        found, self._added = self.read(), 0
        if self._path.exists():
            with contextlib.suppress(OSError):
                files.write_text(self._path, "".join(json.dumps(found[n]) + "\n" for n in checkpoints if n in found))


def generator_of(device: torch.device) -> str:
    """Name what decides the random numbers for a seed. On a GPU they differ from one model to the next."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return f"{name}, torch {torch.__version__.partition('+')[0]}"


def tolerance_of(trainer: Trainer) -> float:
    """Return by what share rounding may move a loss. A GPU may multiply 32-bit numbers in fewer bits."""
    has_16_bits = any(
        one.is_floating_point() and one.element_size() < 4 for one in trainer.lightning_module.parameters()
    )
    if has_16_bits or not str(trainer.precision).startswith(("32", "64")):
        return 1e-2
    is_exact = trainer.strategy.root_device.type == "cpu" and torch.get_float32_matmul_precision() == "highest"
    return 1e-4 if is_exact else 2e-3


def named(losses: Sequence[float | None], norms: Sequence[float]) -> Values:
    """Name values by their order, since the user's own names may change."""
    found = {"a loss": [loss for loss in losses if loss is not None], _NORM: norms}
    return {
        f"{phrase} (number {number + 1})" if number else phrase: value
        for phrase, values in found.items()
        for number, value in enumerate(values[:4])
    }


def _allowed(name: str, tolerance: float) -> float:
    return tolerance * 10 if name.startswith(_NORM) else tolerance  # A gradient's terms cancel.


def differing(before: Values, now: Values, tolerance: float) -> list[str]:
    """Name the values that both have, and that differ by more than rounding."""
    names = []
    for name in (name for name in before if name in now and math.isfinite(before[name])):
        allowed = _allowed(name, tolerance)
        is_overflow = name.startswith(_NORM) and tolerance >= 1e-2 and not math.isfinite(now[name])
        if not (is_overflow or math.isclose(before[name], now[name], rel_tol=allowed, abs_tol=allowed / 100)):
            names.append(name)
    return names


def as_difference(name: str, before: Values, now: Values, test: str, tolerance: float) -> Difference:
    digits = next((count for count in range(2, 8) if f"{before[name]:.{count}g}" != f"{now[name]:.{count}g}"), 8) + 1
    text = f"the same weights and batch now give {name} of {now[name]:.{digits}g}, not {before[name]:.{digits}g}"
    size = math.log(abs(now[name]) + 0.01) if math.isfinite(now[name]) else 1000.0
    return Difference(text, f"{test} {name}", [size], _allowed(name, tolerance))
