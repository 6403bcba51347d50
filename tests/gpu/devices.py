"""Each test runs on a GPU. With `-m slow` it runs on the CPU, which keeps it working without one."""

import pytest
import torch

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
ON_EACH_DEVICE = pytest.mark.parametrize(
    "device", [pytest.param("gpu", marks=NEEDS_GPU), pytest.param("cpu", marks=pytest.mark.slow)]
)
