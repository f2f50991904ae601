from collections import UserDict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from fulmen._support.batch import join, size_of, slice_batch, splittable_size

Pair = namedtuple("Pair", "x y")


@dataclass(frozen=True)
class Record:
    x: torch.Tensor
    names: list
    temperature: float = 0.5


class Encoding(UserDict):
    """As a tokenizer returns."""


X, NAMES = torch.arange(10).reshape(5, 2), list("abcde")
IMAGES = [torch.ones(3, side) for side in range(1, 6)]


@pytest.mark.parametrize(
    "build",
    [
        lambda r: X[r],
        lambda r: [X[r], X[r, 0]],
        lambda r: (X[r], tuple(NAMES[r]), None),
        lambda r: Pair(X[r], np.arange(5)[r]),
        lambda r: Record(X[r], NAMES[r]),
        lambda r: Encoding(ids=X[r], more={"scale": torch.tensor(2), "task": "name"}),
        lambda r: ([X[r], X[r] + 1], X[r, 0]),
        lambda r: (IMAGES[r], [{"boxes": torch.ones(count, 4)} for count in range(5)][r]),
        lambda r: NAMES[r],
        lambda r: (tuple(IMAGES[:3][r]), tuple([{"boxes": torch.ones(count, 4)} for count in range(3)][r])),
        lambda r: [(torch.ones(3, 2), label) for label in range(4)][r],
        lambda r: [torch.ones(length) for length in range(1, 6)][r],
    ],
)
def test_a_slice_is_the_batch_of_those_rows(build):
    batch = build(slice(None))
    piece = slice_batch(batch, splittable_size(batch), slice(1, 3))
    assert type(piece) is type(batch) and repr(piece) == repr(build(slice(1, 3)))
    assert repr(batch) == repr(build(slice(None)))


@pytest.mark.parametrize(
    ("batch", "field"),
    [
        ({"x": X, "edges": torch.ones(2, 7)}, r"batch\['edges'\] has 2 rows"),
        ((X, NAMES[:3]), r"batch\[1\] has 3 items"),
    ],
)
def test_a_field_that_disagrees_is_named(batch, field):
    with pytest.raises(ValueError, match=field):
        slice_batch(batch, splittable_size(batch), slice(0, 1))


@pytest.mark.parametrize(
    ("batch", "size"),
    [((X, X), 5), ({"a": {"b": X}}, 5), ([[X, X], [X]], 5), ([torch.ones(7, 4), torch.ones(3, 4)], 2), ("text", None)],
)
def test_size(batch, size):
    assert size_of(batch) == size


def test_join_concatenates_rows_and_weighs_scalars():
    def state(rows, loss):
        return {"x": X[rows], "names": NAMES[rows], "layers": (X[rows], X[rows]), "loss": torch.tensor(loss)}

    pieces = [state(slice(0, 3), 1.0), state(slice(3, 4), 5.0), state(slice(4, 5), float("nan"))]
    assert repr(join(pieces, [3, 1, 0], [3, 1, 1])) == repr(state(slice(None), 2.0))


@pytest.mark.parametrize("size", [1, 2])
def test_join_keeps_one_item_per_sample(size):
    found = [{"boxes": torch.full((3, 4), index)} for index in range(4)]
    pieces = [found[start : start + size] for start in range(0, 4, size)]
    assert repr(join(pieces, [1] * len(pieces), [size] * len(pieces))) == repr(found)
