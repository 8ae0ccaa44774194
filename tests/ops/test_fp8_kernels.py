"""FP8's kernels and grouped GEMMs: their values, their shapes, and what a GPU runs for them."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from harness.errors import OpError
from harness.measure.job import jobs_of
from harness.measure.machine import this_machine
from harness.measure.runner import Runner
from harness.ops.call import TensorType
from harness.ops.recipes import fp8_cast, fp8_scale, scaled_mm
from harness.program.optimizer import job_of
from support import instance_of, tensor

FP8 = torch.float8_e4m3fn
X = TensorType((256, 512), torch.bfloat16)


def scaled(groups, scaling="tensor", k=512):
    a, b = (TensorType((groups, rows, k), FP8) for rows in (256, 1024))
    return job_of("recipe.scaled_mm", a, b, scaling)


def half(*shape):
    return tensor(*shape, dtype="bf16")


def test_casts_and_their_gemm_give_the_product():
    x, weight = torch.randn(2, 32, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    (a, transposed), (b,) = fp8_cast(x, 2), fp8_cast(weight)
    assert transposed.is_contiguous()
    assert transposed.float().equal(a.float().t())
    assert (scaled_mm(a[None], b[None])[0] - x @ weight.t()).norm() < 0.06 * (x @ weight.t()).norm()
    assert fp8_scale(x) == pytest.approx(x.abs().max().item() / 448)


@pytest.mark.parametrize(
    ("groups", "scaling", "kind", "dtype"),
    [(1, "tensor", "gemm", "fp8"), (4, "block", "grouped_gemm", "fp8_block")],
)
def test_a_scaled_gemm_is_filed_by_its_groups_and_scales(groups, scaling, kind, dtype):
    row = scaled(groups, scaling).record()
    assert (row.shape, row.dtype) == ((kind, "matmul", (groups, 256, 1024, 512)), dtype)
    assert row.bytes == groups * ((256 + 1024) * 512 + 2 * 256 * 1024)


@pytest.mark.parametrize(
    ("left", "right", "sizes"),
    [
        ((4, 32, 16), (4, 16, 48), (4, 32, 48, 16)),
        ((128, 16), (4, 16, 48), (4, 32, 48, 16)),
        ((16, 128), (128, 48), (4, 16, 48, 32)),  # a weight's gradient
    ],
)
def test_offsets_divide_a_grouped_gemm(left, right, sizes):
    offsets = {"offs": tensor(4, dtype="int32")} if len(left) == 2 else {}
    forward, *_ = jobs_of(instance_of("F.grouped_mm", half(*left), half(*right), **offsets))
    assert forward.record().shape == ("grouped_gemm", "matmul", sizes)


def test_wrong_arguments_are_named():
    with pytest.raises(OpError, match='"tensor" or "block"'):
        scaled(1, "row")
    with pytest.raises(OpError, match="1 or 2 copies"):
        job_of("recipe.fp8_cast", X, 3)


class AtenOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.overloadpacket.__name__)
        return function(*args, **kwargs or {})


def gemms_of(job):
    trial = job.trial("cuda")
    with AtenOps() as ops:
        trial.run()
    return [name for name in ops.names if name.endswith("mm")]


@pytest.fixture(scope="module")
def runner():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("other GPUs have other kernels")
    return Runner.on(this_machine())


@pytest.mark.gpu
@pytest.mark.dry
class TestOnHopper:
    @pytest.mark.parametrize(("k", "kernel"), [(64, "_grouped_mm"), (60, "bmm")])
    def test_experts_run_as_a_grouped_gemm_if_they_are_aligned(self, k, kernel, runner):
        jobs = jobs_of(instance_of("layers.expert_matmul", half(4, 2, 37, k), half(4, k, 128)))
        assert list(map(gemms_of, jobs)) == [[kernel], [kernel] * 2]
        assert [runner.measure(job, 1).status for job in jobs] == ["measured"] * 2

    @pytest.mark.parametrize(
        ("groups", "scaling", "kernel"),
        [
            (1, "tensor", "_scaled_mm"),
            (1, "block", "_scaled_mm"),
            (4, "tensor", "_scaled_grouped_mm"),
        ],
    )
    def test_a_scaled_gemm_is_one_kernel(self, groups, scaling, kernel, runner):
        assert gemms_of(scaled(groups, scaling)) == [kernel]
        assert runner.measure(scaled(groups, scaling), 1).status == "measured"

    def test_what_torch_cannot_run_is_left_to_the_cost_model(self, runner):
        for job in (scaled(4, "block"), scaled(1, k=40)):
            row = runner.measure(job, 1)
            assert (row.status, row.note.partition(":")[0]) == (
                "skipped",
                "torch cannot run it here",
            )

    def test_casts_compile(self, runner):
        for job in (job_of("recipe.fp8_cast", X, 2), job_of("recipe.fp8_scale", X)):
            assert runner.measure(job, 1).status == "measured"
