"""The search is exact only while no bound is above what it bounds."""

import random
from dataclasses import replace

import pytest

from harness.api.planning import planning_of
from support import small_llama, spec_of

MOE = {"family": "moe", "experts": 4}


def check_sample(programs, sample, grid, draw):
    """Whichever kernels are fused, a micro-batch keeps no less than its samples would."""
    kernels = [(name, "triton") for name in sorted(sample.fused.impls) if draw.random() < 0.5]
    program = programs.get(grid, frozenset(kernels))
    for mode, least in sample.kept_bytes.items():
        kept = [each.kept_bytes for each in program.activations(mode)]
        assert (grid.micro_batch * least <= kept).all(), (grid, mode, kernels)


@pytest.mark.parametrize(
    ("model", "train"),
    [
        ({"family": "gpt"}, {"framework": "megatron", "attention": "unfused"}),
        ({"vocab": 8191}, {"overlap": "all", "doc_len": 200}),
        (MOE, {"framework": "torchtitan", "expert_imbalance": 1.5}),
        ({}, {"overlap": "none", "lora": {"rank": 4}, "loss": "fused"}),
    ],
    ids=str,
)
def test_no_layout_that_fits_is_faster_than_its_bounds(model, train):
    tables = small_llama(
        {"layers": 6, "hidden": 1024, "ffn": 2048} | model,
        {"seq": 1024, "global_batch": 16, "dtype": "bf16"} | train,
        mesh={"device": "a100", "nodes": 4, "devices_per_node": 2},
    )
    planning, draw = planning_of(spec_of(**tables)), random.Random(0)
    planner, space = planning.planner({}), planning.space
    bounds = planner.bounds(space)
    for grid in draw.sample(space.grids, 6):
        check_sample(planning.programs, bounds.outlines.sample(grid), grid, draw)
        for _ in range(8):
            row, shape = draw.choice(list(enumerate(space.shapes(grid))))
            column, layout = draw.choice(list(enumerate(space.variants(shape))))
            if partials := space.partials(layout):
                layout = replace(layout, recompute_layers=draw.choice([None, *partials]))
            # Under a limit that it only just meets, the bounds are at their highest.
            plan = planner.plan(layout)
            limit, most_s = plan.memory.total, plan.step_s * (1 + 1e-9)
            assert max(each.total for each in planner.memory(layout)) == pytest.approx(limit)
            assert 0 < bounds.rough_s([grid])[0] <= most_s, layout
            assert bounds.products_s(grid, limit) <= most_s, layout
            assert bounds.unlowered_s(grid, limit) <= most_s, layout
            assert bounds.variants_s(grid, limit)[row, column] <= most_s, layout
