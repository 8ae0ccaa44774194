"""`unusable` names what keeps Triton from running on a device."""

import sys
import sysconfig
from types import SimpleNamespace

import pytest
import torch

from harness_kernels.check import unusable

pytest.importorskip("triton")


@pytest.fixture
def card(monkeypatch, tmp_path):
    """An A100 on a machine whose compiler and Python headers are both in `tmp_path`."""
    card = SimpleNamespace(name="A100", major=8, minor=0)
    (tmp_path / "gcc").touch(mode=0o755)
    (tmp_path / "Python.h").touch()
    for name in ("TRITON_INTERPRET", "CC", "CPATH", "C_INCLUDE_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setattr(torch.version, "hip", None)
    return card


@pytest.mark.parametrize(
    ("removed", "remedy"), [("gcc", "install gcc, or set CC"), ("Python.h", "-dev on Debian")]
)
def test_only_a_gpu_needs_a_compiler_and_headers(card, tmp_path, removed, remedy):
    assert unusable("cuda") is None
    (tmp_path / removed).unlink()
    assert remedy in unusable(torch.device("cuda", 0))
    assert unusable("cpu") is None


def test_cc_comes_before_the_path(card, monkeypatch, tmp_path):
    monkeypatch.setenv("CC", "icx")
    assert "CC is 'icx'" in unusable("cuda")
    (tmp_path / "gcc").rename(tmp_path / "icx")
    assert unusable("cuda") is None


def test_an_old_card_unless_it_is_amds(card, monkeypatch):
    card.name, card.major = "P100", 6
    assert "P100 has 6.0" in unusable("cuda:0")
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert unusable("cuda:0") is None


def test_a_device_that_is_absent_or_of_another_kind(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert "torch cannot use cuda:99" in unusable("cuda:99")
    assert "do not run on mps" in unusable("mps")


def test_without_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert "pip install triton" in unusable("cpu")


@pytest.mark.gpu
@pytest.mark.dry
def test_a_gpu_that_runs_the_tests_is_usable_until_its_compiler_goes(monkeypatch):
    assert unusable("cuda") is None
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", "")
    assert "C compiler" in unusable("cuda")
