"""Time each kernel beside its rivals, and as a share of the bandwidth of a plain copy."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from harness.errors import first_line
from harness.measure.record import OUT_OF_BUDGET, Machine
from harness.measure.timers import Timer, Timing, Trial, repeat
from harness_kernels.check import Check

Function = Callable[..., Any]
Inputs = tuple[tuple[Any, ...], dict[str, Any]]

INTERPRETED = "Triton's interpreter would run it, which says nothing of its speed"
_COPIED_BYTES = {True: 2**28, False: 2**26}  # on a GPU, or not: about what the kernels move
# A compilation cannot be interrupted, so none starts unless there is time for one as long as this,
# or as the longest so far. The first torch.compile on a two-core machine takes 23 s.
_LEAST_SETUP_S = {"compile": 30.0}
# Of the norm of the difference from eager. bf16's rounding gives under 0.01, and another formula 1.
_MOST_DIFFERENCE = 0.03


@dataclass(frozen=True)
class Case:
    name: str
    implementations: Mapping[str, Function]  # the others must agree with "eager"
    make_inputs: Callable[[str], Inputs]  # on a device; backward is to those that require grad
    least_bytes: Mapping[str, int]  # for each direction to time: "forward", "backward"
    check: Callable[..., Check] | None = None  # a stricter test of "triton", given the inputs
    remark: str = ""  # what a reader must know to compare the rows
    random: bool = False  # it draws, so only `check` can compare its values


@dataclass(frozen=True)
class Row:
    case: str
    direction: str
    implementation: str
    least_bytes: int
    time_us: float | None = None
    spread: float | None = None
    launch_us: float | None = None
    copy_share: float | None = None  # least_bytes over the time, as a share of the copy's bandwidth
    note: str = ""  # why there is no time
    failed: bool = False  # it was wrong or raised, and not just left out


@dataclass(frozen=True)
class Bench:
    machine: Machine
    copy_gb_per_s: float  # bytes read plus bytes written
    rows: tuple[Row, ...]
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
    copy_gb_per_s = _copy_gb_per_s(machine, timer_factory(), budget_s / 20)
    # torch.compile is by far the slowest to set up, so it is what a short budget leaves out.
    pairs = [(case, name) for case in cases for name in case.implementations]
    pairs.sort(key=lambda pair: pair[1] == "compile")
    setup_s = dict(_LEAST_SETUP_S)
    outcomes: dict[tuple[str, str], Mapping[str, Timing] | _Untimed] = {}

    def measure(case: Case, name: str, pairs_left: int) -> Mapping[str, Timing] | _Untimed:
        start = clock()
        if _interpreted(name, machine):
            return _Untimed(INTERPRETED)
        if start + setup_s.get(name, 0) >= began + budget_s:
            return _Untimed(OUT_OF_BUDGET)
        progress(f"{case.name}: {name}")
        inputs = case.make_inputs(machine.torch_device)
        upstream, fault = _check(case, name, inputs)
        setup_s[name] = max(setup_s.get(name, 0), clock() - start)
        if fault:
            return _Untimed(f"failed its check: {fault}", failed=True)
        share_s = (began + budget_s - clock()) / pairs_left / len(case.least_bytes)
        call = _Call(case.implementations[name], inputs, upstream)
        return {way: _time(timer_factory(), call.trial(way), share_s) for way in case.least_bytes}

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
        _filled(Row(case.name, direction, name, least), outcomes[case.name, name], copy_gb_per_s)
        for case in cases
        for direction, least in case.least_bytes.items()
        for name in case.implementations
    )
    remarks = {case.name: case.remark for case in cases if case.remark}
    return Bench(machine, copy_gb_per_s, rows, remarks, clock() - began)


class _Untimed(NamedTuple):
    note: str
    failed: bool = False


def _filled(row: Row, outcome: Mapping[str, Timing] | _Untimed, copy_gb_per_s: float) -> Row:
    if isinstance(outcome, _Untimed):
        return replace(row, note=outcome.note, failed=outcome.failed)
    timing = outcome[row.direction]
    # A region of views launches nothing, and may take no time that the device's clock can see.
    share = row.least_bytes / timing.median_us / 1e3 / copy_gb_per_s if timing.median_us else None
    return replace(
        row,
        time_us=timing.median_us,
        spread=timing.spread,
        launch_us=timing.launch_us,
        copy_share=share,
    )


def _interpreted(implementation: str, machine: Machine) -> bool:
    if not machine.gpu:
        return implementation in ("triton", "liger")
    asked = os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")
    return asked and implementation != "eager"


def _copy_gb_per_s(machine: Machine, timer: Timer, seconds: float) -> float:
    source = torch.empty(_COPIED_BYTES[machine.gpu] // 4, device=machine.torch_device).uniform_()
    copy = Trial(partial(torch.empty_like(source).copy_, source))
    return 2 * source.nbytes / _time(timer, copy, seconds).median_us / 1e3


def _time(timer: Timer, trial: Trial, seconds: float) -> Timing:
    deadline = timer.clock() + seconds
    trial.once()  # the warm-up
    return repeat(timer, trial, timer.sample(trial), deadline)


class _Call:
    """An implementation, always run on fresh copies: many overwrite an input or a gradient."""

    def __init__(self, function: Function, inputs: Inputs, upstream: Sequence[Tensor] = ()) -> None:
        self.function, self.inputs, self.upstream = function, inputs, upstream

    def copy_inputs(self) -> None:
        self.outputs: list[Tensor] = []
        self.args, self.kwargs = tree_map_only(Tensor, _fresh, self.inputs)

    def forward(self) -> list[Tensor]:
        self.outputs = _tensors(self.function(*self.args, **self.kwargs))
        return self.outputs

    def prepare_backward(self) -> list[Tensor]:
        """Run forward, and return its outputs."""
        self.copy_inputs()
        self.trained = _trained((self.args, self.kwargs))
        self.differentiable = _trained(self.forward())
        pairs = zip(self.upstream, self.differentiable, strict=False)
        self.gradients = [gradient.to(output.dtype, copy=True) for gradient, output in pairs]
        return self.outputs

    def backward(self) -> Sequence[Tensor]:
        return torch.autograd.grad(
            self.differentiable, self.trained, self.gradients, allow_unused=True
        )

    def trial(self, direction: str) -> Trial:
        if direction == "forward":
            return Trial(self.forward, self.copy_inputs)
        return Trial(self.backward, self.prepare_backward)

    def results(self) -> dict[str, Tensor]:
        found = {f"output {n}": x.detach().clone() for n, x in enumerate(self.prepare_backward())}
        gradients = enumerate(self.backward() if self.upstream else ())
        return found | {f"gradient {n}": x for n, x in gradients if x is not None}


def _check(case: Case, name: str, inputs: Inputs) -> tuple[list[Tensor], str]:
    """The gradients to send back, and what is wrong if anything is. This compiles and tunes."""
    eager = _Call(case.implementations["eager"], inputs)
    outputs = _trained(eager.prepare_backward()) if "backward" in case.least_bytes else []
    # A loss gets a gradient of 1, as in training.
    upstream = [torch.randn_like(x) if x.ndim else torch.ones_like(x) for x in outputs]
    if name == "eager":
        return upstream, ""
    if name == "triton" and case.check:
        result = case.check(*inputs[0], **inputs[1])
        if not result.passed:
            return upstream, result.detail
    eager.upstream = upstream
    found = _Call(case.implementations[name], inputs, upstream).results()
    for what, want in eager.results().items():
        if what not in found or found[what].shape != want.shape:
            return upstream, f"{what} does not have eager's shape, {list(want.shape)}"
        difference = 0 if case.random else _difference(found[what], want)
        if not difference <= _MOST_DIFFERENCE:
            return upstream, f"{what} differs from eager's by {difference:.2g} of its norm"
    return upstream, ""


def _difference(got: Tensor, want: Tensor) -> float:
    got, want = got.float(), want.float()
    same = (got == want) | (got.isnan() & want.isnan())
    size = want.nan_to_num(0, 0, 0).norm() + torch.finfo(torch.float32).tiny
    return ((got - want).masked_fill(same, 0).norm() / size).item()


def _fresh(tensor: Tensor) -> Tensor:
    """A copy with the same strides. If it is dense it is no leaf, as an activation is none."""
    copy = tensor.clone()
    if copy.stride() == tensor.stride():
        return copy
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    copy = tensor.new_empty(0).set_(tensor.untyped_storage().clone(), *layout)
    return copy.requires_grad_(tensor.requires_grad)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _trained(tree: Any) -> list[Tensor]:
    return [tensor for tensor in _tensors(tree) if tensor.requires_grad]


def compiled(function: Function) -> Function:
    """`torch.compile(function)`, put off until the first call so that the budget pays for it."""
    build = cache(lambda: torch.compile(function, dynamic=False))
    return lambda *args, **kwargs: build()(*args, **kwargs)
