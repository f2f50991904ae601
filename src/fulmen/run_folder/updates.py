"""This file holds the format of updates.bin, which has one row of 33 bytes for each update of a run."""

import struct
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import numpy as np

UPDATES = "updates.bin"
HEADER = b"fulmen updates 1\n"
ROW = struct.Struct("<qqddB")
_FIELDS = [("step", "<i8"), ("number", "<i8"), ("loss", "<f8"), ("grad_norm", "<f8"), ("flags", "u1")]
_WRITTEN, SKIPPED, RESUMED = 1, 2, 4  # The flags. Every row has the first, so zeros from a power cut are no row.


class UpdateRow(NamedTuple):
    """`UpdateRow` describes one update. Its values are those of all ranks together."""

    step: int  # `global_step` before it.
    number: int  # The updates before it, which is the x of its logged values. Only manual steps make the two differ.
    loss: float  # The sum of the losses, if there are several. It is NaN if there is none.
    grad_norm: float  # That of all stepping optimizers' gradients together.
    is_skipped: bool

    def packed(self, *, follows_resume: bool) -> bytes:
        flags = _WRITTEN | (SKIPPED if self.is_skipped else 0) | (RESUMED if follows_resume else 0)
        return ROW.pack(self.step, self.number, self.loss, self.grad_norm, flags)


def parse(content: bytes | None) -> "np.ndarray":
    """Return a file's whole rows, with the fields step, number, loss, grad_norm and flags. A missing file has none."""
    import numpy as np  # Slow to import.

    body = memoryview(content)[len(HEADER) :] if content and content.startswith(HEADER) else b""
    rows = np.frombuffer(body, _FIELDS, len(body) // ROW.size)
    return rows[rows["flags"] & _WRITTEN != 0]
