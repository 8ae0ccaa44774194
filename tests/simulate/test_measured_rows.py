"""What a GPU's rows do to a plan, beside the profile's figures for the same ops."""

from dataclasses import replace
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import harness
from harness.api.planning import planning_of
from harness.costs.cost_model import CostModel
from harness.costs.rows import collective_row
from harness.measure.record import HUNG
from harness.program.work import Lane, Phase
from harness.spec.framework import shipped_frameworks
from support import LLAMA_7B

PINS = ("plan.tp=1", "plan.pp=1", "plan.cp=1", "plan.micro_batch=1")


@cache
def planning_for(framework, device="h100", *more):
    spec = harness.load_spec(LLAMA_7B, [f"train.framework={framework}", *PINS, *more])
    return planning_of(spec, device)


def rows_of(planning, factor=lambda row: 1, backend="sdpa"):
    """The leading plans' ops, each at so many times the profile's figure."""
    profile, rows = CostModel(planning.cluster, {}), {}
    for plan in planning.rank({}, 3).plans:
        for job in planning.jobs(plan.layout):
            row = job.record("measured", samples=10, spread=0.0)
            if row.shape.kind == "attention":
                row = replace(row, shape=row.shape._replace(name=backend))
            if times := factor(row):
                rows[row.key] = replace(row, time_us=times * profile.predict(row).time_us)
    return rows


def parts_s(planning, rows):
    return planning.planner(rows).plan(planning.rank({}, 1).plans[0].layout).parts_s


@pytest.mark.parametrize("framework", shipped_frameworks())
@pytest.mark.parametrize(
    ("device", "backend"),
    [
        ("h100", "sdpa"),
        ("h100", "sdpa_cudnn"),
        ("h100", "sdpa_flash"),
        ("a100", "sdpa_flash"),
        ("b200", "sdpa_flash"),
    ],
)
def test_rows_equal_to_the_profile_move_no_plan(framework, device, backend):
    planning = planning_for(framework, device)
    before, after = (
        planning.rank(rows, 3).plans for rows in ({}, rows_of(planning, backend=backend))
    )
    assert [each.layout for each in after] == [each.layout for each in before]
    assert [e.step_s for e in after] == pytest.approx([e.step_s for e in before], rel=1e-3)
    assert after[0].provenance["measured"] > 0.6


@pytest.mark.parametrize(
    ("part", "categories"),
    [("optimizer", {"optimizer", "broadcast"}), ("attention", {"attention"})],
)
@pytest.mark.parametrize("framework", ["other", "torchtitan"])
def test_a_fitted_factor_does_not_multiply_rows_that_exceed_it(framework, part, categories):
    planning = planning_for(framework)
    rows = rows_of(planning, lambda row: 3 * (row.category in categories))
    constants = planning.planner(rows).constants
    expected_s = parts_s(planning, {})[part] * 3 / max(constants[part], 1)
    assert parts_s(planning, rows)[part] == pytest.approx(expected_s, rel=1e-3)


@settings(max_examples=15)
@given(st.floats(0.5, 4), st.sampled_from(["other", "nanotron", "deepspeed"]))
def test_a_row_counts_as_itself_or_times_the_factor_or_between(slower, framework):
    planning = planning_for(framework, "h100", "train.kernels=eager")
    rows = rows_of(planning, lambda row: slower * (row.shape.kind == "pointwise"))
    factor = planning.planner(rows).constants["pointwise"]
    unmeasured_s = parts_s(planning, {})["other ops"]
    measured_s = unmeasured_s / factor * slower
    low, high = sorted((measured_s, measured_s * factor))
    expected_s = min(max(unmeasured_s, low), high)
    assert parts_s(planning, rows)["other ops"] == pytest.approx(expected_s, rel=1e-3)


def test_verify_takes_the_rows_as_they_are():
    planning = planning_of(harness.load_spec(LLAMA_7B, [*PINS, "train.kernels=eager"]))
    rows = rows_of(planning, backend="sdpa_flash")
    planned, constants = parts_s(planning, {}), planning.planner({}).constants
    planning = replace(planning, as_timed=True)
    as_timed = (
        planning.planner(rows).plan(planning_for("other").rank({}, 1).plans[0].layout).parts_s
    )
    assert as_timed["other ops"] == pytest.approx(
        planned["other ops"] / constants["pointwise"], rel=1e-3
    )
    assert as_timed["attention"] == pytest.approx(
        1.7 * planned["attention"] / constants["attention"]
    )


def test_a_view_is_free_whatever_its_timer_saw():
    planning = planning_for("other")
    views = {k: replace(r, time_us=3.0) for k, r in rows_of(planning).items() if not r.bytes}
    assert views
    assert parts_s(planning, views) == pytest.approx(parts_s(planning, {}))


def test_a_row_that_timed_out_falls_back_to_the_model():
    planning = planning_for("other")
    failed = {"status": "failed", "time_us": None, "note": f"{HUNG}: it had not finished"}
    hung = {key: replace(row, **failed) for key, row in rows_of(planning).items()}
    assert planning.rank(hung, 1).plans[0].step_s == planning.rank({}, 1).plans[0].step_s


@pytest.mark.parametrize("largest", [18, 22])
def test_small_collectives_make_no_large_one_faster(largest):
    """As the host's clock gives them: none under the 30 µs that a call takes to queue."""
    cluster = planning_for("other").cluster
    profile = CostModel(cluster, {})
    small = (collective_row("all_gather", 8, 8, 2**power) for power in range(10, largest + 1, 2))
    timed = (
        replace(r, status="measured", time_us=max(profile.predict(r).time_us, 30)) for r in small
    )
    cost_model, large = (
        CostModel(cluster, {row.key: row for row in timed}),
        collective_row("all_gather", 8, 8, 2**29),
    )
    assert cost_model.predict(large).time_us == pytest.approx(
        profile.predict(large).time_us, rel=0.03
    )


@pytest.mark.parametrize(("framework", "launches"), [("other", 2), ("megatron", 1)])
def test_the_host_is_charged_for_our_kernels_but_not_for_their_stand_ins(framework, launches):
    plan = planning_for(framework).rank({}, 1).plans[0]
    uses = [(count, launches.job) for _, count, launches in plan.program.counted_ops()]
    fused = sum(count for count, job in uses if job.impl == "triton")
    eager = sum(count for count, job in uses if job.impl == "eager" and job.touches_data)
    work = plan.step.work
    is_op = (work.estimates.lane <= Lane.OTHER) & (work.estimates.phase <= Phase.BACKWARD)
    assert fused > 32
    charged = work.counts[:, work.estimates.owner] @ (work.estimates.launches * is_op)
    assert charged.sum() == eager + launches * fused
