import pytest

from benchmarks.device_memory import CASES, TOLERANCE, missing_package, predicted_and_allocated
from tests.gpu.devices import ON_EACH_DEVICE


def _case(name):
    package = missing_package(name)
    return pytest.param(name, marks=pytest.mark.skipif(bool(package), reason=f"needs {package}"))


@ON_EACH_DEVICE
@pytest.mark.ranks(1)
@pytest.mark.parametrize("name", [_case(name) for name in CASES])
def test_the_predicted_peak_is_what_is_allocated(device, name, tmp_path):
    predicted, allocated = predicted_and_allocated(CASES[name], device, tmp_path)
    assert predicted == pytest.approx(allocated, rel=TOLERANCE)
