import pytest

from tests.configurations import compare, draw
from tests.helpers import slow
from tests.processes import on_ranks


@pytest.mark.parametrize("seed", [*range(24), *map(slow, range(24, 48))])
def test_a_stopped_run_ends_as_the_unbroken_one(seed):
    on_ranks(compare, seed) if draw(seed)["strategy"] else compare(seed)  # It holds the assertions.
