import os
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from harness import InputError
from harness.costs.table import CostTable
from harness.measure.record import CostKey, Measurement, Shape
from support import LLAMA_7B, command

ROW = Measurement(
    CostKey("'); DROP TABLE sets; --", "forward", "eager"),
    *(
        "F.relu",
        "F.relu(fp32[4])",
        "elementwise",
        "fp32",
        Shape("pointwise", "relu", (1, 4)),
        0.0,
        32.0,
        "measured",
    ),
    *(5.0, 0.01, 10, 2.0),
)


def test_a_measurement_is_there_at_once_for_another_reader():
    table = CostTable("new/folder/t.sqlite")
    table.add(table.open_set("dev", {"torch": "1"}), ROW)
    [found] = (other := CostTable("new/folder/t.sqlite")).sets()
    assert (found.device, found.software) == ("dev", {"torch": "1"})
    assert other.measurements(found.id) == {ROW.key: ROW}
    with closing(sqlite3.connect(table.path)) as database:
        assert database.execute("PRAGMA journal_mode").fetchone() == ("delete",)


def test_versions_and_devices_are_kept_apart_newest_first():
    table = CostTable()
    for device, version, time_us in [("a", "1", 1.0), ("a", "2", 2.0), ("b", "2", 3.0)]:
        table.add(table.open_set(device, {"torch": version}), replace(ROW, time_us=time_us))
    table.open_set("a", {"torch": "3"})  # empty, so it hides nothing
    assert [table.measurements(each.id)[ROW.key].time_us for each in table.sets("a")] == [2, 1]


@pytest.mark.parametrize(
    ("old", "new", "kept"),
    [
        ("measured", "measured", "new"),
        ("measured", "fitted", "old"),
        ("measured", "skipped", "old"),
        ("measured", "failed", "new"),
        ("fitted", "measured", "new"),
        ("fitted", "fitted", "new"),
        ("fitted", "skipped", "old"),
        ("failed", "fitted", "new"),
    ],
)
def test_a_row_is_not_replaced_by_one_that_says_less(old, new, kept):
    table = CostTable()
    set_id = table.open_set("dev", {})
    for status, note in [(old, "old"), (new, "new")]:
        time_us = 5.0 if status in ("measured", "fitted") else None
        table.add(set_id, replace(ROW, status=status, note=note, time_us=time_us))
    assert table.measurements(set_id)[ROW.key].note == kept


def test_several_writers_lose_nothing():
    def write(writer):
        table = CostTable()
        set_id = table.open_set("dev", {})
        for index in range(10):
            table.add(set_id, replace(ROW, key=CostKey(f"{writer}.{index}", "forward", "eager")))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(4)))
    assert len(CostTable().measurements(1)) == 40


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (None, "not a database"),
        ("CREATE TABLE mine (x)", "another program's database"),
        (
            "CREATE TABLE t (x); PRAGMA application_id = 1752329843; PRAGMA user_version = 99",
            "format 99",
        ),
    ],
)
def test_a_file_that_is_no_table_is_refused_and_left_alone(script, words):
    path = Path("t.sqlite")
    if script:
        with closing(sqlite3.connect(path)) as database:
            database.executescript(script)
    else:
        path.write_text("my notes\n" * 100)
    before = path.read_bytes()
    status, _, err = command("plan", LLAMA_7B, "--costs", path)
    assert (status, words in err) == (2, True)
    with pytest.raises(InputError, match=words):
        CostTable(path).open_set("dev", {})
    assert path.read_bytes() == before


def test_reading_creates_nothing_and_imports_no_torch():
    script = "import sys, atexit; from harness.cli import main; "
    script += "atexit.register(lambda: print('torch' in sys.modules)); main()"
    for words in (["costs", "list"], ["--help"]):
        done = subprocess.run(
            [sys.executable, "-c", script, *words], capture_output=True, text=True
        )
        assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "False")
    assert not os.listdir()


def test_format_1_opens_whole():
    """`format_1.sql` is a dump of a real table. It never changes."""
    with closing(sqlite3.connect("old.sqlite")) as database:
        database.executescript(Path(__file__).with_name("format_1.sql").read_text())
        stored = database.execute("SELECT call, direction, time_us FROM measurements").fetchall()
    sets = command("costs", "list", "--json", "--costs", "old.sqlite").json["sets"]
    assert stored
    assert [
        (row["call"], row["pass"], row["time_us"]) for each in sets[::-1] for row in each["rows"]
    ] == stored
