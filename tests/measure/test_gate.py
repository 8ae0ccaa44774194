"""`costs compare` measures a suspect again before it fails."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from harness.costs.table import CostTable
from harness.measure.record import DIFFERS, HUNG
from support import command, op, write_spec
from support import tensor as T

pytestmark = pytest.mark.usefixtures("quick")
SWEEP = {"op": "F.relu", "inputs": [T(8, requires_grad=False)]}
FAILED = {"status": "failed", "time_us": None}
# No real time lies near these, however busy the machine is.
SLOW_US, FAST_US = 1e7, 1e-3


def store(base_us, new, software=None, **sweep):
    """Sets "base" and "new" of this machine, with one row each of the last implementation."""
    command("calibrate", write_spec(sweeps=[SWEEP | sweep]), "--trust-code")
    table = CostTable()
    [found] = table.sets()
    row = replace([*table.measurements(found.id).values()][-1], spread=0.0, samples=9, flags="")
    for tag, fields in (("base", {"time_us": base_us}), ("new", new)):
        set_id = table.open_set(found.device, found.software | (software or {}), tag)
        table.add(set_id, replace(row, **fields))


def compared(*words, new="new"):
    status, out, _ = command("costs", "compare", "base", new, "--json", *words)
    [row] = json.loads(out)["rows"]
    return status, row["verdict"], len(row["retakes"]), row["not_retaken"]


@pytest.mark.parametrize(
    ("base_us", "new", "outcome"),
    [
        (SLOW_US, {"time_us": 2 * SLOW_US}, (0, "faster", 1, "")),
        (SLOW_US, FAILED | {"note": HUNG}, (0, "faster", 1, "")),
        (SLOW_US, {"status": "fitted"}, (0, "faster", 1, "")),
        (FAST_US, {"time_us": 5.0}, (1, "slower", 2, "")),
        (SLOW_US, FAILED | {"note": DIFFERS}, (1, "failing", 0, "")),
        (SLOW_US, {"time_us": SLOW_US}, (0, "same", 0, "")),
    ],
)
def test_only_a_suspect_that_stays_one_fails(base_us, new, outcome):
    store(base_us, new)
    before = CostTable().entries()
    assert compared() == outcome
    assert CostTable().entries() == before


def test_the_text_has_both_times():
    store(SLOW_US, {"time_us": 2 * SLOW_US})
    out = command("costs", "compare", "base", "new").out
    assert ("20.0 s" in out, "Measured again: 1, which cleared 1." in out) == (True, True)


def test_what_is_not_measured_again():
    store(SLOW_US, {"time_us": 2 * SLOW_US})
    command("costs", "export", "new.sqlite", "--tag", "new")
    assert compared("--no-remeasure") == compared(new="new.sqlite") == (1, "slower", 0, "")
    assert compared("--budget", 1e-9) == (1, "slower", 0, "--budget ran out")


def test_this_machine_does_not_clear_another():
    store(SLOW_US, {"time_us": 2 * SLOW_US}, {"torch": "1.0"})
    status, _, retakes, why = compared()
    assert (status, retakes, "other software" in why) == (1, 0, True)


def test_a_kernel_of_the_users_needs_its_spec_as_it_was():
    Path("own.py").write_text("def f(x): return x.relu()")
    store(SLOW_US, {"time_us": 2 * SLOW_US}, impls={"mine": "own.py:f"})
    assert "--spec" in compared()[3]
    assert command("costs", "compare", "base", "new", "--spec", "spec.toml").status == 2
    assert compared("--spec", "spec.toml", "--trust-code") == (0, "faster", 1, "")
    Path("own.py").write_text("def f(x): return x.relu()  # edited")
    assert "source has changed" in compared("--spec", "spec.toml", "--trust-code")[3]


def test_like_times_a_kernel_at_every_shape_that_its_base_has():
    Path("own.py").write_text("def f(x): return (x * 2).tanh()")
    ops = [op("y", "torch.mul", "x", 2), op("z", "torch.tanh", "y")]
    path = write_spec(
        model={"inputs": {"x": T(4, 8, requires_grad=False)}, "ops": ops},
        sweeps=[{"op": "mul_tanh", "impls": {"mine": "own.py:f"}}],
        plan={"per_op": False},
        calibrate={"impls": ["eager"]},
    )
    command("calibrate", path, "--trust-code", "--tag", "base", "--all")
    command("calibrate", path, "--trust-code", "--tag", "new", "--like", "base")
    new, base = (CostTable().measurements(found.id).keys() for found in CostTable().sets())
    assert (new == base, sum("@" in key.impl for key in new)) == (True, 3)
