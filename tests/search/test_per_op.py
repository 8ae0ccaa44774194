"""Per-op sharding, against brute force, the named layouts and real shards."""

import random
from itertools import product
from math import inf
from pathlib import Path

import pytest

from harness.api.planning import planning_of
from harness.search.per_op import costs, search
from harness.search.per_op.integer_program import Choice
from harness.search.per_op.meshes import MeshChoice, base_of
from harness.search.per_op.search import layout_of, sharded_of
from harness.search.per_op.solver import solve
from harness.shard.options import Options
from harness.shard.placement import Mesh
from ranks import check_in_threads
from support import ROOT, command, op, small_llama, spec_of, tensor, write_spec

CHIP = {"tflops": 1, "memory_gib": 64, "memory_gb_per_s": 50, "link_gb_per_s": 5}


def cluster(chip=None, **mesh):
    return {"devices": {"chip": CHIP | (chip or {})}, "mesh": {"device": "chip", **mesh}}


def weight(*shape, **more):
    return tensor(*shape, parameter=True, **more)


def mlp(batch, hidden, wide, x=None, w1=None):
    inputs = {
        "x": tensor(batch, hidden, **x or {}),
        "w1": weight(wide, hidden, **w1 or {}),
        "w2": weight(hidden, wide),
    }
    ops = [
        op("up", "F.linear", "x", "w1"),
        op("act", "F.gelu", "up"),
        op("down", "F.linear", "act", "w2"),
        op("out", "torch.tanh", "down"),
    ]
    return {"model": {"inputs": inputs, "ops": ops}, "train": {"dtype": "fp32"}}


def planned(*words, **tables):
    patient = "--set", "plan.per_op_time_s=600"  # so that no result depends on the machine's speed
    return command("plan", write_spec(**tables), "--json", "--no-report", *patient, *words).json


def random_model(seed, count, block=False):
    """Some tensors are read twice, and the sizes differ enough to change the answer."""
    draw = random.Random(seed)
    rows, width = draw.choice([4, 64, 4096]), draw.choice([64, 512, 2048])
    weights, ops, names = {}, [], ["x"]
    for index in range(count):
        name, last, other = f"n{index}", names[-1], draw.choice(names)
        kind = draw.choice(["linear", "add", "softmax", "gelu", "mul"]) if weights else "linear"
        if kind == "linear" and len(weights) < 2:
            weights[f"w{index}"] = weight(width, width)
            ops.append(op(name, "F.linear", last, f"w{index}"))
        elif kind in ("add", "mul"):
            ops.append(op(name, f"torch.{kind}", last, other))
        elif kind == "softmax":
            ops.append(op(name, "F.softmax", last, dim=draw.randrange(2)))
        else:
            ops.append(op(name, "F.gelu", last))
        names.append(name)
    inputs = {"x": tensor(rows, width)}
    if not block:
        return {"inputs": inputs | weights, "ops": ops}
    repeated = {"name": "b", "count": 4, "input": "x", "output": names[-1], "parameters": weights}
    return {"inputs": inputs, "blocks": [repeated | {"ops": ops}]}


def problem_for(model, sizes, merge=False, **train):
    axes = dict(zip("ab", sizes, strict=False))
    train = {"dtype": "fp32", "kernels": "eager", **train}
    planning = planning_of(spec_of(model=model, train=train, **cluster(axes=axes)))
    planner, setting = planning.planner({}), MeshChoice(Mesh(tuple(axes), sizes), 1, frozenset())
    options = Options(base_of(planning.graph, setting), range(len(sizes)), merge)
    return planner, options, costs.problem_of(options, planner, ())


@pytest.mark.parametrize("seed", range(2, 5))
def test_the_answer_is_the_fastest_of_all_that_the_planner_estimates(seed):
    """The oracle shards the graph in every way, and estimates each as it does any layout."""
    planner, options, problem = problem_for(random_model(seed, 2), (4,))
    planner.constants = planner.constants | {"launch_us": 0}  # which is not linear

    def step_us(picks):
        return planner.step(layout_of(sharded_of(options, picks), 1)).total_us

    solution = solve(problem, inf)
    everything = product(*map(range, problem.sizes))
    assert step_us(solution.choice.picks) == pytest.approx(min(map(step_us, everything)), rel=2e-4)
    assert solution.gap <= 1e-4


@pytest.mark.parametrize(
    ("seed", "count", "sizes"), [*product(range(4), [3], [(4,)]), (5, 1, (2, 2))]
)
def test_it_equals_brute_force_under_any_memory_limit(seed, count, sizes):
    _, _, problem = problem_for(random_model(seed, count, block=True), sizes)
    choices = (
        Choice(picks, frozenset(again))
        for picks in product(*map(range, problem.sizes))
        for again in ((), ("b",))
    )
    everything = [(problem.bytes(each), problem.time_us(each)) for each in choices]
    sizes = sorted({size for size, time_us in everything if time_us < inf})
    for limit in (sizes[0] * 0.99, *(sizes[len(sizes) * n // 12] * 1.001 for n in (0, 1, 3)), inf):
        best_us = min((time_us for size, time_us in everything if size <= limit), default=inf)
        solution = solve(problem, inf, limit, (False, True), gap=0)
        assert solution.time_us == pytest.approx(best_us, rel=1e-6)
        assert solution.bound_us == pytest.approx(best_us, rel=1e-6)


@pytest.mark.parametrize("seed", range(4))
def test_any_choice_computes_what_the_whole_graph_does(seed):
    model = random_model(seed, 6, block=seed % 2)
    for each in (model["inputs"], *(block["parameters"] for block in model.get("blocks", ()))):
        each.update({name: kind | {"shape": [8, 8]} for name, kind in each.items()})
    for each in model.get("blocks", ()):
        each["count"] = 2  # or its matmuls overflow
    _, options, problem = problem_for(model, (2, 2))
    draw = random.Random(seed)
    check_in_threads(sharded_of(options, [draw.randrange(size) for size in problem.sizes]))


@pytest.mark.parametrize("family", ["llama", "gpt"])
def test_fused_kernels_keep_the_chosen_placements(family):
    sizes = {"family": family, "layers": 1, "hidden": 16, "ffn": 32, "vocab": 32}
    tables = small_llama(sizes, {"seq": 8, "global_batch": 1}, plan={"per_op": True})
    slow = {"tflops": 1e-6, "memory_gb_per_s": 1e-3}  # so that every op is worth splitting
    planning = planning_of(spec_of(**tables, **cluster(slow, axes={"m": 2})))
    layout = planning.rank({}, 1).solved.plan.layout
    fused = planning.programs.all_fused(layout).sharded
    regions = [instruction for instruction in fused.computes if instruction.node.replaces]
    assert any(strategy.label for instruction in regions for strategy in instruction.strategies)
    for name in (name for instruction in fused.computes for name in instruction.outputs):
        assert fused.placements[name] == layout.sharded.placements[name]
    if family == "llama":  # which has no dropout
        check_in_threads(fused)


def test_a_wide_mlp_is_split_by_columns_and_then_by_rows():
    best, *others = planned(**mlp(16, 1024, 65536), **cluster(devices_per_node=4))["plans"]
    assert best["per_op"]
    assert best["gap"] == 0
    assert [set(best["inputs"][name].values()) for name in ("w1", "w2")] == [{0}, {1}]
    ops = {each["name"]: each for each in best["ops"]}
    assert not any(ops[name]["collectives"] for name in ("act", "down"))
    assert ops["down"]["partial"]
    assert best["step_s"] < others[0]["step_s"] / 2


def test_a_tall_mlp_stays_data_parallel_and_is_listed_once():
    data = planned(**mlp(2**18, 64, 64), **cluster(devices_per_node=4))
    solved = data["per_op"]["plan"]
    assert (solved["dp"], solved["tp"]) == (4, 1)
    assert not any(each["per_op"] for each in data["plans"])
    assert solved["step_s"] == pytest.approx(data["plans"][0]["step_s"], rel=5e-4)


@pytest.mark.parametrize(
    ("seq", "batch", "kernels", "mesh"),
    [
        (4096, 2, "eager", {"devices_per_node": 8}),
        (512, 64, "eager", {"devices_per_node": 8}),
        (2048, 4, None, {"nodes": 2, "devices_per_node": 4}),
    ],
)
def test_on_a_llama_block_the_solver_alone_is_no_worse_than_the_named_layouts(
    seq, batch, kernels, mesh
):
    sizes = {"layers": 1, "hidden": 4096, "heads": 32, "ffn": 11008, "vocab": 256}
    train = {"seq": seq, "global_batch": batch, "dtype": "bf16"}
    train |= {"kernels": kernels} if kernels else {}
    tables = small_llama(sizes, train, mesh={"device": "H100", **mesh})
    named = planned(**tables)
    solved = planned("--set", "plan.per_op=true", **tables)["per_op"]["plan"]
    assert "per_op" not in named
    assert solved["step_s"] <= named["plans"][0]["step_s"] * (1 + 1e-6)


def test_a_written_shard_is_kept_and_the_other_tensors_are_placed():
    tables = mlp(16, 1024, 65536, w1={"shard": {"m": 1}}) | cluster(axes={"m": 4})
    best, written = planned(**tables)["plans"]
    assert best["inputs"]["w1"] == {"m": 1}
    assert best["inputs"]["w2"]
    assert not written["per_op"]
    assert planned("--set", "plan.per_op=false", **tables)["plans"] == [written]


@pytest.mark.parametrize(
    "change", ["plan.per_op=false", "plan.dp=4", "plan.zero=1", "mesh.devices_per_node=1"]
)
def test_it_is_off_on_request_under_pins_and_on_one_device(change):
    data = planned("--set", change, **mlp(16, 64, 256), **cluster(devices_per_node=4))
    assert "per_op" not in data
    assert not any(each["per_op"] for each in data["plans"])


def test_it_cannot_be_asked_for_together_with_a_pipeline():
    tables = small_llama(plan={"per_op": True, "pp": 2}, **cluster(devices_per_node=4))
    outcome = command("plan", write_spec(**tables))
    assert (outcome.status, "per-op sharding has no pp" in outcome.err) == (2, True)


def test_a_batch_that_the_devices_do_not_divide_has_a_plan():
    [best] = planned(**mlp(3, 256, 4096), **cluster(devices_per_node=4))["plans"]
    assert (best["dp"], best["tp"], best["micro_batch"]) == (1, 4, 3)
    small = cluster({"memory_gib": 0.001}, devices_per_node=4)
    outcome = command("plan", write_spec(**mlp(3, 256, 4096), **small))
    assert (outcome.status, "per-op sharding" in outcome.err) == (3, True)


def test_under_a_tight_limit_only_some_blocks_are_recomputed():
    def resnet(memory_gib):
        tables = cluster({"memory_gib": memory_gib}, axes={"a": 2})
        train = {"global_batch": 64, "kernels": "eager"}
        model, pins = {"family": "resnet", "layers": 18}, {"per_op": True, "micro_batch": 32}
        return planned(model=model, train=train, plan=pins | {"headroom": 0}, **tables)

    free = resnet(64)["per_op"]["plan"]
    tight = resnet(free["peak_gib"] * 0.9)["per_op"]["plan"]
    assert not free["recompute_blocks"]
    assert 0 < len(tight["recompute_blocks"]) < 8
    assert tight["peak_gib"] <= free["peak_gib"] * 0.9
    assert tight["step_s"] > free["step_s"]


def test_out_of_time_it_gives_what_it_has_with_a_true_gap():
    _, _, problem = problem_for(mlp(16, 1024, 65536)["model"], (2, 2))
    hurried, best = solve(problem, deadline=0), solve(problem, inf)
    assert hurried.bound_us <= best.time_us < hurried.time_us
    assert hurried.gap == pytest.approx(1 - hurried.bound_us / hurried.time_us)
    tables = mlp(16, 64, 256) | cluster(devices_per_node=4)
    data = planned("--set", "plan.per_op_time_s=1e-9", **tables)
    assert data["per_op"]["error"] == "it ran out of time"
    assert data["plans"]


def test_a_problem_that_is_too_large_is_solved_one_axis_at_a_time(monkeypatch):
    monkeypatch.setattr(costs, "MOST_PAIRS", 300)
    tables = mlp(16, 1024, 65536, x={"shard": {"a": 0}}) | cluster(axes=dict.fromkeys("abc", 2))
    best, written = planned(**tables)["plans"]
    assert best["gap"] is None
    assert best["step_s"] < written["step_s"]
    monkeypatch.setattr(search, "MOST_OPS", 3)
    assert "over 3 distinct ops" in planned(**tables)["per_op"]["error"]


def test_merging_leaves_fewer_variables_and_finds_the_same_split():
    model = mlp(16, 1024, 65536)["model"]
    model["ops"] += [op("flat", "torch.flatten", "out"), op("twice", "torch.mul", "out", 2)]
    problems = [problem_for(model, (4,), merge)[2] for merge in (False, True)]
    assert len(problems[1].sizes) < len(problems[0].sizes)
    assert solve(problems[1], inf).time_us == pytest.approx(
        solve(problems[0], inf).time_us, rel=1e-3
    )


def test_an_overwritten_tensor_is_never_a_copy_of_one_that_others_read():
    ops = [
        op("y", "F.softmax", "x", dim=0),
        op("z", "torch.clone", "y"),
        op("v", "Tensor.view", "z", size=[4096, 4096]),
        op("changed", "Tensor.mul_", "v", 2),
        op("out", "F.softmax", "z", dim=1),
    ]
    _, options, problem = problem_for({"inputs": {"x": tensor(4096, 4096)}, "ops": ops}, (4,))
    instructions = sharded_of(options, solve(problem, inf).choice.picks).computes
    assert [instruction.inputs for instruction in instructions[2:4]] == [("z",), ("v",)]


def test_the_report_shows_each_placement_and_collective():
    path = write_spec(**mlp(16, 1024, 65536), **cluster(axes={"m|x": 4}))
    text = Path(command("plan", path, "--json").json["report"]).read_text()
    section = text[text.index("## Per-op sharding") : text.index("## Ops")]
    words = "up (F.linear)", "m\\|x 4", "Shard(0)", "Partial", "| backward", "0.00%"
    assert all(word in section for word in words)


def test_run_measures_the_sharding_that_it_recommends(quick):
    path = write_spec(**mlp(3, 32, 512), mesh={"devices_per_node": 2})
    first, second = (command("run", path, "--json", "--no-report").json for _ in range(2))
    assert first["plans"][0]["per_op"]
    assert first["plans"][0]["provenance"]["measured"] > 0
    assert (first["measured"]["new"] > 0, second["measured"]["new"]) == (True, 0)


def test_the_shipped_accelerator_lays_its_axes_on_the_grid():
    def best(*changes):
        pins = "plan.pp=1", "plan.cp=1", "plan.micro_batch=1", "plan.recompute=full", "plan.tp=4"
        words = [word for each in (*pins, *changes) for word in ("--set", each)]
        path = ROOT / "specs" / "accelerator_mesh2d.toml"
        return command("plan", path, "--json", "--no-report", *words).json["plans"][0]

    # Along a row of 8, two groups of dp would share every link. A column of 4 is tp's alone.
    grid = best("plan.zero=3")
    assert grid["order"].index("dp") < grid["order"].index("tp")
    assert grid["step_s"] < best("plan.zero=3", "mesh.topology=ring")["step_s"]


@pytest.mark.parametrize("pins", [{"tp": 2}, {"dp": 4}, {"dp": 4, "tp": 2}])
def test_dp_and_tp_give_the_mesh_of_a_written_graph(pins):
    tables = mlp(64, 256, 4096) | cluster(nodes=1) | {"plan": pins | {"per_op": True}}
    found = planned("--why", "zero=3", **tables)
    assert [list(plan["axes"].values()) for plan in found["plans"]] == [[4, 2]]
    assert found["why"][0]["plan"]["zero"] == 3
    assert command("validate", "spec.toml").status == 0


@pytest.mark.parametrize(
    ("pins", "said"),
    [
        ({"tp": 2}, "with per_op = true"),
        ({"tp": 3, "per_op": True}, "dp × tp must be the mesh's 8 devices"),
        ({"tp": 2, "per_op": True, "per_op_time_s": 1e-9}, "gave no plan: it ran out of time"),
    ],
)
def test_a_written_graphs_tp_is_refused_with_its_reason(pins, said):
    done = command("plan", write_spec(**mlp(64, 256, 4096), **cluster(nodes=1), plan=pins))
    assert done.status == 2
    assert said in done.err


def test_settings_that_a_written_graph_cannot_follow_are_not_passed_over():
    ops = [op("out", "F.scaled_dot_product_attention", "q", "q", "q")]
    spec = write_spec(model={"inputs": {"q": tensor(8, 2, 16, 8)}, "ops": ops})
    unfused = command("validate", spec, "--set", "train.attention=unfused")
    assert (unfused.status, "train.attention" in unfused.err) == (2, True)
    assert "has none" in command("validate", spec, "--set", "plan.recompute=full").err
