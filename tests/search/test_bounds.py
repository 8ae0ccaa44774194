"""The search is exact: no bound is above what it bounds, and it finds what brute force does."""

import random
from dataclasses import replace

import pytest

from harness.api.planning import planning_of
from harness.layout.space import Space
from harness.spec.framework import shipped_frameworks
from harness.spec.schema import PlanSpec
from support import small_llama, spec_of

MOE = {"family": "moe", "experts": 4}
LORA, FP8 = {"lora": {"rank": 4}}, {"matmul_dtype": "fp8"}
JOBS = [
    ({"family": "gpt"}, {"framework": "megatron", "attention": "unfused"}),
    ({"vocab": 8191}, {"framework": "other", "overlap": "all", "doc_len": 200}),
    (MOE, {"framework": "torchtitan", "expert_imbalance": 1.5}),
    (MOE, {"framework": "megatron", **FP8}),
    (MOE, {"framework": "other", "overlap": "none"}),
    ({}, {"framework": "other", "loss": "fused", **LORA}),
    ({"tied_embeddings": True}, {"framework": "deepspeed"}),
    ({}, {"framework": "fsdp", **LORA}),
    ({}, {"framework": "nanotron", **FP8}),
    ({"tied_embeddings": True}, {"framework": "transformers"}),
    ({}, {"framework": "other", "offload": "weights", "offload_layers": 1}),
]


def job(model, train, nodes, **plan):
    return small_llama(
        {"layers": 5, "hidden": 1024, "ffn": 2048, "vocab": 4096} | model,
        {"seq": 1024, "global_batch": 4 * nodes, "dtype": "bf16"} | train,
        mesh={"device": "h100", "nodes": nodes, "devices_per_node": 2},
        plan=plan,
    )


def test_the_jobs_have_every_trainer():
    assert {train["framework"] for _, train in JOBS} == set(shipped_frameworks())


@pytest.mark.parametrize(("model", "train"), JOBS, ids=str)
def test_no_layout_that_fits_is_faster_than_its_bounds(model, train):
    planning, draw = planning_of(spec_of(**job(model, train, nodes=4))), random.Random(0)
    planner, space = planning.planner({}), planning.space
    bounds = planner.bounds(space)
    for grid in draw.choices(space.grids, k=12):
        for layout in draw.choices(list(space.layouts(grid)), k=6):
            # Under a limit that it only just meets, the bounds are at their highest.
            limit, step = planner.peak_bytes(layout), planner.step(layout)
            most_s = step.total_us / 1e6 * (1 + 1e-9)
            assert step.bound_us / 1e6 <= most_s, layout
            assert 0 < bounds.of_mean_rank[grid] <= most_s, layout
            assert bounds.of_essentials(grid, limit) <= most_s, layout
            same = [
                bound_s
                for bound_s, other in bounds.of_all_work(grid, limit).layouts(limit)
                if replace(other, recompute_layers=layout.recompute_layers) == layout
            ]
            assert min(same) <= most_s, layout


@pytest.mark.parametrize(("model", "train"), JOBS, ids=str)
def test_the_search_equals_brute_force_under_any_limit(model, train):
    planning = planning_of(spec_of(**job(model, train, nodes=2)))
    planner, space = planning.planner({}), planning.space
    everything = [(planner.step(one).total_us / 1e6, planner.peak_bytes(one)) for one in space]
    peaks = sorted(peak for _, peak in everything)
    for limit in (peaks[0], *random.Random(0).choices(peaks, k=8), peaks[-1]):
        found = planner.fastest(space, limit_bytes=limit)
        best_s = min(step_s for step_s, peak in everything if peak <= limit)
        if found.layout.recompute_modules:  # the space lists only the trainer's usual ones
            assert found.step_s < best_s * (1 + 1e-9)
        else:
            assert found.step_s == pytest.approx(best_s, rel=1e-9)
        assert found.memory.total <= limit * (1 + 1e-12)


def test_the_bounds_hold_where_torchs_schedules_gather_chunks_again():
    pins = {"pp": 2, "tp": 1, "cp": 1, "vpp": [4, 8], "micro_batch": 1}
    spec = spec_of(**job({"layers": 14}, {"framework": "torchtitan"}, nodes=4, **pins))
    planning = planning_of(spec)
    planner, space = planning.planner({}), planning.space
    [grid], limit = space.grids, planner.limit_bytes
    bounded = list(planner.bounds(space).of_all_work(grid, limit).layouts(limit))
    assert {(layout.zero, layout.vpp) for _, layout in bounded} >= {(2, 4), (3, 8)}
    for bound_s, layout in bounded:
        assert bound_s <= planner.step(layout).total_us / 1e6 * (1 + 1e-9), layout


@pytest.mark.parametrize(("model", "train"), JOBS, ids=str)
def test_no_pinned_layout_beats_the_search(model, train):
    """Pins also reach what the search leaves out, such as ZeRO's groups within a node."""
    planning = planning_of(spec_of(**job(model | {"layers": 7}, train, nodes=4)))
    planner, pins = (
        planning.planner({}),
        [{"zero": [z], "zero_group": [n]} for z in (1, 2, 3) for n in (2, 4)],
    )
    pins += [{knob: [n]} for knob in ("tp", "pp", "cp", "ep", "vpp") for n in (2, 4)]
    pins += [{"zero": [z], "micro_batch": [n]} for z in (0, 2, 3) for n in (1, 2)]
    pins += [{"recompute": [mode], "recompute_layers": [2]} for mode in ("selective", "full")]
    pins += [{"stage_layers": [first, 7 - first]} for first in range(1, 7)]
    spaces = [
        Space(planning.graph, PlanSpec(**pin), planning.spec.framework, planning.cluster)
        for pin in pins
    ]
    assert sum(map(bool, spaces)) >= 5
    roomy = planner.fastest(planning.space)
    for limit in (planner.limit_bytes, 0.7 * roomy.memory.total):
        best_s = planner.fastest(planning.space, limit_bytes=limit).step_s
        faster = (
            planner.fastest(space, best_s * (1 - 1e-6), limit_bytes=limit) for space in spaces
        )
        assert [str(plan.layout) for plan in faster if plan] == []
