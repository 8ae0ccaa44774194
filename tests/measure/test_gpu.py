"""What only a GPU can show."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import harness
from harness.measure.job import Job
from harness.measure.machine import this_machine
from harness.measure.runner import Runner
from harness.ops.layers import local_attention
from support import instance_of, small_llama, spec_of
from support import tensor as T

pytestmark = pytest.mark.gpu


def test_a_matmul_agrees_with_tritons_timer():
    do_bench = pytest.importorskip("triton.testing").do_bench
    job = Job(instance_of("F.linear", *[T(4096, 4096, dtype="bf16")] * 2))
    row = Runner.on(this_machine()).measure(job, 5)
    expected_us = 1e3 * do_bench(job.trial("cuda").run, return_mode="median")
    assert (row.status, row.time_us) == ("measured", pytest.approx(expected_us, rel=0.25))


def test_a_tiny_backward_is_mostly_launch():
    row = Runner.on(this_machine()).measure(Job(instance_of("F.relu", T(64)), backward=True), 5)
    assert row.time_us < row.launch_us


@pytest.mark.dry
def test_an_op_beyond_the_memory_is_skipped():
    total = torch.cuda.get_device_properties(0).total_memory
    job = Job(instance_of("F.relu", T(total // 2**20, 2**19)))
    assert Runner.on(this_machine()).measure(job, 5).status == "skipped"


@pytest.mark.dry
def test_kernels_are_checked_timed_and_planned_with(monkeypatch):
    """The dry GPU is passed off as a real one, so that its rows reach this test's table."""
    card = replace(this_machine(), dry=False)
    monkeypatch.setattr("harness.api.measuring.machines", lambda devices: [card])
    sizes = {"hidden": 1024, "heads": 8, "ffn": 2048}
    result = harness.run(spec_of(**small_llama(sizes, {"seq": 1024, "dtype": "bf16"})))
    assert not result.failed_checks
    assert {row.key.impl for row in result.measured.rows if row.time_us} == {"eager", "triton"}
    assert result.plans[0].provenance["measured"] == pytest.approx(1)
    assert result.plans[0].program.impls


def test_the_event_pair_is_not_charged():
    """A view launches nothing. The events alone take 2 µs and more."""
    row = Runner.on(this_machine()).measure(Job(instance_of("Tensor.view", T(64), 8, 8)), 5)
    assert row.time_us < 1


@pytest.mark.parametrize("head_dim", [64, 100])
def test_windowed_attention_matches_a_mask(head_dim):
    q, k, v = torch.randn(3, 2, 4, 256, head_dim, device="cuda", dtype=torch.bfloat16)
    band = torch.ones(256, 256, device="cuda", dtype=torch.bool).tril().triu(-31)
    expected = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), band)
    found = local_attention(q, k, v, window=32, is_causal=True)
    torch.testing.assert_close(found.double(), expected, atol=0.03, rtol=0.03)
