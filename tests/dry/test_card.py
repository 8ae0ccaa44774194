"""The dry GPU as torch sees it."""

import ctypes

import pynvml
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel

from harness.measure.machine import this_machine

pytestmark = pytest.mark.dry
GIB = 2**30


@pytest.fixture(autouse=True)
def _empty_cards():
    yield
    torch.cuda.empty_cache()


def test_it_is_the_card_of_its_device_file():
    card, machine = torch.cuda.get_device_properties(1), this_machine()
    assert (card.name, card.major, card.minor) == ("NVIDIA H100 80GB HBM3", 9, 0)
    assert (card.total_memory, card.multi_processor_count) == (81080 * 2**20, 132)
    assert machine.chip.memory_gb_per_s == pytest.approx(3350, rel=1e-4)
    assert (torch.cuda.device_count(), machine.dry, machine.fault) == (2, True, "")


def test_each_card_has_its_own_memory():
    held = [torch.empty(60 * GIB, dtype=torch.uint8, device=f"cuda:{index}") for index in (0, 1)]
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty_like(held[0])
    del held[0]
    torch.cuda.empty_cache()
    free = [torch.cuda.mem_get_info(index)[0] for index in (0, 1)]
    assert free[0] > 70 * GIB > 20 * GIB > free[1]
    pynvml.nvmlInit()
    assert pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(1)).free == free[1]


SPANS = st.tuples(st.integers(0, 56), st.integers(1, 8))


@given(st.lists(SPANS, max_size=12), SPANS)
def test_what_was_copied_in_comes_back_and_nothing_else(written, read):
    """A read gives zeros unless all of it is known."""
    on_device, expected = torch.empty(64, dtype=torch.int32, device="cuda"), [0] * 64
    for value, (start, length) in enumerate(written, 1):
        expected[start : start + length] = [value] * length
        on_device[start : start + length].copy_(torch.full([length], value, dtype=torch.int32))
    part = slice(read[0], sum(read))
    whole = expected[part] if all(expected[part]) else [0] * read[1]
    assert on_device[part].clone().tolist() == whole


def test_a_result_does_not_read_as_the_tensor_that_lay_there_before():
    ones, old = torch.ones(3, device="cuda"), torch.tensor([7.0, 8.0, 9.0]).cuda()
    address = old.data_ptr()
    del old
    result = ones + ones
    assert (result.data_ptr(), result.tolist()) == (address, [0, 0, 0])


def test_a_scripts_checks_of_its_loss_pass():
    losses = torch.randn(8, device="cuda")
    loss = losses.mean()
    assert loss.isfinite()
    assert losses.isfinite().all()
    faults = loss.isnan(), loss.isinf(), losses.isnan().any(), (losses < 0).any()
    assert not any(faults)
    assert not losses.isfinite().logical_not().sum().bool().byte()  # DeepSpeed's overflow
    assert torch.equal(losses, losses)


def test_a_grid_that_a_card_would_refuse_is_refused():
    launch = ctypes.CDLL(None).cuLaunchKernel
    statuses = [launch(None, 1, y, 1, 32, 1, 1, 0, None, None, None) for y in (65535, 65536)]
    assert statuses == [0, 1]


def test_a_request_for_cudnn_falls_back():
    heads = torch.randn(1, 4, 128, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        assert "Flash" in F.scaled_dot_product_attention(heads, heads, heads).grad_fn.name()
    with sdpa_kernel(SDPBackend.MATH):
        assert "Flash" not in F.scaled_dot_product_attention(heads, heads, heads).grad_fn.name()
    with torch.backends.cudnn.flags(enabled=True):
        assert F.conv2d(heads, heads.new_ones(2, 4, 3, 3)).shape == (1, 2, 126, 62)


def test_a_cuda_graph_has_a_pool_of_its_own():
    x, graph = torch.ones(2**20, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        assert torch.cuda.is_current_stream_capturing()
        doubled = x * 2
    graph.replay()
    segments = {each["address"]: each for each in torch.cuda.memory_snapshot()}
    assert segments[doubled.data_ptr()]["segment_pool_id"] == graph.pool()


def test_solvers_ask_for_no_workspace_of_chance_size():
    matrix = torch.randn(64, 64, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for function in (torch.linalg.qr, torch.linalg.eigh, torch.linalg.inv, torch.fft.rfft):
        function(matrix)
    assert torch.cuda.max_memory_allocated() - before < 2**26


def test_an_event_is_done_once_the_host_has_waited_or_only_polls():
    first, second = torch.cuda.Event(), torch.cuda.Event()
    first.record()
    second.record()
    first.synchronize()
    assert (first.query(), second.query()) == (True, False)
    assert any(second.query() for _ in range(100))


def test_pinned_memory_is_known_as_such():
    assert [each.is_pinned() for each in (torch.ones(4), torch.ones(4).pin_memory())] == [
        False,
        True,
    ]
