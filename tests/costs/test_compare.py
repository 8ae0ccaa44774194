import json
from pathlib import Path

import pytest

from harness.costs.importing.op_rows import gemm_row
from harness.costs.table import CostTable, Entry
from support import command

SAMPLES = Path(__file__).with_name("samples")


def timed(time_us, **fields):
    return {"status": "measured", "time_us": time_us, "spread": 0.001, "samples": 25} | fields


def store(tag, *rows, torch="2.13.0+cpu", impl="eager", device="dev"):
    made = [
        gemm_row((1, m, 8, 8), "bf16", "forward", impl, **f) for m, f in enumerate(rows, 1) if f
    ]
    CostTable().merge(Entry(device, {"torch": torch}, row, tag) for row in made)


def compared(*words):
    status, out, err = command("costs", "compare", *words, "--json")
    assert status in (0, 1), err
    return status, [row["verdict"] for row in json.loads(out)["rows"]]


@pytest.mark.parametrize(
    ("base", "new", "verdict", "status"),
    [
        (timed(100.0), timed(105.0), "same", 0),
        (timed(100.0), timed(106.0), "slower", 1),
        (timed(100.0), timed(90.0), "faster", 0),
        (timed(100.0), timed(110.0, spread=0.2), "noisy", 0),
        (timed(100.0, spread=0.2), timed(130.0), "slower", 1),
        (timed(100.0), timed(110.0, samples=1), "noisy", 0),
        (timed(100.0), timed(110.0, flags="noisy"), "noisy", 0),
        (timed(100.0), timed(120.0, flags="throttled"), "noisy", 0),
        (timed(100.0), timed(200.0, flags="noisy throttled"), "slower", 1),
        (timed(100.0), None, "missing", 1),
        (timed(100.0), {"status": "skipped"}, "missing", 1),
        (timed(100.0), timed(100.0, status="fitted"), "missing", 1),
        (timed(100.0), {"status": "failed"}, "failing", 1),
        (timed(100.0, status="fitted"), {"status": "failed"}, "failing", 1),
        (timed(100.0, status="fitted"), timed(900.0), "unmeasured", 0),
        ({"status": "failed"}, {"status": "failed"}, "unmeasured", 0),
        ({"status": "failed"}, timed(100.0), "fixed", 0),
        (None, timed(100.0), "added", 0),
    ],
)
def test_the_gate(base, new, verdict, status):
    store("base", timed(1.0), base)
    store("new", timed(1.0), new, torch="2.14.0")
    found, verdicts = compared("base", "new", "--threshold", "5%")
    assert (found, sorted(verdicts)) == (status, sorted(["same", verdict]))
    assert f"1 {verdict}" in command("costs", "compare", "base", "new").out or verdict == "same"


def test_selectors():
    store("", timed(100.0), torch="2.1.0")
    store("", timed(120.0), torch="2.13.0+cpu")
    store("", timed(50.0), impl="triton", device="h100-sxm-80gb")
    assert compared("torch=2.1", "torch=2.13,device=dev") == (1, ["slower"])
    assert compared("torch=2.1", "torch=2.13,impl=eager", "--threshold", "0.25") == (0, ["same"])
    assert compared("dev", "H100") == (0, ["faster"])
    assert compared("impl=triton", "impl=eager") == (1, ["slower"])


def test_an_older_set_of_a_tag_does_not_hide_a_missing_op():
    store("base", timed(1.0), timed(1.0))
    store("nightly", timed(1.0), timed(1.0))
    store("nightly", timed(1.0), torch="2.14.0")
    assert compared("base", "nightly") == (1, ["missing", "same"])


def test_another_implementation_does_not_stand_in_for_a_lost_one():
    for tag, impl in [("a", "eager"), ("a", "triton"), ("b", "eager"), ("b", "compile")]:
        store(tag, timed(1.0), impl=impl)
    assert compared("a", "b") == (1, ["missing", "same", "added"])


def test_files_and_back_ends():
    path = SAMPLES / "attention.csv"
    assert compared(f"{path}:impl=fa2", f"{path}:impl=fa3") == (0, ["faster", "added", "added"])
    Path("slow.json").write_text((SAMPLES / "benchmark.json").read_text().replace("25,", "30,"))
    assert compared(SAMPLES / "benchmark.json", "slow.json") == (1, ["slower"])
    assert not CostTable().path.exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["base", "bsae"], "Did you mean 'base'"),
        (["base", "tag=june"], "known tags are 'base'"),
        (["base", "torch=3"], "'2.13.0+cpu'"),
        (["base", "troch=2"], "Did you mean 'torch'"),
        (["base", "base", "--threshold", "5"], "such as 5%"),
        (["base", "base", "--threshold", "nan%"], "such as 5%"),
        (["base", SAMPLES / "gemm.csv"], "NEW has two times"),
    ],
)
def test_what_cannot_be_compared(words, message):
    store("base", timed(1.0))
    status, _, err = command("costs", "compare", *words)
    assert (status, message in err) == (2, True)
