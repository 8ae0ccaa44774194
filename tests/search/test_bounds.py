"""The search is exact: no bound is above what it bounds, and it finds what brute force does."""

import random
from dataclasses import replace

import pytest

from harness.api.planning import planning_of
from harness.spec.framework import shipped_frameworks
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
            for table in (bounds.of_essentials(grid), bounds.of_all_work(grid)):
                assert table.least_s(limit) <= most_s, layout
                same = [
                    bound_s
                    for bound_s, other in table.layouts(limit)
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
        assert found.step_s == pytest.approx(best_s, rel=1e-9)
        assert found.memory.total <= limit * (1 + 1e-12)
