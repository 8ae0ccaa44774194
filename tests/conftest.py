import os
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

from harness.dry import dry_environment
from harness.errors import HarnessError
from harness.measure.host import cores
from harness.measure.record import DRY_GPU

ON_DRY_GPU = DRY_GPU in os.environ
os.environ["HF_HUB_OFFLINE"] = "1"  # read when the hub's client is imported

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined
    # A CUDA build of torch 2.11 keeps its stand-in for a missing GPU in the thread that first asks
    # for it, and crashes once that thread has ended. Tests start threads, so this one asks first.
    if torch.version.cuda and hasattr(torch._C, "_ensureCUDADeviceGuardSet"):
        torch._C._ensureCUDADeviceGuardSet()

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


# These start first, so that no worker is left alone with a long file at the end.
SLOW = ("tests/dry/", "tests/kernels/", "tests/measure/", "tests/verify/", "tests/test_run.py")
MOST_WORKERS = 4  # each holds torch, and some start ranks of their own


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="Also run the tests that are marked slow.")
    parser.addoption("--dry-gpu", action="store_true", help="Run those marked dry, on the dry GPU.")


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    """The whole suite is shared among the cores, unless -n is given or tests would share a GPU."""
    option = config.option
    if option.dry_gpu and not ON_DRY_GPU:
        words = [sys.executable, "-m", "pytest", "-m", "dry", *config.invocation_params.args]
        try:
            os.execve(sys.executable, words, dry_environment(gpus=2))
        except HarnessError as error:
            raise pytest.UsageError(str(error)) from None
    if hasattr(config, "workerinput") or not config.pluginmanager.hasplugin("xdist"):
        return
    chosen = option.file_or_dir or option.keyword or option.markexpr
    alone = option.usepdb or getattr(option, "harness", None) or torch.cuda.is_available()
    if option.numprocesses is None and not (chosen or alone) and (count := len(cores())) > 1:
        option.numprocesses = min(count, MOST_WORKERS)
    if option.numprocesses:
        if option.dist == "no":  # a file's tests share what it has compiled and fitted
            option.dist, option.loadscopereorder = "loadfile", False
        for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
            os.environ.setdefault(name, "1")


def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        items.sort(key=lambda item: not item.nodeid.startswith(SLOW))


def pytest_runtest_setup(item):
    here = "dry" if ON_DRY_GPU else "gpu" if torch.cuda.is_available() else None
    runs_on = {name for name in ("gpu", "dry") if item.get_closest_marker(name)}
    if runs_on and here not in runs_on:
        pytest.skip("needs a real GPU" if runs_on == {"gpu"} else "runs under pytest --dry-gpu")
    if item.get_closest_marker("slow") and not item.config.option.slow:
        pytest.skip("runs under pytest --slow")


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, tmp_path_factory, monkeypatch):
    """No test touches the user's cost table or writes into the checkout."""
    monkeypatch.setenv("HARNESS_COSTS", str(tmp_path / "costs.sqlite"))
    monkeypatch.setenv("HARNESS_KERNELS_CACHE", str(tmp_path_factory.getbasetemp() / "kernels"))
    monkeypatch.setenv("HARNESS_GRAPHS_CACHE", str(tmp_path_factory.getbasetemp() / "graphs"))
    monkeypatch.setenv("HARNESS_FITS_CACHE", str(tmp_path_factory.getbasetemp() / "fits"))
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # a child would disable benchmarks
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def two():
    """Two gloo ranks, which a file's tests share."""
    from harness.measure.machine import this_machine
    from harness.verify.ranks import LocalRanks

    with LocalRanks(this_machine(0, 1), 2, 2, 120) as ranks:
        yield ranks


@pytest.fixture
def quick(monkeypatch):
    """Measure in this process, with few samples."""
    from support import InProcess

    monkeypatch.setattr("harness.measure.pool.Worker", InProcess)
    monkeypatch.setattr("harness.measure.timers.MOST_SAMPLES", 5)
    monkeypatch.setattr("harness.measure.timers._COLD_S", 0)
    monkeypatch.setattr("harness.measure.host.Eviction.BYTES", 2**20)
