import re
from pathlib import Path

import pytest

from support import command

SAMPLES = Path(__file__).with_name("samples")
GEMM = (SAMPLES / "gemm.csv").read_text()
FORMS = [
    "gemm",
    "attention",
    "pointwise",
    "collectives",
    "gemm_fp8",
    "experts",
    "latent",
    "dispatch",
]


def predicted(text, *words):
    Path("asked.csv").write_text(text)
    return command("costs", "predict", "asked.csv", "--json", *words).json


def first_time(text, *words):
    return predicted(text, *words)["rows"][0]["time_us"]


@pytest.mark.parametrize("name", FORMS)
def test_the_files_times_are_scored_and_never_used(name):
    text = (SAMPLES / f"{name}.csv").read_text()
    timed, blind = predicted(text), predicted(re.sub(r",[^,]*\n", "\n", text))
    assert blind == {"rows": timed["rows"]}
    times = [float(line.rpartition(",")[2]) for line in text.splitlines()[1:]]
    errors = [abs(row["time_us"] / t - 1) for row, t in zip(timed["rows"], times, strict=True)]
    assert timed["score"]["mean_error"] == pytest.approx(sum(errors) / len(errors))
    assert "Error over" in command("costs", "predict", SAMPLES / f"{name}.csv").out


def test_rows_keep_their_order_and_their_repeats():
    command("costs", "import", SAMPLES / "gemm.csv")
    rows = predicted(GEMM + GEMM.splitlines()[1])["rows"]
    assert [row["time_us"] for row in rows] == [61.25, 1130.5, 12.125, 158, 61.25]
    assert {row["provenance"] for row in rows} == {"measured"}


def test_a_rows_own_source_comes_first_then_the_newest_or_the_tag():
    command("costs", "import", SAMPLES / "gemm.csv", "--tag", "old")
    Path("other.csv").write_text(GEMM.replace("lab", "other").replace("61.25", "99"))
    command("costs", "import", "other.csv")
    assert first_time(GEMM) == 61.25
    assert first_time(GEMM.replace("lab", "third")) == 99
    assert first_time(GEMM.replace("lab", "other"), "--use", "old") == 61.25
    assert "known tags are 'old'" in command("costs", "predict", "asked.csv", "--use", "new").err


def test_both_passes_are_the_sum_of_each():
    command("costs", "import", SAMPLES / "pointwise.csv")
    assert predicted((SAMPLES / "pointwise.csv").read_text())["rows"][3]["time_us"] == 510


def test_no_profile_uses_the_datasheet():
    assert {row["provenance"] for row in predicted(GEMM, "--no-profile")["rows"]} == {"datasheet"}


def test_an_unknown_device_has_an_error_for_its_estimate():
    rows = predicted(GEMM.replace("a100-sxm-80gb", "a100-smx-80gb"))["rows"]
    assert ["error" in row for row in rows] == [False, False, False, True]
    Path("asked.csv").write_text("dtype,m,n,k\nbf16,8,8,8\n")
    assert command("costs", "predict", "asked.csv", "--device", "abacus").status == 2
