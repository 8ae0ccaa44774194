"""Damaged files are read or refused, and never give a traceback."""

import json
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import InputError
from harness.costs.importing import Given, read_files
from harness.costs.importing.sanity_checks import too_fast
from harness.runs.table import read_runs
from support import ROOT, command

SAMPLES = ROOT / "tests" / "costs" / "samples"
RUNS = """\
id,source,device,nodes,family,layers,hidden,heads,seq,tokens,dp,pp,sp,stage_layers,step_s,oom
a,lab,h100,2,llama,4,1024,8,2048,2T,8,2,true,3 1,1.25,false
b,lab,a100,,gpt,4,1024,8,,1e9,16,,false,,,true
"""
CONFIG = {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 64, "vocab_size": 256}
CONFIG |= {"num_attention_heads": 4, "intermediate_size": 128, "tie_word_embeddings": False}
WORDS = [
    *[
        "0",
        "-1",
        "3",
        "2.5",
        "1e400",
        "1e-400",
        "nan",
        "-inf",
        "1,024",
        "1.024",
        "true",
        "null",
        "[]",
        "[0]",
        "{}",
        "x",
        "=",
        "#",
        "1979-05-27",
    ],
    *['""', '"x"', '"', "'", ",", ";", "\t", "\n", "\r", "\0", "", "٣", "µ", "\ufeff", "9" * 400],
]


@st.composite
def mutated(draw, text):
    """Words are replaced, lines lost or doubled, or the end cut off; then it is saved somehow."""
    for _ in range(draw(st.integers(1, 3))):
        pattern = draw(st.sampled_from([r'"[^"\n]*"|[\w.]+', r"[\d.]+", r".*\n", r"\W"]))
        if places := [each.span() for each in re.finditer(pattern, text)]:
            start, end = draw(st.sampled_from(places))
            new = draw(st.sampled_from([*WORDS, text[start:end] * 2, text[start:end].upper()]))
            text = text[:start] + new + text[end:]
    data = text.encode(draw(st.sampled_from(["utf-8"] * 6 + ["utf-8-sig", "utf-16"])))
    return data[: draw(st.sampled_from([None] * 9 + [len(data) // 2, -1]))]


def assert_read_or_refused(*words):
    status, _, err = command(*words)
    assert status == 0 or (status == 2 and re.search(r"^error: \w+\.(toml|json)", err, re.M)), err


@pytest.mark.parametrize("name", sorted(path.name for path in SAMPLES.iterdir()))
@settings(max_examples=60)
@given(st.data())
def test_measurements(name, data):
    Path(name).write_bytes(data.draw(mutated((SAMPLES / name).read_text())))
    try:
        entries = read_files([Path(name)], Given(collective="all_reduce"))
    except InputError as error:
        assert str(error).startswith(name)  # noqa: PT017
    else:
        assert all(0 < each.row.time_us < 1e30 for each in entries if each.row.status == "measured")
        too_fast(entries)


@settings(max_examples=100)
@given(mutated(RUNS))
def test_runs_tables(data):
    Path("runs.csv").write_bytes(data)
    try:
        errors = [run.error for run in read_runs("runs.csv") if not run.spec]
    except InputError as error:
        errors = [str(error)]
    assert all(error.startswith("runs.csv") for error in errors)


@settings(max_examples=60)
@given(mutated(json.dumps(CONFIG, indent=1)))
def test_configs(data):
    Path("config.json").write_bytes(data)
    Path("s.toml").write_text('[model]\nhf_config = "config.json"\n')
    assert_read_or_refused("validate", "s.toml")


@settings(max_examples=60)
@given(st.sampled_from(["llama2_7b", "sharded_graph", "sweep"]), st.data())
def test_specs(name, data):
    text = re.sub(r"  +#.*", "", command("init", name).out)
    text = re.sub(r"(?m)^# (?=(tokens|tp|zero|recompute|lora) = )|^#.*\n", "", text)
    Path("s.toml").write_bytes(data.draw(mutated(text)))
    assert_read_or_refused("validate", "s.toml")
