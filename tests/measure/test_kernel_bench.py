"""The bench's logic, on the CPU and a made-up clock."""

import json
import sys
from dataclasses import asdict, replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import harness_kernels
from harness.measure import kernel_bench
from harness.measure.kernel_bench import INTERPRETED, OUT_OF_BUDGET, Case, bench, compiled_later
from harness.measure.kernel_cases import kernel_cases
from harness.measure.record import Machine
from harness.measure.timers import Sample
from harness_kernels.check import Check

CPU = Machine("a CPU", "cpu", 2**34, {})
GPU = replace(CPU, torch_device="cpu:0")  # anything but "cpu" passes for one


class FakeTimer:
    """Every call takes 2 µs on the device, and every sample 10 ms of the budget."""

    least_samples, least_s, tolerance, patience_s = 3, 0.0, 0.01, 1.0

    def __init__(self):
        self.now_s, self.samples = 0.0, 0

    def clock(self):
        return self.now_s

    def sample(self, trial):
        if trial.reset:
            trial.reset()
        trial.run()
        self.now_s, self.samples = self.now_s + 0.01, self.samples + 1
        return Sample(2.0, 7.0)


@pytest.fixture(autouse=True)
def _small_copy(monkeypatch):
    monkeypatch.setattr(kernel_bench, "_COPIED_BYTES", {True: 4000, False: 4000})


@pytest.fixture
def timer(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    return FakeTimer()


def double(x):
    return x * 2


def case(name="double", check=None, **others):
    def make_inputs(device):
        return (torch.randn(5, 7, device=device, requires_grad=True),), {}

    least = {"forward": 2000, "backward": 4000}
    return Case(name, {"eager": double} | others, make_inputs, least, check)


def notes(result):
    assert all((row.time_us is None) == bool(row.note) for row in result.rows)
    return {(row.case, row.implementation): row.note for row in result.rows}


def test_a_kernel_is_set_against_a_copy_of_its_own_size(timer):
    """A copy takes 1 µs, and 1 µs more for each 1,000 bytes that it moves."""

    def sample(trial):
        copied = getattr(trial.run, "args", None)
        return Sample(1 + 2 * copied[0].nbytes / 1000 if copied else 10.0)

    timer.sample = sample
    result = bench([case()], GPU, lambda: timer)
    assert [(row.copy_us, row.copy_share) for row in result.rows] == [(3, 0.3), (5, 0.5)]


def test_rows_and_their_share_of_the_copy(timer):
    said = []
    cases = [replace(case(compile=double, triton=double), remark="mind this")]
    result = bench(cases, GPU, lambda: timer, progress=said.append)
    assert result.copy_gb_per_s == 4
    assert [(row.direction, row.implementation, row.copy_share) for row in result.rows] == [
        (direction, name, 1.0)
        for direction in ("forward", "backward")
        for name in ("eager", "compile", "triton")
    ]
    assert {(row.time_us, row.spread, row.launch_us) for row in result.rows} == {(2, 0, 7)}
    assert said == ["copy bandwidth", "double: eager", "double: triton", "double: compile"]
    assert json.loads(json.dumps(asdict(result)))["remarks"] == {"double": "mind this"}


def raising(error):
    def function(x):
        raise error

    return function


@pytest.mark.parametrize(
    ("function", "check", "note", "failed"),
    [
        (double, lambda x: Check("double", False, 9, "too far"), "its check: too far", True),
        (lambda x: x * 3, None, "output 0 is off", True),
        (lambda x: (x * 2).index_fill(1, torch.tensor(6), 0), None, "output 0 is off", True),
        (lambda x: x * torch.nan, None, "output 0 is off", True),
        (lambda x: x + x.detach(), None, "gradient 0 is off", True),
        (lambda x: x[:1] * 2, None, "[1, 7], not torch.float32 [5, 7]", True),
        (lambda x: x.new_ones(5, 7, requires_grad=True), None, "output 0 is off", True),
        (raising(RuntimeError("no luck\nat all")), None, "no luck", True),
        (raising(torch.OutOfMemoryError()), None, "out of memory", False),
    ],
)
def test_what_is_wrong_is_never_timed(timer, function, check, note, failed):
    result = bench([case(triton=function, check=check, liger=double)], GPU, lambda: timer)
    assert note in notes(result)["double", "triton"]
    assert [row.failed for row in result.rows] == [False, failed, False] * 2
    assert timer.samples == 3 * (3 + 2 * 2)  # three copies, and eager and liger both ways


def test_the_interpreter_is_never_timed(timer, monkeypatch):
    cases = [case(triton=double, liger=double, compile=double)]
    assert list(notes(bench(cases, CPU, lambda: timer)).values()) == [
        "",
        INTERPRETED,
        INTERPRETED,
        "",
    ]
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert list(notes(bench(cases, GPU, lambda: timer)).values()) == ["", *[INTERPRETED] * 3]


def test_compilation_counts_against_the_budget_and_goes_last(timer):
    def slow():
        waits = [100]

        def function(x):
            timer.now_s += waits.pop() if waits else 0
            return x * 2

        return function

    cases = [case(name, compile=slow(), triton=double) for name in "abcdefg"]
    result = bench(cases, GPU, lambda: timer, budget_s=420)
    assert {key: note for key, note in notes(result).items() if note} == {
        (name, "compile"): OUT_OF_BUDGET for name in "efg"
    }
    assert 400 < result.elapsed_s <= 420


@pytest.fixture
def ran_compiled(monkeypatch):
    """Dynamo itself, with a back end that only notes the shapes that reach it."""
    shapes = set()

    def backend(graph, examples):
        return lambda *args: (shapes.add(args[0].shape), graph(*args))[1]

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    return shapes


def test_compile_is_compiled_past_dynamos_limit(timer, ran_compiled):
    def sized(size):
        implementations = {"eager": double, "compile": compiled_later(double)}
        return Case(str(size), implementations, lambda _: ((torch.ones(size),), {}), {"forward": 8})

    sizes = range(2, torch._dynamo.config.recompile_limit + 4)
    assert not any(notes(bench([*map(sized, sizes)], GPU, lambda: timer)).values())
    assert ran_compiled == {(size,) for size in sizes}


@pytest.mark.usefixtures("ran_compiled")
def test_what_compiles_only_in_part_is_not_timed(timer):
    def broken(x):
        torch._dynamo.graph_break()
        return x * 2

    result = bench([case(compile=compiled_later(broken))], GPU, lambda: timer)
    assert [row.failed for row in result.rows] == [False, True] * 2


@pytest.mark.usefixtures("ran_compiled")
def test_every_kernels_reference_compiles_whole():
    cases = kernel_cases(tokens=2, dtype=torch.float32)
    result = bench(cases, CPU, FakeTimer)
    assert all(row.time_us for row in result.rows if row.implementation == "compile")


def test_no_budget(timer):
    assert set(notes(bench([case()], GPU, lambda: timer, budget_s=0)).values()) == {OUT_OF_BUDGET}


def test_an_implementation_may_overwrite_its_input_and_its_gradient(timer):
    seen = []

    class InPlace(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen.append(x.sum().item())
            ctx.save_for_backward(x.mul_(2))
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            seen.append(grad.sum().item())
            ctx.saved_tensors[0].zero_()
            return grad.mul_(2)

    assert not any(notes(bench([case(liger=InPlace.apply)], GPU, lambda: timer)).values())
    assert len(set(seen)) == 3  # the input, the check's gradient and the timed one


def test_a_baseline_may_answer_in_another_dtype(timer):
    """As Liger's loss does."""
    result = bench([case(liger=lambda x: (x * 2).bfloat16())], GPU, lambda: timer)
    assert not any(notes(result).values())


def test_strides_keywords_and_a_case_with_no_backward(timer):
    seen = set()

    def function(x, *, by):
        seen.add((x.stride(), x[1, 0].item(), by))
        return x * by

    def make_inputs(device):
        return (torch.arange(12.0).view(2, 6)[:, 3:],), {"by": 2}

    cases = [Case("slice", {"eager": function, "triton": function}, make_inputs, {"forward": 48})]
    assert [row.time_us for row in bench(cases, GPU, lambda: timer).rows] == [2, 2]
    assert seen == {((6, 1), 9, 2)}


def test_the_kernel_cases_on_the_cpu():
    cases = kernel_cases(tokens=2)
    assert [case.name for case in cases] == harness_kernels.__all__
    result = bench(cases, CPU, FakeTimer, budget_s=20)  # too short to start compiling
    expected = {"eager": "", "triton": INTERPRETED, "liger": INTERPRETED, "compile": OUT_OF_BUDGET}
    assert all(note == expected[name] for (_, name), note in notes(result).items())


def test_least_bytes_at_llamas_shapes():
    least = {case.name: case.least_bytes for case in kernel_cases()}
    assert least["swiglu"] == {"forward": 3 * 4096 * 11008 * 2, "backward": 5 * 4096 * 11008 * 2}


@pytest.mark.parametrize("module", [None, SimpleNamespace()], ids=["absent", "present"])
def test_liger_is_there_if_it_imports(monkeypatch, module):
    monkeypatch.setitem(sys.modules, "liger_kernel.transformers.functional", module)
    without = [case.name for case in kernel_cases() if "liger" not in case.implementations]
    assert without == (["bias_gelu"] if module else harness_kernels.__all__)
