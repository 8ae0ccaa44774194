"""Scans and sinks against their definitions, written out token by token."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.measure.job import jobs_of
from harness.measure.machine import this_machine
from harness.measure.obstacles import missing_kernel
from harness.ops import scans
from harness.ops.kinds import flops
from harness.ops.layers import local_attention
from harness.ops.spans import Span
from support import instance_of, tensor


def drawn(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).double().requires_grad_() for shape in shapes]


def assert_alike(ours, definition, tensors):
    found = []
    for function in (ours, definition):
        result = function(*tensors)
        found.append((result, torch.autograd.grad(result.sin().sum(), tensors)))
    torch.testing.assert_close(*found)


@settings(max_examples=8)
@given(st.integers(1, 11), st.integers(1, 5), st.sampled_from([1, 2, 4]))
def test_mamba2(seq, chunk, groups):
    def definition(x, dt, A, B, C, D, bias):
        state, results = 0, []
        B, C = (grouped.repeat_interleave(4 // groups, 2) for grouped in (B, C))
        for token in range(seq):
            step = F.softplus(dt[:, token] + bias)[..., None, None]
            written = x[:, token, :, :, None] * B[:, token, :, None]
            state = (-A.exp()[:, None, None] * step).exp() * state + step * written
            results.append((state * C[:, token, :, None]).sum(-1) + D[:, None] * x[:, token])
        return torch.stack(results, 1)

    def ours(x, dt, A, *rest):
        return scans.mamba2_scan(x, dt, -A.exp(), *rest, chunk)

    keys = 2, seq, groups, 5
    assert_alike(ours, definition, drawn((2, seq, 4, 3), (2, seq, 4), 4, keys, keys, 4, 4))


@pytest.mark.parametrize("seq", [1, 70])
@pytest.mark.parametrize("by_channel", [False, True])
def test_gated_delta_rule(seq, by_channel):
    def definition(q, k, v, g, beta):
        q, k = (x / (x.square().sum(-1, True) + 1e-6).sqrt() for x in (q, k))
        q, k = (x.repeat_interleave(2, 2)[..., None] for x in (q / 5**0.5, k))
        state, results = torch.zeros(2, 4, 5, 3).double(), []
        for token in range(seq):
            state = state * g[:, token].sigmoid().view(2, 4, -1, 1)
            error = v[:, token] - (state * k[:, token]).sum(2)
            state = state + k[:, token] * (beta[:, token, :, None].sigmoid() * error)[:, :, None]
            results.append((state * q[:, token]).sum(2))
        return torch.stack(results, 1)

    def ours(q, k, v, g, beta):
        return scans.gated_delta_rule(q, k, v, F.logsigmoid(g), beta.sigmoid())

    keys, decay = (2, seq, 2, 5), (2, seq, 4, 5)[: 3 + by_channel]
    assert_alike(ours, definition, drawn(keys, keys, (2, seq, 4, 3), decay, (2, seq, 4)))


@pytest.mark.parametrize("span", [Span(True), Span(True, window=3), Span(True, doc_len=4), Span()])
@pytest.mark.parametrize("width", [8, 6])  # the CPU's flash kernel takes only the first
def test_sinks(span, width):
    def definition(q, k, v, sinks):
        k, v = (x.repeat_interleave(2, 1) for x in (k, v))
        weights = (q @ k.mT / 8**0.5).exp() * span.mask(torch.arange(10), torch.arange(10))
        return weights / (weights.sum(-1, True) + sinks.exp()[:, None, None]) @ v

    def ours(q, k, v, sinks):
        return local_attention(q, k, v, sinks=sinks, enable_gqa=True, **span._asdict())

    assert_alike(ours, definition, drawn((2, 4, 10, 8), (2, 2, 10, 8), (2, 2, 10, width), 4))


def mamba2_of(seq, heads=8):
    keys, vector = tensor(1, seq, 1, 64, dtype="bf16"), tensor(heads)
    x, dt = tensor(1, seq, heads, 64, dtype="bf16"), tensor(1, seq, heads, dtype="bf16")
    return instance_of("scans.mamba2_scan", x, dt, vector, keys, keys, vector, vector, 64)


def test_mamba2_has_the_flops_of_its_paper():
    # With state, width and chunk all N, section 6.3 has four batched matmuls of N³ for each chunk.
    assert flops(mamba2_of(1024, heads=1)) == 4 * 2 * 64**3 * (1024 // 64)


def test_a_scan_saves_its_inputs_and_no_state():
    scan = mamba2_of(4096)
    assert scan.saved_on_gpu.tensors == tuple(range(7))
    assert scan.buffer_bytes(gpu=True) == 4 * 4096 * 8  # the decays' sums, in fp32


def test_a_gpu_times_only_the_fused_kernel(monkeypatch):
    job, cpu = next(iter(jobs_of(mamba2_of(64)))), this_machine()
    gpu = replace(cpu, torch_device="cuda:0")
    monkeypatch.setattr("harness.measure.obstacles.has_kernel", lambda _: False)
    assert "mamba-ssm" in missing_kernel(job, gpu)
    assert missing_kernel(job, replace(cpu, torch_device="cpu")) is None


@pytest.mark.dry
@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 128])
def test_sinks_keep_no_scores_on_a_gpu(window):
    q, k, v = (
        torch.zeros(1, heads, 4096, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        for heads in (16, 2, 2)
    )
    sinks = torch.zeros(16, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    before = torch.cuda.memory_allocated()
    out = local_attention(q, k, v, window=window, sinks=sinks, is_causal=True, enable_gqa=True)
    assert torch.cuda.memory_allocated() - before < 1.1 * q.nbytes
    out.sum().backward()
    assert (sinks.grad.shape, k.grad.shape) == (sinks.shape, k.shape)
