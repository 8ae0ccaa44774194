"""Time each kernel beside its baselines, and as a share of the bandwidth of an equal copy."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from harness.errors import first_line
from harness.measure.agreement import Inputs, disagreement_on, fresh
from harness.measure.job import Function, compiled
from harness.measure.record import OUT_OF_BUDGET, Machine
from harness.measure.timers import Timer, Timing, Trial, repeat
from harness.ops.call import leaves, map_leaves
from harness_kernels.check import Check, interpreting, unusable

INTERPRETED = "Triton's interpreter would run it, which says nothing of its speed"
DRY = "it ran on the dry GPU, which neither times nor checks it"
_COPIED_BYTES = {True: 2**28, False: 2**26}  # on a GPU, or not: enough to reach the full bandwidth
# A compilation cannot be interrupted, so none starts unless there is time for one as long as this,
# or as the longest so far. The first torch.compile on a two-core machine takes 23 s.
_LEAST_SETUP_S = {"compile": 30.0}


@dataclass(frozen=True)
class Case:
    """One computation to benchmark, with its implementations."""

    name: str
    implementations: Mapping[str, Function]  # the others must agree with "eager"
    make_inputs: Callable[[str], Inputs]  # on a device; backward is to those that require grad
    least_bytes: Mapping[str, int]  # for each direction to time: "forward", "backward"
    check: Callable[..., Check] | None = None  # a stricter test of "triton", given the inputs
    remark: str = ""  # what a reader must know to compare the rows
    random: bool = False  # it draws, so it agrees with eager only in its statistics


@dataclass(frozen=True)
class BenchRow:
    """The result of one case, direction and implementation."""

    case: str
    direction: str
    implementation: str
    least_bytes: int
    time_us: float | None = None
    spread: float | None = None
    launch_us: float | None = None
    copy_share: float | None = None  # `copy_us` over its time
    note: str = ""  # why there is no time
    failed: bool = False  # it was wrong or raised, and not just left out
    copy_us: float | None = None  # of a plain copy that moves `least_bytes`
    samples_us: tuple[float, ...] = ()


@dataclass(frozen=True)
class Bench:
    machine: Machine
    copy_gb_per_s: float | None  # of a large copy, bytes read plus written; None on the dry GPU
    rows: tuple[BenchRow, ...]
    remarks: Mapping[str, str]  # by case
    elapsed_s: float


def bench(
    cases: Sequence[Case],
    machine: Machine,
    timer_factory: Callable[[], Timer],
    budget_s: float = 420,
    progress: Callable[[str], None] = lambda message: None,
) -> Bench:
    """One row for each case, direction and implementation. Compiling counts against the budget."""
    clock = timer_factory().clock
    began = clock()
    progress("copy bandwidth")
    # A short kernel cannot reach the full bandwidth, and neither can a copy of its size.
    large = 2 * _COPIED_BYTES[machine.gpu]
    sizes = {large, *(size for case in cases for size in case.least_bytes.values())}
    share_s = budget_s / 20 / len(sizes)
    copies_us = {size: _copy_us(size, machine, timer_factory(), share_s) for size in sorted(sizes)}
    # torch.compile is by far the slowest to set up, so it is what a short budget leaves out.
    pairs = [(case, name) for case in cases for name in case.implementations]
    pairs.sort(key=lambda pair: pair[1] == "compile")
    setup_s = dict(_LEAST_SETUP_S)
    outcomes: dict[tuple[str, str], Mapping[str, Timing] | _Untimed] = {}

    def measure(case: Case, name: str, pairs_left: int) -> Mapping[str, Timing] | _Untimed:
        start = clock()
        if _interpreted(name, machine):
            return _Untimed(INTERPRETED)
        if name != "eager" and machine.gpu and (cause := unusable(machine.torch_device)):
            return _Untimed(cause)
        if start + setup_s.get(name, 0) >= began + budget_s:
            return _Untimed(OUT_OF_BUDGET)
        progress(f"{case.name}: {name}")
        inputs = case.make_inputs(machine.torch_device)
        fault = _fault(case, name, inputs)
        setup_s[name] = max(setup_s.get(name, 0), clock() - start)
        if fault:
            return _Untimed(f"failed its check: {fault}", failed=True)
        share_s = (began + budget_s - clock()) / pairs_left / len(case.least_bytes)
        call = _Call(case.implementations[name], inputs)
        times = {
            direction: _time(timer_factory(), call.trial(direction), share_s)
            for direction in case.least_bytes
        }
        return _Untimed(DRY) if machine.dry else times

    for done, (case, name) in enumerate(pairs):
        try:
            with warnings.catch_warnings(action="ignore"), torch.enable_grad():
                outcome = measure(case, name, len(pairs) - done)
        except torch.OutOfMemoryError:
            outcome = _Untimed("the device ran out of memory")
        except Exception as error:  # one implementation's failure must not cost the others
            outcome = _Untimed(first_line(error), failed=True)
        outcomes[case.name, name] = outcome
    rows = tuple(
        _filled(
            BenchRow(case.name, direction, name, least), outcomes[case.name, name], copies_us[least]
        )
        for case in cases
        for direction, least in case.least_bytes.items()
        for name in case.implementations
    )
    remarks = {case.name: case.remark for case in cases if case.remark}
    copy_gb_per_s = None if machine.dry else large / copies_us[large] / 1e3
    return Bench(machine, copy_gb_per_s, rows, remarks, clock() - began)


class _Untimed(NamedTuple):
    note: str
    failed: bool = False


def _filled(row: BenchRow, outcome: Mapping[str, Timing] | _Untimed, copy_us: float) -> BenchRow:
    if isinstance(outcome, _Untimed):
        return replace(row, note=outcome.note, failed=outcome.failed)
    timing = outcome[row.direction]
    # A region of views launches nothing, and may take no time that the device's clock can see.
    share = copy_us / timing.median_us if row.least_bytes and timing.median_us else None
    return replace(
        row,
        time_us=timing.median_us,
        spread=timing.spread,
        launch_us=timing.launch_us,
        copy_share=share,
        copy_us=copy_us,
        samples_us=tuple(sample.device_us for sample in timing.samples),
    )


def _interpreted(implementation: str, machine: Machine) -> bool:
    if not machine.gpu:
        return implementation in ("triton", "liger")
    return interpreting() and implementation != "eager"


def _copy_us(moved_bytes: int, machine: Machine, timer: Timer, seconds: float) -> float:
    """The time of a plain copy that reads half of `moved_bytes` and writes the other half."""
    source = torch.empty(moved_bytes // 8, device=machine.torch_device).uniform_()
    copy = Trial(partial(torch.empty_like(source).copy_, source))
    return _time(timer, copy, seconds).median_us


def _time(timer: Timer, trial: Trial, seconds: float) -> Timing:
    deadline = timer.clock() + seconds
    trial.once()  # the warm-up
    return repeat(timer, trial, timer.sample(trial), deadline)


class _Call:
    """An implementation, always run on fresh copies: many overwrite an input or a gradient."""

    def __init__(self, function: Function, inputs: Inputs) -> None:
        self.function, self.inputs = function, inputs
        self.upstream: list[Tensor] = []

    def copy_inputs(self) -> None:
        self.outputs: Any = None
        self.args, self.kwargs = map_leaves(self.inputs, Tensor, fresh)

    def forward(self) -> None:
        self.outputs = self.function(*self.args, **self.kwargs)

    def prepare_backward(self) -> None:
        self.copy_inputs()
        self.trained = _trained((self.args, self.kwargs))
        self.forward()
        self.differentiable = _trained(self.outputs)
        # A loss gets a gradient of 1, as in training.
        self.upstream = self.upstream or [
            torch.randn_like(output) if output.ndim else torch.ones_like(output)
            for output in self.differentiable
        ]
        self.gradients = [gradient.clone() for gradient in self.upstream]

    def backward(self) -> None:
        torch.autograd.grad(self.differentiable, self.trained, self.gradients, allow_unused=True)

    def trial(self, direction: str) -> Trial:
        if direction == "forward":
            return Trial(self.forward, self.copy_inputs)
        return Trial(self.backward, self.prepare_backward)


def _fault(case: Case, name: str, inputs: Inputs) -> str | None:
    """What is wrong with an implementation, if anything. This compiles and tunes it."""
    if name == "eager":
        return None
    if name == "triton" and case.check:
        result = case.check(*inputs[0], **inputs[1])
        if not result.passed:
            return result.detail
    pair = case.implementations[name], case.implementations["eager"]
    backward = "backward" in case.least_bytes
    return disagreement_on(inputs, *pair, backward, random=case.random, drop_in=False)


def _trained(values: Any) -> list[Tensor]:
    return [tensor for tensor in leaves(values, Tensor) if tensor.requires_grad]


def compiled_later(function: Function) -> Function:
    """`compiled(function)`, put off until the first call so that the budget pays for it."""
    build = cache(partial(compiled, function))
    return lambda *args, **kwargs: build()(*args, **kwargs)
