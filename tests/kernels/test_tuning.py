"""The autotuner's decisions, with made-up times."""

import pytest
import torch

pytest.importorskip("triton")

from harness_kernels import _tuning
from harness_kernels._tiles import tile_choices
from kernel_tools.poison import poisoned_outputs

KERNEL = object()


@pytest.fixture
def on_gpu(monkeypatch):
    monkeypatch.setattr(_tuning, "_fastest", {})
    monkeypatch.setattr(_tuning, "_on_gpu", lambda kernel, args: True)
    monkeypatch.setattr(_tuning, "_time_ms", lambda run: run())


def choose(height=4096, dtype=torch.bfloat16, **constants):
    """The index of the choice, and how many were tried. The second is the fastest."""
    choices, tried = tile_choices(height, 4096), []

    def rehearse(choice):
        tried.append(choice)
        return 1.0 if choice == choices[1] else 2.0

    args = [torch.empty(height, 4096, dtype=dtype, device="meta"), None, height]
    return choices.index(_tuning.choose(KERNEL, choices, rehearse, args, constants)), len(tried)


def test_the_interpreter_is_not_timed():
    assert choose() == (0, 0)


@pytest.mark.usefixtures("on_gpu")
def test_each_kind_of_call_is_tuned_once():
    assert [choose(), choose(), choose(height=5000)] == [(1, 3), (1, 0), (1, 0)]
    assert choose(height=8192) == choose(dtype=torch.float32) == choose(TANH=True) == (1, 3)


@pytest.mark.usefixtures("on_gpu")
def test_small_deterministic_and_captured_calls_take_the_first(monkeypatch):
    assert choose(height=8) == (0, 0)
    with poisoned_outputs():
        assert choose() == (0, 0)
    with monkeypatch.context() as patch:
        patch.setattr(_tuning, "capturing", lambda: True)
        assert choose() == (0, 0)
    assert choose() == (1, 3)


@pytest.mark.usefixtures("on_gpu")
def test_no_memory_to_time_with(monkeypatch):
    def hungry(run):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(_tuning, "_time_ms", hungry)
    assert choose() == (0, 0)
