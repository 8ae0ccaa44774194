import re
from dataclasses import replace

import pytest

import harness
from harness import NoFitError
from harness.api.planning import planning_of
from harness.layout.layout import Layout
from harness.search.search import time_then_memory
from support import LLAMA_7B, command, op, small_llama, spec_of, write_spec
from support import tensor as T

NAMED = {"per_op": False}
H100S = {"device": "h100", "nodes": 2, "devices_per_node": 4}


def plan_of(*overrides):
    return harness.plan_layouts(harness.load_spec(LLAMA_7B, overrides)).plans[0]


def pinned(dp, tp, pp, **more):
    settings = {
        "dp": dp,
        "tp": tp,
        "pp": pp,
        "zero": 1,
        "sp": "false",
        "recompute": "none",
        "micro_batch": 1,
        "schedule": "1f1b",
    }
    return [f"plan.{key}={value}" for key, value in (settings | more).items()]


@pytest.mark.parametrize(("memory_gib", "framework"), [(80, "megatron"), (0.3, "other")])
def test_the_search_equals_brute_force(memory_gib, framework):
    chip = {"tflops": 100, "memory_gib": memory_gib, "memory_gb_per_s": 1000}
    sizes = {"layers": 4, "hidden": 512, "ffn": 2048, "vocab": 4095}
    tables = small_llama(
        sizes,
        {"seq": 1024, "global_batch": 4, "framework": framework},
        mesh={"device": "chip", "nodes": 2, "devices_per_node": 2},
        devices={"chip": chip},
    )
    planning = planning_of(spec_of(**tables))
    planner = planning.planner({})
    plans = {layout: planner.plan(layout) for layout in planning.space}
    assert len(plans) == len(planning.space)
    fitting = {key: each for key, each in plans.items() if each.memory.total <= planner.limit_bytes}
    kinds = {}
    for each in sorted(fitting.values(), key=time_then_memory):
        # Recomputing some layers is no answer where recomputing none fits.
        without = replace(each.layout, recompute="none", recompute_layers=None)
        if not (each.layout.recompute_layers and without in fitting):
            kinds.setdefault(planner.kind(each.layout), each)
    for top in (1, 10, 10**6):
        found = planner.search(planning.space, top).plans
        assert (
            list(map(time_then_memory, found)) == list(map(time_then_memory, kinds.values()))[:top]
        )
    assert (len(fitting) < len(plans)) == (memory_gib < 1)
    for each in plans.values():
        assert sum(each.parts_s.values()) == pytest.approx(each.step_s)
        assert sum(each.provenance.values()) == pytest.approx(1)
        assert each.step_s_range[0] < each.step_s < each.step_s_range[1]
        assert min(*each.parts_s.values(), *each.memory) >= 0


def test_the_space_on_six_devices():
    sizes = {"layers": 12, "heads": 12, "hidden": 96, "ffn": 192}
    tables = small_llama(
        sizes, {"global_batch": 48}, mesh={"device": "a100", "devices_per_node": 6}
    )
    space = planning_of(spec_of(**tables)).space
    assert {(6, 1, 1), (3, 2, 1), (1, 1, 6)} <= {(each.dp, each.tp, each.pp) for each in space}
    assert all(
        each.dp * each.tp * each.pp == 6 and 48 % (each.dp * each.micro_batch) == 0
        for each in space
    )
    assert not [
        each for each in space if (each.sp and each.tp == 1) or (each.zero and each.dp == 1)
    ]


def test_the_main_spec():
    data = command("plan", LLAMA_7B, "--json", "--no-report").json
    times = [each["step_s"] for each in data["plans"]]
    assert (data["device"], len(set(times)), times) == ("h100-sxm-80gb", 5, sorted(times))
    for each in data["plans"]:
        assert each["peak_gib"] == pytest.approx(sum(each["parts_gib"].values()))
        assert each["peak_gib"] <= 81080 / 1024 * 0.92
        # 6 FLOPs a parameter outside the embedding, and 12 × layers × hidden × seq for attention.
        per_token = 6 * (6_738_415_616 - 32000 * 4096 - 65 * 4096) + 12 * 32 * 4096 * 4096
        assert each["mfu"] == pytest.approx(each["tokens_per_s"] * per_token / (64 * 989e12))


def test_the_bubble_of_32_stages_and_32_micro_batches():
    plan = plan_of(*pinned(2, 1, 32), "train.global_batch=64", "model.vocab=8")
    pipeline_s = plan.step_s - plan.parts_s["data-parallel traffic"]
    assert pipeline_s / (pipeline_s - plan.parts_s["pipeline bubble"]) == pytest.approx(
        63 / 32, rel=0.02
    )


def test_data_parallel_traffic_crosses_nodes_and_tensor_parallel_does_not():
    fast, slow = (
        plan_of(
            *pinned(2, 8, 1), "mesh.nodes=2", "train.overlap=none", f"mesh.inter_node_gbps={gbps}"
        ).parts_s
        for gbps in (800, 100)
    )
    assert slow["data-parallel traffic"] == pytest.approx(
        8 * fast["data-parallel traffic"], rel=0.02
    )
    assert slow["collectives in ops"] == fast["collectives in ops"] > 0


def test_zero_3_moves_half_as_much_again_for_every_micro_batch():
    one, three = (
        plan_of(*pinned(64, 1, 1, zero=zero), "train.overlap=none").parts_s["data-parallel traffic"]
        for zero in (1, 3)
    )
    assert three == pytest.approx(16 * 1.5 * one)


def test_full_recompute_runs_each_layers_forward_again():
    plan = plan_of(*pinned(64, 1, 1, recompute="full"), "model.vocab=8")
    compute_s = sum(plan.parts_s[part] for part in ("matmuls", "attention", "other ops"))
    assert plan.parts_s["recompute"] == pytest.approx(compute_s / 3, rel=0.06)


def test_a_layout_that_fills_the_memory_is_not_offered():
    declared = "devices.chip={{tflops=989,memory_gib={},memory_gb_per_s=3350}}".format
    peak_gib = plan_of(*pinned(64, 1, 1), declared(80), "mesh.device=chip").peak_gib
    chip = declared(peak_gib / 0.99)
    with pytest.raises(NoFitError, match=r"Without the settings under \[plan\], this mesh fits it"):
        plan_of(*pinned(64, 1, 1), chip, "mesh.device=chip")
    assert (
        plan_of(*pinned(64, 1, 1), chip, "mesh.device=chip", "plan.headroom=0").peak_gib == peak_gib
    )


@pytest.mark.parametrize("verb", ["plan", "run"])
def test_a_model_that_cannot_fit_names_the_smallest_mesh_that_would(verb):
    def on(devices):
        mesh = f"mesh={{device='rtx-4090',devices_per_node={devices}}}"
        return command(verb if devices == 1 else "plan", LLAMA_7B, "--set", mesh, "--no-report")

    status, out, err = on(1)
    assert (status, out) == (3, "")
    assert "107.8 GB in all, at 16 B a parameter" in err
    assert re.search(r"[\d.]+ GiB over the limit of 21.2 GiB", err)
    smallest = int(re.search(r"smallest mesh that fits is (\d+) devices", err)[1])
    assert [on(devices).status for devices in (smallest - 1, smallest)] == [3, 0]


def test_when_no_mesh_would_do():
    with pytest.raises(NoFitError, match="No larger mesh fits"):
        plan_of("train.seq=4000000", "plan.cp=1")


def test_a_graph_with_no_shards_is_split_by_its_batch():
    model = {
        "inputs": {"x": T(64, 256)},
        "ops": [op("y", "nn.Linear", "x", in_features=256, out_features=256)],
    }
    [plan, *_] = harness.plan_layouts(spec_of(model=model, mesh=H100S, plan=NAMED)).plans
    assert (plan.layout.dp, plan.layout.micro_batch) == (8, 8)
    assert plan.parts_s["data-parallel traffic"] > 0


def test_an_op_across_the_batch_allows_one_micro_batch():
    model = {"inputs": {"x": T(64, 256)}, "ops": [op("y", "F.softmax", "x", dim=0)]}
    [plan] = harness.plan_layouts(spec_of(model=model, mesh=H100S, plan=NAMED)).plans
    assert (plan.layout.micro_batch, plan.parts_s["collectives in ops"] > 0) == (8, True)
    status, _, err = command("plan", "spec.toml", "--set", "plan.micro_batch=1")
    assert (status, "'y' reads across the batch" in err) == (2, True)


def test_a_placed_graph_is_estimated_as_written():
    inputs = {"x": T(64, 256, shard={"d": 0}), "w": T(512, 256, shard={"m": 0}, parameter=True)}
    tables = {
        "model": {"inputs": inputs, "ops": [op("y", "F.linear", "x", "w")]},
        "mesh": {"device": "h100", "axes": {"d": 2, "m": 4}},
        "plan": NAMED,
    }
    [plan] = harness.plan_layouts(spec_of(**tables)).plans
    assert (plan.layout, plan.memory.weights) == (Layout(2, 4, micro_batch=32), 128 * 256 * 4)
    assert (
        "the graph's shards fix the layout"
        in command("plan", write_spec(**tables), "--set", "plan.tp=2").err
    )


def test_inputs_take_memory():
    model = {
        "inputs": {"x": T(1, 2**20, 25600, requires_grad=False)},
        "ops": [op("y", "torch.sum", "x")],
    }
    assert command("plan", write_spec(model=model, mesh={"device": "h100"})).status == 3


@pytest.mark.parametrize(
    ("x", "w", "passes"), [(False, False, 1), (False, True, 2), (True, True, 3)]
)
def test_mfu_counts_only_the_gradients_that_are_computed(x, w, passes):
    inputs = {
        name: T(8192, 8192, dtype="bf16", requires_grad=grad) for name, grad in [("x", x), ("w", w)]
    }
    model = {"inputs": inputs, "ops": [op("y", "torch.mm", "x", "w")]}
    spec = spec_of(model=model, mesh={"device": "h100"})
    plan = harness.plan_layouts(spec).plans[0]
    assert plan.mfu == pytest.approx(passes * 2 * 8192**3 / plan.step_s / 989e12)


@pytest.mark.parametrize("call", [("Tensor.view", -1), ("Tensor.size",)])
@pytest.mark.parametrize("options", [[], ["--no-profile"]])
def test_a_graph_that_does_no_work(call, options):
    model = {
        "inputs": {"x": T(4, 8, requires_grad=False)},
        "ops": [op("y", call[0], "x", *call[1:])],
    }
    [plan, *_] = command(
        "plan", write_spec(model=model, mesh={"device": "h100"}), "--json", *options
    ).json["plans"]
    assert plan["step_s"] < 1e-4


def test_pinned_sequence_parallelism_needs_tensor_parallelism():
    plans = harness.plan_layouts(harness.load_spec(LLAMA_7B, ["plan.sp=true"])).plans
    assert all(each.layout.sp and each.layout.tp > 1 for each in plans)
