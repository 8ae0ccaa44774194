"""Generated kernels compiled for GPUs that are not here, and the bytes that they move."""

import math
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from harness_kernels.generated import Generated
from kernel_tools.ahead import TARGETS, Request, compile_together

CASES = runpy.run_path(str(Path(__file__).with_name("generated_cases.py")))
BENCHMARK = Path(__file__).parents[3] / "benchmarks" / "fusion_traffic.py"
pytest.importorskip("triton")


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=dtype.is_floating_point)


def run(function, name, *args):
    result = Generated(function, name)(*args)
    outputs = [x for x in (result if isinstance(result, tuple) else [result]) if x.requires_grad]
    if outputs:
        torch.autograd.backward(outputs, [torch.empty_like(each) for each in outputs])


def regions():
    for name, (function, _, shapes) in CASES["REGIONS"].items():
        first, *others = (meta(*shape) for shape in shapes)
        run(function, name, first, *(x.detach() if name == "rope" else x for x in others))


def every_template():
    """Many to a kernel and one element to a thread, since a compilation takes a while."""
    # These two need other shapes. The first has alpha_dropout's template.
    others = "feature_alpha_dropout", "prelu"
    floats = [op for name, op in CASES["FLOAT_OPS"].items() if name not in others]
    groups = [(floats[start::3], torch.float32) for start in range(3)]
    for ops, dtype in (*groups, (CASES["INTEGER_OPS"].values(), torch.int32)):

        def total(x, y, slope, ops=ops):
            return F.prelu(sum(op(x, y).float() for op in ops), slope)

        x, y = meta(4, 32, dtype=dtype), meta(4, 32, dtype=dtype)
        run(total, "ops", x, y, meta(32, dtype=torch.float32))


def everywhere():
    every_template()
    regions()


def longest(x, scale):
    """As much as the fusion pass lets backward hold, of the op that needs the most registers."""
    for _ in range(10):
        x = F.gelu(x)
    return x * scale


def on_hopper():
    shape = 4096, 4096
    for dtype in (torch.float32, torch.float16):
        x, y = meta(*shape, dtype=dtype), meta(*shape, dtype=dtype)
        run(lambda x, y: F.silu(x) * y, "wide", x, y)
    mask = meta(*shape, dtype=torch.bool)
    run(lambda x, mask: (x * 0.125).masked_fill(mask, -math.inf), "wide", meta(*shape), mask)
    run(longest, "wide_longest", meta(*shape), meta(shape[1]))
    run(CASES["geglu"], "wide_huge", meta(80_000, 28_672))
    # Triton turns an argument that equals 1 into a constant, which the interpreter never does.
    run(lambda x, y: F.dropout(x * y) + y, "scalars", meta(), meta(1))
    run(lambda x, w, b: F.dropout(x * w).double() + b, "odd", meta(3, 5, 7), meta(5, 1), meta())


@pytest.fixture(scope="module")
def compiled():
    hopper = Request(on_hopper, targets=["sm_90"], every_choice=False)
    return compile_together({"everywhere": Request(everywhere), "hopper": hopper})


@pytest.mark.parametrize("target", TARGETS)
def test_every_template_and_every_configuration_compiles(compiled, target):
    found = [code for code in compiled["everywhere"] if code.target == target]
    names = {code.kernel.rpartition("_")[0] for code in found}
    assert names == {"ops", "_sum", *CASES["REGIONS"]}
    assert sum(code.kernel == "geglu_backward" for code in found) == 3


def test_aligned_tensors_get_16_byte_accesses_and_no_spills(compiled):
    found = [
        code
        for code in compiled["everywhere"]
        if code.target == "sm_90" and not code.kernel.startswith(("ops", "_sum"))
    ]
    for code in found + [code for code in compiled["hopper"] if "wide" in code.kernel]:
        assert code.spilled_bytes == 0, code
        narrow_loads = [width for width in code.load_bytes if width != 16]
        assert narrow_loads == [8] * ("dropout" in code.kernel), code  # the seed
        # A program's partial sums are one row, too short to give each thread 16 bytes.
        narrow_stores = [width for width in code.store_bytes if width != 16]
        assert len(narrow_stores) <= (2 if "STEPS" in code.constants else 0), code


def test_offsets_are_64_bit(compiled):
    huge = [code for code in compiled["hopper"] if "huge" in code.kernel]
    assert len(huge) == 2
    for code in huge:
        assert {*code.multiply_types, *code.offset_types} == {"i64"}
        assert code.grid[0] * code.constants["ROWS"] * code.constants["COLUMNS"] >= 80_000 * 14_336


@pytest.mark.skipif(torch.cuda.is_available(), reason="counts in the interpreter")
def test_traffic_is_the_least_and_as_the_docs_say():
    benchmark = runpy.run_path(str(BENCHMARK))
    rows = list(benchmark["measure"]())
    for row in rows:
        assert row.least <= row.fused <= 1.05 * row.least, row
        assert row.fused <= row.eager, row
    docs = (BENCHMARK.parents[1] / "docs" / "fusion.md").read_text(encoding="utf-8")
    for row in rows:  # eager's figures vary with torch's version
        assert f"| {row.region} | {row.direction} | {row.least:.2f} | {row.fused:.2f} |" in docs


def test_a_permuting_copy_coalesces_both_ways():
    copy = Generated(lambda x: x.permute(2, 0, 1).contiguous()).kernel(meta(8, 4096, 4096))
    for direction in (copy.forward, copy.backward):
        grid, [load], [(store, _)] = (
            direction.source.grid,
            direction.program.loads,
            direction.program.stores,
        )
        assert (load.index.strides[grid.rows], store.index.strides[grid.columns]) == (1, 1)
        assert all(min(tile.rows, tile.columns) >= 32 for tile in grid.tiles)  # 64 bytes of bf16


def test_a_region_is_described_and_written_without_triton():
    source = """
import sys
sys.modules["triton"] = None  # how Python marks a module as absent
import torch
from harness_kernels.generated import Generated

kernel = Generated(lambda x: x.exp() * x).kernel(torch.ones(3, requires_grad=True))
assert "tl.exp" in kernel.backward.source.text and "harness" not in sys.modules
"""
    child = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
