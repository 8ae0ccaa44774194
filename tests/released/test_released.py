"""What a release promised, and what users stored with it, still holds."""

import runpy
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import harness
from harness.api.planning import planning_of
from harness.costs.table import CostTable

HERE = Path(__file__).parent


def test_the_interface_has_lost_nothing(quick):
    """Functions and their arguments, commands and flags, the spec's keys and the JSON's."""
    today = runpy.run_path(str(HERE / "interface.py"))["promises"]()
    released = {line for path in HERE.glob("*.txt") for line in path.read_text().splitlines()}
    assert len(released) > 1000
    assert sorted(released - today) == []


def restored(name, without="nothing"):
    with closing(sqlite3.connect(name)) as database:
        database.executescript((HERE / "fitted_table.sql").read_text())
        database.execute("DELETE FROM measurements WHERE kind = ?", (without,))
        database.commit()
    return name


@pytest.fixture
def job():
    return harness.load_spec(HERE / "fitted_job.toml")


def test_every_stored_op_is_found_by_the_job_that_it_was_timed_for(job):
    """A row is found by its call's signature, in which a generated kernel has a hashed name."""
    [plan] = harness.plan_layouts(job, costs=restored("old.sqlite"), top=1).plans
    _, rows = CostTable("old.sqlite").known("h100-sxm-80gb", fabric="lab")
    stored = {key for key, row in rows.items() if row.shape.kind != "correction"}
    assert {each.key for _, each in plan.program.counted_jobs()} == stored
    assert plan.provenance["fitted"] == 0


def test_every_factor_that_was_learnt_still_has_its_constant_and_scope(job):
    _, rows = CostTable(restored("old.sqlite")).known("h100-sxm-80gb", fabric="lab")
    learnt = {(row.note, row.shape.name) for row in rows.values() if row.shape.kind == "correction"}
    own = planning_of(job).planner(rows).conditions.own
    assert len(learnt) > 15
    assert learnt <= {(scope, name) for scope, name, _ in own}


def test_those_factors_correct_the_plan_as_they_did(job):
    """The release gave a step of 77.8 ms with them, and a peak 1.032 times as high as without."""
    tables = restored("plain.sqlite", without="correction"), restored("fitted.sqlite")
    plain, fitted = (harness.plan_layouts(job, costs=each).plans[0] for each in tables)
    assert fitted.step_s == pytest.approx(0.0778, rel=0.02)
    assert fitted.peak_gib / plain.peak_gib == pytest.approx(1.032, rel=0.01)
