"""The step that `harness dry-run` estimates."""

import json
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.costs.cost_model import CostModel
from harness.costs.device import shipped_device
from harness.costs.roofline import Cluster
from harness.dry.record import DryRun, Usage
from harness.dry.streams import Command, play
from harness.simulate.dry_step import estimate_step
from harness.tabular.saved import SavedFile
from harness.traces.trace import Kernel
from support import command, needs_dry_gpu


def played(*lines, host_us=0):
    """A line is a command's action, its stream, and its event or its kernel's µs."""
    commands, times = [], {}
    for action, stream, last in lines:
        if action == "launch":
            times[kernel := Kernel("", 0, 0, False, None)] = last
            commands.append(Command(action, stream, None, "", kernel))
        else:
            commands.append(Command(action, stream, None, last))
    return play(commands, [host_us * bool(one.kernel) for one in commands], times)[0]


FORK = (
    ("record", "main", "a"),
    ("wait", "side", "a"),
    ("launch", "side", 30),
    ("record", "side", "b"),
)
JOIN, COMPUTE = ("wait", "main", "b"), ("launch", "main", 100)


@pytest.mark.parametrize(
    ("lines", "host_us", "step_us"),
    [
        ([*FORK, COMPUTE, JOIN], 0, 100),
        ([*FORK, JOIN, COMPUTE], 0, 130),
        ([*FORK, ("synchronize", "b", ""), COMPUTE], 0, 130),
        ([COMPUTE, COMPUTE], 10, 200),
        ([COMPUTE, COMPUTE, ("synchronize", "device", "")], 10, 210),
        ([COMPUTE, COMPUTE], 150, 300),
    ],
)
def test_streams_overlap_only_as_their_order_allows(lines, host_us, step_us):
    assert played(*lines, host_us=host_us) == step_us


@given(
    st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 99)), min_size=1), st.integers(0, 50)
)
def test_a_step_lies_between_its_busiest_stream_and_all_its_work(kernels, host_us):
    launches = [("launch", stream, time_us) for stream, time_us in kernels]
    step_us = played(*launches, ("synchronize", "device", ""), host_us=host_us)
    busiest_us = max(sum(us for one, us in kernels if one == stream) for stream in "abc")
    all_host_us = host_us * len(kernels)
    assert max(busiest_us, all_host_us) <= step_us <= sum(us for _, us in kernels) + all_host_us


def estimated(*ops):
    """Each op is its name, its inputs' shapes, and the marks within it."""
    events = []
    for number, (name, dims, *marks) in enumerate(ops):
        inputs = {"Input Dims": dims, "Input type": ["float"] * len(dims)}
        events.append({"name": name, "ts": number * 100, "dur": 99, "args": inputs})
        for at, mark in enumerate(marks, number * 100 + 1):
            events.append({"name": mark, "ts": at, "dur": 0.5})
    whole = {"traceEvents": [event | {"ph": "X", "cat": "cpu_op"} for event in events]}
    device, trace = shipped_device("h100"), SavedFile(Path("step"), json.dumps(whole).encode())
    run = DryRun(device, Usage(), None, trace=trace)
    return estimate_step(run, CostModel(Cluster(device, 8, 8, 3200), {}))


MATMUL = "aten::mm", [[4096, 4096]] * 2, "dry::launch main kernel"


def test_a_pipeline_adds_the_bubble_of_1f1b_and_a_ring_none():
    send = "dry::launch side send_recv comm 4 1024"
    backward = "autograd::engine::evaluate_function: Ring", []
    micro_batch = MATMUL, ("c10d::send", [], send), ("dry::backward", [])
    step = estimated(*micro_batch * 8)
    assert step.parts_s["pipeline bubble"] / step.step_s == pytest.approx(3 / (8 + 3))
    assert estimated(*micro_batch, (*backward, send)).parts_s["pipeline bubble"] == 0


@pytest.mark.parametrize("kind", ["all_to_all", "broadcast", "reduce", "gather"])
@pytest.mark.parametrize("ranks", [1, 8])
def test_each_collective_that_nccl_counts_has_a_time(kind, ranks):
    step = estimated(MATMUL, ("c10d::op", [], f"dry::launch main {kind} comm {ranks} {2**28}"))
    assert (step.parts_s["exposed communication"] > 1e-4) == (ranks > 1)


def test_what_cannot_be_seen_is_said():
    assert "CUDA graph" in estimated(MATMUL, ("replay", [], "dry::launch main graph")).obstacle
    assert estimated(("aten::mm", [[4, 4]] * 2)).step_s is None
    offloaded = estimated(MATMUL, ("Optimizer.step#CPUAdam.step", []))
    assert [op.name for op in offloaded.untimed] == ["Optimizer.step#CPUAdam.step"]


SCRIPT = """
import torch, torch.distributed as dist
dist.init_process_group("nccl")
model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, device="cuda") for _ in range(20)))
model = torch.nn.parallel.DistributedDataParallel(model.bfloat16())
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
tokens = torch.randn(16384, 4096, device="cuda", dtype=torch.bfloat16, requires_grad=True)

def step():
    model(tokens).sum().backward()
    tokens[0].sort()
    optimizer.step()
    optimizer.zero_grad()

step()
with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
    step()
profiler.export_chrome_trace("own.json")
step()
step()
"""


@needs_dry_gpu
def test_a_ddp_script_with_a_profiler_of_its_own():
    Path("train.py").write_text(SCRIPT)
    words = "--json", "--ranks", 8, "--steps", 4, "--", sys.executable, "train.py"
    result = command("dry-run", *words).json
    parts, weights = result["parts_s"], 20 * 4096 * 4097
    assert sum(parts.values()) == pytest.approx(result["step_s"])
    # An H100 sustains 600 to 750 TFLOP/s, and streams about 3 TB/s.
    assert 600e12 < 6 * 16384 * weights / parts["matmuls"] < 750e12
    assert 2.4e12 < 7 * 2 * weights / parts["optimizer"] < 3.35e12
    # All of the all-reduces would take this long at NVLink's peak, and backward hides most.
    assert 0 < parts["exposed communication"] < 2 * 7 / 8 * 2 * weights / 450e9
    assert "aten::sort" in [op["name"] for op in result["untimed_ops"]]
    own = [event["name"] for event in json.loads(Path("own.json").read_text())["traceEvents"]]
    assert (own.count("aten::addmm"), [name for name in own if "dry::" in name]) == (20, [])
