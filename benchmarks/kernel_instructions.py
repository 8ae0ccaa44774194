"""The instructions of each hand-written kernel, as a share of those that would bind it on an H100.

    python benchmarks/kernel_instructions.py [name ...]

It needs no GPU: the kernels are compiled for sm_90 at Llama-2-7B's shapes in bf16, and their SASS
is counted. At 100 %, issuing the instructions takes as long as moving the kernel's least bytes.
"""

import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest import mock

sys.path.append(str(Path(__file__).parents[1] / "tests"))

import torch
from tabulate import tabulate

import harness_kernels
from harness.measure.kernel_cases import Case, kernel_cases
from harness.ops.call import leaves
from harness_kernels import _tiles
from kernel_tools.ahead import Code, Request, compile_together
from kernel_tools.sass import disassemble, executed

PROCESSORS, BYTES_PER_S = 132, 3350e9
# The datasheet's 989 bf16 TFLOP/s are 4,096 a clock on each multiprocessor, at 1.83 GHz. Its fp32
# rate implies 1.98 GHz; the lower clock is the stricter test.
CLOCK_HZ = 989e12 / (PROCESSORS * 4096)
WARP = 32
# What a multiprocessor takes each clock, in threads, and the opcodes that count against it.
UNITS = {
    "issue": (4 * WARP, ("",)),
    "special functions": (16, ("MUFU", "I2F.", "F2I.", "F2F.", "FRND")),
    "integer and logic": (
        64,
        ("IADD", "VIADD", "LEA", "LOP", "SHF.", "PRMT", "SEL", "FSEL", "ISETP", "FSETP", "FMNMX"),
    ),
}
VARIANTS = {"bias_gelu": [{}, {"approximate": "tanh"}]}


def run(name: str, options: dict[str, str], backward: bool) -> None:
    """The call to compile. Its grid is the one that an H100 would get."""
    case = next(case for case in kernel_cases() if case.name == name)
    args, _ = case.make_inputs("meta")
    with mock.patch.object(_tiles, "processors", return_value=PROCESSORS):
        outputs = list(leaves(getattr(harness_kernels, name)(*args, **options), torch.Tensor))
        if backward:
            torch.autograd.backward(outputs, [torch.empty_like(x) for x in outputs])


def thread_instructions(code: Code) -> dict[str, float]:
    """What all threads of the launch run on each unit. A loop takes one tile at each trip."""
    height, width = code.numbers["height"], code.numbers.get("width", 1)
    rows, columns = code.constants["ROWS"], code.constants["COLUMNS"]
    tiles = _tiles.blocks(height, rows) * _tiles.blocks(width, columns)
    counts = executed(disassemble(code.binary), trips=tiles / code.grid[0])
    threads = code.grid[0] * code.constants["num_warps"] * WARP
    return {
        unit: threads * sum(n for opcode, n in counts.items() if f"{opcode}.".startswith(prefixes))
        for unit, (_, prefixes) in UNITS.items()
    }


def row(case: Case, direction: str, codes: list[Code]) -> dict[str, str]:
    """One pass's table row. For each kernel, the tiling with most instructions counts."""
    by_kernel: dict[str, list[dict[str, float]]] = {}
    for code in codes:
        by_kernel.setdefault(code.kernel, []).append(thread_instructions(code))
    total = {
        unit: sum(max(tiling[unit] for tiling in tilings) for tilings in by_kernel.values())
        for unit in UNITS
    }
    clocks = case.least_bytes[direction] / BYTES_PER_S * CLOCK_HZ
    most = {unit: clocks * PROCESSORS * rate for unit, (rate, _) in UNITS.items()}
    elements = case.make_inputs("meta")[0][0].numel()
    return {
        "pass": direction,
        "instructions an element": f"{total['issue'] / elements:.1f}",
        "that would bind": f"{most['issue'] / elements:.1f}",
    } | {unit: f"{100 * total[unit] / most[unit]:.0f} %" for unit in UNITS}


def measure(names: tuple[str, ...]) -> Iterator[dict[str, str]]:
    calls = {
        ", ".join([f"`{case.name}`", *options.values()]): (case, options)
        for case in kernel_cases()
        for options in VARIANTS.get(case.name, [{}])
        if not names or case.name in names
    }
    request = partial(Request, run, targets=["sm_90"])
    compiled = compile_together(
        {
            f"{label} {backward}": request([case.name, options, backward])
            for label, (case, options) in calls.items()
            for backward in (False, True)
        }
    )
    for label, (case, _) in calls.items():
        forward, both = compiled[f"{label} False"], compiled[f"{label} True"]
        backward = [code for code in both if code not in forward]
        yield {"kernel": label} | row(case, "forward", forward)
        yield {"kernel": label} | row(case, "backward", backward)


if __name__ == "__main__":
    rows = list(measure(tuple(sys.argv[1:])))
    print(tabulate(rows, headers="keys", tablefmt="github", disable_numparse=True))
