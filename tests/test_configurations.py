import pytest

from tests.configurations import compare, draw
from tests.processes import on_ranks


@pytest.mark.parametrize("seed", [*range(36), 663])  # The last resumes two ranks that have buffers of their own.
def test_a_stopped_run_ends_as_the_unbroken_one(seed):
    on_ranks(compare, seed) if draw(seed)["strategy"] else compare(seed)  # It holds the assertions.
