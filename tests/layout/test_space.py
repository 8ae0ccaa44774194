"""The settings of a layout and the rules of trainers, each against arithmetic done by hand."""

from dataclasses import replace

import pytest

import harness
from harness.api.planning import planning_of
from harness.layout.layout import Layout
from harness.layout.pins import layout_space
from harness.layout.rules import refusals
from harness.spec.framework import shipped_frameworks
from support import command, small_llama, spec_of, write_spec

MESH = {"device": "h100", "nodes": 2}
WIDE = {"layers": 8, "hidden": 4096, "heads": 32, "kv_heads": 8, "ffn": 14336, "vocab": 128256}
JOB = {"seq": 4096, "global_batch": 32, "dtype": "bf16"}


def planner_of(model=None, mesh=MESH, **train):
    tables = small_llama(WIDE | (model or {}), JOB | train, mesh=mesh)
    return planning_of(spec_of(**tables), profile=False).planner({})


@pytest.mark.parametrize("name", shipped_frameworks())
def test_a_trainers_space_is_what_its_rules_allow(name):
    def planning(framework):
        model = {"family": "moe", "experts": 4, "kv_heads": 2, "tied_embeddings": True, "layers": 3}
        train = {"framework": framework, "seq": 1024, "global_batch": 4}
        return planning_of(
            spec_of(**small_llama(model, train, mesh=MESH | {"devices_per_node": 2}))
        )

    def settings(layouts):  # a trainer may share out the layers in its own way
        return {replace(each, stage_layers=None) for each in layouts if not each.recompute_layers}

    own, everything = planning(name), planning("other").space
    allowed = (each for each in everything if not refusals(own.spec.framework, own.graph, each))
    assert settings(layout_space(own.spec, own.graph, own.cluster)) == settings(allowed) != set()


@pytest.mark.parametrize(
    ("framework", "plan", "said"),
    [
        ("torchtitan", {"zero": 1}, "plan.zero: torchtitan has no ZeRO-1"),
        ("deepspeed", {"zero": 2, "pp": 2}, "deepspeed cannot run ZeRO-2 in a pipeline"),
        ("deepspeed", {"vpp": 2}, "deepspeed has no interleaved schedule"),
        ("fsdp", {"tp": 2}, "plan.tp: fsdp has no tensor parallelism"),
        ("megatron", {"pp": 2, "schedule": "gpipe"}, "megatron has no GPipe schedule"),
        ("other", {"stage_layers": [3, 2]}, "its stages have 5 layers, but the model has 4"),
        ("other", {"pp": 2, "vpp": 4}, "pp × vpp = 8 is more than"),
        ("other", {"ep": 2}, "ep = 2 needs a model with experts"),
        ("other", {"cp": 3}, "cp = 3 does not divide"),
        ("other", {"recompute_layers": 5}, "more than the model's 4 layers"),
        ("other", {"vpp": 2, "schedule": "1f1b"}, "vpp above 1 is the interleaved schedule"),
        ("titan", {}, "no framework 'titan'"),
    ],
)
def test_what_cannot_run_is_refused_by_name(framework, plan, said):
    tables = small_llama(train={"framework": framework, "global_batch": 32}, mesh=MESH, plan=plan)
    status, _, err = command("plan", write_spec(**tables))
    assert (status, said in err) == (2, True), err


def test_an_odd_sequence_rules_out_context_parallelism():
    tables = small_llama(train={"seq": 65}, mesh=MESH, plan={"cp": 2})
    assert "needs an even train.seq, and that is 65" in command("plan", write_spec(**tables)).err


def test_a_spec_can_declare_a_trainer():
    own = {"ours": {"like": "fsdp", "zero": [3], "recompute": ["full"]}}
    tables = small_llama(train={"framework": "ours", "global_batch": 16}, mesh=MESH, frameworks=own)
    planning = planning_of(spec_of(**tables))
    assert {(each.dp, each.zero, each.recompute) for each in planning.space} == {(16, 3, "full")}
    assert planning.assumed["train.grad_dtype"] == "fp32"


def test_hybrid_sharding_keeps_its_gathers_within_a_node():
    fast, slow = (planner_of(mesh=MESH | {"inter_node_gbps": n}, overlap="none") for n in (400, 40))
    hybrid = Layout(16, zero=3, zero_group=8)
    assert sum(fast.plan(hybrid).memory[:3]) == pytest.approx(16 * fast.graph.params / 8)
    # Once a step, each rank all-reduces its eighth of the gradients with one other, on its own NIC.
    extra_s = 2 * fast.graph.params / 8 * (1 / (40e9 / 64) - 1 / (400e9 / 64))
    assert slow.plan(hybrid).step_s - fast.plan(hybrid).step_s == pytest.approx(extra_s, rel=0.01)


def test_context_parallelism_divides_the_activations_and_the_work():
    planner = planner_of()
    whole, split = planner.plan(Layout(16, zero=1)), planner.plan(Layout(4, cp=4, zero=1))
    assert split.memory.activations == pytest.approx(whole.memory.activations / 4, rel=0.01)
    assert split.memory.optimizer == whole.memory.optimizer
    assert split.parts_s["attention"] == pytest.approx(whole.parts_s["attention"])
    assert split.parts_s["collectives in ops"] > whole.parts_s["collectives in ops"] == 0


def test_experts_are_sharded_over_the_ranks_that_hold_them():
    planner = planner_of({"family": "moe", "experts": 8, "ffn": 1024})
    experts = 8 * 8 * 3 * 4096 * 1024
    memory = planner.plan(Layout(16, ep=4, zero=1)).memory
    assert memory.weights == 2 * (planner.graph.params - experts + experts / 4)
    assert memory.optimizer == pytest.approx(12 * planner.graph.params / 16)


def test_partial_recompute_lies_between_none_and_all():
    planner = planner_of()
    none, two, full = (
        planner.plan(Layout(16, recompute=mode, recompute_layers=layers))
        for mode, layers in (("none", None), ("full", 2), ("full", None))
    )
    assert two.parts_s["recompute"] == pytest.approx(full.parts_s["recompute"] / 4)
    expected = 0.75 * none.memory.activations + 0.25 * full.memory.activations
    assert two.memory.activations == pytest.approx(expected, rel=0.01)


def test_the_search_recomputes_the_fewest_layers_that_fit():
    def best(memory_gib):
        chip = {"tflops": 989, "memory_gib": memory_gib, "memory_gb_per_s": 3350}
        tables = small_llama(
            WIDE, JOB | {"framework": "fsdp", "global_batch": 1}, mesh={"device": "chip"}
        )
        spec = spec_of(**tables, devices={"chip": chip}, plan={"headroom": 0})
        return harness.plan_layouts(spec).plans[0]

    roomy = best(200)
    tight = best(roomy.peak_gib - 1)  # a layer saves 0.7 GiB
    assert (roomy.layout.recompute, tight.layout.recompute_layers) == ("none", 2)


def test_the_last_stage_gives_up_layers_for_a_large_vocabulary():
    tables = small_llama(
        WIDE, JOB, mesh=MESH, plan={"pp": 2, "tp": 8, "schedule": "1f1b", "micro_batch": 1}
    )
    # Without the host's time, which goes by the number of ops and not by their size.
    assert harness.plan_layouts(spec_of(**tables), profile=False).plans[0].stage_layers == (5, 3)


def test_schedules_trade_the_bubble_for_memory():
    planner = planner_of({"vocab": 128}, kernels="eager")
    plain, gpipe, woven, filled = (
        planner.plan(Layout(4, pp=4, schedule=schedule, vpp=1 + (schedule == "interleaved")))
        for schedule in ("1f1b", "gpipe", "interleaved", "zero_bubble")
    )
    bubbles = [each.parts_s["pipeline bubble"] for each in (plain, gpipe, woven, filled)]
    forward, backward, weights = filled.step.times[1]
    left = (forward + backward - weights) / (forward + backward + weights)
    assert 1 / 3 < left < 0.6
    assert [each / bubbles[0] for each in bubbles] == pytest.approx([1, 1, 1 / 2, left], abs=0.06)
    held = [each.stage_memory[0].activations for each in (plain, gpipe, woven, filled)]
    # Interleaving's factor is Korthikanti et al.'s: 1 + (pp - 1) / (pp × vpp).
    assert [each / held[0] for each in held] == pytest.approx([1, 8 / 4, 1 + 3 / 8, 1], rel=0.03)


def test_overlap_hides_more_at_each_level():
    layout = Layout(4, 4, zero=1, sp=True)
    none, dp, every = (
        planner_of(overlap=each).plan(layout).parts_s for each in ("none", "dp", "all")
    )
    assert none["data-parallel traffic"] > dp["data-parallel traffic"] > 0
    assert none["collectives in ops"] == dp["collectives in ops"] > every["collectives in ops"] > 0


@pytest.mark.parametrize("sp", [False, True])
def test_megatron_hides_more_tp_communication_only_where_its_export_can_ask(sp):
    dp, every = (
        planner_of(overlap=overlap, framework="megatron").plan(Layout(4, 4, zero=1, sp=sp))
        for overlap in ("dp", "all")
    )
    assert (every.step_s < dp.step_s) == sp


def test_small_work_waits_for_the_host():
    spec = spec_of(**small_llama(train={"global_batch": 64}, mesh={"device": "h100"}))
    one, two = (planning_of(spec).planner({}).plan(Layout(micro_batch=n)).step for n in (1, 2))
    assert one.times.sum() == pytest.approx(two.times.sum(), rel=0.05)
    assert one.parts_us()["host and stragglers"] > one.total_us / 2


@pytest.mark.parametrize(
    ("pins", "said"),
    [
        ({"pp": 1, "vpp": 2}, "and so vpp above 1, needs pp above 1"),
        ({"vpp": 2, "schedule": "1f1b"}, 'Set schedule = "interleaved"'),
        ({"vpp": 1, "schedule": "interleaved"}, "needs vpp above 1"),
        ({"pp": 4, "stage_layers": [2, 2]}, "stage_layers lists 2 stages"),
        ({"dp": 4, "zero": 0, "zero_group": 2}, "needs zero above 0"),
        ({"ep": 4, "tp": 2, "sp": False}, "ep must divide dp × cp"),
    ],
)
def test_pins_that_conflict_are_told_their_own_rule(pins, said):
    mesh = {"device": "h100", "devices_per_node": 4}
    tables = small_llama({"family": "moe", "experts": 4}, mesh=mesh, plan=pins)
    done = command("plan", write_spec(**tables), "--no-report")
    assert done.status == 2
    assert said in done.err
    assert "sp needs" not in done.err


def test_gpipe_takes_no_place_beside_1f1b_unless_it_is_asked_for():
    def schedules(**more):
        pins = {"pp": 2, "vpp": 1, "tp": 8, "sp": True, "micro_batch": 32, "recompute": "full"}
        spec = spec_of(**small_llama(WIDE, JOB, mesh=MESH, plan=pins | more))
        return [each.layout.schedule for each in harness.plan_layouts(spec).plans]

    assert sorted(schedules()) == ["1f1b", "zero_bubble"]
    assert sorted(schedules(schedule=["gpipe", "1f1b"])) == ["1f1b", "gpipe"]


def test_what_is_too_fine_to_search_can_still_be_pinned():
    def space(**pins):
        tables = small_llama(
            {"layers": 1024},
            {"global_batch": 720720},
            mesh={"device": "h100", "devices_per_node": 2},
        )
        found = planning_of(spec_of(**tables, plan={"pp": 2} | pins)).space
        vpps = {pipeline.vpp for grid in found.grids for pipeline in found.pipelines(grid)}
        return vpps, {grid.micro_batch for grid in found.grids}

    vpps, micro_batches = space()
    assert (max(vpps), {63, 720720} <= micro_batches, 65 in micro_batches) == (128, True, False)
    assert space(vpp=512, micro_batch=65) == ({512}, {65})
