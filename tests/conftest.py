import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from hirom_torch.decoding import kernels

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def device(request):
    return torch.device(request.config.getoption("--device"))


@pytest.fixture(params=["kernels", "tensors"])
def backend(request, monkeypatch, device):
    """The device, once as it is and once with the tensor operations that a GPU runs."""
    if request.param == "tensors":
        monkeypatch.setattr(kernels, "preferred_for", lambda values: False)
    return device


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("HIROM_DATA"):
        pytest.skip("HIROM_DATA is not set")
    return Path(os.environ["HIROM_DATA"]).resolve()
