"""Eager, Triton, torch.compile and the user's own kernels, side by side."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import harness
from harness.api.kernels import region_case
from harness.api.planning import planning_of
from harness.costs.table import CostTable
from harness.measure.agreement import disagreement
from harness.measure.kernel_bench import bench
from harness.measure.machine import this_machine
from harness.measure.record import DIFFERS
from harness.measure.replay import job_of
from harness.measure.timers import CpuTimer
from harness.ops.registry import builtin
from harness.report.kernels_view import bench_data, bench_markdown
from harness.search.search import grids_of
from support import (
    CHAIN,
    LLAMA_7B,
    ROOT,
    command,
    instance_of,
    small_llama,
    spec_of,
    write_spec,
)
from support import tensor as T

pytestmark = pytest.mark.usefixtures("quick")


class WrongBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.nn.functional.silu(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("function", "fault"),
    [
        (lambda x: x * torch.sigmoid(x), None),
        (lambda x: (x.float() / (1 + torch.exp(-x.float()))).to(x.dtype), None),
        (lambda x: torch.nn.functional.silu(x.detach()), None),
        (torch.nn.functional.gelu, "output 0 is off"),
        (
            lambda x: torch.nn.functional.silu(x).index_fill(0, torch.tensor(63), 0),
            "output 0 is off",
        ),
        (lambda x: x * float("nan"), "output 0 is off"),
        (lambda x: torch.nn.functional.silu(x).double(), "torch.float64"),
        (lambda x: None, "gives no output 0"),
        (WrongBackward.apply, "gradient 0 is off"),
    ],
)
def test_agreement(function, fault, dtype):
    found = disagreement(instance_of("F.silu", T(64, 33, dtype=dtype)).call, function, "cpu", True)
    assert found is None if fault is None else fault in found


def test_own_kernels_are_checked_timed_and_timed_again_when_edited():
    Path("own_parts.py").write_text("import torch\ndef gate(x): return torch.sigmoid(x)\n")
    Path("own.py").write_text(
        "from own_parts import gate\ndef good(x): return x * gate(x)\ndef wrong(x): return x\n"
        "def forward_only(x): return good(x).detach()\n"
    )
    impls = {name: f"own.py:{name}" for name in ("good", "wrong", "forward_only")}
    path = write_spec(
        sweeps=[{"op": "F.silu", "inputs": [[16, 8]], "dtype": "fp32", "impls": impls}]
    )
    assert "--trust-code" in command("run", path).err

    def run():
        status, out, err = command("run", path, "--trust-code", "--json")
        assert (status, DIFFERS in err) == (1, True)
        return json.loads(out)

    first = run()
    assert {(row["impl"], row["pass"]): row["status"] for row in first["sweeps"]} == {
        **{
            (impl, way): "measured" for impl in ("eager", "good") for way in ("forward", "backward")
        },
        **{("wrong", way): "failed" for way in ("forward", "backward")},
        ("forward_only", "forward"): "measured",
        ("forward_only", "backward"): "skipped",
    }
    assert all((row["speedup"] is None) == (row["status"] != "measured") for row in first["sweeps"])
    assert run()["measured"]["new"] == 0
    Path("own_parts.py").write_text(
        "import torch\ndef gate(x): return torch.sigmoid(x)  # edited\n"
    )
    assert run()["measured"]["new"] == 3


def test_an_interpreted_kernel_of_the_users_is_never_timed():
    if torch.cuda.is_available():
        pytest.skip("needs Triton's interpreter")
    Path("own.py").write_text(
        "import triton\n@triton.jit\ndef kernel(x): pass\ndef f(x): return x.relu()\n"
    )
    path = write_spec(sweeps=[{"op": "F.relu", "inputs": [[8]], "impls": {"f": "own.py:f"}}])
    rows = command("run", path, "--trust-code", "--json").json["sweeps"]
    assert [row["status"] for row in rows if row["impl"] == "f"] == ["skipped"] * 2


def test_a_region_under_torch_compile(monkeypatch):
    # For two small kernels, probing the CPU's vector units and precompiling headers do not pay.
    monkeypatch.setattr("torch._inductor.config.cpp.vec_isa_ok", False)
    monkeypatch.setattr("torch._inductor.config.cpp_cache_precompile_headers", False)
    path = write_spec(
        model=CHAIN, train={"compiled": True}, plan={"micro_batch": 8}, calibrate={"budget_s": 600}
    )
    [plan] = command("run", path, "--json").json["plans"]
    [found] = CostTable().sets()
    rows = [
        row for row in CostTable().measurements(found.id).values() if row.op.startswith("fused.")
    ]
    assert {(row.key.impl, row.key.direction, row.status) for row in rows} >= {
        (impl, way, "measured") for impl in ("eager", "compile") for way in ("forward", "backward")
    }
    assert list(plan["kernels"].values()) == ["compile"]
    assert plan["step_s"] == pytest.approx(
        sum(r.time_us + r.launch_us for r in rows if r.key.impl == "compile") / 1e6
    )


def planned(kernels, triton_us, note=""):
    """On an H100 whose every eager op takes 10 µs."""
    train = {"kernels": kernels} if kernels else {}
    planning = planning_of(
        spec_of(model=CHAIN, train=train, mesh={"device": "h100"}, plan={"micro_batch": 8}),
        profile=False,
    )
    rows = [job.record("measured", time_us=10.0) for job in planning.jobs(planning.space[0])]
    fields = {"status": "failed", "time_us": None, "note": note} if note else {"time_us": triton_us}
    rows = [replace(row, **fields) if row.key.impl == "triton" else row for row in rows]
    ranking = planning.rank({row.key: row for row in rows}, 1)
    return round(ranking.plans[0].step_s * 1e6), ranking


@pytest.mark.parametrize(
    ("kernels", "triton_us", "note", "step_us"),
    [
        (None, 7.0, "", 14),
        (None, 90.0, "", 70),  # three ops each way, and a sum of gradients
        ("triton", 90.0, "", 180),
        ("eager", 7.0, "", 70),
        ("triton", None, f"{DIFFERS}: by much", 70),
    ],
)
def test_the_plan_uses_the_fastest_checked_implementation(kernels, triton_us, note, step_us):
    assert planned(kernels, triton_us, note)[0] == step_us


def test_what_fusion_saves():
    [fusion] = planned(None, 7.0)[1].fusions
    x, b = 8 * 64 * 4, 64 * 4
    eager, fused = fusion.eager_ops, fusion.fused_ops
    assert (len(eager.instructions), eager.saved_bytes, fused.saved_bytes) == (3, 2 * x, x + b)
    assert fused.moved_bytes == (2 * x + b) + (3 * x + 2 * b) < eager.moved_bytes


@pytest.mark.parametrize("name", ["llama2_7b", "bert_base", "mixtral_8x7b", "resnet50"])
def test_every_stored_row_gives_its_job_back(name):
    planning = planning_of(harness.load_spec(ROOT / "specs" / f"{name}.toml"))
    jobs = planning.jobs(max(grids_of(planning.space), key=lambda grid: (grid.sp, grid.tp == 2)))
    assert any(job.recipe for job in jobs)
    assert [str(job.instance.call) for job in jobs if not job_of(job.record(), builtin())] == []


def test_the_nightly_gate():
    path = write_spec(**small_llama(calibrate={"impls": ["eager"]}, mesh={"device": "h100"}))
    base = command("calibrate", path, "--tag", "base", "--json").json["measured"]
    again = command("calibrate", "--like", "base", "--tag", "new", "--json").json["measured"]
    new, old = (CostTable().measurements(each.id) for each in CostTable().sets())
    assert (again["new"], again["reused"], new.keys()) == (base["new"], 0, old.keys())
    assert command("calibrate", "--like", "base", "--tag", "base").status == 2


def test_a_plan_can_name_its_set():
    path = write_spec(model=CHAIN, plan={"micro_batch": 8}, calibrate={"impls": ["eager"]})
    steps = {}
    for tag in ("old", "new"):
        command("calibrate", path, "--tag", tag)
        steps[tag] = command("plan", path, "--json").json["plans"][0]["step_s"]
    assert (
        command("plan", path, "--json", "--use", "old").json["plans"][0]["step_s"] == steps["old"]
    )
    assert steps["old"] != steps["new"]


def test_a_survey_covers_each_kind_of_op(quick):
    assert command("calibrate", "--budget", 6).status == 0
    rows = CostTable().measurements(CostTable().sets()[0].id).values()
    assert {row.shape.kind for row in rows if row.time_us} >= {"gemm", "pointwise"}
    assert not [row.note for row in rows if row.status == "failed"]


def test_kernels_check():
    shipped = command("kernels", "check", "--json").json["checks"]
    assert {"swiglu", "cross_entropy"} < {each["kernel"] for each in shipped if each["passed"]}
    [own] = command("kernels", "check", write_spec(model=CHAIN), "--json").json["checks"]
    assert (own["kernel"].startswith("add_tanh_mul"), own["passed"]) == (True, True)


def test_a_kernel_that_fails_its_check_is_reported_and_never_used_in_a_plan(monkeypatch):
    def failing(calls):
        names = [call.op.kernel_name for call in calls]
        return [harness.api.measuring.Check(name, name != "swiglu", 9.0, "wrong") for name in names]

    monkeypatch.setattr("harness.api.measuring.check_calls_interpreted", failing)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    status, out, err = command("run", LLAMA_7B, "--json", "--budget", 0.01)
    assert (status, "swiglu: wrong" in err) == (1, True)
    assert {"rope", "swiglu"} & set(json.loads(out)["plans"][0]["kernels"]) == {"rope"}


def test_the_bench_report():
    planning = planning_of(spec_of(model=CHAIN))
    case = region_case(planning.regions(planning.space[0])[0].instance)
    case = replace(case, implementations={k: case.implementations[k] for k in ("eager", "triton")})
    result = bench([case], replace(this_machine(), torch_device="cpu"), CpuTimer, budget_s=20)
    assert [
        row["time_us"] is None for row in json.loads(json.dumps(bench_data(result)))["rows"]
    ] == [False, True] * 2
    fast = [replace(row, time_us=5.0, copy_share=0.95) for row in result.rows]
    assert bench_markdown(replace(result, rows=tuple(fast))).count("| yes") == 2
    assert "interpreter" in bench_markdown(result)
    assert torch.cuda.is_available() or command("kernels", "bench").status == 2


def dropped(x, p):
    return x * (torch.rand_like(x) > p) / (1 - p)


@pytest.mark.parametrize(
    ("function", "agrees"),
    [
        (dropped, True),
        (lambda x, p: dropped(x, p) * (1 - p), False),
        (lambda x, p: dropped(x, p / 2), False),
        (lambda x, p: x * 1, False),
        (lambda x, p: x * float("nan"), False),
    ],
)
def test_a_random_op_is_checked_by_its_statistics(function, agrees):
    torch.manual_seed(7)  # not the seed of the inputs
    call = instance_of("F.dropout", T(64, 64), 0.5).call
    assert (disagreement(call, function, "cpu", backward=True) is None) == agrees


def test_a_kernel_is_checked_on_the_strides_that_it_is_timed_on():
    call = instance_of("F.relu", T(4, 3)).call
    call = call.with_args(input=replace(call.operands[0], strides=(6, 1)))
    assert disagreement(call, lambda x: x.clamp(min=0), "cpu", True) is None
    as_if_dense = disagreement(call, lambda x: x.as_strided((4, 3), (3, 1)).relu(), "cpu", True)
    assert "output 0 is off" in as_if_dense


def test_a_kernel_may_not_spoil_its_input():
    call = instance_of("F.relu", T(8)).call
    assert "input 0" in disagreement(call, lambda x: (x.relu(), x.data.zero_())[0], "cpu", False)


def test_the_gate_compares_a_kernel_across_an_edit():
    path = write_spec(sweeps=[{"op": "F.relu", "inputs": [[8]], "impls": {"mine": "edited.py:f"}}])
    for tag, more in [("base", []), ("new", ["--like", "base"])]:
        Path("edited.py").write_text(f"def f(x): return x.relu()  # {tag}")
        command("calibrate", path, "--trust-code", "--tag", tag, *more)
    assert command("costs", "compare", "base", "new", "--threshold", "100000%").status == 0
    assert command("costs", "export", path).status == 2
    assert "sweeps" in Path(path).read_text()


@pytest.mark.parametrize("verb", ["validate", "calibrate", "plan", "run"])
def test_the_common_options(verb):
    words = "--json --costs t.db --out o --budget 2 --set plan.dp=1 --trust-code --device local"
    assert command(verb, write_spec(model=CHAIN), *words.split(), "--no-report").json
    assert not Path("o").exists()
    assert command(verb, "spec.toml", *words.split()).json
    assert len([*Path("o").glob("*.md"), *Path("o").glob("*.txt")]) == 1
