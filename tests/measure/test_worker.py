"""What goes wrong in an op costs that op, and what goes wrong around it loses nothing."""

import json
import logging
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

from harness.costs.calibration import Calibration
from harness.costs.table import CostTable
from harness.measure.machine import this_machine
from harness.measure.pool import Pool
from harness.measure.record import HUNG, Machine
from harness.ops.call import TensorType
from harness.program.optimizer import job_of
from support import command, small_llama, spec_of, write_spec

KERNELS = """
import ctypes, os, signal, time
from pathlib import Path

def crashes(x): ctypes.string_at(0)
def is_killed(x): os.kill(os.getpid(), signal.SIGKILL)
def hangs(x): time.sleep(600)
def raises(x): raise ValueError("bad launch")
def prints(x): return print("hello") or x.relu()

def waits(x):
    if Path("armed").exists():
        Path("pid.tmp").write_text(str(os.getpid()))
        Path("pid.tmp").rename("pid")
        time.sleep(600)
    return x.relu()
"""
HARNESS = [sys.executable, "-m", "harness"]


def sweep_of(*names, sizes=(8,)):
    Path("own.py").write_text(KERNELS)
    impls = {name: f"own.py:{name}" for name in names}
    inputs = [{"shape": ["n"], "requires_grad": False}]
    return write_spec(
        sweeps=[{"op": "F.relu", "inputs": inputs, "grid": {"n": list(sizes)}, "impls": impls}]
    )


def stored():
    table = CostTable()
    return [row for each in table.sets() for row in table.measurements(each.id).values()]


def wait_for(condition):
    give_up = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(0.05)


def test_a_crash_a_kill_or_an_error_costs_one_op():
    path = sweep_of("crashes", "is_killed", "raises", "prints")
    earlier = set(psutil.Process().children())  # other tests' libraries keep helpers running
    status, out, _ = command("run", path, "--trust-code", "--json", "--budget", 300)
    rows = {row["impl"]: (row["status"], row["note"]) for row in json.loads(out)["sweeps"]}
    assert status == 1
    assert rows == {
        "eager": ("measured", ""),
        "crashes": ("failed", "the worker was killed by SIGSEGV"),
        "is_killed": (
            "failed",
            "the worker was killed by SIGKILL, as happens when the host is out of memory",
        ),
        "raises": ("failed", "ValueError: bad launch (at own.py:8)"),
        "prints": ("measured", ""),
    }
    assert len(stored()) == 5
    assert set(psutil.Process().children()) <= earlier


def test_a_hang_costs_one_op(monkeypatch):
    monkeypatch.setattr("harness.measure.pool._COMPILE_S", 0)
    monkeypatch.setattr("harness.measure.pool.GRACE_S", 2)
    monkeypatch.setattr(
        "harness.measure.pool.budget_shares", lambda job: 1 if "hangs" in job.impl else 1000
    )
    assert command("run", sweep_of("hangs", "prints"), "--trust-code", "--budget", 300).status == 1
    rows = {row.key.impl.partition("@")[0]: row for row in stored()}
    assert (rows["hangs"].status, rows["prints"].status) == ("failed", "measured")
    assert rows["hangs"].note.startswith("it hung")


class Hanging:
    """A worker whose every op takes longer than it is given."""

    def __init__(self, machine):
        self.timeouts_s = []

    def run(self, task, job, timeout_s):
        self.timeouts_s.append(timeout_s)
        return job.record("failed", note=f"{HUNG}: it had not finished")

    start = close = staticmethod(lambda: None)


@pytest.mark.parametrize(("device", "extra_s"), [("cuda:0", 120), ("cpu", 0)])
def test_an_eager_op_that_compiles_on_a_gpu_gets_time_for_it(device, extra_s, monkeypatch):
    monkeypatch.setattr("harness.measure.pool.Worker", Hanging)
    pool = Pool([Machine("a device", device, 2**34, {})])
    for op in ("F.linear", "recipe.fp8_matmul"):
        pool.measure(job_of(op, *[TensorType((64, 64), torch.bfloat16)] * 2), 1)
    plain_s, compiled_s = pool.workers[0].timeouts_s
    assert compiled_s - plain_s == extra_s


def test_timing_out_warns_and_does_not_replace_a_time(monkeypatch, caplog):
    monkeypatch.setattr("harness.measure.pool.Worker", Hanging)
    monkeypatch.setattr(logging.getLogger("harness"), "handlers", [caplog.handler])
    job, spec = job_of("F.relu", TensorType((8,), torch.float32)), spec_of(**small_llama())
    with Calibration(spec, CostTable(), [this_machine()]) as first:
        first.record(job.record("measured", time_us=5.0))
    with Calibration(spec, CostTable(), [this_machine()]) as second:
        second.measure_one(job, 1)
    assert [row.time_us for row in stored()] == [5]
    assert "it hung" in caplog.text


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT], ids=["kill -9", "Ctrl-C"])
def test_a_killed_run_loses_only_the_op_in_flight_and_resumes(ending):
    words = ["calibrate", sweep_of("waits", sizes=(8, 16, 32)), "--trust-code", "--json"]
    Path("armed").touch()
    parent = subprocess.Popen(
        [*HARNESS, *words],
        stderr=subprocess.PIPE,
        text=True,
        # A shell's background job ignores Ctrl-C, and so would its children.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        wait_for(Path("pid").exists)
        worker = psutil.Process(int(Path("pid").read_text()))
        parent.send_signal(ending)
        assert "Traceback" not in parent.communicate(timeout=100)[1]
    finally:
        parent.kill()
    wait_for(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
    assert [row.status for row in stored()] == ["measured"] * 3
    Path("armed").unlink()
    counts = command(*words).json["measured"]
    assert (counts["reused"], counts["new"]) == (3, 3)


def test_four_runs_write_one_table():
    runs = []
    for first in range(1, 5):
        sweep = {"op": "F.relu", "inputs": [["n"]], "grid": {"n": [99, *range(first, 41, 4)]}}
        words = ["calibrate", write_spec(f"{first}.toml", sweeps=[sweep]), "--budget", "300"]
        runs.append(subprocess.Popen([*HARNESS, *words], stdout=subprocess.DEVNULL))
    assert [each.wait(timeout=400) for each in runs] == [0] * 4
    assert [row.status for row in stored()] == ["measured"] * 2 * 41


def torchrun(*words):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--nnodes=1"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*launch, "-m", "harness", *words], capture_output=True, text=True, timeout=400
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_torchrun_shares_the_ops_out():
    path = write_spec(
        sweeps=[{"op": "F.relu", "inputs": [["n"]], "grid": {"n": list(range(1, 9))}}]
    )
    assert torchrun("calibrate", path, "--json")["measured"]["new"] == len(stored()) == 16


def test_two_ranks_calibrate_collectives_and_a_plan_uses_them(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    path = write_spec(**small_llama(mesh={"devices_per_node": 2}, plan={"tp": 2}))
    before = command("plan", path, "--json").json["plans"][0]["provenance"]
    result = torchrun("calibrate", "--collectives", "--budget", "8", "--json")
    rows = stored()
    assert result["measured"]["new"] == len(rows)
    assert {row.op for row in rows} == {
        "all_reduce",
        "all_gather",
        "reduce_scatter",
        "all_to_all",
        "send_recv",
    }
    assert all(row.shape.sizes[:2] == (2, 2) and row.time_us > 0 for row in rows)
    assert min(row.launch_us for row in rows) >= 0
    after = command("plan", path, "--json").json["plans"][0]["provenance"]
    assert (before["datasheet"], after["datasheet"] < 1) == (pytest.approx(1), True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--collectives"], "torchrun --nproc-per-node"),
        (["--devices", "999"], "this machine has"),
        (["--devices", "x"], "Give a count"),
        (["--like", "nightly"], "no set tagged 'nightly'"),
        (["--all"], "--all does not apply"),
    ],
)
def test_refusals(words, message):
    status, _, err = command("calibrate", *words)
    assert (status, message in err) == (2, True), err
