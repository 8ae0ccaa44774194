"""Faults that were planted in a trace are found, with what they cost."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gloo_traces
import harness
from made_traces import FAULTS, Job, write_traces
from support import command


@pytest.mark.parametrize("given_ranks", [4, 2, 1])
@pytest.mark.parametrize("fault", FAULTS)
def test_the_only_finding_is_the_planted_one(fault, given_ranks):
    planted, cause = FAULTS[fault]
    _, healthy_s = write_traces(Job())
    paths, step_s = write_traces(Job(**planted))
    if "loading_ranks" in planted and given_ranks < 4:  # that rank's trace is not among them
        cause = "waiting for other ranks"
    found = harness.diagnose_run(paths[:given_ranks])
    assert [finding.cause for finding in found.findings] == [cause]
    assert found.findings[0].seconds == pytest.approx(step_s - healthy_s, rel=0.15)
    assert found.observed.step_s == pytest.approx(step_s, rel=0.02)


@settings(max_examples=12)
@given(st.integers(1, 8), st.integers(6, 14), st.integers(1, 4), st.integers(0, 99))
def test_a_healthy_run_has_no_finding(ranks, layers, steps, seed):
    paths, _ = write_traces(Job(ranks, layers, steps, seed=seed))
    assert harness.diagnose_run(paths).findings == ()


def test_a_slow_rank_is_named_though_the_others_sit_out_long_transfers():
    job = {"link_gb_per_s": 60, "layers": 24}
    _, healthy_s = write_traces(Job(**job))
    paths, step_s = write_traces(Job(**job, slow_rank=3, rank_slowdown=1.6))
    [finding] = harness.diagnose_run(paths).findings
    assert "The slow rank is rank 3" in finding.evidence
    assert finding.seconds == pytest.approx(step_s - healthy_s, rel=0.05)


def test_findings_come_costliest_first_with_their_evidence():
    paths, _ = write_traces(Job(loader_us=10_000, matmul_slowdown=3, logging_us=20_000))
    slow, idle, loader = command("diagnose", *paths, "--json").json["findings"]
    assert "aten::mm of [16384, 4096], [4096, 8192]" in slow["evidence"]
    assert "the host is in log metrics" in idle["evidence"]
    assert "num_workers" in loader["remedy"]
    assert Path("reports/rank0-diagnosis.steps.png").read_bytes().startswith(b"\x89PNG")


def test_a_traces_own_text_stays_text():
    [path], _ = write_traces(Job(ranks=1, logging_us=30_000))
    name = json.dumps("<img src=x> [a](b) \x1b[2J")
    path.write_text(path.read_text().replace('"log metrics"', name))
    out = command("diagnose", path).out
    report = Path("reports/rank0-diagnosis.md").read_text(encoding="utf-8")
    assert "<img src=x>" in out
    assert "\x1b" not in out + report
    assert "<img" not in report
    assert "[a](b)" not in report


@pytest.mark.skipif(sys.platform != "linux", reason="it forks its ranks")
def test_faults_in_a_real_gloo_run():
    """benchmarks/planted_faults.py holds their seconds, and the healthy run, on idle cores."""
    subprocess.run([sys.executable, gloo_traces.__file__, ".", "0.3", "64"], check=True)
    for case in ("loader", "rank"):
        first = harness.diagnose_run(sorted(Path().glob(f"{case}-*.json"))).findings[0]
        assert first.cause == gloo_traces.CASES[case]
    assert "The slow rank is rank 1" in first.evidence
    assert harness.diagnose_run("rank-0.json").findings[0].cause == first.cause
