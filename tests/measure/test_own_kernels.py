"""A kernel of the user's, from its sweep to the step. The gate's retakes are in test_gate.py."""

import json
import re
import zlib
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import harness
from harness.api.planning import planning_of, validate, with_sweeps
from harness.costs.table import CostTable
from harness.graph.fusion import PATTERNS, fuse
from harness.graph.fusion.names import shown_name
from harness.graph.sweeps import sweep_points
from harness.measure.record import DIFFERS
from harness.ops.samples import sample_operands
from harness.report.own_kernels_view import own_kernel_lines
from harness.search.kernel_gains import kernel_gains
from harness.search.search import grids_of
from support import CHAIN, command, graph_of, op, small_llama, spec_of, write_spec
from support import tensor as T

pytestmark = pytest.mark.usefixtures("quick")
KERNELS = """
import torch
def chain(x, b): return torch.tanh(x + b) * x
def also(x, b): return x * (b + x).tanh()
def wrong(x, b): return x + b
def declines(x, b): raise NotImplementedError("too small")
def dropped(x, p): return x * (torch.rand_like(x) > p) / (1 - p)
def reads_values(x): return x * x.sum().item()
"""
ON_H100 = {"model": CHAIN, "mesh": {"device": "h100"}, "plan": {"micro_batch": 8}}
MINE = {"mine": "own.py:chain"}


@pytest.fixture(autouse=True)
def _kernels(_own_folder):
    Path("own.py").write_text(KERNELS)


def test_regions_that_begin_alike_have_names_of_their_own():
    def halved(name, factor):
        return op(f"{name}0", "torch.mul", "x", factor), op(name, "torch.tanh", f"{name}0")

    graph = graph_of({"x": T(8, 8)}, *halved("a", 0.5), *halved("b", 2.0), *halved("c", 0.5))
    kernels = [node.kernel_name for node in fuse(graph).nodes]
    names = [shown_name(kernel, graph) for kernel in kernels]
    assert names == ["mul_tanh at a", "mul_tanh at b", "mul_tanh at a"]
    model = {"inputs": {"x": T(8, 8)}, "ops": [*halved("a", 0.5), *halved("b", 2.0)]}
    for name in ("mul_tanh at b", kernels[1], f"fused.{kernels[1]}"):
        [point] = validate(spec_of(model=model, sweeps=[{"op": name, "inputs": [[3]]}]))[1]
        x = torch.randn(3)
        assert point.node.op == "mul_tanh at b"
        assert torch.equal(point.node.instance.call.run([x]), torch.tanh(x * 2))


SHAPES = {
    "add_rms_norm": [[5, 12], [5, 12], [12]],
    "add_layer_norm": [[3, 5, 12], [3, 5, 12], [12], [12]],
    "swiglu": [[7], [7]],
    "bias_gelu": [[5, 12], [12], "tanh"],
    "rope": [[3, 5, 12], [5, 4], [5, 4]],
    "softmax": [[5, 12]],
    "cross_entropy": [[5, 12], [5]],
}


@pytest.mark.parametrize("name", PATTERNS)
def test_a_hand_written_kernels_region_needs_no_model(name):
    sweep = {"op": name, "inputs": SHAPES[name], "dtype": "fp32"}
    [point] = sweep_points(spec_of(sweeps=[sweep]))
    call = point.node.instance.call
    result = call.run(sample_operands(call, "cpu"))
    first = result[0] if isinstance(result, tuple) else result
    assert first.shape == point.node.instance.outputs[0].shape
    assert [list(operand.shape) for operand in call.operands] == SHAPES[name][: len(call.operands)]
    assert (call.get("heads", 3), call.get("approximate", "tanh")) == (3, "tanh")


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        ({"op": "add_tanh_mull"}, "Did you mean 'add_tanh_mul'"),
        ({"op": "swiglu"}, "the model has no swiglu"),
        ({"op": "F.gelu"}, "the model has no F.gelu"),
        ({"op": "add_tanh_mul", "inputs": [[4]]}, "takes (x0=fp32[8,64], x1=fp32[64])"),
        ({"op": "add_tanh_mul", "inputs": [[4, 3], [5]]}, "It takes shapes like"),
        ({"inputs": [[4]]}, "'reference'"),
        ({"op": "F.relu", "reference": "own.py:chain"}, "Remove one"),
        ({"reference": "own.py:chian", "inputs": [[4]]}, "Did you mean 'chain'"),
        ({"reference": "own.py:chain", "inputs": [[4]]}, "missing 1 required"),
        ({"reference": "own.py:reads_values", "inputs": [[4]]}, "meta tensors"),
    ],
)
def test_a_wrong_sweep_is_refused(sweep, message):
    status, _, err = command("validate", write_spec(model=CHAIN, sweeps=[sweep]), "--trust-code")
    assert (status, message in err, "spec.toml:" in err) == (2, True, True), err
    assert not re.search("[0-9a-f]{8}", err)


def test_a_reference_runs_only_if_it_is_trusted():
    Path("own.py").write_text("open('ran', 'w').close()")
    path = write_spec(sweeps=[{"reference": "own.py:f", "inputs": [[4]]}])
    for verb in ("validate", "run"):
        assert "--trust-code" in command(verb, path).err
    assert not Path("ran").exists()


def test_kernels_are_checked_against_a_reference_and_again_when_that_is_edited():
    Path("reference.py").write_text("def f(x, b): return (x + b).tanh() * x")
    impls = {name: f"own.py:{name}" for name in ("also", "wrong", "declines")}
    random = {"reference": "torch.nn.functional:dropout", "random": True}
    sweeps = [
        {"reference": "reference.py:f", "inputs": [[4, 8], [8]], "impls": impls},
        random | {"inputs": [[64, 64], 0.5], "impls": {"dropped": "own.py:dropped"}},
    ]
    words = "calibrate", write_spec(sweeps=sweeps), "--trust-code", "--json"
    rows = json.loads(command(*words).out)["sweeps"]
    assert {(row["impl"], row["status"]) for row in rows} == {
        *((name, "measured") for name in ("eager", "also", "dropped")),
        *(("wrong", "failed"), ("declines", "skipped")),
    }
    assert all(row["speedup"] for row in rows if row["status"] == "measured")
    Path("reference.py").write_text("def f(x, b): return (x + b).tanh() * x  # edited")
    measured = json.loads(command(*words).out)["measured"]
    assert (measured["new"], measured["reused"]) == (4, 4)


TRITON = """
import torch, triton
@triton.jit
def kernel(x): pass
def reference(x): return x * 1
class Mine(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: (kernel[(1,)](x), x * 1)[1])
"""


@pytest.mark.skipif(torch.cuda.is_available(), reason="is about a machine without a GPU")
@pytest.mark.parametrize(("interpret", "note"), [("1", "interpreter"), ("0", "needs a GPU")])
def test_triton_within_an_autograd_function_is_skipped_on_a_cpu(interpret, note, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", interpret)
    Path("own.py").write_text(TRITON)
    sweep = {"reference": "own.py:reference", "inputs": [[4]], "impls": {"f": "own.py:Mine.apply"}}
    rows = command("calibrate", write_spec(sweeps=[sweep]), "--trust-code", "--json").json["sweeps"]
    assert [row["status"] for row in rows] == ["measured", "skipped"] * 2
    assert note in rows[1]["note"]


def test_a_kernels_hash_covers_the_cuda_that_it_names():
    Path("own.py").write_text(KERNELS + "SOURCES = ['kernel.cu']")
    Path("kernel.cu").write_text('#include "tile.cuh"')
    spec, impls = spec_of(**ON_H100, sweeps=[{"op": "torch.add", "impls": MINE}]), set()
    for tile in (64, 128, 128):
        Path("tile.cuh").write_text(f"#define TILE {tile}")
        impls.add(with_sweeps(planning_of(spec)).own_kernels[0].impl)
    assert len(impls) == 2


def stored(name, own_us, backward=None, **tables):
    """On an H100 whose eager ops take 10 µs each way, and whose Triton kernels 8 µs."""
    spec = spec_of(**ON_H100, sweeps=[{"op": name, "impls": MINE}], **tables)
    planning, table = with_sweeps(planning_of(spec, profile=False)), CostTable()
    set_id = table.open_set(planning.cluster.device.name, {"torch": "2"})
    for job in planning.jobs(planning.space[0]):
        time_us = own_us if job.load else {"triton": 8.0}.get(job.impl, 10.0)
        fields = {"status": "measured", "time_us": time_us, "spread": 0.01, "samples": 25}
        if job.load and job.backward and backward is not None:
            fields = backward
        if fields and time_us:
            table.add(set_id, job.record(**fields))


def planned(*words):
    return command("plan", "spec.toml", "--trust-code", "--no-profile", "--no-report", *words)


EAGER = {"train": {"kernels": "eager"}}  # three ops each way and a sum of gradients: 70 µs


@pytest.mark.parametrize(
    ("name", "own_us", "backward", "tables", "step_us", "without_us", "refusal"),
    [
        ("add_tanh_mul", 3, None, {}, 6, 16, ""),
        ("add_tanh_mul", 9, None, EAGER, 18, 70, ""),
        ("torch.tanh", 3, None, EAGER, 56, 70, ""),
        ("torch.tanh", 3, None, {}, 16, 16, "inside a fused region"),
        ("add_tanh_mul", 9, None, {}, 16, 16, "no faster than the fused kernel"),
        ("add_tanh_mul", 7.99, None, {}, 16, 16, "within the noise"),
        ("add_tanh_mul", None, None, {}, 16, 16, "not been checked and timed on h100"),
        ("add_tanh_mul", 3, {}, {}, 16, 16, "its backward has not been checked"),
        ("add_tanh_mul", 3, {"note": "it has no backward"}, {}, 16, 16, "has no backward"),
        ("add_tanh_mul", 3, {"status": "failed", "note": DIFFERS}, {}, 16, 16, DIFFERS),
    ],
)
def test_what_stands_in(name, own_us, backward, tables, step_us, without_us, refusal):
    stored(name, own_us, backward, **tables)
    data = planned("--json").json
    [kernel] = data["own_kernels"]["kernels"]
    times = data["plans"][0]["step_s"], data["own_kernels"]["step_s_without"], kernel["gain_s"]
    assert [1e6 * s for s in times] == pytest.approx([step_us, without_us, without_us - step_us])
    assert (kernel["stands_in"], refusal in kernel["refusal"]) == (not refusal, True), kernel


def test_a_kernel_stands_in_only_as_it_was_timed():
    stored("add_tanh_mul", 3)
    assert "mine stands in for add_tanh_mul, and saves 10.0 µs a step (62.5 %)" in planned().out
    assert "not been checked and timed at these" in planned("--set", "plan.micro_batch=4").out
    assert "not been checked and timed on a100" in planned("--device", "a100").out
    Path("own.py").write_text(KERNELS + "# edited")
    assert "its source has changed" in planned().out
    Path("own.py").unlink()
    assert "it cannot be loaded here: no file" in planned().out


def test_a_failure_at_another_shape_rules_a_kernel_out():
    stored("add_tanh_mul", 3)
    table = CostTable()
    [stored_set] = table.sets()
    row = next(row for row in table.measurements(stored_set.id).values() if "@" in row.key.impl)
    other = row.key._replace(signature="another shape")
    table.add(stored_set.id, replace(row, key=other, status="failed", time_us=None, note=DIFFERS))
    assert "does not stand in for add_tanh_mul: it failed at" in planned().out


def test_the_report_says_what_a_kernel_gains():
    stored("add_tanh_mul", 3)
    result = harness.plan_layouts(harness.load_spec("spec.toml", trust_code=True), profile=False)
    text = harness.write_report(result).read_text()
    assert re.search(r"\| mine +\| add_tanh_mul .* 2\.67× +\| yes", text)
    assert not re.search(r"mine@|_[0-9a-f]{8}", text)


def test_a_run_times_a_kernel_at_the_plans_shapes():
    sweeps = [{"op": "add_tanh_mul", "impls": MINE | {"wrong": "own.py:wrong"}}]
    pins, eager = {"micro_batch": 4, "per_op": False}, {"impls": ["eager"]}
    path = write_spec(model=CHAIN, plan=pins, calibrate=eager, sweeps=sweeps)
    status, out, _ = command("run", path, "--trust-code", "--json", "--no-report")
    data = json.loads(out)
    mine, wrong = data["own_kernels"]["kernels"]
    [call] = mine["calls"]
    assert (status, call["inputs"], call["speedup"] > 0) == (1, "fp32[4,64] fp32[64]", True)
    assert (wrong["stands_in"], DIFFERS in wrong["refusal"]) == (False, True)
    assert {row["impl"] for row in data["sweeps"] if row["time_us"]} == {"eager", "mine"}


def llama(framework, ops, **train):
    tables = small_llama(
        {"layers": 2, "hidden": 1024, "ffn": 2048, "vocab": 4096},
        {"seq": 1024, "global_batch": 4, "dtype": "bf16", "framework": framework, **train},
        mesh={"device": "h100", "devices_per_node": 2},
        plan={"cp": 1},
        sweeps=[{"op": name, "impls": MINE} for name in ops],
    )
    return with_sweeps(planning_of(spec_of(**tables)))


@pytest.mark.parametrize("framework", ["megatron", "other"])
def test_the_search_stays_exact(framework):
    """Each kernel is far faster at about half of the shapes, and is not timed at the others."""
    planning = llama(framework, ["F.linear", "add_rms_norm", "swiglu"])
    rows = {
        job.key: job.record("measured", time_us=0.5)
        for grid in grids_of(planning.space)
        for _, job in planning.swept_jobs(grid)
        if job.load and zlib.crc32(job.key.signature.encode()) % 2
    }
    planner, space = planning.planner(rows), planning.space
    bounds, everything = planner.bounds(space), []
    for grid in space.grids:
        for layout in space.layouts(grid):
            step_s, peak = planner.step(layout).total_us / 1e6, planner.peak_bytes(layout)
            assert bounds.of_mean_rank[grid] <= step_s * (1 + 1e-9), layout
            assert bounds.of_essentials(grid, peak) <= step_s * (1 + 1e-9), layout
            everything.append(step_s)
    assert planner.fastest(space).step_s == pytest.approx(min(everything), rel=1e-9)
    used = [planner.program(grid).impls.items() for grid in space.grids]
    own = {key.split()[0] for impls in used for key, impl in impls if "@" in impl}
    assert own == {"F.linear", "add_rms_norm", "swiglu"}


def test_a_kernel_can_bring_another_layout_to_the_lead():
    planning = llama("megatron", ["F.linear"], cuda_graphs="full")
    plans = planning.rank({}, 40).plans
    other = next(p.layout for p in plans if p.layout.micro_batch != plans[0].layout.micro_batch)
    rows = {
        job.key: job.record("measured", time_us=0.5, peak_bytes=job.instance.new_bytes + 2**30)
        for _, job in planning.swept_jobs(other)
        if job.load
    }
    [first] = planning.rank(rows, 1).plans
    gains = kernel_gains(planning.planner(rows), planning.space, first, first)
    assert first.layout.micro_batch == other.micro_batch
    assert gains.fastest_without.step_s == pytest.approx(plans[0].step_s)
    text = " ".join(own_kernel_lines(gains, first))
    assert f"The fastest without them is {gains.fastest_without.layout}" in text
    assert "allocates up to 1.0 GiB a call" in text


@pytest.mark.parametrize("name", ["swiglu", "F.scaled_dot_product_attention"])
def test_a_gain_is_in_proportion_to_the_kernels_time(name):
    """Whatever the profile says of the op, and whatever factor the trainer has on it."""
    planning = llama("megatron", [name], cuda_graphs="full")
    layout, gains = planning.rank({}, 1).plans[0].layout, []
    profile = planning.planner({}).cost_model
    for share in (1, 0.9, 0.8):
        rows = {}
        for _, job in planning.swept_jobs(layout):
            usual = replace(job, impl="triton" if job.recipe else "eager")
            time_us = 1.1 * profile.op(usual).time_us * (share if job.load else 1)
            rows[job.key] = job.record("measured", time_us=time_us, spread=0.0, samples=9)
        planner = planning.planner(rows)
        plan = planner.plan(layout)
        gains.append(kernel_gains(planner, [layout], plan, plan).kernels[0].gain_s)
    assert (gains[0], gains[1] > 0, gains[2]) == (0, True, pytest.approx(2 * gains[1], rel=0.05))


def test_a_large_grid_is_made_only_as_far_as_the_budget_goes(monkeypatch):
    monkeypatch.setattr("harness.graph.sweeps._BATCH", 4)
    grid = {"m": list(range(1, 251)), "n": list(range(1, 400))}
    sweeps = [{"op": "F.relu", "inputs": [["m", "n"]], "grid": grid}]
    spec, totals = spec_of(sweeps=[*sweeps, {"op": "F.silu", "inputs": [[2]]}]), set()
    result = harness.calibrate(
        spec.with_budget(1e-6), progress=lambda *figures: totals.add(figures[1])
    )
    assert [point.sweep for point in result.points] == [0, 0, 0, 1]
    assert totals == {2 * 99_751}
    assert "99,747 of the sweeps' 99,751 points" in result.notes[-1]
    sweeps[0]["grid"] = {"m": [1, 2, 3], "n": [1, 2, 3]}
    assert harness.calibrate(spec_of(sweeps=sweeps)).measured.new == 18


def test_kernels_list():
    [region] = command("kernels", "list", write_spec(**ON_H100), "--json").json["regions"]
    assert (region["name"], region["arguments"]) == ("add_tanh_mul", "(x0=fp32[8,64], x1=fp32[64])")
    ops = ["t0 = torch.add(x0, x1)", "t1 = torch.tanh(t0)", "t2 = torch.mul(t1, x0)", "return t2"]
    assert region["ops"] == ops
