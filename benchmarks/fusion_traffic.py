"""Count the bytes and launches of generated kernels and of eager torch: docs/fusion.md's table.

    python benchmarks/fusion_traffic.py

It needs no GPU. Triton's interpreter shows every load and store; an eager op counts as one launch
that reads its operands and writes its results once.
"""

import os
import runpy
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

from harness_kernels.generated import Generated

TESTS = Path(__file__).parents[1] / "tests"

# Each region's shapes, the arguments that need a gradient, and what any backward has to do: the
# arguments that it reads, and those whose gradients it writes. The gradient of a term of a sum is
# the incoming one, and needs no write; that of a broadcast operand goes through partial sums,
# which are counted apart.
TOKENS, HIDDEN, WIDE = (2, 64, 256), (256,), (2, 1, 256)
REGIONS = {
    "geglu": ([(2, 64, 512)], [0], [0], [0]),
    "bias_dropout_add": ([TOKENS, HIDDEN, TOKENS], [0, 1, 2], [], [0]),
    "modulate": ([TOKENS, WIDE, WIDE], [0, 1, 2], [0, 1], [0]),
    "rope": ([TOKENS, (64, 32), (64, 32)], [0], [1, 2], [0]),
    "sum_and_gate": ([TOKENS, TOKENS], [0, 1], [0, 1], [0]),
    "transpose_add": ([TOKENS, (2, 256, 64)], [0, 1], [], [0]),
    "soft_cap": ([TOKENS], [0], [0], [0]),
}


class RegionTraffic(NamedTuple):
    """One pass of one region. Bytes are for one element of the region's first result."""

    region: str
    direction: str
    least: float
    fused: float
    eager: float
    fused_launches: int
    eager_launches: int


def measure() -> Iterator[RegionTraffic]:
    cases = runpy.run_path(str(TESTS / "kernels" / "generated" / "generated_cases.py"))
    for name, (shapes, trained, read, written) in REGIONS.items():
        args = [
            torch.randn(shape, dtype=torch.bfloat16, requires_grad=number in trained)
            for number, shape in enumerate(shapes)
        ]
        outputs, eager = _count(cases[name], args)
        generated = Generated(cases[name], name)
        generated.kernel(*args)  # tracing is no part of a call
        _, fused = _count(generated, args)
        results, elements = sum(output.nbytes for output in outputs), outputs[0].numel()
        least = [
            results + sum(args[n].nbytes for n in indices)
            for indices in (range(len(args)), read + written)
        ]
        for direction, bound, ours, theirs in zip(
            ("forward", "backward"), least, fused, eager, strict=True
        ):
            moved = [bound, ours.moved_bytes(elements), theirs.moved_bytes(elements)]
            launches = len(ours.launches), len(theirs.launches)
            yield RegionTraffic(name, direction, *(count / elements for count in moved), *launches)


def _count(function: Callable[..., Any], args: Sequence[torch.Tensor]) -> tuple[Any, list[Any]]:
    from kernel_tools.traffic import count_traffic

    # On a GPU, dropout is this one kernel with a byte mask. The CPU's takes several.
    def dropout(input: torch.Tensor, p: float) -> torch.Tensor:
        return torch.native_dropout(input, p, True)[0]

    patched = dropout if not isinstance(function, Generated) else torch.nn.functional.dropout
    with mock.patch("torch.nn.functional.dropout", patched), count_traffic() as forward:
        result = function(*args)
    outputs = result if isinstance(result, tuple) else (result,)
    grads = [torch.randn_like(output) for output in outputs]
    with count_traffic() as backward:
        torch.autograd.grad(outputs, [arg for arg in args if arg.requires_grad], grads)
    return outputs, [forward, backward]


def main() -> None:
    headers = "region", "pass", "least", "generated", "eager", "launches", "eager launches"
    cells = [[f"{x:.2f}" if isinstance(x, float) else x for x in row] for row in measure()]
    for row in (headers, ["---"] * len(headers), *cells):
        print("|", " | ".join(map(str, row)), "|")


if __name__ == "__main__":
    os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported
    sys.path.insert(0, str(TESTS))
    main()
