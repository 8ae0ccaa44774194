import csv
import os
from dataclasses import replace
from pathlib import Path

import pytest

from harness.costs.rows import collective_row
from harness.costs.table import CostTable
from support import command

SAMPLES = Path(__file__).with_name("samples")
TEXTS = [
    "=cmd|x",
    "+1",
    "-1",
    "@a",
    "'a",
    " a",
    "a ",
    "\ta",
    'a,"b"\r\nc\rd',
    "#",
    "µ",
    "a" * 200_000,
]


@pytest.fixture
def table():
    command("costs", "import", *SAMPLES.iterdir(), "--collective", "all_gather")
    table = CostTable()
    set_id = table.open_set("=Dev", {"torch": "2.13"}, "@tag")
    for at, text in enumerate(TEXTS):
        row = collective_row("all_reduce", 2, 2, at + 1, note=text, recipe=text, status="failed")
        table.add(set_id, replace(row, call=text))
    more = {"launch_us": 1e-7, "peak_bytes": 2**53 + 1, "clock_mhz": 1410, "flags": "noisy"}
    table.add(set_id, collective_row("all_gather", 2, 2, 8, time_us=1 / 3, spread=0.1, **more))
    return table


@pytest.mark.parametrize("name", ["copy.sqlite", "new/copy.CSV"])
def test_an_export_round_trips_whole(table, name):
    assert command("costs", "export", name, "--json").json["rows"] == len(table.entries())
    assert command("costs", "import", name, "--costs", "other.sqlite").status == 0
    assert CostTable("other.sqlite").entries() == table.entries()
    before = table.path.read_bytes()
    assert command("costs", "import", name).status == 0
    assert table.path.read_bytes() == before
    assert not list(Path().glob("**/.harness*"))


def test_no_cell_is_a_formula(table):
    command("costs", "export", "copy.csv")
    with open("copy.csv", encoding="utf-8", newline="") as file:
        csv.field_size_limit(2**24)
        starts = {cell[:1] for row in csv.reader(file) for cell in row}
    assert not starts & set("=+-@\t\r")


def test_filters(table):
    for option, value, device in [("--tag", "@tag", "=Dev"), ("--device", "H200", "h200-sxm")]:
        command("costs", "export", "part.sqlite", option, value)
        assert [each.device for each in CostTable("part.sqlite").sets()] == [device]
    assert "'@tag'" in command("costs", "export", "none.csv", "--tag", "other").err
    assert command("costs", "export", "none.csv", "--device", "b200").status == 2
    assert not Path("none.csv").exists()


def test_it_never_writes_over_the_table(table):
    os.symlink(table.path, "link.csv")
    os.link(table.path, "twin.csv")
    before = table.path.read_bytes()
    for name in ("costs.sqlite", "link.csv", "twin.csv", "costs.sqlite-journal"):
        assert "the table itself" in command("costs", "export", name).err
    assert table.path.read_bytes() == before


def test_a_failed_export_leaves_the_old_file(table, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    command("costs", "export", "copy.csv")
    Path("copy.csv").write_text(old := Path("copy.csv").read_text() + "old")
    monkeypatch.setattr(os, "fsync", full)
    assert "No space left" in command("costs", "export", "copy.csv").err
    assert Path("copy.csv").read_text() == old


def test_an_old_snapshot_does_not_undo_a_newer_measurement():
    table = CostTable()
    set_id = table.open_set("dev", {})
    for time_us, name in [(1.0, "old.csv"), (2.0, "new.sqlite")]:
        table.add(set_id, collective_row("all_reduce", 2, 2, 8, time_us=time_us))
        command("costs", "export", name)
    command("costs", "import", "old.csv")
    command("costs", "import", "new.sqlite", "old.csv", "--costs", "both.sqlite")
    for each in (table, CostTable("both.sqlite")):
        assert [entry.row.time_us for entry in each.entries()] == [2.0]
