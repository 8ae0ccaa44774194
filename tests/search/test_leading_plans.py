"""Each shipped spec's leading plans stay as they are, unless a change means to move them.

These figures are the planner's own, so they show a change and not an error. After one that is
meant, run `PYTHONPATH=tests python tests/search/test_leading_plans.py`, and say why in the commit.
"""

import json
import tempfile
from pathlib import Path

import pytest

import harness
from harness.report.data import plan_data
from support import ROOT

PINNED = Path(__file__).with_name("leading_plans.json")
SPECS = {
    path.stem: path for path in sorted((ROOT / "specs").glob("*.toml")) if path.stem != "sweep"
}
TRAINERS = ("megatron", "torchtitan", "deepspeed", "fsdp", "nanotron")
CASES = [*SPECS, *(f"llama3_8b under {each}" for each in TRAINERS), "mixtral_8x7b under megatron"]
LAYOUT = """dp tp pp vpp cp ep zero zero_group sp recompute recompute_layers micro_batch schedule
order stage_layers per_op"""


def leading_plans(case, costs):
    name, _, trainer = case.partition(" under ")
    # The solver must end at its optimum, and not at its time limit.
    overrides = ["plan.per_op_time_s=600", *([f"train.framework={trainer}"] if trainer else [])]
    result = harness.plan_layouts(harness.load_spec(SPECS[name], overrides), costs=costs, top=3)
    plans = [plan_data(plan) for mesh in result.meshes or [result] for plan in mesh.plans]
    return [
        {"layout": " ".join(f"{key}={plan[key]}" for key in LAYOUT.split())}
        | {key: plan[key] for key in ("step_s", "peak_gib", "allocated_gib")}
        | {f"{key}_s": value for key, value in plan["parts_s"].items() if value}
        | {f"{key}_gib": value for key, value in plan["parts_gib"].items() if value}
        for plan in plans
    ]


@pytest.mark.parametrize("case", CASES)
def test_they_are_as_pinned(case):
    pinned = json.loads(PINNED.read_text())[case]
    found = leading_plans(case, None)
    assert [each.pop("layout") for each in found] == [each.pop("layout") for each in pinned]
    for plan, expected in zip(found, pinned, strict=True):
        assert plan == pytest.approx(expected, rel=1e-6, abs=1e-6 * expected["step_s"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        cases = {case: leading_plans(case, Path(folder, "empty.sqlite")) for case in CASES}
    rounded = json.loads(json.dumps(cases), parse_float=lambda text: float(f"{float(text):.9g}"))
    blocks = (
        f"{json.dumps(case)}: [\n" + ",\n".join(map(json.dumps, plans)) + "\n]"
        for case, plans in rounded.items()
    )
    PINNED.write_text("{\n" + ",\n".join(blocks) + "\n}\n")
