"""A layout's settings, in the table of plans and in the JSON."""

from dataclasses import dataclass, fields, replace

import pytest

import harness
from harness.layout.layout import FOLDED_DEGREES, Layout
from harness.report.data import plan_data
from harness.report.tables import label, plans_table, settings, varying
from harness.spec.knobs import KNOBS
from support import small_llama, spec_of

MESH = {"device": "h100-sxm-80gb", "devices_per_node": 8}
PINS = {"tp": 1, "pp": 1, "cp": 1, "zero": 1, "micro_batch": 1, "recompute": "none"}


def planned(**pins):
    tables = small_llama({"layers": 12}, {"kernels": "eager"}, mesh=MESH, plan=PINS | pins)
    return harness.plan_layouts(spec_of(**tables), top=1).plans[0]


@pytest.mark.parametrize(
    ("pins", "header", "cell", "phrase"),
    [
        ({}, "ZeRO", "1", "ZeRO-1"),
        ({"zero": 3, "zero_group": 4}, "ZeRO", "3, in groups of 4", "ZeRO-3 in groups of 4"),
        ({"recompute": "full"}, "recompute", "full", "recompute full"),
        (
            {"recompute": "full", "recompute_layers": 5, "pp": 2, "stage_layers": [6, 6]},
            "recompute",
            "5 of 6 layers checkpointed",
            "5 of 6 layers checkpointed",
        ),
        (
            {"recompute": "selective", "recompute_layers": 5},
            "recompute",
            "selective on 5 of 12 layers",
            "recompute selective on 5 of 12 layers",
        ),
        ({"pp": 2, "vpp": 3}, "schedule", "interleaved, vpp 3", "schedule interleaved, vpp 3"),
        ({"tp": 2, "sp": True}, "sp", "yes", "sp yes"),
        ({}, "micro-batch", "1", "micro-batch 1"),
    ],
)
def test_how_a_setting_reads(pins, header, cell, phrase):
    assert settings(planned(**pins))[header] == (cell, phrase)


def test_a_setting_that_does_not_apply_is_no_difference():
    assert varying([planned(), planned(pp=2, schedule="gpipe")]) == ["dp", "pp"]


@dataclass(frozen=True)
class LargerLayout(Layout):
    xp: int | None = None
    fetch_ahead: bool = False


def test_a_new_knob_appears_in_the_table_and_the_json(monkeypatch):
    plan = planned()
    for knob in fields(LargerLayout)[-2:]:
        monkeypatch.setitem(KNOBS, knob.name, knob)
    monkeypatch.setattr("harness.report.data.FOLDED_DEGREES", [*FOLDED_DEGREES, "xp"])
    default = replace(plan, layout=LargerLayout())
    changed = replace(plan, layout=LargerLayout(xp=2, fetch_ahead=True))

    assert KNOBS.keys() <= plan_data(default).keys()
    assert [plan_data(plan)["xp"] for plan in (default, changed)] == [None, 2]
    headers, rows = plans_table([default, changed])
    assert headers[:4] == ("#", "xp", "fetch-ahead", "step")
    assert [row[:3] for row in rows] == [[1, "", "no"], [2, "2", "yes"]]
    assert label(default, ["xp"]) == "default xp"
