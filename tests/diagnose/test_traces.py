"""Reading a profiler's trace."""

import gzip
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.tabular.saved import SavedFile
from harness.traces.kineto import read_trace
from harness.traces.spans import spans_of, uncovered
from harness.traces.timeline import timeline_of
from harness.traces.trace import Collective
from made_traces import MATMUL_US, Job, write_traces
from support import command


def event(cat, name, ts, dur, tid=1, **args):
    times = {"ts": ts, "dur": dur}
    return {"ph": "X", "cat": cat, "name": name, "pid": 1, "tid": tid, "args": args} | times


def trace_of(*events):
    return read_trace(SavedFile(Path("t.json"), json.dumps({"traceEvents": events}).encode()))


def totals(path):
    return command("diagnose", path, "--json", "--no-report").json["trace"]


def test_a_kernel_belongs_to_the_innermost_op_around_its_launch_on_the_same_thread():
    trace = trace_of(
        event("kernel", "gemm", 500, 30, correlation=1, **{"External id": 99}),
        event("kernel", "splitk", 530, 4, correlation=2),
        event("gpu_memset", "Memset", 499, 1, correlation=4),
        event("kernel", "copy", 540, 7, correlation=3),
        event("kernel", "launched before the trace", 0, 100, correlation=77),
        event("cpu_op", "aten::linear", 10, 50),
        event("cpu_op", "aten::addmm", 12, 30),
        event("cpu_op", "aten::mm", 14, 10, tid=2),
        event("cuda_runtime", "cudaMemsetAsync", 13, 1, correlation=4),
        event("cuda_driver", "cuLaunchKernel", 15, 1, correlation=1),
        event("cuda_runtime", "cudaLaunchKernel", 42, 0, correlation=2),
        event("cuda_runtime", "cudaLaunchKernel", 50, 1, correlation=3),
        event("gpu_user_annotation", "ProfilerStep#1", 0, 600),
    )
    by_name = {op.name: op.kernel_us for op in trace.ops}
    assert by_name == {"aten::linear": 7, "aten::addmm": 34, "aten::mm": 0}
    assert timeline_of(trace).totals[:3] == (0, 2, pytest.approx(34e-6))


def test_an_old_collective_takes_its_size_from_its_annotation():
    shapes = {"Input Dims": [[1000]], "Input type": ["c10::Half"]}
    trace = trace_of(
        event("cpu_op", "record_param_comms", 0, 20),
        event("user_annotation", "nccl:all_to_all", 2, 10, **shapes),
        event("cuda_runtime", "cudaLaunchKernel", 5, 1, correlation=1),
        event("kernel", "ncclKernel_SendRecv_RING_SIMPLE(ncclWorkElem)", 30, 9, correlation=1),
    )
    assert trace.kernels[0].collective == Collective("all_to_all", 2000)


def test_a_recent_collective_counts_its_whole_buffer():
    given = {"Collective name": "_allgather_base", "In msg nelems": 10, "Out msg nelems": 20}
    given |= {"dtype": "Float", "Group size": 2, "Process Group Ranks": "[1, 9]"}
    [kernel] = trace_of(event("kernel", "ncclDevKernel_Generic", 0, 5, **given)).kernels
    assert kernel.collective == Collective("all_gather", 80, 2, (1, 9))


def test_a_device_that_runs_behind_its_host_is_not_idle():
    steps = [event("user_annotation", f"ProfilerStep#{n}", 100 * n, 100) for n in range(2)]
    launches = [event("cuda_runtime", "launch", 100 * n, 1, correlation=n) for n in range(2)]
    kernels = [event("kernel", "k", 100 * n + 70, 100, correlation=n) for n in range(2)]
    timeline = timeline_of(trace_of(*steps, event("cpu_op", "op", 150, 1), *launches, *kernels))
    assert (timeline.totals.steps, timeline.totals.idle_s) == (2, 0)


def test_what_torchs_own_profiler_writes():
    layer, batch = torch.nn.Linear(16, 8), torch.ones(4, 16, requires_grad=True)
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=5)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(
        activities=activities, schedule=schedule, record_shapes=True
    ) as one:
        for _ in range(3):
            layer(batch).sum().backward()
            one.step()
    one.export_chrome_trace("real.json")
    matmuls = [own for own in one.key_averages() if own.key in ("aten::mm", "aten::addmm")]
    found = totals("real.json")
    assert (found["steps"], found["matmul_calls"]) == (2, 6)
    assert found["matmul_s"] * 1e6 == pytest.approx(
        sum(m.cpu_time_total for m in matmuls), rel=0.01
    )


@pytest.mark.parametrize(
    "saved",
    [
        gzip.compress,
        lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"),
        lambda data: data.decode().encode("utf-16"),
    ],
)
def test_a_trace_reads_alike_however_it_was_saved(saved):
    [path], _ = write_traces(Job(ranks=1, layers=2, steps=2))
    Path("other").write_bytes(saved(path.read_bytes()))
    assert totals("other") == totals(path)
    assert totals(path)["matmul_s"] == pytest.approx(2 * 2 * 6 * MATMUL_US / 1e6, rel=0.02)


@pytest.mark.parametrize(
    ("damaged", "cause"),
    [
        (lambda data: data[: len(data) // 2], "cut short"),
        (lambda data: gzip.compress(data)[:-40], "cut short or damaged"),
        (lambda data: data.replace(b'"ph": "X"', b'"ph": ', 1), "bad:16: it is no whole trace"),
        (lambda data: data.replace(b'"dur": 100', b'"dur": [1]'), "no whole trace"),
        (lambda data: data.replace(b'"cat": "', b'"cat": "other '), "no ops and no kernels"),
        (lambda data: b"", "it is empty"),
        (lambda data: b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "no file of a training run"),
        (lambda data: b'{"name": "left-pad"}', "no file of a training run"),
    ],
)
def test_a_damaged_or_foreign_file_gets_a_clear_error(damaged, cause):
    [path], _ = write_traces(Job(ranks=1, layers=1, steps=1))
    Path("bad").write_bytes(damaged(path.read_bytes()))
    outcome = command("diagnose", path, "bad")
    assert (outcome.status, outcome.out) == (2, "")
    assert cause in outcome.err
    assert not Path("reports").exists()


@given(st.lists(st.tuples(st.integers(0, 50), st.integers(0, 20)), max_size=8))
def test_uncovered_time_is_as_on_a_grid(pairs):
    covered = np.zeros(70, bool)
    for start, length in pairs:
        covered[start : start + length] = True
    spans = spans_of((start, start + length) for start, length in pairs)
    assert uncovered((10, 40), spans) == (~covered[10:40]).sum()
