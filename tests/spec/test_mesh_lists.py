"""Lists in [mesh], prices by device, and train.deadline, as they are read."""

from pathlib import Path

import pytest

import harness
from harness.runs.table import read_runs
from support import command, small_llama, spec_of, write_spec

MODEL = '[model]\nfamily = "llama"\nlayers = 2\nhidden = 64\nheads = 4\n'
LISTS = {"device": ["h100", "A100"], "nodes": [1, 2, 2.0], "devices_per_node": 4}


@pytest.mark.parametrize(
    ("mesh", "names"),
    [
        (LISTS, ["h100-1x4", "h100-2x4", "A100-1x4", "A100-2x4"]),
        ({"device": "h100", "nodes": [1, 4]}, ["1x8", "4x8"]),
        ({"device": ["l4", "t4"], "name": "aws"}, ["aws-l4-1x1", "aws-t4-1x1"]),
        ([{"name": "ours"}, {"devices_per_node": [1, 2]}], ["ours", "1x1", "1x2"]),
        ({"device": ["h100"], "nodes": [2]}, [None]),
    ],
)
def test_lists_give_every_combination(mesh, names):
    assert [mesh.name for mesh in spec_of(**small_llama(mesh=mesh)).meshes] == names


def test_a_price_goes_by_any_name_of_its_device():
    prices = {"NVIDIA H100 80GB HBM3": 3, "h200": 4, "Mine": 1}
    mesh = {"device": ["h100", "h20", "mine"], "usd_per_device_hour": prices}
    path = write_spec(**small_llama(mesh=mesh, devices={"mine": {"like": "l4"}}))

    def priced(*overrides):
        return [mesh.usd_per_device_hour for mesh in harness.load_spec(path, overrides).meshes]

    assert priced() == [3, None, 1]
    assert priced("mesh.device=[h200, h100]") == [4, 3]
    assert priced("mesh.device=h200", "mesh.nodes=[1,2]") == [4, 4]
    assert priced("mesh.usd_per_device_hour.h20=2") == [3, 2, 1]
    assert "Use --set mesh.device=h200" in command("plan", path, "--device", "h200").err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[mesh]\ndevice = [\n"h100",\n"h1000"]', ":9: mesh.device[1]: no device 'h1000'"),
        ("[mesh]\nnodes = [1,\n0]", ":8: mesh.nodes[1]: 0 is out of range"),
        ("[mesh]\nnodes = [1, [2]]", ":7: mesh.nodes[1]: expected a whole number"),
        ("[mesh]\nnodes = []", ":7: mesh.nodes: it is empty"),
        ("[mesh]\nnodes = [1, 1000000]", ":7: mesh.nodes[1]: 8,000,000 devices are over"),
        (f"[mesh]\nnodes = {list(range(1, 1002))}", ":6: mesh: it gives 1,001 meshes"),
        ("[mesh]\nusd_per_device_hour = [1, 2]", ":7: mesh.usd_per_device_hour: prices cannot"),
        ("[mesh.usd_per_device_hour]\nh1000 = 1", ":7: mesh.usd_per_device_hour.h1000: no device"),
        ("[mesh.usd_per_device_hour]\nh100 = 1\nH100 = 2", ":8: mesh.usd_per_device_hour.H100: "),
        ("[mesh.usd_per_device_hour]\nlocal = -1", ":7: mesh.usd_per_device_hour.local: -1 is"),
        ("[mesh.usd_per_device_hour]\nb200 = 'x'", ":7: mesh.usd_per_device_hour.b200: expected"),
        ("[[mesh]]\nnodes = [1, 2]\n[[mesh]]\nnodes = [2, 3]", ":8: mesh[1]: two meshes would"),
        ('[train]\ndeadline = "24h"', ":7: train.deadline: a deadline needs the tokens"),
        ("[train]\ntokens = 1e9\ndeadline = 24", ":8: train.deadline: cannot read 24."),
        ('[train]\ntokens = 1e9\ndeadline = "1 month"', ":8: train.deadline: cannot read"),
        ('[train]\ntokens = 1e9\ndeadline = "0h"', ":8: train.deadline: cannot read"),
    ],
    ids=lambda value: value[:40],
)
def test_an_error_names_its_line_once(text, message):
    Path("s.toml").write_text(MODEL + text)
    status, _, err = command("validate", "s.toml")
    assert (status, err.count(f"s.toml{message}"), err.count("s.toml")) == (2, 1, 1), err


@pytest.mark.parametrize(
    ("deadline", "days"),
    [("24h", 1), ("10d", 10), ("1.5 Days", 1.5), ("1d 12h", 1.5), ("90min", 1 / 16), ("2w", 14)],
)
def test_deadlines(deadline, days):
    spec = spec_of(**small_llama(train={"tokens": 1e9, "deadline": deadline}))
    assert spec.train.deadline_days == days


def test_a_resolved_spec_has_the_same_meshes():
    path = write_spec(**small_llama(mesh=LISTS | {"usd_per_device_hour": {"a100": 2}}))
    Path("again.toml").write_text(command("validate", path, "--resolved").out)
    first, again = (
        [(m.name, m.devices, m.usd_per_device_hour) for m in harness.load_spec(file).meshes]
        for file in (path, "again.toml")
    )
    assert first == again


def test_the_schema_has_the_lists_and_the_prices():
    keys = command("schema").json["$defs"]["MeshSpec"]["properties"]
    types = {key: [form["type"] for form in keys[key].get("anyOf", ())] for key in keys}
    assert (types["device"], types["nodes"]) == (["string", "array"], ["integer", "array"])
    assert types["usd_per_device_hour"] == ["number", "object"]


def test_a_run_has_a_deadline_and_one_mesh():
    write_spec(**small_llama(mesh={"device": ["h100", "a100"], "usd_per_device_hour": {"a100": 2}}))
    Path("runs.csv").write_text("spec,device,tokens,deadline\nspec.toml,a100,1B,2d\nspec.toml,,,\n")
    one, several = read_runs("runs.csv")
    assert (one.spec.train.deadline_days, one.spec.mesh.usd_per_device_hour) == (2, 2)
    assert "a run has one mesh" in several.error
