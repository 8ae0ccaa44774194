"""A step's communication, split by the parallelism that needs it."""

from pathlib import Path

import pytest

import harness
from harness.report.tables import time_parts
from support import ROOT, command, op, small_llama, tensor, write_spec

MESH = {"device": "h100-sxm-80gb", "devices_per_node": 4, "nodes": 2}
PINS = {"tp": 1, "pp": 1, "cp": 1, "ep": 1, "zero": 1, "micro_batch": 1, "recompute": "none"}
MOE = {"family": "moe", "experts": 8}


def spec(pins, model=None, **train):
    model = {"hidden": 1024, "ffn": 4096} | (model or {})
    train = {"kernels": "eager", "seq": 2048} | train
    return write_spec(**small_llama(model, train, mesh=MESH, plan=PINS | pins))


def winner(path, *overrides):
    return harness.plan_layouts(harness.load_spec(path, overrides), top=1).plans[0]


def communicating(plan):
    """The parallelisms that take time, once it is checked that the parts add up."""
    total_s = plan.parts_s["collectives in ops"]
    assert sum(plan.communication_s.values()) == pytest.approx(total_s, rel=1e-9)
    assert sum(time_parts(plan).values()) == pytest.approx(plan.step_s, rel=1e-9)
    return {name for name, time_s in plan.communication_s.items() if time_s}


@pytest.mark.parametrize("overlap", ["none", "all"])
@pytest.mark.parametrize(
    ("model", "pins", "expected"),
    [
        (None, {}, set()),
        (None, {"tp": 2}, {"tp"}),
        (None, {"cp": 2}, {"cp"}),
        (None, {"tp": 2, "cp": 2, "pp": 2, "vpp": 2, "recompute": "full"}, {"tp", "cp"}),
        (MOE, {"ep": 4}, {"ep"}),
        (MOE, {"tp": 2}, {"tp"}),
        (MOE, {"tp": 2, "cp": 2, "ep": 8, "sp": True}, {"tp", "cp", "ep"}),
    ],
)
def test_each_parallelism_has_its_own_part(model, pins, expected, overlap):
    plan = winner(spec(pins, model, overlap=overlap))
    assert list(plan.communication_s) == ["tp", "cp", "ep"]
    assert communicating(plan) == expected


def test_a_slower_network_lengthens_only_what_crosses_nodes():
    path = spec({"tp": 2, "ep": 8, "sp": True}, MOE, overlap="none")
    slow, fast = (winner(path, f"mesh.inter_node_gbps={n}").communication_s for n in (50, 800))
    assert slow["ep"] > 2 * fast["ep"]
    assert slow["tp"] == pytest.approx(fast["tp"])


def test_a_users_axis_is_other_whatever_its_name():
    inputs = {"x": tensor(64, 4096, shard={"tp": 1})}
    model = {"inputs": inputs, "ops": [op("y", "F.softmax", "x", dim=1)]}
    plan = winner(write_spec(model=model, mesh={"device": "h100", "axes": {"tp": 4}}))
    assert communicating(plan) == {"other"}


def test_a_synchronised_batch_norm_is_other():
    plan = winner(ROOT / "specs" / "resnet50.toml", "plan.per_op=false", "train.kernels=eager")
    assert communicating(plan) == {"other"}


def test_people_read_the_split_and_scripts_keep_their_keys():
    path = spec({"tp": 2, "cp": 2, "ep": 8, "sp": True}, MOE)
    data = command("plan", path, "--json", "--top", 1, "--why", "tp=1,cp=1,sp=false").json
    [plan], [asked] = data["plans"], data["why"]
    assert sum(plan["communication_s"].values()) == pytest.approx(
        plan["parts_s"]["collectives_in_ops"]
    )
    assert {"collectives_in_ops", "data_parallel_traffic"} <= asked["differences_s"].keys()

    text = Path(data["report"]).read_text()
    assert all(f"| {name} communication " in text for name in ("TP", "CP", "EP", "DP"))
    assert "TP communication −" in text
    assert "collectives in ops" not in text
    assert "traffic" not in text
