import os

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, tmp_path_factory, monkeypatch):
    """No test touches the user's cost table or writes into the checkout."""
    monkeypatch.setenv("HARNESS_COSTS", str(tmp_path / "costs.sqlite"))
    monkeypatch.setenv("HARNESS_KERNELS_CACHE", str(tmp_path_factory.getbasetemp() / "kernels"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def quick(monkeypatch):
    """Measure in this process, with few samples."""
    from support import InProcess

    monkeypatch.setattr("harness.measure.pool.Worker", InProcess)
    monkeypatch.setattr("harness.measure.timers.MOST_SAMPLES", 5)
