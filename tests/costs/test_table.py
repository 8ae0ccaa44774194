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
from harness.costs.rows import collective_row
from harness.costs.table import CostTable, Entry
from harness.measure.record import CostKey, Measurement, Shape
from support import LLAMA_7B, command

SAMPLES = Path(__file__).with_name("samples")
H100 = "h100-sxm-80gb"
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


@pytest.mark.parametrize(("stored", "asked"), [("tesla-t4", "t4"), ("nvidia-h20", "h20")])
def test_rows_of_a_card_that_was_not_yet_shipped_are_still_found(stored, asked):
    table = CostTable()
    table.add(table.open_set(stored, {}), ROW)
    assert list(table.known(asked)[1].values()) == [ROW]
    assert table.sets("h100") == []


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


def test_a_plan_takes_each_kind_from_the_newest_set_that_has_it():
    table, matmul = CostTable(), replace(ROW, shape=Shape("gemm", "matmul", (1, 2, 3, 4)))
    matmul = replace(matmul, key=CostKey("matmul", "forward", "eager"))
    skipped = replace(matmul, status="skipped", time_us=None)
    for tag, rows in [("a", [ROW, matmul]), ("b", [replace(ROW, time_us=9.0)]), ("c", [skipped])]:
        for row in rows:
            table.add(table.open_set("dev", {}, tag), row)
    sets, rows = table.known("dev")
    assert [each.tag for each in sets] == ["b", "a"]
    assert {key: row.time_us for key, row in rows.items()} == {ROW.key: 9, matmul.key: 5}
    assert table.known("dev", "a")[1][ROW.key] == ROW
    assert table.known("other") == ([], {})
    with pytest.raises(InputError, match="known tags are 'a', 'b', 'c'"):
        table.known("dev", "d")


def test_of_sets_imported_together_the_fullest_is_used():
    table = CostTable()
    table.merge(
        Entry("dev", {"source": source}, collective_row("all_reduce", 2, 2, size, time_us=1.0))
        for source, count in [("a", 1), ("b", 3), ("c", 2)]
        for size in range(count)
    )
    assert [each.software for each in table.known("dev")[0]] == [{"source": "b"}]


@pytest.mark.parametrize(
    ("stored", "asked", "ranks"),
    [(None, None, {8, 16}), ("ib", "ib", {8, 16}), ("ib", None, {8}), (None, "ib", {8})],
)
def test_collectives_across_nodes_need_their_fabric(stored, asked, ranks):
    command("costs", "import", SAMPLES / "collectives.csv", *(["--fabric", stored] * bool(stored)))
    rows = CostTable().known(H100, fabric=asked)[1]
    assert {row.shape.sizes[0] for row in rows.values()} == ranks


def test_a_time_of_both_passes_gives_a_plan_the_backward_one():
    command("costs", "import", SAMPLES / "pointwise.csv")
    rows = CostTable().known(H100)[1].values()
    found = {row.key.direction: (row.time_us, row.status) for row in rows if row.op == "swiglu"}
    assert found == {"forward": (190, "measured"), "backward": (320, "fitted")}


def test_a_reader_sees_what_another_has_since_written():
    reader, writer = CostTable(), CostTable()
    set_id = writer.open_set("dev", {})
    for time_us in (1.0, 2.0):
        writer.add(set_id, replace(ROW, time_us=time_us))
        assert reader.known("dev")[1][ROW.key].time_us == time_us
        assert reader.measurements(set_id).pop(ROW.key).time_us == time_us
        assert reader.measurements(set_id)


def test_a_merge_that_fails_midway_adds_nothing():
    table = CostTable()
    with pytest.raises(InputError):
        table.merge([Entry("a", {}, ROW), Entry("b", {}, replace(ROW, time_us=-1.0))])
    assert not table.sets()


def test_list_gives_a_line_a_set_and_rows_on_request():
    command("costs", "import", SAMPLES / "gemm.csv", SAMPLES / "attention.csv")
    lines = command("costs", "list").out.splitlines()
    assert (len(lines), lines[-1].endswith("4 attention, 3 gemm")) == (4, True)
    assert command("costs", "list", "--rows", "--device", "A100").out.count("matmul(") == 1


@pytest.mark.parametrize("locked", ["folder/t.sqlite", "folder"])
def test_a_read_only_table_is_read_and_not_written(locked):
    path = Path("folder/t.sqlite")
    command("costs", "import", SAMPLES / "gemm.csv", "--costs", path)
    before = path.read_bytes()
    Path(locked).chmod(0o555)
    status, _, err = command("costs", "import", SAMPLES / "attention.csv", "--costs", path)
    assert (status, "read-only" in err) == (2, True)
    assert command("costs", "export", "copy.csv", "--costs", path, "--json").json["rows"] == 4
    assert path.read_bytes() == before


@pytest.mark.parametrize("damage", ["cut", "page", "byte"])
def test_a_corrupt_table_is_refused_and_left_alone(damage):
    command("costs", "import", SAMPLES / "gemm.csv")
    whole = (path := CostTable().path).read_bytes()
    broken = {"cut": whole[:-5000], "page": whole[:-4096] + b"?" * 4096, "byte": b"?"}[damage]
    path.write_bytes(broken)
    for words in (["import", SAMPLES / "nccl.log"], ["import", path, "--costs", "b"], ["list"]):
        status, _, err = command("costs", *words)
        assert (status, err.startswith("error: ")) == (2, True)
    assert path.read_bytes() == broken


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
    gemm = SAMPLES / "gemm.csv"
    asked = (["list"], ["predict", gemm], ["compare", gemm, gemm])
    for words in (*(["costs", *each] for each in asked), ["--help"]):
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
