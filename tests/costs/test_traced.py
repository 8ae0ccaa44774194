"""Traced ops as queries to the cost model, and `harness costs import TRACE`."""

import gzip
import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import harness
from harness.costs.cost_model import CostModel
from harness.costs.device import shipped_device
from harness.costs.roofline import Cluster
from harness.costs.table import CostTable
from harness.costs.traced import collective_estimate, is_outermost, op_estimates, op_row
from harness.tabular.saved import SavedFile
from harness.traces.kineto import read_trace
from harness.traces.trace import Collective, Input, Op
from support import command, small_llama, spec_of

BF16, H100 = "c10::BFloat16", "NVIDIA H100 80GB HBM3"


def cost_model(device="h100", devices=16):
    return CostModel(Cluster(shipped_device(device), devices, 8, 3200), {})


def traced(function):
    with torch.profiler.profile(record_shapes=True) as profiler:
        function()
    profiler.export_chrome_trace("trace.json")
    return read_trace(SavedFile.read(Path("trace.json"))).ops


def rows_of(function):
    return [op_row(op, ()) for op in traced(function) if is_outermost(op)]


def ones(*shape, **options):
    return torch.ones(shape, requires_grad=True, **options)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (F.linear, [(2, 5, 8), (6, 8), (6,)]),
        (torch.matmul, [(2, 3, 5, 8), (2, 3, 8, 7)]),
        (lambda x, w: F.conv2d(x, w, stride=2, padding=1, groups=2), [(2, 4, 9, 11), (6, 2, 3, 3)]),
        (lambda x, w: F.conv1d(x, w, dilation=2), [(2, 4, 19), (6, 4, 3)]),
        (lambda x, w: F.conv_transpose2d(x, w, stride=2), [(2, 4, 5, 5), (4, 6, 3, 3)]),
    ],
)
def test_flops_are_torchs_own_count_and_backward_has_twice_as_many(function, shapes):
    operands = [ones(*shape) for shape in shapes]
    with FlopCounterMode(display=False) as counter:
        function(*operands)
    rows = rows_of(lambda: function(*operands).sum().backward())
    assert sum(row.flops for row in rows) == 3 * counter.get_total_flops()


@pytest.mark.parametrize("causal", [False, True])
def test_attention_is_one_op_each_way(causal):
    query, key = ones(2, 4, 32, 16), ones(2, 2, 32, 16)

    def attend():
        out = F.scaled_dot_product_attention(query, key, key, is_causal=causal, enable_gqa=True)
        out.backward(out)

    rows = [(row.key.direction, row.shape.sizes) for row in rows_of(attend) if row.flops]
    assert rows == [(way, (2, 4, 2, 32, 16, causal)) for way in ("forward", "backward")]


@pytest.mark.parametrize("suffix", ["", "_backward"])
@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
def test_a_gpus_attention_is_read_by_torchs_own_schema(kernel, suffix):
    name = f"_scaled_dot_product_{kernel}_attention{suffix}"
    known = dict.fromkeys(("key", "value"), Input((2, 2, 32, 16), BF16))
    known |= {"query": Input((2, 4, 32, 16), BF16), "is_causal": Input((), "Scalar", (), "True")}
    arguments = getattr(torch.ops.aten, name).default._schema.arguments
    inputs = tuple(known.get(argument.name, Input((), "")) for argument in arguments)
    row = op_row(Op(f"aten::{name}", 0, 1, False, inputs, None), ())
    assert row.shape.sizes == (2, 4, 2, 32, 16, 1)


X, ROW, INDEX = torch.ones(64, 32), torch.ones(32), torch.zeros(8, dtype=torch.long)
HALF = X.bfloat16()


@pytest.mark.parametrize(
    ("function", "moved", "is_vectorized"),
    [
        (lambda: X.view(-1).unsqueeze(0).t().detach().to(torch.float32), 0, True),
        (lambda: X + X, 3 * X.nbytes, True),
        (lambda: X.t() * X.t(), 3 * X.nbytes, True),
        (lambda: HALF * 2, 2 * HALF.nbytes + 8, True),
        (lambda: X * ROW, 2 * X.nbytes + ROW.nbytes, False),
        (lambda: X * ROW.expand(64, 32), 2 * X.nbytes + ROW.nbytes, False),
        (lambda: X.bfloat16(), X.nbytes + HALF.nbytes, True),
        (lambda: HALF.float(), X.nbytes + HALF.nbytes, False),
        (lambda: X.t().contiguous(), 2 * X.nbytes, False),
        (lambda: -X[:, :16], X.nbytes, False),
        (lambda: X == X, 2 * X.nbytes + X.numel(), True),
        (lambda: X.sum(0), X.nbytes, True),
        (lambda: F.embedding(INDEX, X), 2 * 8 * ROW.nbytes + INDEX.nbytes, True),
        (lambda: torch.cat([X, X]), 4 * X.nbytes, True),
        (lambda: torch._foreach_mul([X, ROW], [X, ROW]), 3 * (X.nbytes + ROW.nbytes), True),
    ],
)
def test_an_op_moves_its_bytes_once(function, moved, is_vectorized):
    rows = rows_of(function)
    assert sum(row.bytes for row in rows) == moved
    assert all(row.category != "unvectorized" for row in rows) == is_vectorized


def test_transformers_rms_norm_takes_its_published_time():
    """Liger-Kernel's benchmark has 1,919 µs forward and 6,910 both ways, on an A100."""
    hidden, weight = (
        ones(*shape, dtype=torch.bfloat16, device="meta") for shape in [(2048, 32768), (32768,)]
    )

    def norm():
        wide = hidden.float()
        return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).bfloat16()

    for function, published_us in [(norm, 1919), (lambda: norm().backward(hidden), 6910)]:
        estimates = op_estimates(traced(function), cost_model("a100-80gb")).values()
        assert sum(one.time_us for one in estimates) == pytest.approx(published_us, rel=0.2)


@pytest.mark.parametrize(
    ("name", "inputs", "dtype", "sizes"),
    [
        ("_grouped_mm", [((64, 8), BF16), ((4, 8, 6), BF16), ((4,), "int")], "bf16", (4, 16, 6, 8)),
        ("_grouped_mm", [((8, 64), BF16), ((64, 6), BF16), ((4,), "int")], "bf16", (4, 8, 6, 16)),
        (
            "_scaled_mm",
            [((32, 256), "c10::Float8_e4m3fn"), ((256, 16), "c10::Float8_e4m3fn"), ((), "float")],
            "fp8",
            (1, 32, 16, 256),
        ),
    ],
)
def test_matmuls_that_only_a_gpu_runs(name, inputs, dtype, sizes):
    row = op_row(Op(f"aten::{name}", 0, 1, False, tuple(Input(*one) for one in inputs), None), ())
    assert (row.dtype, row.shape.sizes) == (dtype, sizes)


def test_a_collective_across_nodes_takes_longer_and_one_of_no_group_has_no_time():
    near, far = (Collective("all_reduce", 2**28, 2, members) for members in [(0, 1), (0, 8)])
    times = [collective_estimate(one, cost_model()).time_us for one in (near, far)]
    assert times[1] > 2 * times[0]
    assert collective_estimate(Collective("all_reduce", 2**28), cost_model()) is None


def saved(calls, path="trace.json", device=H100, shapes=True):
    """Each call is a matmul's m, n and k, its kernel's µs, and whether NCCL runs beside it."""
    events = []
    for number, ((m, n, k), time_us, is_beside) in enumerate(calls):
        at, ids = number * 1e5, {"correlation": number}
        inputs = {"Input Dims": [[m, k], [k, n]], "Input type": [BF16] * 2} if shapes else {}
        events += [
            {"cat": "cpu_op", "name": "aten::matmul", "ts": at, "dur": 9, "args": inputs},
            {"cat": "cpu_op", "name": "aten::mm", "ts": at + 1, "dur": 7, "args": inputs},
            {"cat": "cuda_driver", "name": "cuLaunchKernel", "ts": at + 2, "dur": 1, "args": ids},
            {"cat": "kernel", "name": "nvjet_tst", "ts": at + 9, "dur": time_us, "args": ids},
        ]
        if is_beside:
            events.append({"cat": "kernel", "name": "ncclDevKernel_AllReduce", "ts": at, "dur": 99})
    whole = {"deviceProperties": [{"name": device}] if device else []}
    data = json.dumps(whole | {"traceEvents": [one | {"ph": "X"} for one in events]}).encode()
    Path(path).write_bytes(gzip.compress(data) if path.endswith(".gz") else data)
    return path


def imported(*words):
    return command("costs", "import", *words, "--costs", "costs.sqlite")


def stored():
    return {one.row.shape.sizes[1:]: one.row.time_us for one in CostTable("costs.sqlite").entries()}


LARGE, SMALL = (8192, 4096, 4096), (512, 256, 1024)


@pytest.mark.parametrize("path", ["trace.json", "trace.json.gz"])
def test_a_row_is_the_median_of_the_calls_that_ran_alone(path):
    calls = [(LARGE, us, False) for us in (400, 410, 9000)] + [(LARGE, 700, True)] * 5
    outcome = imported(saved([*calls, (SMALL, 12, True)], path))
    assert stored() == {LARGE: 410, SMALL: 12}
    assert "waiting for other ranks" in outcome.err


def test_brief_calls_do_not_rescale_large_matmuls():
    imported(saved([(SMALL, 12, False), ((128, 512, 512), 9, False)]))
    spec = spec_of(**small_llama({"hidden": 4096}, {"dtype": "bf16"}, mesh={"device": "h100"}))
    without, with_trace = (
        harness.plan_layouts(spec, costs=costs, top=1).plans[0].step_s
        for costs in ("none.sqlite", "costs.sqlite")
    )
    assert with_trace == without


def test_a_plan_takes_traced_times_as_they_are():
    imported(saved([(LARGE, 450, False)]))
    spec = spec_of(**small_llama(mesh={"device": "h100", "devices_per_node": 1}))
    factors = [
        harness.plan_layouts(spec, costs=costs, top=1).planned.ranking.plans[0].step.constants
        for costs in ("none.sqlite", "costs.sqlite")
    ]
    assert factors[0]["matmul"] > factors[1]["matmul"] == 1


@pytest.mark.parametrize(
    ("options", "cut", "said"),
    [
        ({"shapes": False}, None, "record_shapes=True"),
        ({"device": None}, None, "Give --device"),
        ({}, -40, "cut short"),
        ({"path": "bad.json.gz"}, -40, "cut short"),
    ],
)
def test_a_trace_that_cannot_be_used_stores_nothing(options, cut, said):
    bad = Path(saved([(SMALL, 12, False)], **{"path": "bad.json"} | options))
    bad.write_bytes(bad.read_bytes()[:cut])
    outcome = imported(saved([(LARGE, 400, False)]), bad)
    assert (outcome.status, stored()) == (2, {})
    assert said in outcome.err
    assert bad.name in outcome.err


def test_a_device_can_be_given_and_a_trace_of_the_host_alone_is_refused():
    imported(saved([(SMALL, 12, False)], device=None), "--device", "a100-80gb")
    assert [one.device for one in CostTable("costs.sqlite").sets()] == ["a100-sxm-80gb"]
    traced(lambda: X @ X.t())
    assert "has no kernels" in imported("trace.json").err
