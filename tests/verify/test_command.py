"""`harness verify` as its users start it, and as it ends."""

import gc
import json
import os
import signal
import subprocess
import sys
import weakref
from pathlib import Path

import psutil
import pytest
import torch

from harness.errors import HarnessError
from harness.measure.child import pickled
from harness.measure.machine import this_machine
from harness.ops.call import TensorType
from harness.report.verify_view import job_key
from harness.runs.table import read_runs
from harness.verify.buckets import Bucket, ZeroGroups
from harness.verify.ranks import LocalRanks
from support import LLAMA_7B, command, small_llama, spec_of, write_spec

PLAN = {"dp": 2, "zero": 3, "micro_batch": 2, "recompute": "none"}
KEYS = {"dp", "zero", "step_s", "peak_gib", "measured_step_s", "measured_peak_gib", "loss_error"}


def spec(**tables):
    return write_spec(**small_llama({"layers": 1}, {"seq": 16}, plan=PLAN, **tables))


def test_two_local_ranks_and_their_rows(quick, monkeypatch):
    monkeypatch.setattr("harness.api.verifying.cores", lambda: [0])  # one worker, in process
    Path("runs.csv").write_text("id,step_s,family,layers,hidden,heads\nmine,2.5,gpt,1,8,2\n")
    words = "--ranks", 2, "--steps", 2, "--rows", "runs.csv", "--json"
    data = command("verify", spec(), *words).json
    [plan] = data["plans"]
    assert plan.keys() >= KEYS
    assert (plan["ranks"], plan["collectives_match"], plan["failures"]) == (2, True, [])
    assert plan["loss_error"] < 1e-5
    assert plan["provenance"]["datasheet"] == 0
    assert "reduce_scatter" in Path(data["report"]).read_text()
    mine, added = read_runs("runs.csv")
    assert (mine.step_s, added.error) == (2.5, None)
    assert (added.step_s, added.peak_gib) == (plan["measured_step_s"], plan["measured_peak_gib"])
    assert (added.spec.plan.zero, added.spec.mesh.devices, added.spec.train.seq) == ([3], 2, 16)
    assert not psutil.Process().children()


def test_a_plan_that_fails_does_not_lose_those_before_it(quick, monkeypatch):
    run, calls = LocalRanks.run, []

    def second_fails(ranks, *args):
        if calls.append(args) or len(calls) > 1:
            raise HarnessError("rank 0 failed: CUDA out of memory.")
        return run(ranks, *args)

    monkeypatch.setattr(LocalRanks, "run", second_fails)
    path = write_spec(**small_llama({"layers": 1}, {"seq": 16}, plan={"recompute": "none"}))
    status, out, err = command("verify", path, "--steps", 1, "--json", "--budget", 1)
    data = json.loads(out)
    assert (status, len(data["plans"]), len(list(read_runs(data["runs"])))) == (1, 1, 1)
    assert "plan 2 was not verified" in err
    assert "out of memory" in Path(data["report"]).read_text()


def test_nothing_keeps_a_plans_weights_alive():
    kinds, sharing = [TensorType((4,), torch.float32)], ZeroGroups(0, None, None)
    bucket = Bucket(kinds, lambda _: torch.ones(4), torch.float32, sharing, "cpu", [])
    bucket.leaves[0].sum().backward()
    assert bucket.gradient[:4].tolist() == [1] * 4
    weights = weakref.ref(bucket.flat)
    del bucket
    gc.collect()
    assert weights() is None


def test_rows_share_a_group_only_if_they_differ_in_layout_alone():
    def key(**tables):
        return job_key(spec_of(**small_llama(**tables)), "cpu")

    assert key() == key(plan={"zero": 3}) != key(train={"seq": 64})


def test_under_torchrun():
    launch = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    words = "verify", spec(), "--steps=1", "--no-report", "--json"
    words += ("--set=calibrate.categories=transfer",)  # which leaves only collectives to measure
    done = subprocess.run(
        [sys.executable, *launch, "--nproc-per-node=2", "-m", "harness", *words],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    [plan] = json.loads(done.stdout)["plans"]
    assert (plan["ranks"], plan["loss_error"] < 1e-5) == (2, True)


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["--ranks", 3], 2, "it has 2 devices, and the run has 3 ranks"),
        (["--ranks", 1000], 2, "1000 ranks were asked for"),
        (["--time-limit", "nan"], 2, "must be positive"),
        (["--rows", "spec.toml"], 2, "not a table of runs"),
    ],
)
def test_refusals(words, status, message):
    outcome = command("verify", spec(mesh={"devices_per_node": 2}), *words)
    assert (outcome.status, message in outcome.err) == (status, True), outcome.err


def test_a_share_that_does_not_fit_here_is_refused(monkeypatch):
    monkeypatch.setattr("harness.api.verifying.free_bytes", lambda _: 2**30)
    pins = "tp=8", "micro_batch=1", "recompute=none", "sp=true", "zero=0"
    words = [word for each in pins for word in ("--set", f"plan.{each}")]
    status, _, err = command("verify", LLAMA_7B, "--ranks", 1, "--device", "h100", *words)
    assert (status, "1.0 GiB are free for it here" in err) == (3, True), err


def test_ranks_end_with_a_parent_that_is_killed():
    """What they see of that is the end of their input."""

    def waits(_):
        signal.pause()

    with LocalRanks(this_machine(0, 1), 1, 1, 120) as ranks:
        [child], folder = ranks._children, Path(ranks._folder)
        child.send(pickled(waits))
        child.process.stdin.close()
        assert child.process.wait(120) in (-signal.SIGKILL, 1)
        assert not folder.exists()


def test_a_rank_that_starts_after_the_run_has_ended_does_not_wait():
    with LocalRanks(this_machine(0, 1), 1, 1, 120) as ranks:
        [child] = ranks._children
        Path(ranks._folder).rmdir()
        child.send(pickled(repr))
        assert child.process.wait(120) == 1
