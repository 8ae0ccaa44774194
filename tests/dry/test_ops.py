"""Every op through torch's CUDA dispatch, which is also the oracle for what a GPU saves."""

import pytest
import torch

from harness.api.planning import planning_of
from harness.measure.job import Job, jobs_of
from harness.measure.machine import this_machine
from harness.measure.runner import Runner
from harness.ops.registry import builtin
from harness.ops.samples import sample_operands
from op_cases import NAMES, cases_of
from support import instance_of, small_llama, spec_of
from support import tensor as T

pytestmark = [pytest.mark.gpu, pytest.mark.dry, pytest.mark.filterwarnings("ignore")]
SDPA, LOCAL = "F.scaled_dot_product_attention", "layers.local_attention"


@pytest.fixture(scope="module")
def runner():
    return Runner.on(this_machine())


def saved_bytes(instance):
    """By CUDA's kernels, and by our account."""
    operands = [each.clone() for each in sample_operands(instance.call, "cuda")]
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        instance.call.run(operands, "cuda")
    real = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in kept if x.is_cuda}
    tensors = (instance.tensors[index] for index in instance.saved_on_gpu.tensors)
    return sum(real.values()), sum(each.nbytes for each in tensors) + instance.buffer_bytes(True)


@pytest.mark.parametrize("name", NAMES)
def test_it_runs_and_saves_what_is_counted(name, runner):
    for inputs, args in cases_of(name):
        instance = instance_of(name, *inputs, **args)
        for job in jobs_of(instance):
            row = runner.measure(job, seconds=0.001)
            if name.startswith("scans.") and row.note.endswith("is not installed"):
                pytest.skip(row.note)
            assert row.status == "measured", row.note
        if instance.call.op.category != "attention":  # which pads at these sizes
            real, counted = saved_bytes(instance)
            assert counted == pytest.approx(real, rel=0.02, abs=16)


RECIPES = {
    "recipe.fp8_matmul": {"matmul_dtype": "fp8"},
    "recipe.unpacking_matmul": {"lora": {"rank": 8}, "base_dtype": "nf4"},
    "recipe.linear_cross_entropy": {"loss": "fused"},
    "optim.adamw": {},
    "optim.adamw_8bit": {"optimizer": "adamw_8bit"},
    "optim.sgd": {"optimizer": "sgd"},
    "optim.muon": {"optimizer": "muon"},
    "optim.offloaded": {"offload": "optimizer"},
}


def test_no_op_of_the_registry_is_left_out():
    fp8 = {
        f"recipe.{name}" for name in ("scaled_mm", "fp8_cast", "fp8_scale")
    }  # test_fp8_kernels.py
    assert {*NAMES, *RECIPES, *fp8} == set(builtin().entries)


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipes_op_runs_with_time_for_its_samples(name, runner):
    """Compiling takes far longer than the allowance."""
    tables = small_llama({"hidden": 256, "ffn": 512}, {"seq": 128, "dtype": "bf16"} | RECIPES[name])
    planning = planning_of(spec_of(**tables), "h100")
    jobs = planning.jobs(next(iter(planning.space)))
    own = {job.backward: job for job in jobs if job.instance.call.op.name == name}
    assert own
    for job in own.values():
        row = runner.measure(job, seconds=1)
        if "no FP8" not in row.note:
            assert (row.status, row.is_thin) == ("measured", False), row.note


def attention(op, dtype, head_dim, kv_heads, **args):
    shapes = (T(2, heads, 512, head_dim, dtype=dtype) for heads in (8, kv_heads, kv_heads))
    return instance_of(op, *shapes, is_causal=True, enable_gqa=kv_heads < 8, **args)


@pytest.mark.parametrize("kv_heads", [8, 2])
@pytest.mark.parametrize(
    ("dtype", "head_dim"), [("bf16", 64), ("bf16", 100), ("fp32", 64), ("fp32", 50), ("fp64", 64)]
)
def test_attention_saves_what_its_back_end_does(dtype, head_dim, kv_heads, runner):
    instance = attention(SDPA, dtype, head_dim, kv_heads)
    real, counted = saved_bytes(instance)
    assert counted == pytest.approx(real, rel=0.05)  # heads of 100 are padded to 104
    keeps_scores = real > 2 * 8 * 512**2 * 4
    for job in jobs_of(instance):
        assert (runner.measure(job, 0.01).shape.name == "sdpa_math") == keeps_scores


@pytest.mark.parametrize(("dtype", "head_dim"), [("bf16", 36), ("bf16", 100), ("fp32", 64)])
@pytest.mark.parametrize("span", [{"window": 128}, {"doc_len": 128}], ids=str)
def test_local_attention_takes_a_fused_kernel(dtype, head_dim, span, runner):
    for job in jobs_of(attention(LOCAL, dtype, head_dim, 2, **span)):
        row = runner.measure(job, 0.01)
        assert row.status == "measured", row.note
        assert row.shape.name in ("sdpa_cudnn", "sdpa_flash", "sdpa_efficient")


def test_a_row_names_the_back_end_that_torch_picks(runner):
    instance = attention(SDPA, "bf16", 64, 8)
    picked = torch._fused_sdp_choice(*sample_operands(instance.call, "cuda"), is_causal=True)
    name = torch.nn.attention.SDPBackend(picked).name.removesuffix("_ATTENTION").lower()
    assert runner.measure(Job(instance, backward=True), 0.01).shape.name == f"sdpa_{name}"
