"""The host's time for a call of each kernel, beside Liger-Kernel's, torch.compile's and eager's.

    python benchmarks/kernel_launch.py [name ...]

It runs on the dry GPU, where all host code is real and no kernel runs. The driver's own share of a
launch, and any wait for the device, are therefore left out. Implementations take turns, and a
ratio is the median over those rounds, so it holds on a noisy machine where microseconds do not.
"""

import os
import runpy
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

import torch
from tabulate import tabulate
from torch import Tensor

import harness_kernels
from harness.measure.kernel_bench import compiled_later
from harness.measure.kernel_cases import kernel_cases
from harness.ops.call import leaves
from harness_kernels.generated import Generated

REGIONS = Path(__file__).parents[1] / "tests" / "kernels" / "generated" / "generated_cases.py"
CALLS = 32  # in one sample: they share a backward, as a model's layers do
WARM_UPS, SAMPLES = 3, 101
BASELINES = ("liger", "compile", "eager")

Function = Callable[..., Any]


class LaunchCase(NamedTuple):
    name: str
    implementations: Mapping[str, Function]
    args: tuple[Tensor, ...]


def launch_cases() -> Iterator[LaunchCase]:
    for case in kernel_cases():
        # The bench's own entry looks the kernel up at each call, which a model does not.
        direct = {"triton": getattr(harness_kernels, case.name)}
        yield LaunchCase(case.name, {**case.implementations, **direct}, case.make_inputs("cuda")[0])
    regions = runpy.run_path(str(REGIONS))["REGIONS"]
    for name in ("geglu", "sum_and_gate", "bias_dropout_add", "modulate"):
        eager, _, shapes = regions[name]
        implementations = {
            "triton": Generated(eager, name),
            "compile": compiled_later(eager),
            "eager": eager,
        }
        yield LaunchCase(name, implementations, tuple(map(trained, shapes)))


def trained(shape: tuple[int, ...]) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda", requires_grad=True)


def sample_us(function: Function, args: tuple[Tensor, ...]) -> dict[str, float]:
    """The time of one call in each pass, on activations: copies of `args` that are no leaves."""
    copies = [[x.clone() for x in args] for _ in range(CALLS)]
    began = perf_counter()
    results = [function(*call_args) for call_args in copies]
    forward = perf_counter() - began

    outputs = list(leaves(results, Tensor))
    grads = [torch.empty_like(output) for output in outputs]
    inputs = [x for x in leaves(copies, Tensor) if x.requires_grad]
    # The last output is the engine's first node. What it does before that is paid once a step.
    starts: list[float] = []
    outputs[-1].register_hook(lambda _: starts.append(perf_counter()))
    with torch.autograd.set_multithreading_enabled(False):
        gradients = torch.autograd.grad(outputs, inputs, grads)
        backward = perf_counter() - starts[0]
    del gradients  # only now, since freeing the gradients is no part of backward
    return {"forward": forward / CALLS * 1e6, "backward": backward / CALLS * 1e6}


def measure(launch_case: LaunchCase) -> Iterator[dict[str, str]]:
    pair = trained((4096, 4096)), trained((4096, 4096))
    entrants = {
        name: (call, launch_case.args) for name, call in launch_case.implementations.items()
    }
    entrants["add"] = torch.add, pair
    samples: dict[tuple[str, str], list[float]] = defaultdict(list)
    for _ in range(WARM_UPS + SAMPLES):
        for name, entrant in entrants.items():
            times = sample_us(*entrant)
            for direction, time_us in (times | {"both": sum(times.values())}).items():
                samples[name, direction].append(time_us)

    def ratio(ours: list[float], theirs: list[float]) -> float:
        return median([a / b for a, b in zip(ours, theirs, strict=True)][WARM_UPS:])

    # Liger's loss finds its gradient in forward, so only the sum compares like with like.
    directions = ["forward", "backward"]
    if launch_case.name == "cross_entropy":
        directions.append("both")
    for direction in directions:
        ours = samples["triton", direction]
        row = {"kernel": f"`{launch_case.name}`", "pass": direction}
        row["µs"] = f"{median(ours[WARM_UPS:]):.0f}"
        for baseline in BASELINES:
            theirs = samples[baseline, direction]
            row[f"÷ {baseline}"] = f"{ratio(ours, theirs):.2f}" if theirs else "–"
        # A sum's backward launches nothing, so both passes are set against its forward.
        yield row | {"÷ `torch.add`": f"{ratio(ours, samples['add', 'forward']):.1f}"}


def main(*names: str) -> None:
    chosen = (
        launch_case for launch_case in launch_cases() if not names or launch_case.name in names
    )
    rows = [row for launch_case in chosen for row in measure(launch_case)]
    print(tabulate(rows, headers="keys", tablefmt="github", disable_numparse=True))


if __name__ == "__main__":
    if "HARNESS_DRY_GPU" not in os.environ:
        from harness.dry import dry_environment

        os.execve(sys.executable, [sys.executable, *sys.argv], dry_environment())
    warnings.simplefilter("ignore")
    main(*sys.argv[1:])
