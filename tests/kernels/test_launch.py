"""A repeated launch skips Triton's dispatch, and must still be the one that Triton would make."""

import runpy
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

import triton

import harness_kernels
from harness.measure.kernel_cases import kernel_cases
from harness.ops.call import leaves
from harness_kernels import _launch, _tuning
from harness_kernels._swiglu import _swiglu_forward
from harness_kernels._tiles import tile_choices
from harness_kernels.generated import Generated
from kernel_tools.poison import poisoned_outputs

pytestmark = [pytest.mark.gpu, pytest.mark.dry]

REGIONS = runpy.run_path(str(Path(__file__).parent / "generated" / "generated_cases.py"))["REGIONS"]


class Launch(NamedTuple):
    """What reaches the driver."""

    launcher: Any  # each compiled kernel has its own
    device: int
    grid: tuple[int, ...]
    stream: int
    function: int
    metadata: Any
    args: list[Any]


@pytest.fixture(autouse=True)
def _nothing_remembered(monkeypatch):
    monkeypatch.setattr(_launch, "_repeats", {})
    monkeypatch.setattr(_tuning, "_fastest", {})


@contextmanager
def recorded():
    """The launches, and the kernels that went through Triton's dispatch."""
    launches, dispatched = [], []
    launcher_class = triton.runtime.driver.active.launcher_cls
    call, run = launcher_class.__call__, triton.JITFunction.run

    def record(launcher, *args):
        values = [x.data_ptr() if isinstance(x, torch.Tensor) else x for x in args[9:]]
        launches.append(Launch(launcher, torch.cuda.current_device(), args[:3], *args[3:6], values))
        call(launcher, *args)

    def dispatch(kernel, *args, **kwargs):
        dispatched.append(kernel)
        return run(kernel, *args, **kwargs)

    with (
        mock.patch.object(launcher_class, "__call__", record),
        mock.patch.object(triton.JITFunction, "run", dispatch),
    ):
        yield launches, dispatched


def assert_repeats_as_triton(call):
    """Returns the launches of `call`, which must have run before."""
    with recorded() as (ours, dispatched):
        call()
    assert ours
    assert not dispatched
    with mock.patch.object(_launch, "_repeats", {}), recorded() as (tritons, dispatched):
        call()
    assert dispatched
    assert ours == tritons
    return ours


def swiglu_launch(dtype=torch.bfloat16, offset=0, stride=64, height=8, width=64, device="cuda"):
    out, gate, up = (torch.zeros(1024, dtype=dtype, device=device) for _ in range(3))
    args = (out, gate[offset:], up), (stride, width, height, width)
    return lambda: _launch.launch(_swiglu_forward, tile_choices(8, 64), *args)


def new(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16, device="cuda", requires_grad=True)


def step(function, args):
    outputs = list(leaves(function(*(x.clone() for x in args)), torch.Tensor))
    trained = [x for x in args if x.requires_grad]
    torch.autograd.grad(outputs, trained, [torch.ones_like(x) for x in outputs])


def assert_a_step_repeats_as_triton(function, args):
    with mock.patch.object(_launch, "_through_triton", wraps=_launch._through_triton) as first:
        step(function, args)
    assert first.call_count >= 2
    with recorded() as (launches, dispatched):
        step(function, args)
    assert len(launches) >= first.call_count
    assert not dispatched
    for call in first.call_args_list:  # with the same tensors, so that the addresses compare
        *positional, constants = call.args
        assert_repeats_as_triton(partial(_launch.launch, *positional, **constants))


def test_each_specialisation_gets_its_own_code():
    differences = [
        {},
        {"offset": 1},
        {"dtype": torch.float16},
        {"dtype": torch.float32},
        {"stride": 1},
        {"stride": 65},
        {"width": 37},
        {"height": 1},
        {"height": 1, "stride": 2**31},
    ]
    calls = [swiglu_launch(**difference) for difference in differences]
    for call in calls:  # all are remembered before any is repeated, so that a shared key would show
        call()
    assert len({assert_repeats_as_triton(call)[0].launcher for call in calls}) == len(calls)


def test_other_tensors_of_the_same_kind_are_a_repeat():
    first, second = swiglu_launch(), swiglu_launch(offset=8)
    first()
    assert assert_repeats_as_triton(first) != assert_repeats_as_triton(second)


def test_on_rocm_a_storage_past_2_gib_is_another_kind(monkeypatch):
    monkeypatch.setattr(_launch, "_ROCM", True)
    large = torch.empty(2**30, dtype=torch.bfloat16, device="cuda")[:64]
    for x in (large, large.clone(), large, large.clone()):
        harness_kernels.swiglu(x, x)
    assert len(_launch._repeats) == 2


@pytest.mark.parametrize("case", kernel_cases(tokens=512), ids=lambda case: case.name)
def test_every_kernel_forward_and_backward(case):
    args, _ = case.make_inputs("cuda")
    assert_a_step_repeats_as_triton(getattr(harness_kernels, case.name), args)


@pytest.mark.parametrize("name", REGIONS)
def test_generated_kernels_forward_and_backward(name):
    function, shapes, _ = REGIONS[name]
    assert_a_step_repeats_as_triton(Generated(function, name), [new(*shape) for shape in shapes])


def test_an_option_is_part_of_the_kind():
    x, bias = new(8, 64), new(64)
    with recorded() as (launches, _):
        for approximate in ("none", "tanh") * 2:
            harness_kernels.bias_gelu(x, bias, approximate)
    exact, tanh, *repeats = (launch.launcher for launch in launches)
    assert exact is not tanh
    assert repeats == [exact, tanh]


def test_the_current_stream():
    call, stream = swiglu_launch(), torch.cuda.Stream()
    call()
    with torch.cuda.stream(stream):
        assert assert_repeats_as_triton(call)[0].stream == stream.cuda_stream
    assert assert_repeats_as_triton(call)[0].stream == torch.cuda.current_stream().cuda_stream


def test_a_device_that_is_not_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two devices")
    calls = [swiglu_launch(device=f"cuda:{index}") for index in range(2)]
    for call in calls:
        call()
    (first,), (second,) = map(assert_repeats_as_triton, calls)
    assert (first.device, second.device, torch.cuda.current_device()) == (0, 1, 0)
    assert first.launcher is not second.launcher


def test_launch_hooks_see_a_repeat(monkeypatch):
    call, seen, runtime = swiglu_launch(), [], triton.knobs.runtime
    call()
    with monkeypatch.context() as patch:
        patch.setattr(runtime.launch_enter_hook, "calls", [lambda x: seen.append(x.get()["name"])])
        call()
    with monkeypatch.context() as patch:
        patch.setattr(runtime, "launch_exit_hook", lambda _: seen.append("exit"))
        call()
    assert_repeats_as_triton(call)
    assert seen == ["_swiglu_forward", "exit"]


def test_capture_and_deterministic_mode_neither_tune_nor_stop_tuning(monkeypatch):
    times = iter([2.0, 1.0, 3.0])
    monkeypatch.setattr(_tuning, "_time_ms", lambda run: next(times))
    x = new(1024, 1024).detach()
    first, fastest, _ = (tiling.programs for tiling in tile_choices(*x.shape))
    stream = torch.cuda.Stream()

    def captured():
        return torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream)

    with recorded() as (launches, _):
        for mode in (poisoned_outputs, captured, torch.no_grad, captured, poisoned_outputs):
            with mode():
                harness_kernels.swiglu(x, x)
    assert [launch.grid[0] for launch in launches] == [first, first, fastest, fastest, first]
    assert launches[1].stream == launches[3].stream == stream.cuda_stream


def test_sizes_that_keep_changing_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(_launch, "MOST_REMEMBERED", 3)
    for height in range(2, 9):
        swiglu_launch(height=height)()
        assert 1 <= len(_launch._repeats) <= 3


@pytest.mark.filterwarnings("ignore:Dynamo")
def test_inside_a_compiled_function():
    x = new(8, 64)
    harness_kernels.swiglu(x, x)
    with recorded() as (launches, _):
        step(torch.compile(lambda x: harness_kernels.swiglu(x, x) + 1, backend="eager"), [x])
    assert len(launches) == 2
