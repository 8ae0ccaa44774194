"""The recipes' ops against plain torch, and their stated work against what they run."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from harness.measure.job import jobs_of
from harness.measure.machine import this_machine
from harness.measure.replay import job_of
from harness.measure.runner import Runner
from harness.ops.kinds import workload
from harness.ops.recipes import fp8_matmul, linear_cross_entropy, unpacking_matmul
from harness.ops.recipes.unpacking import unpack
from harness.ops.registry import builtin
from harness.ops.samples import sample_operands
from support import instance_of
from support import tensor as T


def drawn(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).requires_grad_() for shape in shapes]


def with_gradients(result, tensors):
    weights = torch.rand(result.shape, generator=torch.Generator().manual_seed(1))
    return result, *torch.autograd.grad((result * weights).sum(), tensors)


@settings(max_examples=25)
@given(st.integers(2, 40), st.integers(1, 30), st.sampled_from(["mean", "sum"]), st.booleans())
def test_the_fused_loss_is_the_plain_one(seq, vocab, reduction, capped):
    x, weight, bias = tensors = drawn((2, seq, 8), (vocab, 8), (vocab,))
    target = torch.randint(vocab, (2, seq), generator=torch.Generator().manual_seed(0))
    target[0, 1] = -100
    logits = F.linear(*tensors)
    logits = 3 * torch.tanh(logits / 3) if capped else logits
    plain = F.cross_entropy(logits.flatten(0, 1), target.flatten(), reduction=reduction)
    fused = linear_cross_entropy(x, weight, target, bias, reduction=reduction, cap=3.0 * capped)
    found, expected = with_gradients(fused, tensors), with_gradients(plain, tensors)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("rows", "weight", "transposed"),
    [((3, 7, 40), (24, 40), False), ((20, 32), (32, 48), True), ((2, 3, 9, 32), (2, 32, 16), True)],
)
def test_fp8_matmuls_are_within_their_precision(rows, weight, transposed):
    x, w = tensors = drawn(rows, weight)
    plain = x @ (w.mT if not transposed else w[:, None] if w.ndim == 3 else w)
    found = with_gradients(fp8_matmul(x, w, None, transposed), tensors)
    for ours, exact in zip(found, with_gradients(plain, tensors), strict=True):
        assert 0.005 < (ours - exact).norm() / exact.norm() < 0.1  # 3 bits of mantissa, or 2


def test_nf4_has_the_published_levels():
    """QLoRA, appendix E."""
    codes = torch.arange(0, 16, 2) * 16 + torch.arange(1, 16, 2)
    levels = unpack(codes.to(torch.uint8)[None], torch.ones(1, 1), torch.float32)[0]
    expected = {0: -1, 1: -0.6961928, 6: -0.0910500, 7: 0, 8: 0.0795803, 14: 0.7229568, 15: 1}
    assert {at: levels[at].item() for at in expected} == pytest.approx(expected, abs=1e-5)


def test_an_unpacked_weight_is_not_saved():
    [x], packed = drawn((5, 128)), torch.randint(256, (6, 64), dtype=torch.uint8)
    scales, saved = torch.rand(6, 2), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        found = unpacking_matmul(x, packed, scales)
    assert [each.data_ptr() for each in saved] == [packed.data_ptr(), scales.data_ptr()]
    plain = F.linear(x, unpack(packed, scales, x.dtype))
    torch.testing.assert_close(with_gradients(found, [x]), with_gradients(plain, [x]))


FROZEN = {"requires_grad": False}
CALLS = [
    ("linear_cross_entropy", T(2, 16, 8), T(24, 8), T(2, 16, dtype="int64")),
    ("linear_cross_entropy", T(2, 16, 8), T(24, 8, **FROZEN), T(2, 16, dtype="int64")),
    ("fp8_matmul", T(2, 16, 32), T(48, 32)),
    ("fp8_matmul", T(2, 16, 32), T(48, 32, **FROZEN)),
    ("unpacking_matmul", T(2, 16, 64), T(8, 32, dtype="uint8"), T(8, 1, **FROZEN)),
    ("unpacking_matmul", T(2, 16, 64), T(8, 64, dtype="bf16", **FROZEN)),
]


@pytest.mark.parametrize("case", CALLS, ids=lambda case: case[0])
def test_work_is_what_runs_and_can_be_timed(case):
    instance = instance_of(f"recipe.{case[0]}", *case[1:])
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        result = instance.call.run(sample_operands(instance.call, "cpu"))
        forward = counter.get_total_flops()
        result.sum().backward()
    assert (result.shape, result.dtype) == (instance.outputs[0].shape, instance.outputs[0].dtype)
    assert workload(instance, backward=False).flops == forward
    assert workload(instance, backward=True).flops == counter.get_total_flops() - forward
    for job in jobs_of(instance):
        row = Runner.on(this_machine()).measure(job, seconds=0.001)
        assert row.status == "measured", row.note
        assert job_of(row, builtin()).key == job.key
