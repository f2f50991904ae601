"""A fingerprint tells whether data gives the same samples again: on another rank, or when a resume reads it anew."""

import math
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from fulmen._support import messages
from fulmen._support.batch import fields_of
from fulmen._support.compare import digest

_MOST_ELEMENTS = 1024
_MOST_FIELDS = 256
_DEEPEST = 6


def excerpts_of(value: Any, depth: int = _DEEPEST) -> Iterator[np.ndarray | str | bytes]:
    """Give evenly spaced numbers from each array in a sample or a batch, and its texts without their folders."""
    if isinstance(value, torch.Tensor):
        if value.layout == torch.strided and not (value.is_nested or value.is_meta or value.is_quantized):
            yield _spaced(value.detach().flatten()).cpu().to(torch.complex128).real.resolve_conj().numpy()
    elif isinstance(value, str | os.PathLike):
        text = str(value)
        yield text if " " in text else text.rpartition("/")[2]
    elif isinstance(value, bytes):
        yield value[:_MOST_ELEMENTS]
    elif isinstance(value, int | float) or hasattr(value, "__array_interface__"):  # Images too.
        flat = _spaced(np.asarray(value).reshape(-1))
        yield flat.astype(np.float64) if flat.dtype.kind in "biuf" else " ".join(map(str, _atoms_in(flat)))
    elif isinstance(value, list | tuple) and value and all(isinstance(item, int | float) for item in value[:8]):
        yield from excerpts_of(np.array([item for item in value[:_MOST_ELEMENTS] if isinstance(item, int | float)]))
    elif depth:
        is_graph = hasattr(value, "num_nodes") and hasattr(value, "to_dict")
        for _, field in list(fields_of(value.to_dict() if is_graph else value))[:_MOST_FIELDS]:
            yield from excerpts_of(field, depth - 1)


def _spaced(flat: Any) -> Any:
    return flat[:: math.ceil(len(flat) / _MOST_ELEMENTS) | 1]  # An even stride might meet only one column.


def _atoms_in(array: np.ndarray) -> list[object]:
    return [item for item in array.tolist() if isinstance(item, str | bytes | int | float)]


def fingerprint(value: Any) -> str:
    """Return a hash of the excerpts, which is quick to make however large the value is."""
    return digest(list(excerpts_of(value)))


def is_dummy(batch: Any) -> bool:
    """Say whether a batch holds no data, as a step's number or a tensor of zeros does not."""
    return not any(len(np.unique(one)) > 1 if isinstance(one, np.ndarray) else one for one in excerpts_of(batch))


def are_alike(first: list[Any], second: list[Any]) -> bool:
    """Compare two lists of excerpts. Numbers may differ by the rounding of another machine."""
    if [(type(one), len(one)) for one in first] != [(type(one), len(one)) for one in second]:
        return False
    return all(
        np.allclose(one, other, rtol=1e-5, atol=1e-6, equal_nan=True) if isinstance(one, np.ndarray) else one == other
        for one, other in zip(first, second, strict=True)
    )


def warn_of_unrepeatable(subject: str = "training data") -> None:
    """Say, once in a run for each subject, that it has given other values under the same seed."""
    of_order = " A resumed pass over it may repeat some samples and skip others." if subject == "training data" else ""
    messages.warn_once(
        f"The {subject} gives other values than before, whatever the seed. So the run cannot tell whether it has been "
        f"changed, and cannot resume exactly.{of_order} Draw only from torch's, Python's or NumPy's global "
        "generators, and seed nothing by the clock."
    )
