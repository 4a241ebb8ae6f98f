import pytest

from tests.cli.helpers import cli  # noqa: F401
from tests.released.cases import RUNS_AVX2, the_released_machine


@pytest.fixture
def released_machine():
    if not RUNS_AVX2:
        pytest.skip("the stored kernels need Linux and AVX2")
    with the_released_machine():
        yield
